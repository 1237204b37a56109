"""Compare runs in one figure, with panels for each task and a band over the seeds of each experiment."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="run folders, or folders that hold them")
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="PATH", help="the picture, or its folder (default: comparison.png)"
    )


def run(args: argparse.Namespace) -> None:
    from sb3_explore.experiments.comparing.curves import plot_runs

    out = args.out / "comparison.png" if args.out.is_dir() or not args.out.suffix else args.out
    experiments = plot_runs(args.folders, out)
    has_one_task = len({each.task for each in experiments}) == 1
    for task, label, boards, *_ in experiments:
        name = label if has_one_task else f"{label} on {task}"
        solved = ", ".join(str(board.solved_at or "never") for board in boards)
        has_target = boards[0].target_score is not None
        print(f"{name}: solved at episode {solved}" if has_target else f"{name}: {len(boards)} run(s)")
    print(f"Figure: {out}")
