"""What a space says about its values, and picking a part of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Observations
from sb3_explore.errors import UsageError, check_integer, unknown

#: Indices into a flattened observation; or Dict keys, alone or mapped to their own indices.
Select: TypeAlias = int | str | Sequence[int] | Sequence[str] | Mapping[str, Sequence[int] | None] | None

# Environments write "no bound" as inf, as the largest float or integer, or as some huge round number.
_NO_BOUND = 1e9
#: With a longer side, a grid is taken for a picture.
LARGEST_CODE_GRID = 12
_LEAST_TILES = 16
#: Whole numbers from 0 up to this one may be codes.
LARGEST_CODE = 31
#: The asinh(x) that stands in for a missing bound: x is about 3.6. Larger values stay distinct.
NOMINAL_BOUND = 2.0
_FAR, _VERY_FAR = 16, 256


def finite_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat low and width, and where they are real. Elsewhere they are 0 and 1; a width is never 0."""
    low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    bounded = (np.abs(low) < _NO_BOUND) & (np.abs(high) < _NO_BOUND)
    low, high = np.where(bounded, low, 0.0), np.where(bounded, high, 1.0)
    return low, np.where(high > low, high - low, 1.0), bounded


def is_code_grid(space: spaces.Space) -> bool:
    """Tell whether this is a tiny byte image, such as MiniGrid's view, whose values may be codes, not brightness."""
    shape = space.shape or ()
    if len(shape) != 3 or space.dtype != np.uint8:
        return False
    # Stacked frames can have more channels than rows, so the two sides are the two smallest axes.
    return sorted(shape)[1] <= LARGEST_CODE_GRID


def is_picture(space: spaces.Space) -> bool:
    """Tell whether this is an image large enough for a convolutional network."""
    return isinstance(space, spaces.Box) and len(space.shape) == 3 and sorted(space.shape)[1] > LARGEST_CODE_GRID


def may_hold_codes(space: spaces.Space) -> bool:
    """Tell whether this Box could be a grid of codes. Environments give those far wider bounds than they use."""
    return isinstance(space, spaces.Box) and flat_size(space) >= _LEAST_TILES


def is_bytes(space: spaces.Box) -> bool:
    return bool((space.low == 0).all() and (space.high == 255).all())


def is_wide(space: spaces.Space) -> bool:
    """Tell whether this is a Box whose values float32 cannot hold, such as a Unix time."""
    return isinstance(space, spaces.Box) and not np.can_cast(space.dtype, np.float32)


def nearest_whole(values: np.ndarray) -> np.ndarray:
    """Return the origins from which to measure these values. Adding a whole number to a value adds it to its origin."""
    return np.where(np.isfinite(values), np.floor(values.astype(np.float64) + 0.5), 0)


def squash(shifted: np.ndarray, origins: np.ndarray | None) -> np.ndarray:
    """Return asinh of values whose origins have been taken off.

    Past a very far origin, values near zero are told apart as well, since the first reading may have been the odd one.
    """
    values = np.arcsinh(shifted)
    if origins is not None and (is_far := np.abs(origins) > _VERY_FAR).any():
        values += np.where(is_far, np.arcsinh(shifted + origins) - np.arcsinh(origins), 0)
    return values


def parts(space: spaces.Space) -> list[spaces.Space]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def flat_size(space: spaces.Space) -> int:
    """Return how many numbers one value of ``space`` is stored as."""
    if isinstance(space, spaces.Dict):
        return sum(map(flat_size, space.values()))
    return math.prod(space.shape or ())


def rows_at_once(space: spaces.Space) -> int:
    """Return how many rows to handle in one call: enough to hide the overhead, few enough to spare memory."""
    discrete = [part for part in parts(space) if isinstance(part, spaces.Discrete | spaces.MultiDiscrete)]
    one_hot = sum(int(categories(part)[0].sum()) for part in discrete)
    return max(1, min(4096, 2**21 // flat_size(space), max(2**19 // max(one_hot, 1), 64)))


def batches_at_once(space: spaces.Space, batch_size: int) -> int:
    return max(1, rows_at_once(space) // batch_size)


class Selection:
    """The parts of an observation that count as novel.

    ``spaces`` names each part, and calling the selection returns their arrays in the same order.

    :param name: what an error calls a space that is not a Dict
    """

    def __init__(self, space: spaces.Space, select: Select = None, name: str = "observation") -> None:
        self.is_dict = isinstance(space, spaces.Dict)
        self.spaces: dict[str, spaces.Space] = {}
        #: What is taken off each part, by its number. A subclass has None here until it has fixed them.
        self.origins: dict[int, np.ndarray] | None = {}
        self._parts: list[tuple[str, tuple[int, ...], np.ndarray | None]] = []
        if isinstance(space, spaces.Dict):
            for key, indices in _indices_by_key(space, select).items():
                self._add(key, space[key], indices)
        else:
            self._add(name, space, select)

    def _add(self, key: str, space: spaces.Space, select: Any) -> None:
        if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise UsageError(
                f"A bonus cannot read the {type(space).__name__} space of {key!r}. Use Box, Discrete, MultiDiscrete, "
                "MultiBinary or a Dict of them, and leave other keys out with select=."
            )
        indices = None if select is None else _check_indices(select, flat_size(space))
        self.spaces[key] = space if indices is None else _subspace(space, indices)
        self._parts.append((key, space.shape or (), indices))

    def __call__(self, observations: Observations) -> list[np.ndarray]:
        arrays = []
        for key, shape, indices in self._parts:
            array = np.asarray(observations[key] if self.is_dict else observations)
            if array.shape[1:] != shape:
                array = _conform(array, shape)
            arrays.append(array if indices is None else array.reshape(len(array), math.prod(shape))[:, indices])
        if self.origins:
            for index, origin in self.origins.items():
                arrays[index] = arrays[index] - origin
        return arrays


class ShiftedSelection(Selection):
    """Measures values that may lie far from zero from an origin, which the first observation fixes for good.

    Only the parts that float32 cannot hold are shifted, and only by a large origin, so that flags stay flags.
    """

    def __init__(self, space: spaces.Space, select: Select = None, name: str = "observation") -> None:
        super().__init__(space, select, name)
        self.origins = None

    def fix_origins(self, observations: Observations) -> None:
        if self.origins is None and len((arrays := Selection.__call__(self, observations))[0]):
            firsts = ((index, nearest_whole(array[0])) for index, array in enumerate(arrays))
            origins = ((index, first * self._is_shifted(index, first)) for index, first in firsts)
            self.origins = {index: origin for index, origin in origins if origin.any()}

    def _is_shifted(self, index: int, first: np.ndarray) -> np.ndarray | bool:
        return is_wide(list(self.spaces.values())[index]) and np.abs(first) > _FAR


class SquashedSelection(ShiftedSelection):
    """Gives asinh(x − origin) for each value with no bounds, so that scaling it needs no running statistics."""

    def __init__(self, space: spaces.Space, select: Select = None, name: str = "observation") -> None:
        super().__init__(space, select, name)
        self._unbounded: dict[int, np.ndarray] = {}
        for index, (key, part) in enumerate(self.spaces.items()):
            if isinstance(part, spaces.Box) and not (bounded := finite_bounds(part)[2].reshape(part.shape)).all():
                low, high = np.where(bounded, part.low, -NOMINAL_BOUND), np.where(bounded, part.high, NOMINAL_BOUND)
                self.spaces[key] = spaces.Box(low.astype(np.float64), high.astype(np.float64), dtype=np.float64)
                self._unbounded[index] = ~bounded

    def _is_shifted(self, index: int, first: np.ndarray) -> np.ndarray | bool:
        return self._unbounded.get(index, False)

    def __call__(self, observations: Observations) -> list[np.ndarray]:
        arrays, origins = super().__call__(observations), self.origins or {}
        for index, unbounded in self._unbounded.items():
            arrays[index] = np.where(unbounded, squash(arrays[index], origins.get(index)), arrays[index])
        return arrays


def _conform(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 3 and array.shape[1:] == (*shape[1:], shape[0]):
        return array.transpose(0, 3, 1, 2)  # the environment's own image, for a bonus that SB3 fed channels first
    if math.prod(array.shape[1:]) != math.prod(shape):
        raise UsageError(f"This bonus takes rows of shape {shape}, but got a batch of shape {array.shape}.")
    return array.reshape(len(array), *shape)


def _indices_by_key(space: spaces.Dict, select: Any) -> dict[str, Any]:
    keys: list[Any] = list(space) if select is None else [select] if isinstance(select, str | int) else list(select)
    if not keys:
        raise UsageError("select is empty. Name at least one key.")
    for key in keys:
        if key not in space.spaces:
            raise unknown("key in select", str(key), space)
    return {key: select[key] if isinstance(select, Mapping) else None for key in keys}


def _check_indices(select: Any, size: int) -> np.ndarray:
    indices = [check_integer("An index in select", index, -size, size - 1) for index in np.ravel(select).tolist()]
    if not indices:
        raise UsageError("select is empty. Name at least one index.")
    return np.array(indices)


def _subspace(space: spaces.Space, indices: np.ndarray) -> spaces.Space:
    if isinstance(space, spaces.Box):
        if is_code_grid(space):
            return spaces.MultiDiscrete(np.full(len(indices), 256))
        return spaces.Box(space.low.ravel()[indices], space.high.ravel()[indices], dtype=space.low.dtype.type)
    sizes, starts = categories(space)
    return spaces.MultiDiscrete(sizes[indices], start=starts[indices])


def categories(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return how many values each entry of a discrete space takes, and its first value."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.n]), np.array([space.start])
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    return np.full(flat_size(space), 2), np.zeros(flat_size(space), dtype=np.int64)


def has_numeric_goals(space: spaces.Space) -> bool:
    """Tell whether a Dict's achieved goal can be subtracted from its desired one."""
    own = space.spaces if isinstance(space, spaces.Dict) else {}
    achieved, desired = own.get("achieved_goal"), own.get("desired_goal")
    return isinstance(achieved, spaces.Box) and isinstance(desired, spaces.Box) and achieved.shape == desired.shape
