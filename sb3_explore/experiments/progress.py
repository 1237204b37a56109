"""A progress bar with the running average."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from tqdm import tqdm

from sb3_explore.experiments.scores import Scoreboard
from sb3_explore.experiments.settings import Settings


class ProgressBar(BaseCallback):
    def __init__(self, settings: Settings, board: Scoreboard) -> None:
        super().__init__()
        self._settings, self._board = settings, board
        self._bar: Any = None
        self._shown = -1

    def _done(self) -> int:
        return len(self._board) if self._settings.episodes else self.num_timesteps

    def _on_training_start(self) -> None:
        settings = self._settings
        unit = " episodes" if settings.episodes else " steps"
        self._bar = tqdm(total=settings.budget, initial=self._done(), unit=unit, mininterval=0.5)

    def _on_step(self) -> bool:
        board = self._board
        if len(board) > self._shown or self.n_calls % 256 == 0:
            self._shown = len(board)
            if len(board):
                length = "" if board.target_length is None else f", length {board.mean_length:.1f}"
                self._bar.set_postfix_str(f"running average {board.mean_return:.4g}{length}", refresh=False)
            self._bar.update(min(self._done(), self._bar.total) - self._bar.n)
        return True

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
