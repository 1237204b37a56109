"""Compare bonuses over several seeds, in a table and a figure. The same command finishes what is missing."""

import argparse
import sys
from pathlib import Path

from sb3_explore.cli.options import add_settings_arguments, settings_layers, whole_number
from sb3_explore.experiments.output import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser, several=True)
    parser.add_argument("--seeds", type=whole_number, metavar="N", help="how many for each bonus (default: 5)")
    parser.add_argument("--seed", type=whole_number, metavar="N", help="the first of them (default: 0)")
    parser.add_argument("--stop-when-solved", action="store_true", default=None, help="stop each run at the target")
    parser.add_argument(
        "--evaluate", type=whole_number, metavar="N", help="fresh episodes that each best agent plays (default: 20)"
    )
    parser.add_argument("--workers", type=whole_number, metavar="N", help="processes on this machine (default: 1)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="of a dask.distributed cluster, to run there instead")
    parser.add_argument(
        "--out", type=Path, default=Path("runs", "compare"), metavar="DIR", help="its folder (default: runs/compare)"
    )


def run(args: argparse.Namespace) -> int:
    layers = settings_layers(args, "seed", "stop_when_solved", "seeds", "workers", "evaluate")
    # A settings file may hold these too.
    options = {key: layer.pop(key) for layer in layers for key in ("seeds", "workers", "evaluate") if key in layer}
    from sb3_explore.experiments.comparing.jobs import ERROR
    from sb3_explore.experiments.comparing.runner import FILES, compare

    if (args.out / FILES[0]).exists():
        say(f"The comparison in {args.out} goes on, with its stored settings wherever you name none.", sys.stderr)
    try:
        comparison = compare(*layers, out=args.out, scheduler=args.scheduler, progress_bar=True, **options)
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.", sys.stdout)
        raise
    files = ", ".join(name for name in FILES if (args.out / name).exists())
    say(f"{comparison}\n\nFiles in {args.out}: {files}, and a folder for each run.", sys.stdout)
    for failed in comparison.failed:
        say(f"{args.out / failed.folder} failed. {failed.error}", sys.stderr)
    if comparison.failed:
        say(f"Each failed run's folder holds {ERROR}. The same command tries those runs again.", sys.stderr)
    return 1 if comparison.failed else 0
