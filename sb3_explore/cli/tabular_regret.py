"""The command ``regret``, for tabular agents."""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np

from sb3_explore.cli.options import whole_number
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.output import warning_on_failure

CSV, FIGURE = "regret.csv", "regret.png"


def add_regret_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env",
        default="sb3_explore/RiverSwim-v0",
        metavar="[MODULE:]ID",
        help="a task that exposes its model (default: %(default)s)",
    )
    parser.add_argument(
        "--env-kwargs",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="its keywords, such as size=20",
    )
    parser.add_argument(
        "--horizon", type=whole_number, metavar="H", help="steps in an episode (default: the task's time limit)"
    )
    parser.add_argument(
        "--agents",
        nargs="+",
        default=["ucbvi", "posterior-sampling", "epsilon-greedy"],
        metavar="NAME[:KEY=VALUE,...]",
        help="ucbvi, posterior-sampling, epsilon-greedy (these three by default), lin-ucbvi or policy-ucb",
    )
    parser.add_argument(
        "--episodes", type=whole_number, default=1000, metavar="N", help="in each run (default: %(default)s)"
    )
    parser.add_argument(
        "--seeds", type=whole_number, default=5, metavar="N", help="runs of each agent (default: %(default)s)"
    )
    parser.add_argument(
        "--seed", type=whole_number, default=0, metavar="N", help="the first seed (default: %(default)s)"
    )
    parser.add_argument("--log-scale", action="store_true", help="draw regret on a logarithmic axis")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"for {CSV} and {FIGURE} (default: a new runs/regret-N)"
    )


def run_regret(args: argparse.Namespace) -> None:
    """Compare tabular agents by their exact cumulative regret."""
    from sb3_explore.experiments.regret import compare, parse_agent, write_csv
    from sb3_explore.experiments.settings.making import make_bare_env

    first_seed = check_integer("--seed", args.seed, 0)
    seeds = range(first_seed, first_seed + check_integer("--seeds", args.seeds, high=1_000_000))
    episodes = check_integer("--episodes", args.episodes)
    agents = {text: parse_agent(text) for text in args.agents}
    env, env_kwargs = _task(args)
    if args.out:
        _check_free(args.out)

    regrets = compare(lambda _: make_bare_env(env, env_kwargs), agents, episodes, seeds, progress_bar=True)

    width = max(map(len, ["agent", *regrets]))
    print(f"Regret after {episodes:,} episodes\n{'agent':<{width}} {'median':>11} {'best':>11} {'worst':>11}")
    for label, runs in regrets.items():
        print(f"{label:<{width}}", *(f"{total:>11,.1f}" for total in np.quantile(runs.sum(axis=1), [0.5, 0, 1])))

    from sb3_explore.experiments.regret_figure import save_regret_figure

    out = args.out or _new_folder()
    write_csv(out / CSV, regrets, seeds)
    title = f"{env}\nmedian and range of {len(seeds)} seed{'s' * (len(seeds) > 1)}"
    with warning_on_failure(f"Saving {out / FIGURE}"):
        save_regret_figure(out / FIGURE, {title: regrets}, log=args.log_scale)
    print(f"Wrote {' and '.join(str(out / name) for name in (CSV, FIGURE) if (out / name).exists())}")


def _task(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Return the environment's id and keywords."""
    from sb3_explore.experiments.settings.naming import env_id
    from sb3_explore.experiments.settings.rules import check_table, env_parameters, under
    from sb3_explore.experiments.settings.tables import merge, parse_assignment

    env = env_id(args.env)
    given = merge({"observation": "index"} if "DeepSea" in env else {}, *map(parse_assignment, args.env_kwargs))
    if args.horizon is not None:
        given["max_episode_steps"] = check_integer("--horizon", args.horizon)
    return env, check_table(given, under("env_kwargs", env_parameters(env)), "env_kwargs.")


def _check_free(out: Path) -> None:
    nearest = next(folder for folder in [out, *out.absolute().parents] if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"Cannot write to {out}: {nearest} is not a writable folder.")
    for name in (CSV, FIGURE):
        if (out / name).exists():
            raise UsageError(f"{out / name} already exists. Choose another --out, or remove it.")


def _new_folder() -> Path:
    folders = (Path("runs") / f"regret-{number}" for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
