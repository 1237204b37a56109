"""A batch of steps (s, a, s′)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

#: An array with rows first, or for a Dict space a dict of such arrays.
Observations: TypeAlias = Any


def map_arrays(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply ``function`` to an array, or to each array in a dict, list or tuple. ``others`` have the same layout."""
    if isinstance(first, dict):
        return {key: map_arrays(function, part, *(other[key] for other in others)) for key, part in first.items()}
    if isinstance(first, list | tuple):
        return type(first)(map_arrays(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def take(observations: Observations, rows: Any) -> Observations:
    """Index the rows of an array, or of every array in a dict."""
    if type(observations) is np.ndarray:
        return observations[rows]
    return map_arrays(itemgetter(rows), observations)


def join(batches: Sequence[Observations]) -> Observations:
    """Concatenate rows, part by part for dicts and tuples."""
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)


def rows_differ(first: Observations, second: Observations) -> np.ndarray:
    """Tell, for each row, whether two batches differ anywhere in it."""
    if isinstance(first, dict):
        return np.any([rows_differ(part, second[key]) for key, part in first.items()], axis=0)
    differences = (first != second).reshape(len(first), -1)
    # Along a short axis, NumPy reduces many times faster if that axis comes first in memory.
    return np.logical_or.reduce(differences.T if differences.shape[1] > 32 else np.ascontiguousarray(differences.T))


def as_row(observation: Any) -> Observations:
    """Copy one observation into a batch of one."""
    if isinstance(observation, dict):
        return {key: np.array([part]) for key, part in observation.items()}
    return np.array([observation])


def put(observations: Observations, row: Any, observation: Any) -> None:
    """Overwrite one row with one observation."""
    if isinstance(observations, dict):
        for key, part in observations.items():
            part[row] = observation[key]
    else:
        observations[row] = observation


def put_step(stored: Observations, row: int, observations: Observations) -> None:
    """Overwrite one row of an SB3 buffer's array, which gives Discrete observations an axis that they lack."""
    if isinstance(stored, dict):
        for key, part in stored.items():
            part[row] = entries if (entries := observations[key]).ndim > 1 else entries[:, None]
    else:
        stored[row] = observations if observations.ndim > 1 else observations[:, None]


@dataclass(eq=False, slots=True)
class Transitions:
    """Steps as a bonus sees them: NumPy arrays with rows first, in the environment's own units.

    :param observations: an array, or a dict of them for a Dict space
    :param actions: as the environment took them
    :param next_observations: on an episode's last step, the true final observation
    :param episodic_factors: what the episode's memory made of each step when it was collected; 1 if left out
    :param envs: the environment that took each step. Only the new steps of a bonus with a memory have these.
    """

    observations: Observations
    actions: np.ndarray
    next_observations: Observations
    episodic_factors: np.ndarray | None = None
    envs: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: slice | np.ndarray | list[int]) -> "Transitions":
        factors = None if self.episodic_factors is None else self.episodic_factors[rows]
        envs = None if self.envs is None else self.envs[rows]
        return Transitions(
            take(self.observations, rows), self.actions[rows], take(self.next_observations, rows), factors, envs
        )

    def factors(self) -> np.ndarray:
        """Return the episodic factors, or ones for steps that no memory saw."""
        return np.ones(len(self)) if self.episodic_factors is None else self.episodic_factors

    def split(self, size: int) -> Iterator["Transitions"]:
        """Yield consecutive batches of at most ``size`` rows."""
        if len(self) <= size:
            yield self
        else:
            yield from (self[start : start + size] for start in range(0, len(self), size))

    @staticmethod
    def concatenate(batches: Sequence["Transitions"]) -> "Transitions":
        """Join batches, in order."""
        if len(batches) == 1:
            return batches[0]
        is_episodic = any(batch.episodic_factors is not None for batch in batches)
        return Transitions(
            join([batch.observations for batch in batches]),
            join([batch.actions for batch in batches]),
            join([batch.next_observations for batch in batches]),
            join([batch.factors() for batch in batches]) if is_episodic else None,
            None if any(batch.envs is None for batch in batches) else join([batch.envs for batch in batches]),
        )


def take_whole_batches(
    waiting: list[Transitions], new: Transitions, batch_size: int, least: int = 0
) -> Transitions | None:
    """Add ``new`` to the waiting steps, and take out as many whole batches as they make, if any.

    :param least: take none until so many steps wait
    """
    rows = len(new) + sum(map(len, waiting))
    if rows < max(batch_size, least):
        waiting.append(new[np.arange(len(new))])  # a copy, since the caller may reuse its arrays
        return None
    steps, ready = Transitions.concatenate([*waiting, new]), rows - rows % batch_size
    waiting[:] = [steps[np.arange(ready, rows)]] if ready < rows else []
    return steps[:ready]
