"""Our own results on a suite, in one small file that is installed with the package."""

import gzip
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.comparing.results import Entry, RunResult
from sb3_explore.experiments.comparing.suites import Suite
from sb3_explore.experiments.comparing.variants import OF_THE_TASK
from sb3_explore.experiments.figures.bands import Curves, average_curve
from sb3_explore.experiments.settings import with_defaults
from sb3_explore.experiments.settings.tables import NONE, Table, without
from sb3_explore.files import replacing

_POINTS = 100
_FIGURES = {"final_return": "evaluated_return", "final_length": "evaluated_length", "success_rate": "evaluated_success"}


def summarize(runs: Sequence[PackedRun]) -> Table:
    """Return what the tables and figures need of one experiment."""
    config = without(runs[0].config, ["seed"])
    measures = ["return", *["success"] * runs[0].board.has_success]
    averages = {measure: [_curve(run, measure) for run in runs if run.board.agent] for measure in measures}
    version = runs[0].versions["sb3-explore"]
    return {"version": version, "config": config, "runs": list(map(_figures, runs)), "averages": averages}


def _curve(run: PackedRun, measure: str) -> list[list[float]]:
    by_steps = "timesteps" in run.config
    end = run.board.episodes[-1].timesteps if by_steps else len(run.board)
    x, y = average_curve(run.board.agent, measure, by_steps, end)
    even = np.linspace(x[0], x[-1], _POINTS).round()
    return [even.tolist(), [float(f"{value:.4g}") for value in np.interp(even, x, y)]]


def _figures(run: PackedRun) -> Table:
    board = run.board
    found: Table = {name: run.figures.get(packed) for name, packed in _FIGURES.items()}
    if board.target_score is not None and found["final_return"] is not None:
        mean = board.score(*found.values())
        found["solved"] = mean >= board.target_score if board.target_share is None else mean > board.target_share
    found |= {
        name: int(run.figures[name]) for name in ("seed", "coverage", "episodes", "timesteps") if name in run.figures
    }
    return found | {"solved_at_episode": board.solved_at, "solved_at_step": board.solved_at_step}


def write_published(suite: Suite, experiments: Sequence[Table]) -> None:
    if experiments != read_published(suite):  # another zlib would write other bytes
        with replacing(suite.published_file) as draft:
            draft.write_bytes(gzip.compress(json.dumps(experiments).encode(), mtime=0))


def read_published(suite: Suite) -> list[Table]:
    file = suite.published_file
    return json.loads(gzip.decompress(file.read_bytes())) if file.exists() else []


def published_beside(suite: Suite, own: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """Return the published results that had the same task, budget and target as one of ``own``, and notes on them."""
    envs, tasks = {entry.env for entry in own}, [_task(entry.config) for entry in own]
    found = [each for each in read_published(suite) if each["config"]["env"] in envs]
    alike = [each for each in found if _task(each["config"]) in tasks]
    return list(map(_entry, alike)), list(_notes(suite, found, alike))


def _task(config: Table) -> list[Any]:
    return [with_defaults(config).get(key) for key in ("env", *OF_THE_TASK)]


def _entry(experiment: Table) -> Entry:
    config = experiment["config"]
    method = f"{'no bonus' if config['exploration'] == NONE else 'default'} (published)"
    names = config["env"], config["algorithm"], config["exploration"]
    runs = [RunResult(*names, variant=method, **figures) for figures in experiment["runs"]]
    averages = {measure: list(map(np.array, curves)) for measure, curves in experiment["averages"].items()}
    curves = Curves(config["env"], method, [], [], "timesteps" in config, averages)
    return Entry(method, config, runs, curves, is_published=True)


def _notes(suite: Suite, found: Sequence[Table], alike: Sequence[Table]) -> Iterator[str]:
    if not found:
        yield f"The suite {suite.name} has no published results on these tasks."
    if versions := sorted({each["version"] for each in alike}):
        yield f"The published rows come from sb3-explore {' and '.join(versions)}, with their own seeds and evaluation."
    if others := {each["config"]["env"] for each in found} - {each["config"]["env"] for each in alike}:
        yield f"Published results are left out on {len(others)} task(s), where they had another budget, target or task."
