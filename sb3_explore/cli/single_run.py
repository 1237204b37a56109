"""The commands about one run: ``train`` and ``evaluate``."""

import argparse
import itertools
import shlex
import sys
from pathlib import Path
from typing import Any

from sb3_explore.cli.options import (
    MONITORING,
    add_monitoring_arguments,
    add_run_arguments,
    add_settings_arguments,
    settings_layers,
    whole_number,
)
from sb3_explore.errors import UsageError
from sb3_explore.experiments.output import format_number, say


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings_arguments(parser)
    add_monitoring_arguments(parser)
    parser.add_argument("--seed", type=whole_number, metavar="N", help="the same seed gives the same run (default: 0)")
    parser.add_argument("--stop-when-solved", action="store_true", default=None, help="stop at the target")
    parser.add_argument("--figure", metavar="NAME", help="save the figures as NAME-return.png and NAME-bonus.png")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run folder (default: a new one under runs/)")
    parser.add_argument("--init", metavar="RUN", help="start from the last agent and the bonus of this run folder")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --out")


def run_train(args: argparse.Namespace) -> None:
    """Train an agent, and write its run folder. With no flags: DQN with RND on MountainCar, until it is solved."""
    layers = settings_layers(args, "seed", "stop_when_solved", "figure", "init", *MONITORING)
    if args.resume and args.out is None:
        raise UsageError("--resume needs --out, to say which run goes on.")
    from sb3_explore.experiments import Settings, train
    from sb3_explore.experiments.runs.agents import inherited_settings
    from sb3_explore.experiments.runs.folder import RunFolder
    from sb3_explore.experiments.settings import resolve_stored
    from sb3_explore.experiments.settings.tables import is_none, merge

    if args.resume:
        if any(layer.keys() & {"episodes", "timesteps"} for layer in layers):
            layers.insert(0, {"stop_when_solved": False})
        layers = [resolve_stored(args.out, RunFolder(args.out).read_config(), *layers).to_table()]
    elif not is_none((given := merge(*layers)).get("init")):
        layers.insert(0, inherited_settings(given))
    elif given.keys() <= {"seed", "figure"}:
        layers.append({"stop_when_solved": True})
    settings = Settings.resolve(*layers)
    out = args.out or new_folder(f"{settings.name}-seed{settings.seed}")
    if not args.resume and not {"algorithm", "exploration"} <= merge(*layers).keys():
        choice = f"{settings.algorithm} with {settings.exploration}, on {settings.n_envs} environment(s)"
        choice += f", because {settings.reason}" if settings.reason else ""
        say(f"Chose {choice}. All the settings will be in {RunFolder(out).config}.", sys.stdout)
    try:
        summary = train(settings, out, args.resume, progress_bar=True)
    except KeyboardInterrupt:
        if RunFolder(out).checkpoint.exists():
            say(f"Interrupted. To go on: sb3-explore train --resume --out {shlex.quote(str(out))}", sys.stdout)
        raise
    say(
        f"{settings.algorithm} with {settings.exploration} on {settings.env}: {_outcome(settings, summary)}", sys.stdout
    )
    if episodes := summary["explorer_episodes"]:
        share = f"{summary['explorer_share']:.0%} of the steps"
        say(f"The explorer played {episodes:,} of the {summary['episodes']:,} episodes, and {share}.", sys.stdout)
    say(_best_agent(settings, summary), sys.stdout)
    files = sorted(file.name for file in out.iterdir() if not file.name.startswith("."))
    say(f"Files in {out}: {', '.join(files)}", sys.stdout)
    if (report := RunFolder(out).report).exists():
        say(f"\n{report.read_text('utf-8').rstrip()}", sys.stdout)


def new_folder(stem: str) -> Path:
    paths = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _best_agent(settings: Any, summary: dict[str, Any]) -> str:
    verdict = summary["best_agent"]
    played = {candidate["timesteps"]: candidate for candidate in verdict["candidates"]}
    if len(played) < 2:
        return "best_model.zip is the last agent. No other was judged against it."
    key = "mean_return" if settings.target_length is None else "mean_length"
    key = key if settings.target_success is None else "success_rate"
    measure = key.replace("_", " ")
    kept, last = (
        f"{format_number(played[step].get(key, 0))} in {played[step]['episodes']} episodes"
        for step in (verdict["timesteps"], summary["timesteps"])
    )
    how = f"{len(played)} agents played the same seeds, for {verdict['judging_steps']:,} more steps"
    if verdict["timesteps"] == summary["timesteps"]:
        return f"best_model.zip is the last agent, with a {measure} of {last}. {how}, and none was clearly better."
    which = f"the agent of step {verdict['timesteps']:,}"
    return f"best_model.zip is {which}, with a {measure} of {kept} against the last agent's {last}. {how}."


def _outcome(settings: Any, summary: dict[str, Any]) -> str:
    spent = f"{summary['episodes']:,} episodes, {summary['timesteps']:,} steps"
    if summary["success_rate"] is not None:
        spent += f", success rate {summary['success_rate']:.0%}"
    solved_at = summary["solved_at_episode"]
    if summary["best_running_average"] is None:
        if solved_at is not None:  # by a shorter window, or by a share of the episodes
            return f"solved at episode {solved_at:,} ({spent})."
        return f"{spent}. A running average takes 100 of the agent's episodes."
    best = f"best running average {format_number(summary['best_running_average'])}"
    if settings.target_length is not None:
        best = f"best mean length {summary['best_running_length']:.1f}"
    if solved_at is not None:
        return f"solved at episode {solved_at:,} ({spent}, {best})."
    if settings.target_success is not None:
        return f"not solved ({spent}, target {100 * settings.target_success:.12g}%)."
    target = settings.target_return if settings.target_length is None else settings.target_length
    return f"{spent}, {best}." if target is None else f"not solved ({spent}, {best}, target {target:.12g})."


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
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


def run_evaluate(args: argparse.Namespace) -> None:
    """Play a run's best agent, and print the environment's own return."""
    from sb3_explore.experiments.runs.evaluation import evaluate_run

    returns, lengths, successes, file, acting = evaluate_run(
        args.folder, args.episodes, args.seed, args.deterministic, args.last, args.video, args.env
    )
    success = "" if successes is None else f", success rate {successes.mean():.0%}"
    print(
        f"Mean return {format_number(returns.mean())} ± {format_number(returns.std())} (standard deviation) "
        f"over {len(returns)} episodes, mean length {lengths.mean():.1f}{success}. The agent in {file.name} {acting}."
    )
    if args.video is not None:
        print(f"Video: {args.video}")
