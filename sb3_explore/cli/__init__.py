"""The ``sb3-explore`` command.

Each subcommand is a function that adds its arguments, and one that runs it. That one's docstring is the command's help,
and it may return an exit status. It imports torch and matplotlib late, so that ``--help`` answers at once.
"""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from sb3_explore import __version__
from sb3_explore.cli import exporting, many_runs, single_run, tabular_regret
from sb3_explore.errors import UsageError, without_passwords
from sb3_explore.experiments.output import say

COMMANDS = {
    "train": (single_run.add_train_arguments, single_run.run_train),
    "compare": (many_runs.add_compare_arguments, many_runs.run_compare),
    "evaluate": (single_run.add_evaluate_arguments, single_run.run_evaluate),
    "export": (exporting.add_export_arguments, exporting.run_export),
    "plot": (many_runs.add_plot_arguments, many_runs.run_plot),
    "tune": (many_runs.add_tune_arguments, many_runs.run_tune),
    "regret": (tabular_regret.add_regret_arguments, tabular_regret.run_regret),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Before Python 3.14, argparse takes -1e2 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {without_passwords(message)}\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sb3-explore", description="Exploration bonuses for Stable-Baselines3.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (add_arguments, run) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        add_arguments(subparser)
        subparser.set_defaults(run=run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    args = make_parser().parse_args(argv)
    sys.path.append(str(Path.cwd()))  # for the user's own environments, wrappers and bonuses
    try:
        return args.run(args) or 0
    except (UsageError, FloatingPointError, OSError, MemoryError) as error:
        say(f"sb3-explore {args.command}: error: {without_passwords(str(error) or repr(error))}", sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as stop:
        cause = signal.Signals(getattr(stop, "signal_number", signal.SIGINT))
        say(f"sb3-explore {args.command}: stopped by {cause.name}", sys.stderr)
        return 128 + cause
