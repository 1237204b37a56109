"""Any observation as one row of numbers, the statistics of such rows, and compact forms for wide rows of flags."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_explore.features.moments import Moments
from sb3_explore.features.spaces import categories, finite_bounds, parts
from sb3_explore.formulas import multiples

# Independent draws differ by twice their variance, in the mean square. A state changes far less in a step.
_NOISY_CHANGE = 1.6
# A flag that is up for a single step looks independent too, but it seldom changes.
_NOISY_SHARE_OF_STEPS = 1 / 3
#: From this many inputs on, a network's first layer looks for zeros that it can skip.
MANY_INPUTS = 128
_MANY_ROWS = 64


def flat_floats(rows: Any) -> np.ndarray:
    rows = np.asarray(rows, np.float32)
    return rows if rows.ndim == 2 else rows.reshape(len(rows), math.prod(rows.shape[1:]))


class OneHot:
    """Gives each entry of a row a block of columns, with a 1 in the column of its value.

    :param sizes: how many values each entry takes
    :param starts: the first value of each entry
    """

    def __init__(self, sizes: np.ndarray, starts: np.ndarray | int = 0) -> None:
        self._offsets = (np.cumsum(sizes) - sizes - starts)[None]
        self.shape: tuple[int, ...] = (int(sizes.sum()),)

    def __call__(self, rows: Any) -> np.ndarray:
        columns = np.asarray(rows, dtype=np.int64).reshape(len(rows), self._offsets.size) + self._offsets
        values = np.zeros((len(rows), *self.shape), dtype=np.float32)
        values[multiples(1, len(rows))[:, None], columns] = 1
        return values


class Digits:
    """Writes a category with very many values as two digits, each one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        (self._sizes, self._starts), self._base = categories(space), math.isqrt(spaces.flatdim(space)) + 1
        self._one_hot = OneHot(np.full(2 * len(self._sizes), self._base))
        self.shape = self._one_hot.shape

    def __call__(self, rows: Any) -> np.ndarray:
        values = np.asarray(rows, np.int64).reshape(len(rows), -1) - self._starts
        return self._one_hot(np.hstack(np.divmod(values, self._base)))

    def of_one_hot(self, rows: th.Tensor) -> th.Tensor:
        values = th.stack([part.argmax(dim=1) for part in rows.split(self._sizes.tolist(), dim=1)], dim=1)
        return nn.functional.one_hot(th.cat([values // self._base, values % self._base], dim=1), self._base).flatten(1)


def _exact_floats(rows: Any) -> np.ndarray:
    rows = np.asarray(rows)
    return rows.reshape(len(rows), -1).astype(np.promote_types(rows.dtype, np.float32), copy=False)


class Channels:
    """Lays an observation's parts side by side, with categories one-hot, as SB3's preprocessing does.

    :param max_categories: a category with more values is written as :class:`Digits`
    :param relative_goal: ``desired_goal`` is written as its difference from ``achieved_goal``
    """

    def __init__(self, space: spaces.Space, max_categories: int | None = None, relative_goal: bool = False) -> None:
        self.keys = list(space) if isinstance(space, spaces.Dict) else []
        #: Where the desired goal and the achieved one are among the parts, if the first is relative.
        self._goals = [self.keys.index(key) for key in ("desired_goal", "achieved_goal")] if relative_goal else []
        self.has_numbers = any(isinstance(part, spaces.Box) for part in parts(space))
        self._coders = [_coder(part, max_categories or math.inf) for part in parts(space)]
        pairs = zip(parts(space), self._coders, strict=True)
        #: Between each channel's bounds; 0 where it has none, or is not a Box's.
        self.widths = np.concatenate([_widths(part, coder) for part, coder in pairs])
        self.shape = self.widths.shape

    def __call__(self, observations: Any) -> np.ndarray:
        """Return float32 rows."""
        return self.exact(observations).astype(np.float32, copy=False)

    def exact(self, observations: Any) -> np.ndarray:
        """Return float32 rows, or float64 ones if the observations have more digits than float32 holds."""
        if not self.keys:
            return self._coders[0](observations)
        rows = [encode(observations[key]) for key, encode in zip(self.keys, self._coders, strict=True)]
        return np.concatenate(self._with_relative_goal(rows), axis=1)

    def _with_relative_goal(self, rows: list[Any]) -> list[Any]:
        if self._goals:
            desired, achieved = self._goals
            rows[desired] = rows[desired] - rows[achieved]
        return rows

    def of_tensors(self, observations: Any) -> th.Tensor:
        """Do the same for what SB3's preprocessing gave."""
        rows = [observations[key].flatten(1) for key in self.keys] or [observations.flatten(1)]
        rows = [code.of_one_hot(x) if type(code) is Digits else x for x, code in zip(rows, self._coders, strict=True)]
        # Beside a float32, torch would round a whole number to that.
        exact = th.float64 if self.has_numbers and not rows[0].is_mps else th.float32
        rows = [part if part.is_floating_point() else part.to(exact) for part in rows]
        return th.cat(self._with_relative_goal(rows), dim=1)


def _widths(space: spaces.Space, coder: Any) -> np.ndarray:
    if not isinstance(space, spaces.Box):
        return np.zeros(coder.shape if type(coder) is Digits else spaces.flatdim(space))
    _, width, is_bounded = finite_bounds(space)
    return width * is_bounded


def _coder(space: spaces.Space, max_categories: float) -> Any:
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _exact_floats
    sizes, starts = categories(space)
    return Digits(space) if sizes.max() > max_categories else OneHot(sizes, starts)


@dataclass
class ChannelStatistics:
    """What the steps so far say of each channel.

    :param table: [``ROWS``, channels], all zero at first and updated in place. The rows are the count of steps, the
        mean, the variance, whether it has been anything but 0 or 1, the sum of its squared changes, and their count.
    """

    ROWS = 6
    table: np.ndarray

    @staticmethod
    def count_in(table: np.ndarray) -> int:
        return int(table.item(0))

    @property
    def count(self) -> int:
        return self.count_in(self.table)

    @property
    def variance(self) -> np.ndarray:
        return self.table[2]

    @property
    def is_number(self) -> np.ndarray:
        return self.table[3] > 0

    def update(self, rows: np.ndarray, changes: np.ndarray) -> None:
        """:param changes: what some steps added to each channel, about one for each row"""
        count, mean, variance, is_number, squares, steps = self.table
        moments = Moments(self.count, mean, variance)
        moments.update(rows)
        count[:], mean[:], variance[:] = moments.count, moments.mean, moments.variance
        if not is_number.all():
            np.maximum(is_number, (rows * rows != rows).any(axis=0), out=is_number)
        squares += np.einsum("ij,ij->j", changes, changes)
        steps += np.add.reduce(changes != 0, dtype=np.int32)

    def centre_and_gain(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's mean, and one over its deviation. Flags stay as they are."""
        mean, is_number = self.table[1], self.is_number
        # The floor keeps the rounding error of a constant channel small.
        gain = 1 / np.maximum(np.sqrt(self.variance), 1e-5 * np.abs(mean) + 1e-12)
        return (mean * is_number).astype(np.float32), np.where(is_number, gain, 1).astype(np.float32)

    def is_noise(self) -> np.ndarray:
        """Tell which channels change on many steps, and are no nearer to their last value than to any other."""
        count, _, variance, _, squares, steps = self.table
        return (squares > _NOISY_CHANGE * count * variance) & (steps > _NOISY_SHARE_OF_STEPS * count)

    def is_constant_in_episode(self) -> np.ndarray:
        """Tell which channels vary although no step has ever changed them, as a goal does."""
        return (self.variance > 0) & (self.table[5] == 0)


class UsedColumns(np.ndarray):
    """The ``columns`` of a wide table that are not all zero. Its slices keep that list."""

    columns: np.ndarray

    def __array_finalize__(self, source: Any) -> None:
        self.columns = getattr(source, "columns", None)  # type: ignore[assignment]


class HotColumns(np.ndarray):
    """One-hot rows, each given as the number of its column."""


def as_hot_columns(categories: Any) -> np.ndarray:
    return np.asarray(categories, np.intp).reshape(-1, 1).view(HotColumns)


def as_inputs(flags: np.ndarray, centre: np.ndarray | None = None, gain: Any = None) -> np.ndarray:
    """Return boolean rows as float32, and leave the unused columns out where that pays.

    :param centre: taken off each column, which is then multiplied by its ``gain``
    """
    if len(flags) < _MANY_ROWS or flags.shape[1] < MANY_INPUTS:
        return flags.astype(np.float32) if centre is None else (flags - centre) * gain
    columns = np.flatnonzero(flags.any(axis=0) if centre is None else flags.any(axis=0) | (centre != 0))
    values = flags.take(columns, axis=1).astype(np.float32)
    if centre is not None:
        values -= centre[columns]
        values *= gain[columns]
    inputs = values.view(UsedColumns)
    inputs.columns = columns
    return inputs
