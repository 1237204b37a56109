"""Named columns beside the rows of an SB3 buffer, such as a GRU's state or a step's episodic factor.

Each is a plain attribute of the buffer, as [rows, environments, ...], so that saved replay carries it and opens without
this package. An *index* is row·n_envs + environment.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import BaseBuffer


def write_columns(buffer: BaseBuffer, rows: int | slice | list[int], columns: Mapping[str, np.ndarray]) -> None:
    """Store values with the buffer's ``rows``. A column that is new is zero in all other rows.

    :param columns: each is [environments, ...] for one row, and [rows, environments, ...] for a slice or a list
    """
    stored = vars(buffer)
    for name, values in columns.items():
        if name not in stored.setdefault("column_names", []):
            stored["column_names"].append(name)
            shape = values.shape if isinstance(rows, int) else values.shape[1:]
            stored[name] = np.zeros((buffer.buffer_size, *shape), values.dtype)
        stored[name][rows] = values


def read_columns(buffer: BaseBuffer, indices: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the entries at these indices, for each of the named columns that the buffer has."""
    stored = vars(buffer)
    return {name: gather(stored[name], indices, stored[name].shape[2:]) for name in names if name in stored}


def drop_columns(buffer: BaseBuffer) -> None:
    for name in vars(buffer).pop("column_names", ()):
        delattr(buffer, name)


def gather(stored: np.ndarray, indices: np.ndarray, shape: Any) -> np.ndarray:
    """Return entries of a [rows, environments, ...] array, each in this shape."""
    return stored.reshape(-1, *shape).take(indices, axis=0)
