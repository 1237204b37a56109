"""Wide rows of flags, without the columns that are zero in all of them. A MiniGrid task uses about a quarter."""

from typing import Any

import numpy as np

#: From this many inputs on, a network's first layer looks for zeros that it can skip.
MANY_INPUTS = 128
_MANY_ROWS = 64


class UsedColumns(np.ndarray):
    """Some ``columns`` of a wider table. Its slices keep that list."""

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
