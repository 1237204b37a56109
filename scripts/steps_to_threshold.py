"""Count the steps until the agent's last 20 training episodes reach each task's threshold.

    python scripts/steps_to_threshold.py PPO default none --workers 2

Each run adds a row to studies/two_policies/results.csv, and a run that has one is skipped. To measure another version
of the package, put it on the PYTHONPATH and give its --label.
"""

import argparse
import csv
import io
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import tomllib
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore import from_preset

STUDY = Path(__file__).parents[1] / "studies" / "two_policies"
RESULTS = STUDY / "results.csv"
PLAN = tomllib.loads((STUDY / "tasks.toml").read_text())
ARMS = ("default", "none", "tenfold", "ten_calls", "extended")
_EPISODES = 20


class Run(NamedTuple):
    algorithm: str
    task: str
    arm: str
    label: str
    seed: int


class StopAtThreshold(BaseCallback):
    def __init__(self, task: dict[str, Any], budget: int) -> None:
        super().__init__()
        self._task, self._budget = task, budget
        self.latest: deque[float] = deque(maxlen=_EPISODES)
        self.reached_at: int | None = None

    def _on_step(self) -> bool:
        exploring = self.locals.get("exploring")
        for env in self.locals["dones"].nonzero()[0].tolist():
            if exploring is None or not exploring[env]:
                info = self.locals["infos"][env]
                self.latest.append(info["is_success"] if self._task.get("is_success_rate") else info["episode"]["r"])
                if len(self.latest) == _EPISODES and fmean(self.latest) >= self._task["threshold"]:
                    self.reached_at = self.num_timesteps
        return self.reached_at is None and self.num_timesteps < self._budget


def measure(run: Run) -> list[Any]:
    """Return the steps to the threshold, or None; the steps taken; CPU seconds; and the last mean."""
    th.set_num_threads(1)
    task = PLAN["tasks"][run.task]
    budget = task.get(f"{run.algorithm}_timesteps", task["timesteps"])
    calls = {"tenfold": [10 * budget], "ten_calls": [budget // 10] * 10, "extended": [budget // 10, budget]}
    exploration = "none" if run.arm == "none" else "tile_count"
    settings = {"preset": "general", "seed": run.seed, "env_kwargs": task.get("env_kwargs", {})}
    model, stop = from_preset(run.algorithm, exploration, task["env"], **settings), StopAtThreshold(task, budget)
    start = time.process_time()
    for steps in calls.get(run.arm, [budget]):
        if run.arm == "extended" and model.num_timesteps:
            model = _reloaded(model)
        if stop.reached_at is None:
            model.learn(steps, stop, reset_num_timesteps=False)
    model.env.close()
    return [stop.reached_at, model.num_timesteps, round(time.process_time() - start, 2), f"{fmean(stop.latest):.4g}"]


def _reloaded(model: Any) -> Any:
    model.save(file := io.BytesIO())
    loaded = type(model).load(file, model.env)
    if hasattr(model, "replay_buffer"):
        loaded.replay_buffer = model.replay_buffer
    return loaded


def read_results() -> list[dict[str, str]]:
    return list(csv.DictReader(RESULTS.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", choices=PLAN["algorithms"])
    parser.add_argument("arms", nargs="+", choices=ARMS)
    parser.add_argument("--tasks", nargs="+", choices=PLAN["tasks"])
    parser.add_argument("--label", default="")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    done = {tuple(row[name] for name in Run._fields) for row in read_results()}
    wanted = product(args.arms, args.tasks or PLAN["algorithms"][args.algorithm], PLAN["seeds"])
    runs = [Run(args.algorithm, task, arm, args.label, seed) for arm, task, seed in wanted]
    runs = [run for run in runs if tuple(map(str, run)) not in done]
    with ProcessPoolExecutor(args.workers) as pool:
        for run, result in zip(runs, pool.map(measure, runs), strict=True):
            with RESULTS.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow([*run, *result])
            print(*run, *result, flush=True)


if __name__ == "__main__":
    main()
