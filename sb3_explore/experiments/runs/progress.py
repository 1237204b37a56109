"""Showing how far a run, or a set of runs, has come."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from sb3_explore.experiments.output import format_number
from sb3_explore.experiments.runs.learning import share_spent
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.experiments.settings import Settings

_SECONDS_BETWEEN_REPORTS = 0.5
_RUNS_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


class ProgressBar(BaseCallback):
    """One run's bar, with the running average."""

    def __init__(self, settings: Settings, board: Scoreboard) -> None:
        super().__init__()
        self._settings, self._board = settings, board
        self._bar: Any = None
        self._due = 0.0

    def _done(self) -> int:
        return len(self._board) if self._settings.episodes else self.num_timesteps

    def _on_training_start(self) -> None:
        settings = self._settings
        unit = " episodes" if settings.episodes else " steps"
        self._bar = tqdm(total=settings.budget, initial=self._done(), unit=unit, miniters=0)

    def _on_step(self) -> bool:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_BETWEEN_REPORTS
            self._show()
        return True

    def _show(self) -> None:
        if len(board := self._board):
            length = "" if board.target_length is None else f", length {board.mean_length:.1f}"
            self._bar.set_postfix_str(f"running average {format_number(board.mean_return)}{length}", refresh=False)
        self._bar.update(min(self._done(), self._bar.total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._show()
            self._bar.close()


class ProgressReports(BaseCallback):
    """Passes on the share of the budget that is spent."""

    def __init__(self, settings: Settings, board: Scoreboard, report: Callable[[float], None]) -> None:
        super().__init__()
        self._settings, self._board, self._report = settings, board, report
        self._due = 0.0

    def _on_step(self) -> bool:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_BETWEEN_REPORTS
            self._report(min(share_spent(self._settings, self._board, self.num_timesteps), 1))
        return True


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
