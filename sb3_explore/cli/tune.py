"""Tune settings with Optuna, and write the winner to best.toml. The same command resumes a study."""

import argparse
import shlex
import sys
from pathlib import Path

from sb3_explore.cli.options import add_settings_arguments, settings_layers, whole_number
from sb3_explore.errors import UsageError, unknown, without_passwords
from sb3_explore.experiments.output import say

_TABLES = ["tune", "search"]
_OF_THE_OBJECTIVE = ("seeds", "default_search")
_OF_THE_STUDY = ("trials", "workers", "study_name", "finalists", "finalist_seeds", "grace_period")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(args: argparse.Namespace) -> None:
    from sb3_explore.experiments.settings.tables import merge, without

    layers = settings_layers(args, "seed")
    tables = merge(*({key: layer.pop(key) for key in _TABLES if key in layer} for layer in layers))
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise UsageError(f"{key} must be a table, not {table!r}.")
    known = (*_OF_THE_OBJECTIVE, *_OF_THE_STUDY)
    # A study.toml also records which names its first command gave.
    options = without(tables.get("tune", {}), ["named"])
    options |= {key: vars(args)[key] for key in known if vars(args).get(key) is not None}
    for key in options.keys() - set(known):
        raise unknown("setting under tune", key, known)

    from sb3_explore.experiments.settings.stored import names_in
    from sb3_explore.tuning import Objective, tune
    from sb3_explore.tuning.study import FILES, default_folder, read_study

    out = args.out or default_folder(layers)
    if stored := read_study(out):
        say(f"The study in {out} goes on, with its stored settings wherever you name none.", sys.stderr)
        # The objective takes the rest from the storage.
        layers.insert(0, names_in(stored) | {"seed": stored.get("seed", 0)})
        options = without(stored["tune"], ["named", *_OF_THE_OBJECTIVE]) | options
    own = {key: options.pop(key) for key in _OF_THE_OBJECTIVE if key in options}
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
