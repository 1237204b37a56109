"""Play a run's agent with no exploration, and print the environment's own return."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run folder")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="how many to play (default: 100)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the starting states (default: 0)")
    parser.add_argument("--stochastic", action="store_true", help="sample actions, as in training")


def run(args: argparse.Namespace) -> None:
    from sb3_explore.experiments import evaluate

    returns, lengths = evaluate(args.folder, args.episodes, args.seed, deterministic=not args.stochastic)
    print(
        f"Mean return {returns.mean():.2f} ± {returns.std():.2f} (standard deviation) over {len(returns)} episodes, "
        f"mean length {lengths.mean():.1f}."
    )
