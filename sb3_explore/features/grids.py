"""Small grids of flags or codes: which spaces are one, and which of their channels mark a thing that moves."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view

from sb3_explore.features.spaces import LARGEST_CODE_GRID

_SHORTEST_SIDE = 5
# With one, a view would show nothing but the thing at its centre. With very many, the first layer grows slow.
_FEWEST_CHANNELS, _MOST_CHANNELS = 2, 64


@dataclass(frozen=True)
class Grid:
    """The layout of a grid. Each cell has a channel for every code of every entry on the other axes.

    :param shape: that of the space, with any frames of a stack on an axis of their own
    :param axis: that of the rows, which the columns follow
    :param codes: the values that an entry can have, without the lowest
    """

    shape: tuple[int, ...]
    axis: int
    codes: range

    @classmethod
    def of(cls, space: spaces.Space, n_frames: int = 1) -> "Grid | None":
        """Return None unless the space is a small grid.

        :param n_frames: how many lie side by side along the last axis, as ``VecFrameStack`` lays them
        """
        shape = space.shape or ()
        if len(shape) < 2 or shape[-1] % n_frames or not (codes := _codes(space)):
            return None
        frame = (*shape[:-1], shape[-1] // n_frames)
        pairs = {axis: sorted(frame[axis : axis + 2]) for axis in range(len(frame) - 1)}
        axes = [axis for axis, (short, long) in pairs.items() if short >= _SHORTEST_SIDE and long <= LARGEST_CODE_GRID]
        if not axes:
            return None
        # There may be as many channels as a side is long. A square is then the likeliest, and next the largest.
        axis = max(axes, key=lambda axis: (pairs[axis][0] == pairs[axis][1], pairs[axis]))
        grid = cls((*frame[:-1], n_frames, frame[-1]), axis, codes)
        return grid if _FEWEST_CHANNELS <= grid.n_channels <= _MOST_CHANNELS else None

    @property
    def _side_axes(self) -> tuple[int, int]:
        is_split = self.axis + 2 == len(self.shape) - 1  # by the axis of the frames
        return self.axis, self.axis + 1 + is_split

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self._side_axes)

    @property
    def n_channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides) * len(self.codes)

    def cells(self, batch: Any, move_axes: Callable[..., Any]) -> Any:
        """Return [rows, cells, entries, 1], of an array or a tensor."""
        moved = move_axes(batch.reshape(-1, *self.shape), [axis + 1 for axis in self._side_axes], [1, 2])
        return moved.reshape(-1, math.prod(self.sides), self.n_channels // len(self.codes), 1)

    def windows(self, radius: int) -> np.ndarray:
        """Return the cells around each cell. They are numbered from 1, and 0 is outside, with nothing around it."""
        numbers = np.arange(1, math.prod(self.sides) + 1).reshape(self.sides)
        windows = sliding_window_view(np.pad(numbers, radius), (2 * radius + 1,) * 2).reshape(numbers.size, -1)
        return np.pad(windows, ((1, 0), (0, 0)))

    def moving_channels(self, flags: np.ndarray, n_envs: int) -> list[int]:
        """Return the channels that always mark one cell, by how often that moves to a neighbouring one.

        A channel is left out if it never moves, or if it always lies beside an earlier one, as a trail does.

        :param flags: [rows, cells, channels], of consecutive steps of ``n_envs`` environments
        """
        places: dict[int, np.ndarray] = {}
        for channel in np.flatnonzero((flags.sum(axis=1) == 1).all(axis=0)).tolist():
            own = np.array(np.divmod(flags[:, :, channel].argmax(axis=1), self.sides[1]))
            if np.ptp(own, axis=1).any() and all(_distances(own, other).max() > 1 for other in places.values()):
                places[channel] = own
        moves = {key: np.sum(_distances(own[:, n_envs:], own[:, :-n_envs]) == 1) for key, own in places.items()}
        return sorted(moves, key=moves.__getitem__, reverse=True)


def _distances(places: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.abs(places - others).max(axis=0)


def _codes(space: spaces.Space) -> range:
    """Return no codes for what may be a table: bounds that differ by entry, or real numbers on two axes."""
    if isinstance(space, spaces.MultiBinary):
        return range(1, 2)
    if not isinstance(space, spaces.Box):
        return range(0)
    low, high = space.low.min().item(), space.high.max().item()
    has_codes = holds_whole_numbers(space) or (len(space.shape) > 2 and (low, high) == (0, 1))
    is_uniform = (space.low == low).all() and (space.high == high).all()
    return range(int(low) + 1, int(high) + 1) if has_codes and is_uniform and high - low <= _MOST_CHANNELS else range(0)


def holds_whole_numbers(values: Any) -> bool:
    """:param values: a space or an array"""
    return values.dtype.kind in "biu"
