"""The options that several commands share."""

import argparse
import math
from typing import Any

from sb3_explore.errors import check_integer
from sb3_explore.experiments.algorithms import ALGORITHMS

#: The settings that :func:`add_monitoring_arguments` gives flags.
MONITORING = ("eval_freq", "eval_episodes", "tensorboard_log", "callbacks")


def whole_number(text: str) -> int:
    """Read a count such as 100, 1_000 or 1e6."""
    try:
        return int(text)
    except ValueError:
        return check_integer("A count", float(text), -math.inf)


def add_settings_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """:param several: take lists of algorithms, bonuses and tasks"""
    lists: dict[str, Any] = {"nargs": "+", "action": "extend"} if several else {}
    usual = "none and the preset's" if several else "the preset's"
    parser.add_argument("--algorithm", help=f"{', '.join(ALGORITHMS)} (default: by the task and the budget)", **lists)
    parser.add_argument(
        "--exploration", help=f"none, tabular, rnd, another bonus's name, or an import path (default: {usual})", **lists
    )
    parser.add_argument(
        "--env",
        metavar="TASK",
        help="a Gymnasium [MODULE:]ID, or a class or factory as MODULE:NAME or FILE.py:NAME (default: MountainCar-v0)",
        **lists,
    )
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--episodes", type=whole_number, metavar="N", help="train for exactly N episodes")
    budget.add_argument("--timesteps", type=whole_number, metavar="N", help="train for N steps, and finish the rollout")
    parser.add_argument(
        "--target-return", type=float, metavar="R", help="solved when the mean of 100 episodes reaches R"
    )
    parser.add_argument(
        "--target-success", type=float, metavar="P", help="solved when the share P of 100 episodes succeeds"
    )
    parser.add_argument("--config", metavar="FILE", help="a TOML settings file; it overrides the preset")
    parser.add_argument(
        "--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="a setting; it overrides the file"
    )


def add_monitoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--eval-freq", type=whole_number, metavar="N", help="evaluate the agent after every N steps")
    parser.add_argument("--eval-episodes", type=whole_number, metavar="N", help="for N episodes (default: 10)")
    parser.add_argument("--tensorboard-log", metavar="DIR", help="write TensorBoard's logs there")
    parser.add_argument(
        "--callbacks", "--callback", action="extend", nargs="+", metavar="PATH", help="import paths of SB3 callbacks"
    )


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="a run folder")
    parser.add_argument("--env", metavar="TASK", help="the task, if it has moved or is another (default: the run's)")


def settings_layers(args: argparse.Namespace, *more_flags: str) -> list[dict[str, Any]]:
    """Return the file, each ``--set`` and the flags, in the order in which they override each other."""
    from sb3_explore.experiments.settings.tables import fold_keys, parse_assignment, read_table

    names = ("algorithm", "exploration", "env", "episodes", "timesteps", "target_return", "target_success", *more_flags)
    flags = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    assignments = [fold_keys(parse_assignment(text)) for text in args.set]
    return [{} if args.config is None else read_table(args.config), *assignments, flags]
