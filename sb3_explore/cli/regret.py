"""Compare tabular agents by their exact cumulative regret."""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_integer

CSV, FIGURE = "regret.csv", "regret.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--horizon", type=int, metavar="H", help="steps in an episode (default: the task's time limit)")
    parser.add_argument(
        "--agents",
        nargs="+",
        default=["ucbvi", "posterior-sampling", "epsilon-greedy"],
        metavar="NAME[:KEY=VALUE,...]",
        help="ucbvi, posterior-sampling, epsilon-greedy (these three by default), lin-ucbvi or policy-ucb",
    )
    parser.add_argument("--episodes", type=int, default=1000, metavar="N", help="in each run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="runs of each agent (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the first seed (default: %(default)s)")
    parser.add_argument("--log-scale", action="store_true", help="draw regret on a logarithmic axis")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help=f"for {CSV} and {FIGURE} (default: a new runs/regret-N)"
    )


def run(args: argparse.Namespace) -> None:
    from sb3_explore.experiments.regret import compare, parse_agent, parse_keywords, write_csv

    first_seed = check_integer("--seed", args.seed, 0)
    seeds = range(first_seed, first_seed + check_integer("--seeds", args.seeds, high=1_000_000))
    episodes = check_integer("--episodes", args.episodes)
    agents = {text: parse_agent(text) for text in args.agents}
    env_kwargs = parse_keywords(args.env_kwargs)
    if "DeepSea" in args.env:
        env_kwargs.setdefault("observation", "index")
    if args.horizon is not None:
        env_kwargs["max_episode_steps"] = check_integer("--horizon", args.horizon)
    if args.out:
        _check_free(args.out)

    regrets = compare(lambda _: _make_env(args.env, env_kwargs), agents, episodes, seeds, progress_bar=True)

    width = max(map(len, ["agent", *regrets]))
    print(f"Regret after {episodes:,} episodes\n{'agent':<{width}} {'median':>11} {'best':>11} {'worst':>11}")
    for label, runs in regrets.items():
        print(f"{label:<{width}}", *(f"{total:>11,.1f}" for total in np.quantile(runs.sum(axis=1), [0.5, 0, 1])))

    from sb3_explore.experiments.regret_figure import save_regret_figure

    out = args.out or _new_folder()
    write_csv(out / CSV, regrets, seeds)
    title = f"{args.env}\nmedian and range of {len(seeds)} seed{'s' * (len(seeds) > 1)}"
    save_regret_figure(out / FIGURE, {title: regrets}, log=args.log_scale)
    print(f"Wrote {out / CSV} and {out / FIGURE}")


def _make_env(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env:
    try:
        return gym.make(env_id, **env_kwargs)
    except (gym.error.Error, ImportError, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot make {env_id!r}: {error}") from error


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
