"""A fixed grid over a space, for counting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.errors import UsageError
from sb3_explore.features.spaces import (
    LARGEST_CODE,
    NOMINAL_BOUND,
    finite_bounds,
    flat_size,
    is_code_grid,
    may_hold_codes,
    nearest_whole,
    squash,
)

# More would fall out of the processor's cache.
_VALUES_AT_ONCE = 2**15


class Cells:
    """Maps rows to the keys of their cells. The grid follows no statistics, so a cell never moves.

    A dimension with no bounds is cut evenly in asinh(x − origin).
    Small codes in a large Box would all fall into its lowest bins, so each of them is a cell of its own.

    :param parts: the spaces whose product is cut up
    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) in place of the spaces' own, each one number or one a continuous dimension
    :param reads_codes: false cuts codes into bins like any other values
    """

    def __init__(
        self, parts: Sequence[spaces.Space], bins: int | Sequence[int], bounds: Any = None, reads_codes: bool = True
    ) -> None:
        self.reads_codes = reads_codes
        low, width, bounded, continuous = map(np.concatenate, zip(*map(_axes, parts), strict=True))
        size = int(continuous.sum())
        if bounds is not None:
            low[continuous], width[continuous], bounded[continuous] = finite_bounds(_as_box(bounds, size))
        counts = np.ones(len(low))
        counts[continuous] = _spread("bins", bins, size)
        self._unbounded = np.flatnonzero(continuous & ~bounded)
        width[self._unbounded] = 2 * NOMINAL_BOUND
        first, last = np.where(bounded, 0, -(2.0**62)), np.where(bounded, counts - 1, 2.0**62)
        self._axes = tuple(axis[None] for axis in (low, counts, width, first, last))
        self._is_unbounded = (continuous & ~bounded)[None]
        self._multipliers = _scrambled_odd_numbers(len(low))
        in_grids = np.concatenate([np.full(flat_size(part), bounds is None and may_hold_codes(part)) for part in parts])
        hides_codes = in_grids & bounded & (counts > 1) & (width > counts)
        self._hides_codes = hides_codes[None] if reads_codes and hides_codes.any() else None
        self._rows_at_once = max(1, _VALUES_AT_ONCE // len(low))
        # A picture's pixels are all cut alike, so a table of 256 entries does the work.
        self._is_uniform = len(parts) == 1 and not len(self._unbounded) and not any(map(np.ptp, self._axes))
        self._cells_of_bytes: np.ndarray | None = None

    def origins_at(self, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return, for each row, the origin of a grid that is finest there; or None if all of them are zero."""
        if not len(self._unbounded):
            return None
        values = np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1, dtype=float)
        origins = nearest_whole(values) * self._is_unbounded
        return origins if origins.any() else None

    def __call__(
        self, arrays: Sequence[np.ndarray], origins: np.ndarray | None = None, indices: np.ndarray | None = None
    ) -> list[int]:
        """Return one 64-bit key a row: a hash of the cell's coordinates, so that no table spans the grid.

        :param origins: from :meth:`origins_at`; zero if left out
        :param indices: which of those origins each row has. Without them, there is one for all rows or one for each.
        """
        keys: list[int] = []
        rows, size = len(arrays[0]), self._rows_at_once
        if 0 < rows <= size and indices is None:
            return self._keys([array.reshape(rows, -1) for array in arrays], origins)
        if origins is not None and indices is None:
            indices = np.arange(rows) % len(origins)
        for start in range(0, rows, size):
            part = slice(start, start + size)
            own = None if origins is None or indices is None else origins[indices[part]]
            keys += self._keys([array.reshape(rows, -1)[part] for array in arrays], own)
        return keys

    def _keys(self, arrays: list[np.ndarray], origins: np.ndarray | None) -> list[int]:
        if self._is_uniform and arrays[0].dtype == np.uint8:
            if self._cells_of_bytes is None:
                self._cells_of_bytes = self._coordinates(np.arange(256.0)[:, None], None, slice(1)).ravel()
            coordinates = self._cells_of_bytes.take(arrays[0])
        else:
            values = arrays[0].astype(float) if len(arrays) == 1 else np.concatenate(arrays, axis=1, dtype=float)
            coordinates = self._coordinates(values, origins)
        return coordinates.dot(self._multipliers).tolist()

    def _coordinates(self, values: np.ndarray, origins: np.ndarray | None, columns: slice | None = None) -> np.ndarray:
        low, bins, width, first, last = self._axes if columns is None else (axis[:, columns] for axis in self._axes)
        is_code = None
        if self._hides_codes is not None:
            codes = np.rint(values.clip(0, LARGEST_CODE))
            is_code = (codes == values) & self._hides_codes[:, columns or slice(None)]
        if origins is not None:
            values = np.where(self._is_unbounded, squash(values - origins, origins), values)
        elif len(self._unbounded):
            np.arcsinh(values, out=values, where=self._is_unbounded)
        # In place, since on a large grid each new array costs more than its arithmetic.
        values -= low
        values *= bins
        values /= width
        np.floor(values, out=values)
        np.maximum(values, first, out=values)
        np.minimum(values, last, out=values)
        if math.isnan(values.item(values.argmax())):  # argmax finds any NaN
            raise FloatingPointError("The environment returned an observation that holds NaN, which is in no cell.")
        if is_code is not None:
            values = np.where(is_code, -1 - codes, values)  # below zero, where no bin lies
        return values.astype(np.int64)

    @staticmethod
    def pair(first: list[int], second: list[int]) -> list[int]:
        """Return the keys of the product of two grids."""
        return (np.array(first, dtype=np.int64) * 0x2545F4914F6CDD1D + np.array(second, dtype=np.int64)).tolist()


def _axes(space: spaces.Space) -> tuple[np.ndarray, ...]:
    size = flat_size(space)
    if isinstance(space, spaces.Box) and not is_code_grid(space):
        return *finite_bounds(space), np.ones(size, dtype=bool)
    return np.zeros(size), np.ones(size), np.zeros(size, dtype=bool), np.zeros(size, dtype=bool)


def _spread(name: str, value: Any, size: int) -> np.ndarray:
    array = np.ravel(value)
    if array.dtype.kind not in "iuf":
        raise UsageError(f"{name} must hold numbers, not {value!r}.")
    if len(array) not in (1, size):
        raise UsageError(f"{name} has {len(array)} entries, but there are {size} continuous dimensions.")
    return np.broadcast_to(array.astype(np.float64), size)


def _as_box(bounds: Any, size: int) -> spaces.Box:
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise UsageError(f"bounds must be a pair (low, high), not {bounds!r}.")
    low, high = (_spread("bounds", side, size) for side in bounds)
    if not np.all(low <= high):
        raise UsageError(f"bounds must be (low, high) with low below high, not {bounds!r}.")
    return spaces.Box(low, high, dtype=np.float64)


def _scrambled_odd_numbers(count: int) -> np.ndarray:
    """SplitMix64's outputs. Saved counts depend on them, so they come from a formula, not a library's generator."""
    numbers = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return (numbers | np.uint64(1)).view(np.int64)
