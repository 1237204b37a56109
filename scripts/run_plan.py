"""Run a plan's experiments on their seeds, and keep every episode: python scripts/run_plan.py PLAN [NAME ...]

Each run becomes results/NAME/SEED.json beside the plan. Runs that are there already are skipped, so it resumes.
results/plans.py says what a plan holds.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from results.plans import jobs, settings_of

from sb3_explore import FigureCallback, VecBonusWrapper
from sb3_explore.experiments import Settings
from sb3_explore.experiments.build import bonus_keywords, make_model
from sb3_explore.experiments.evaluation import play
from sb3_explore.experiments.learning import Learner
from sb3_explore.experiments.scores import make_board
from sb3_explore.files import replacing


def with_bonus_in_reward(settings: Settings) -> Any:
    """The ablations: the same learner with no bonus of its own, and the bonus mixed into each step's reward."""
    model = make_model(replace(settings, exploration="none", reward_coef=1.0))
    model.env = VecBonusWrapper(model.env, allow_replay=True, **bonus_keywords(settings))  # type: ignore[arg-type]
    model.env.seed(model.seed)
    return model


def run(table: dict[str, Any], path: Path) -> None:
    if path.exists():  # another process has done it meanwhile
        return
    settings, goal = settings_of(table), table.get("goal")
    board = make_board(settings.to_table(), goal)
    model = with_bonus_in_reward(settings) if table.get("bonus_in_reward") else None
    figures = None
    if settings.figure:
        figures = FigureCallback(
            path.parents[2] / "figures", settings.figure, live=False, save_freq=10**9, scoreboard=board
        )
        figures.title = f"{settings.algorithm}, {settings.exploration}, {settings.env}, seed {settings.seed}"
    with Learner(settings, model) as learner:
        learner.learn(board, [figures])
    model = learner.model
    result = {"settings": settings.to_table()} | ({"goal": goal} if goal else {})
    if greedy_episodes := table.get("greedy_episodes", 100):
        returns, lengths = play(model, settings, greedy_episodes, settings.seed, deterministic=True)
        result |= {"greedy_return": round(float(returns.mean()), 3), "greedy_length": round(float(lengths.mean()), 3)}
    result["returns"] = [int(value) if value.is_integer() else round(value, 6) for value in board.returns]
    result["lengths"] = board.lengths
    if settings.timesteps:
        result["timesteps"] = board.timesteps
    with replacing(path) as draft:
        draft.write_text(json.dumps(result, separators=(",", ":")) + "\n")
    print(f"{path}: solved at {board.solved_at}, {len(board)} episodes, {model.num_timesteps} steps", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plan", type=Path)
    parser.add_argument("names", nargs="*", default=["*"], help="of experiments, with * as a wildcard")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(run, *zip(*jobs(args.plan, args.names), strict=True)))


if __name__ == "__main__":
    main()
