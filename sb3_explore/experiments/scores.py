"""Episodes, their running average, the score, and every rule for when a run counts as solved."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from sb3_explore.errors import check_number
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
    """The finished episodes of a run. It is solved once the mean return, or mean length, reaches its target."""

    target_return: float | None = None
    target_length: float | None = None
    returns: list[float] = field(default_factory=list, init=False)
    lengths: list[int] = field(default_factory=list, init=False)
    timesteps: list[int] = field(default_factory=list, init=False)
    best_return: float | None = field(default=None, init=False)
    best_length: float | None = field(default=None, init=False)
    solved_at: int | None = field(default=None, init=False)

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
        best = self.best_score
        return best is not None and self.target_score is not None and best >= self.target_score

    @property
    def mean_return(self) -> float:
        """Over the last window, or over all episodes while there are fewer."""
        return math.fsum(self.returns[-WINDOW:]) / min(len(self), WINDOW)

    @property
    def mean_length(self) -> float:
        return sum(self.lengths[-WINDOW:]) / min(len(self), WINDOW)

    @property
    def episode_scores(self) -> Sequence[float]:
        """What each episode is judged by, the higher the better: its return, or minus its length."""
        return self.returns if self.target_length is None else [-length for length in self.lengths]

    @property
    def best_score(self) -> float | None:
        """The best running average of :attr:`episode_scores`."""
        return self.best_return if self.target_length is None else self.best_length and -self.best_length

    @property
    def target_score(self) -> float | None:
        return self.target_return if self.target_length is None else -self.target_length


@dataclass
class ShortWindow(Scoreboard):
    """Solved once the mean return of the last ``window`` episodes reaches ``least_mean``."""

    window: int = 20
    least_mean: float = 0.0

    def _is_solved(self) -> bool:
        return len(self) >= self.window and fmean(self.returns[-self.window :]) >= self.least_mean


@dataclass
class TreasureShare(Scoreboard):
    """Solved once more than ``share`` of all episodes so far have had a positive return, as in bsuite's DeepSea."""

    share: float = 0.1
    _found: int = field(default=0, init=False)

    def add(self, episode_return: float, length: int, timesteps: int) -> None:
        self._found += episode_return > 0
        super().add(episode_return, length, timesteps)

    def _is_solved(self) -> bool:
        return self._found > self.share * len(self)


def make_board(settings: Mapping[str, Any], goal: Mapping[str, Any] | None = None) -> Scoreboard:
    """Return an empty board that is judged by the target in a table of settings.

    :param goal: the keywords of :class:`ShortWindow` or :class:`TreasureShare`, to be judged by that instead
    """
    if goal:
        return (TreasureShare if "share" in goal else ShortWindow)(**goal)
    keys = [key for key in ("target_return", "target_length") if settings.get(key, NONE) != NONE]
    return Scoreboard(**{key: check_number(key, settings[key]) for key in keys})
