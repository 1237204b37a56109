"""Showing how far a run, or a set of runs, has come."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from sb3_explore.experiments.output import format_number
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.experiments.settings import Settings

_SECONDS_BETWEEN_REPORTS = 0.5
# The first steps are quick, since nothing is learned yet.
_SECONDS_OF_WARM_UP = 2
_SECONDS_TO_MEASURE = 3
_RUNS_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


class Progress(BaseCallback):
    """Shows one run's bar with the agent's running average, and passes on the share of the budget that is spent."""

    def __init__(
        self, settings: Settings, board: Scoreboard, has_bar: bool, report: Callable[[float], None] | None
    ) -> None:
        super().__init__()
        self._settings, self._board, self._has_bar, self._report = settings, board, has_bar, report
        self._bar: Any = None
        self._due = 0.0
        #: When the pace began to be measured, and what was spent then.
        self._measured_from: tuple[float, int] | None = None
        self._has_told_time = False

    def _spent(self) -> int:
        return min(len(self._board) if self._settings.episodes else self.num_timesteps, self._settings.budget)

    def _on_training_start(self) -> None:
        if self._has_bar:
            unit = " episodes" if self._settings.episodes else " steps"
            self._bar = tqdm(total=self._settings.budget, initial=self._spent(), unit=unit, miniters=0)

    def _on_step(self) -> bool:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_BETWEEN_REPORTS
            if self._bar is not None:
                self._show()
                self._tell_time()
            if self._report is not None:
                self._report(self._spent() / self._settings.budget)
        return True

    def _show(self) -> None:
        agent = self._board.agent
        if (mean_return := agent.mean_return) is not None:
            length = "" if self._board.target_length is None else f", length {agent.mean_length:.1f}"
            success = "" if (rate := self._board.success_rate) is None else f", success {rate:.0%}"
            self._bar.set_postfix_str(f"running average {format_number(mean_return)}{length}{success}", refresh=False)
        self._bar.update(self._spent() - self._bar.n)

    def _tell_time(self) -> None:
        """Say once how long the run will take. Episodes change their length, so of those it cannot be known."""
        elapsed, spent = self._bar.format_dict["elapsed"], self._spent()
        if self._has_told_time or self._settings.episodes or elapsed < _SECONDS_OF_WARM_UP:
            return
        start, spent_before = self._measured_from = self._measured_from or (elapsed, spent)
        if elapsed - start >= _SECONDS_TO_MEASURE and spent > spent_before:
            seconds = elapsed + (self._settings.budget - spent) * (elapsed - start) / (spent - spent_before)
            duration = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
            self._bar.write(f"At this pace, the whole budget takes about {duration}.", file=sys.stderr)
            self._has_told_time = True

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):  # the terminal or the pipe is gone
                self._show()
                self._bar.close()


class RunsBar:
    """One bar for many runs, each known by its folder. Those under way count by the share that they have spent."""

    def __init__(self, total: int, ended: int, is_shown: bool) -> None:
        self._total, self._ended, self._failed = total, ended, 0
        self._shares: dict[Path, float] = {}
        self._bar = tqdm(
            desc=self._text(),
            total=total,
            initial=ended,
            bar_format=_RUNS_FORMAT,
            mininterval=_SECONDS_BETWEEN_REPORTS,
            miniters=0,
            smoothing=0,
            disable=not is_shown,
        )

    def _text(self) -> str:
        return f"{self._ended} of {self._total} runs" + (f", {self._failed} failed" if self._failed else "")

    def advance(self, run: Path, share: float) -> None:
        self._shares[run] = share
        self._show()

    def finish(self, run: Path, has_failed: bool) -> None:
        self._shares.pop(run, None)
        self._ended, self._failed = self._ended + 1, self._failed + has_failed
        self._show()

    def _show(self) -> None:
        self._bar.set_description_str(self._text(), refresh=False)
        with suppress(OSError):  # the terminal or the pipe is gone
            self._bar.n = self._ended + sum(self._shares.values())
            self._bar.update(0)

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()
