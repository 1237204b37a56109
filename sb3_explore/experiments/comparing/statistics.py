"""Statistics that stay sound on a handful of seeds."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 10_000
_RESAMPLES_AT_ONCE = 100


def interquartile_mean(values: ArrayLike) -> np.ndarray:
    """Return the mean along the last axis, without the lowest and the highest quarter, rounded down."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% percentile interval of the interquartile mean. The same values give the same interval."""
    rng, ordered = np.random.default_rng(0), np.sort(values)
    shape = (_RESAMPLES_AT_ONCE, len(values))
    means = [interquartile_mean(rng.choice(ordered, shape)) for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)]
    low, high = np.percentile(means, (2.5, 97.5))
    return float(low), float(high)


def probability_of_improvement(values: Sequence[float], control: Sequence[float]) -> float:
    """Return the share of all pairs of runs in which the first beats the control's. A tie counts as half."""
    return float(np.sign(np.subtract.outer(values, control)).mean() + 1) / 2
