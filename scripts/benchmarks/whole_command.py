"""Where the CPU time of a whole ``sb3-explore train`` goes."""

import io
import multiprocessing
import tempfile
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

COMMANDS = ("train --help", "train", "train --algorithm PPO --stop-when-solved")


def measure(command: str) -> list[str]:
    from sb3_explore.cli import main

    spent: Counter[str] = Counter()

    def clock(owner: Any, method: str, heading: str) -> None:
        function = getattr(owner, method)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            result = function(*args, **kwargs)
            spent[heading] += time.process_time() - started  # type: ignore[assignment]
            return result

        setattr(owner, method, timed)

    if "--help" not in command:
        from sb3_explore.experiments import FigureCallback
        from sb3_explore.experiments.runs import training

        for method in ("_open", "_show", "save"):
            clock(FigureCallback, method, "drawing")
        clock(training, "save_checkpoint", "checkpoints")
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(quiet), redirect_stderr(quiet), suppress(SystemExit):
        main([*command.split(), "--out", out])
    total = time.process_time()
    return [f"`{command}`", f"{total:.1f}", *(f"{spent[part] / total:.1%}" for part in ("drawing", "checkpoints"))]


def table() -> list[list[str]]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return [["command", "CPU seconds, with imports", "drawing", "checkpoints"], *pool.imap(measure, COMMANDS)]
