"""Statistics that are sound on few seeds, after Agarwal et al. (2021). Runs lie along the last axis of each array."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 10_000
#: For the statistics that cost more.
FEWER_RESAMPLES = 2_000
_RESAMPLES_AT_ONCE = 100

#: An array of runs for each task.
Tasks = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


def interquartile_mean(values: ArrayLike) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter, rounded down."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def pooled_interquartile_mean(tasks: Tasks) -> np.ndarray:
    """Return that mean over the runs of all tasks. Each task has the same weight, however many runs it has."""
    runs = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])
    order, cut = np.argsort(runs, axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(np.cumsum(weights[order], axis=-1).clip(cut, 1 - cut), prepend=cut, axis=-1)
    # Rounding must not leave a dropped run a trace of weight.
    return np.average(np.take_along_axis(runs, order, axis=-1), axis=-1, weights=kept * (kept > 1e-12))


def performance_profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """Return the share of runs that score above each threshold, as a mean over the tasks."""
    return np.mean([(task[..., None] > thresholds).mean(axis=-2) for task in tasks], axis=0)


def probability_of_improvement(values: ArrayLike, control: ArrayLike) -> np.ndarray:
    """Return the share of all pairs of runs in which the first beats the control's. A tie counts as half."""
    gaps = np.expand_dims(values, -1) - np.expand_dims(control, -2)
    return (np.sign(gaps).mean(axis=(-2, -1)) + 1) / 2


def stratified_interval(
    statistic: Callable[[Tasks], np.ndarray], tasks: Tasks, resamples: int = RESAMPLES
) -> np.ndarray:
    """Return the ends of the 95% percentile interval, from resampling each task's runs apart.

    The same values give the same interval.
    """
    rng, ordered = np.random.default_rng(0), [np.sort(task) for task in tasks]
    values = [
        statistic([rng.choice(task, (_RESAMPLES_AT_ONCE, len(task))) for task in ordered])
        for _ in range(resamples // _RESAMPLES_AT_ONCE)
    ]
    return np.percentile(np.concatenate(values), (2.5, 97.5), axis=0)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the interval of one task's interquartile mean."""
    low, high = stratified_interval(lambda tasks: interquartile_mean(tasks[0]), [np.array(values)])
    return float(low), float(high)


def estimate_mean(tasks: Tasks) -> Estimate:
    """Return the interquartile mean across tasks."""
    ends = stratified_interval(pooled_interquartile_mean, tasks)
    return Estimate(float(pooled_interquartile_mean(tasks)), *ends.tolist())


def estimate_improvement(tasks: Tasks, rivals: Tasks) -> Estimate:
    """Return the probability of improvement, as a mean over the tasks."""

    def mean(both: Tasks) -> np.ndarray:
        return np.mean(list(map(probability_of_improvement, both[: len(tasks)], both[len(tasks) :])), axis=0)

    both = [*tasks, *rivals]
    return Estimate(float(mean(both)), *stratified_interval(mean, both, FEWER_RESAMPLES).tolist())
