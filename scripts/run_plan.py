"""Run a plan's experiments on their seeds, and keep every episode: python scripts/run_plan.py PLAN [NAME ...]

Each run becomes results/NAME/SEED.json beside the plan. Runs that are there already are skipped, so it resumes.
The first ``whole_budget_seeds`` run their whole budget, the very first with figures. The rest stop when solved.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from sb3_explore import FigureCallback, VecBonusWrapper
from sb3_explore.experiments import Settings
from sb3_explore.experiments.build import make_bonus_callback, make_model
from sb3_explore.experiments.evaluation import play
from sb3_explore.experiments.keywords import to_python
from sb3_explore.experiments.learning import learn
from sb3_explore.experiments.scores import Scoreboard
from sb3_explore.experiments.tables import merge, read_table
from sb3_explore.files import replacing


def with_bonus_in_reward(settings: Settings) -> Any:
    """The ablations: the same learner with no bonus of its own, and the bonus mixed into each step's reward."""
    model = make_model(replace(settings, exploration="none", reward_coef=1.0))
    keywords = to_python({name: getattr(settings, name) for name in ("bonus_coef", "reward_coef", "bonus_kwargs")})
    model.env = VecBonusWrapper(model.env, settings.exploration, **keywords)  # type: ignore[arg-type]
    model.env.seed(model.seed)
    return model


def run(table: dict[str, Any], path: Path) -> None:
    if path.exists():  # another process has done it meanwhile
        return
    started = time.process_time()
    bonus_in_reward = table.pop("bonus_in_reward", False)
    settings = Settings.resolve(table)
    board = Scoreboard(settings.target_return, settings.target_length)
    model = with_bonus_in_reward(settings) if bonus_in_reward else make_model(settings)
    figures = None
    if settings.figure:
        figures = FigureCallback(
            path.parents[2] / "figures", settings.figure, live=False, save_freq=10**9, scoreboard=board
        )
        figures.title = f"{settings.algorithm}, {settings.exploration}, {settings.env}, seed {settings.seed}"
    learn(model, settings, board, [make_bonus_callback(settings), figures])
    seconds = time.process_time() - started
    returns, lengths = play(model, settings, episodes=100, seed=settings.seed)
    result = {
        "settings": settings.to_table(),
        "cpu_seconds": round(seconds, 1),
        "greedy_return": round(float(returns.mean()), 3),
        "greedy_length": round(float(lengths.mean()), 3),
        "returns": [int(value) if value.is_integer() else round(value, 3) for value in board.returns],
        "lengths": board.lengths,
    }
    with replacing(path) as draft:
        draft.write_text(json.dumps(result, separators=(",", ":")) + "\n")
    print(f"{path}: solved at {board.solved_at}, {len(board)} episodes, {seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("names", nargs="*", default=["*"], help="of experiments, with * as a wildcard")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    plan = read_table(args.plan)
    jobs = []
    for name, experiment in plan["experiments"].items():
        table = merge(plan["all"], experiment)
        first, seeds, whole = (table.pop(key) for key in ("first_seed", "seeds", "whole_budget_seeds"))
        if any(fnmatchcase(name, pattern) for pattern in args.names):
            for index in range(seeds):
                path = args.plan.parent / "results" / name / f"{first + index}.json"
                own = {"seed": first + index, "stop_when_solved": index >= whole}
                jobs.append((table | own | ({"figure": name} if whole and index == 0 else {}), path))
    # The short runs first, so that a fault shows early.
    jobs.sort(key=lambda job: not job[0]["stop_when_solved"])
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run, *zip(*jobs, strict=True)))


if __name__ == "__main__":
    main()
