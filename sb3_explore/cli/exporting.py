"""The command ``export``."""

import argparse
from pathlib import Path
from typing import Any

from sb3_explore.cli.options import add_run_arguments


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="ends in .onnx, .pt2 (torch.export) or .zip (stock SB3)"
    )
    parser.add_argument("--last", action="store_true", help="export the last agent, not the best")


def run_export(args: argparse.Namespace) -> None:
    """Write a run's best agent as a file that plays without sb3-explore."""
    from sb3_explore.experiments.exporting.writing import export_run

    source, settings, inputs, algorithm = export_run(args.folder, args.out, args.last, args.env)
    arrays = inputs.observations if isinstance(inputs.observations, dict) else {"observations": inputs.observations}
    rows = len(next(iter(arrays.values())))
    print(f"Wrote {args.out}. It acts as the agent in {source.name} does when greedy, on {rows} observations.")
    if args.out.suffix.lower() == ".zip":
        masks = "" if inputs.action_masks is None else " Pass action_masks to the model's policy.predict."
        print(f"Load it with {algorithm.__module__.partition('.')[0]}.{algorithm.__name__}.load.{masks}")
    else:
        given = [*arrays.items(), *((name, x) for name, x in inputs._asdict().items() if name != "observations")]
        print(f"Inputs: {', '.join(_describe(name, x) for name, x in given if x is not None)}.")
    stack = [f"frame_stack={settings.frame_stack}"] if settings.frame_stack > 1 else []
    if outside := [*map(_name, settings.wrappers), *stack, *map(_name, settings.vec_wrappers)]:
        print(f"The file does not hold these, so wrap the task as the run did: {', '.join(outside)}.")


def _describe(name: str, array: Any) -> str:
    return f"{name} {array.dtype} [{', '.join(['batch', *map(str, array.shape[1:])])}]"


def _name(wrapper: Any) -> str:
    return str(wrapper["class"] if isinstance(wrapper, dict) else wrapper)
