"""The commands about many runs: ``compare``, ``plot`` and ``tune``."""

import argparse
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sb3_explore.cli.options import (
    MONITORING,
    add_monitoring_arguments,
    add_settings_arguments,
    settings_layers,
    whole_number,
)
from sb3_explore.errors import UsageError, without_passwords
from sb3_explore.experiments.output import say

_TABLES = ["tune", "search"]
_OF_THE_COMPARISON = ("seeds", "workers", "evaluate", "published")
_OF_THE_STUDY = ("trials", "workers", "study_name", "finalists", "finalist_seeds", "grace_period")


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser, several=True)
    add_monitoring_arguments(parser)
    parser.add_argument(
        "--suite", metavar="NAME", help="first-try, public, minigrid or bsuite; --env picks among its tasks"
    )
    parser.add_argument(
        "--published", action=argparse.BooleanOptionalAction, help="show a suite's published results (default: yes)"
    )
    parser.add_argument(
        "--trials", type=whole_number, metavar="N", help="first tune each row on each task, with N trials each"
    )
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


def run_compare(args: argparse.Namespace) -> int:
    """Compare bonuses or variants over seeds, in tables and figures. The same command finishes what is missing."""
    layers = settings_layers(args, "suite", "seed", "stop_when_solved", *_OF_THE_COMPARISON, *MONITORING)
    # A settings file may hold these too.
    options = {key: layer.pop(key) for layer in layers for key in _OF_THE_COMPARISON if key in layer}
    from sb3_explore.experiments import compare
    from sb3_explore.experiments.comparing.jobs import ERROR
    from sb3_explore.experiments.comparing.report import FILES, RESULTS
    from sb3_explore.experiments.comparing.variants import with_files_beside

    layers[0] = with_files_beside(layers[0], Path(args.config or "").parent)
    run: Callable[..., Any] = compare
    if args.trials is not None or any("tune" in layer for layer in layers):
        from sb3_explore.tuning import tune_and_compare

        run = partial(tune_and_compare, trials=args.trials)
    if (args.out / RESULTS).exists():
        say(f"The comparison in {args.out} goes on, with its stored settings wherever you name none.", sys.stderr)
    try:
        comparison = run(*layers, out=args.out, scheduler=args.scheduler, progress_bar=True, **options)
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


def add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="run folders, or folders that hold them")
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="PATH", help="the picture, or its folder (default: comparison.png)"
    )


def run_plot(args: argparse.Namespace) -> None:
    """Compare runs in one figure, with panels for each task and a band over the seeds of each experiment."""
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


def add_tune_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    parser.add_argument(
        "--trials", type=whole_number, metavar="N", help="the study's total, complete or pruned (default: 50)"
    )
    parser.add_argument("--seeds", type=whole_number, metavar="N", help="how many each trial runs (default: 3)")
    parser.add_argument(
        "--finalists", type=whole_number, metavar="N", help="how many of the best are rerun (default: 3)"
    )
    parser.add_argument(
        "--finalist-seeds", type=whole_number, metavar="N", help="fresh seeds for each of them (default: 5)"
    )
    parser.add_argument("--workers", type=whole_number, metavar="N", help="processes on this machine (default: 1)")
    parser.add_argument("--storage", metavar="URL", help="a database that machines share (default: study.db in --out)")
    parser.add_argument("--study-name", metavar="NAME", help="(default: the algorithm, bonus and environment)")
    parser.add_argument("--seed", type=whole_number, metavar="N", help="of the sampler (default: 0)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the study's folder (default: runs/tune-NAME)")


def run_tune(args: argparse.Namespace) -> None:
    """Tune settings with Optuna, and write the winner to best.toml. The same command resumes a study."""
    from sb3_explore.experiments.settings.tables import merge, without

    layers = settings_layers(args, "seed")
    tables = merge(*({key: layer.pop(key) for key in _TABLES if key in layer} for layer in layers))
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise UsageError(f"{key} must be a table, not {table!r}.")
    if any(layer.keys() & {"variants", "suite"} for layer in layers):
        raise UsageError("tune runs one study. For one of each variant on each task, use compare with --trials.")

    from sb3_explore.experiments.settings import names_in
    from sb3_explore.tuning import Objective, tune
    from sb3_explore.tuning.study import FILES, OF_THE_OBJECTIVE, default_folder, read_study, tune_table

    known = (*OF_THE_OBJECTIVE, *_OF_THE_STUDY)
    options = tune_table(tables.get("tune", {}), known)
    options |= {key: vars(args)[key] for key in known if vars(args).get(key) is not None}
    out = args.out or default_folder(layers)
    if stored := read_study(out):
        say(f"The study in {out} goes on, with its stored settings wherever you name none.", sys.stderr)
        # The objective takes the rest from the storage.
        layers.insert(0, names_in(stored) | {"seed": stored.get("seed", 0)})
        options = without(stored["tune"], ["named", *OF_THE_OBJECTIVE]) | options
    own = {key: options.pop(key) for key in OF_THE_OBJECTIVE if key in options}
    objective = Objective(*layers, search=tables.get("search"), **own)
    try:
        winner = tune(objective, out, storage=args.storage, verbose=True, **options)
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.", sys.stdout)
        raise
    say(
        f"{winner}\n"
        f"Files in {out}: {', '.join(name for name in FILES if (out / name).exists())}\n"
        f"To use it: sb3-explore train --config {shlex.quote(str(out / 'best.toml'))}\n"
        f"To browse it: optuna-dashboard {shlex.quote(without_passwords(args.storage or f'sqlite:///{out}/study.db'))}",
        sys.stdout,
    )
