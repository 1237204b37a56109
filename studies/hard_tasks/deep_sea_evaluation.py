"""When DeepSea's greedy policy first gets the best return: python studies/hard_tasks/deep_sea_evaluation.py

It repeats the runs of the study hard_tasks, and plays one greedy episode after every ten. Stored seeds are kept.
"""

import csv
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))  # for the readers of plans and results

from results.hard_tasks import GREEDY, GREEDY_COMPARISONS, STUDY, read_greedy
from results.plans import comparisons
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.experiments import Settings
from sb3_explore.experiments.runs.evaluation import play
from sb3_explore.experiments.runs.learning import Learner
from sb3_explore.experiments.runs.scores import Scoreboard

EPISODES_BETWEEN = 10
BEST_RETURN = 0.99


class StopWhenGreedyWins(BaseCallback):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings, self.episodes = settings, None

    def _on_step(self) -> bool:
        episodes, step = divmod(self.num_timesteps, self.settings.env_kwargs["size"])
        if not step and not episodes % EPISODES_BETWEEN:
            (greedy_return,), _ = play(self.model, self.settings, episodes=1, seed=0, deterministic=True)
            self.episodes = episodes if greedy_return > BEST_RETURN - 1e-6 else None
        return self.episodes is None


def main() -> None:
    for comparison in filter(lambda each: each.name in GREEDY_COMPARISONS, comparisons(STUDY)):
        (experiment,) = comparison.experiments()
        for seed in experiment.seeds[len(read_greedy(comparison.name)) :]:
            settings = replace(experiment.settings, seed=seed, stop_when_solved=False)
            with Learner(settings) as learner:
                learner.learn(Scoreboard(), [greedy := StopWhenGreedyWins(settings)])
            with GREEDY.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow([comparison.name, seed, greedy.episodes or "inf"])


if __name__ == "__main__":
    main()
