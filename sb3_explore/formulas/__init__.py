"""The mathematics, as pure functions of NumPy arrays. Here are constants in the form that NumPy takes most quickly."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=256)
def scalar(value: float) -> np.ndarray:
    """Return a float32 array with no axes. On a minibatch, converting a Python number takes as long as the sum."""
    return np.array(value, np.float32)


@lru_cache(maxsize=64)
def multiples(step: int, count: int) -> np.ndarray:
    """Return 0, step, 2·step and so on. Do not write to the result."""
    return np.arange(count) * step


@lru_cache(maxsize=64)
def ones(count: int) -> np.ndarray:
    """A product with ones sums rows several times as fast as ``sum`` does. Do not write to the result."""
    return np.ones(count, np.float32)
