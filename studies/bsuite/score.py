"""Score the stored runs with bsuite's own analysis: python studies/bsuite/score.py"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))  # for the readers of plans and results

import gymnasium as gym
import numpy as np
import pandas as pd
from bsuite.experiments.cartpole_swingup import analysis as swing_up
from bsuite.experiments.deep_sea import analysis as deep_sea
from bsuite.experiments.deep_sea_stochastic import analysis as stochastic_sea
from bsuite.utils.wrappers import _logarithmic_logging
from results.plans import comparisons

from sb3_explore.experiments.comparing.packing import PackedRun, unpack
from sb3_explore.experiments.comparing.suites import short_name

ANALYSES = {"DeepSea": deep_sea, "DeepSeaStochastic": stochastic_sea, "CartpoleSwingup": swing_up}


def bsuite_log(run: PackedRun) -> pd.DataFrame:
    """Return what bsuite's logger would have written. That is a row for a few of the episodes."""
    env, episodes = run.config["env"], run.board.episodes
    returns = np.array([episode.total_reward for episode in episodes])
    log = pd.DataFrame({"episode": np.arange(1, len(episodes) + 1), "total_return": returns.cumsum()})
    log["best_episode"] = np.maximum.accumulate(returns)
    log["total_bad_episodes"] = np.cumsum([not episode.success for episode in episodes])
    return log[log.episode.map(_logarithmic_logging)].assign(bsuite_id=env, **gym.spec(env).kwargs["make"].keywords)


def main() -> None:
    pd.Series.append = lambda first, second: pd.concat([first, second])  # bsuite calls it, and pandas 2 dropped it
    (comparison,) = comparisons("bsuite")
    paths = [experiment.path for experiment in comparison.experiments()]
    runs = [run for path in paths if path.exists() for run in unpack(path)]
    print(f"{len(runs)} of {len(paths)} tasks have been run.")
    for name, analysis in ANALYSES.items():
        logs = [bsuite_log(run) for run in runs if short_name(run.config["env"]).rstrip("0123456789") == name]
        print(f"{name}: {analysis.score(pd.concat(logs, ignore_index=True)):.3f} on {len(logs)} tasks")


if __name__ == "__main__":
    main()
