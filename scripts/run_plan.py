"""Run what a study's plan lacks: python scripts/run_plan.py STUDY [NAME ...]

Each experiment goes through ``compare`` into runs/, where it can resume, and is then packed into the study's results.
To repeat one, delete it in both places. results/plans.py says what a plan holds.
"""

import argparse
from fnmatch import fnmatchcase

from results.plans import Comparison, comparisons
from results.runs import ROOT

from sb3_explore.experiments import compare
from sb3_explore.experiments.comparing.packing import SETTINGS, PackedRun, pack
from sb3_explore.experiments.runs.folder import RunFolder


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", help="a folder's name in studies/")
    parser.add_argument("names", nargs="*", default=["*"], help="of the plan's tables, with * as a wildcard")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    for comparison in comparisons(args.study):
        if any(fnmatchcase(comparison.name, pattern) for pattern in args.names):
            run(comparison, args.workers)


if __name__ == "__main__":
    main()
