"""Run what a study's plan lacks: python scripts/run_plan.py STUDY [NAME ...]

Each experiment goes through ``compare`` into runs/, where it can resume, and is then packed into the study's results.
To repeat one, delete it in both places. results/plans.py says what a plan holds.

With --rerun N, it runs the first N stored seeds again and prints them beside the stored ones. It stores nothing.
"""

import argparse
import tempfile
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

import numpy as np
from results.cells import spent, table
from results.plans import Comparison, comparisons
from results.runs import ROOT

from sb3_explore.experiments import compare
from sb3_explore.experiments.comparing.packing import SETTINGS, PackedRun, pack, unpack
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Episode

FIGURES = {
    "solved at": spent,
    "last running average": lambda run: f"{run.board.agent.mean_return:.4g}" if run.board.agent else "-",
    "best agent": lambda run: f"{run.figures['evaluated_return']:.4g}" if "evaluated_return" in run.figures else "-",
}


def timed(folder: RunFolder) -> PackedRun:
    """Add the wall time from the run's first file to its last. For a resumed run, that is since it resumed."""
    packed = PackedRun.of(folder)
    packed.figures["seconds"] = round(folder.summary.stat().st_mtime - folder.config.stat().st_mtime, 1)
    return packed


def run(comparison: Comparison, workers: int) -> None:
    options = {"seeds": comparison.table["seeds"], "evaluate": comparison.table.get("evaluate", 0), "workers": workers}
    for experiment in comparison.experiments():
        if not (experiment.path / SETTINGS).exists():
            out = ROOT / "runs" / comparison.study / comparison.name / experiment.path.name
            found = compare(experiment.settings.to_table(), out=out, **options)
            print(comparison.name, found, *(run.error for run in found.failed), flush=True)
            if not found.failed:
                pack([timed(RunFolder(out / run.folder)) for run in found.runs], experiment.path)


def rerun(comparison: Comparison, seeds: int, workers: int) -> str:
    """Return a table of stored runs beside the same seeds on today's code."""
    rows = []
    for experiment in comparison.experiments():
        stored = unpack(experiment.path)[:seeds]
        options = {"seeds": len(stored), "evaluate": comparison.table.get("evaluate", 0), "workers": workers}
        with tempfile.TemporaryDirectory() as out:
            found = compare(experiment.settings.to_table(), out=out, **options)
            for then, run in zip(stored, found.runs, strict=True):
                cells = [run.error] if run.error else side_by_side(then, PackedRun.of(RunFolder(Path(out, run.folder))))
                rows.append([experiment.path.name, str(run.seed), *cells])
    return table([comparison.name, "seed", *(f"{name}, stored → now" for name in FIGURES), "episodes alike"], rows)


def is_alike(then: Episode, now: Episode) -> bool:
    numbers = ((episode.total_reward, episode.timesteps) for episode in (then, now))
    return then.player == now.player and np.allclose(*numbers, rtol=1e-6)


def side_by_side(then: PackedRun, now: PackedRun) -> list[str]:
    """Return each figure of both runs, and for how many episodes they were the same run."""
    first, second = then.board.episodes, now.board.episodes
    alike = len(list(takewhile(lambda pair: is_alike(*pair), zip(first, second, strict=False))))
    return [*(f"{spell(then)} → {spell(now)}" for spell in FIGURES.values()), f"{alike} of {len(first)}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a folder's name in studies/")
    parser.add_argument("names", nargs="*", default=["*"], help="of the plan's tables, with * as a wildcard")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rerun", type=int, metavar="N", help="show N stored seeds beside the same seeds today")
    args = parser.parse_args()
    for comparison in comparisons(args.study):
        if not any(fnmatchcase(comparison.name, pattern) for pattern in args.names):
            continue
        if args.rerun:
            print(rerun(comparison, args.rerun, args.workers), flush=True)
        else:
            run(comparison, args.workers)


if __name__ == "__main__":
    main()
