"""Play a run's best agent, and print the environment's own return."""

import argparse

from sb3_explore.cli.options import whole_number
from sb3_explore.experiments.output import format_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run folder")
    parser.add_argument(
        "--episodes", type=whole_number, default=100, metavar="N", help="how many to play (default: 100)"
    )
    parser.add_argument("--seed", type=whole_number, default=0, metavar="N", help="of the episodes (default: 0)")
    parser.add_argument("--last", action="store_true", help="play the last agent, not the best")
    parser.add_argument("--video", metavar="FILE.gif", help="also show one episode in this file")
    acting = parser.add_mutually_exclusive_group()
    acting.add_argument(
        "--greedy",
        "--deterministic",
        dest="deterministic",
        action="store_const",
        const=True,
        help="take the likeliest action (default for DQN, QR-DQN, TD3 and DDPG)",
    )
    acting.add_argument(
        "--stochastic",
        dest="deterministic",
        action="store_const",
        const=False,
        help="sample actions (default for the others)",
    )


def run(args: argparse.Namespace) -> None:
    from sb3_explore.experiments.runs.evaluation import evaluate_run

    returns, lengths, file, acting = evaluate_run(
        args.folder, args.episodes, args.seed, args.deterministic, args.last, args.video
    )
    print(
        f"Mean return {format_number(returns.mean())} ± {format_number(returns.std())} (standard deviation) "
        f"over {len(returns)} episodes, mean length {lengths.mean():.1f}. The agent in {file.name} {acting}."
    )
    if args.video is not None:
        print(f"Video: {args.video}")
