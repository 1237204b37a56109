"""Episodes, their running average, the score, and every rule for when a run counts as solved."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from sb3_explore.errors import check_integer, check_number
from sb3_explore.experiments.settings.tables import NONE

#: The running average is over this many episodes, and only full windows count.
WINDOW = 100


def mean_so_far(values: Sequence[float], window: int = WINDOW) -> np.ndarray:
    """Return the running average at each episode, with shorter windows at the start so that short runs show too."""
    sums, ends = np.cumsum([0.0, *values]), np.arange(1, len(values) + 1)
    return (sums[ends] - sums[np.maximum(ends - window, 0)]) / np.minimum(ends, window)


def running_average(values: Sequence[float]) -> np.ndarray:
    """Return the mean of each full window: entry i is for episode i + WINDOW, counting from 1."""
    return mean_so_far(values)[WINDOW - 1 :]


def mountain_car_score(best_running_average: float | None, episodes: int, budget: int) -> float:
    """Return min((best + 200)/90, 1) × min(budget/episodes, 1), or 0 before the first full window."""
    if best_running_average is None:
        return 0.0
    return min(max((best_running_average + 200) / 90, 0.0), 1.0) * min(budget / episodes, 1.0)


@dataclass
class Scoreboard:
    """The finished episodes of a run. It is solved once the mean return, or mean length, reaches its target.

    :param target_window: how many episodes that mean is over
    :param target_share: in place of a mean, it is solved once more than this share of all episodes reach the target
    """

    target_return: float | None = None
    target_length: float | None = None
    target_window: int = WINDOW
    target_share: float | None = None
    returns: list[float] = field(default_factory=list, init=False)
    lengths: list[int] = field(default_factory=list, init=False)
    timesteps: list[int] = field(default_factory=list, init=False)
    best_return: float | None = field(default=None, init=False)
    best_length: float | None = field(default=None, init=False)
    solved_at: int | None = field(default=None, init=False)
    _episodes_at_target: int = field(default=0, init=False)

    def __len__(self) -> int:
        return len(self.returns)

    def add(self, episode_return: float, length: int, timesteps: int) -> None:
        self.returns.append(float(episode_return))
        self.lengths.append(int(length))
        self.timesteps.append(int(timesteps))
        if len(self) >= WINDOW:
            self.best_return = max(self.mean_return, -math.inf if self.best_return is None else self.best_return)
            self.best_length = min(self.mean_length, self.best_length or math.inf)
        if self.solved_at is None and self._is_solved():
            self.solved_at = len(self)

    def _is_solved(self) -> bool:
        if (target := self.target_score) is None:
            return False
        sign, values = (1, self.returns) if self.target_length is None else (-1, self.lengths)
        if self.target_share is not None:
            self._episodes_at_target += sign * values[-1] >= target
            return self._episodes_at_target > self.target_share * len(self)
        return len(self) >= self.target_window and sign * fmean(values[-self.target_window :]) >= target

    @property
    def mean_return(self) -> float:
        """Over the last window, or over all episodes while there are fewer."""
        return math.fsum(self.returns[-WINDOW:]) / min(len(self), WINDOW)

    @property
    def mean_length(self) -> float:
        return sum(self.lengths[-WINDOW:]) / min(len(self), WINDOW)

    def score(self, episode_return: float, length: int) -> float:
        """Return what an episode is judged by, the higher the better: its return, or minus its length."""
        return episode_return if self.target_length is None else -length

    @property
    def episode_scores(self) -> Sequence[float]:
        return list(map(self.score, self.returns, self.lengths))

    @property
    def best_score(self) -> float | None:
        """The best running average of :attr:`episode_scores`."""
        return self.best_return if self.target_length is None else self.best_length and -self.best_length

    @property
    def target_score(self) -> float | None:
        return self.target_return if self.target_length is None else -self.target_length


def make_board(settings: Mapping[str, Any]) -> Scoreboard:
    """Return an empty board that is judged by the target in a table of settings."""
    keys = [key for key in ("target_return", "target_length", "target_share") if settings.get(key, NONE) != NONE]
    targets = {key: check_number(key, settings[key]) for key in keys}
    return Scoreboard(**targets, target_window=check_integer("target_window", settings.get("target_window", WINDOW)))
