"""Numbering the observations of a finite space, and writing a space down as plain data."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_explore.errors import UsageError


def is_finite(space: gym.Space) -> bool:
    """Return whether :class:`StateIndex` can number this space."""
    if isinstance(space, spaces.Tuple):
        return all(isinstance(part, spaces.Discrete) for part in space)
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


class StateIndex:
    """Numbers observations from 0, the last component running fastest."""

    def __init__(self, space: Any) -> None:
        self.space = space
        if isinstance(space, spaces.MultiDiscrete):
            sizes, starts = space.nvec, space.start
        elif isinstance(space, spaces.MultiBinary):
            sizes, starts = np.full(space.shape, 2), np.zeros(space.shape, int)
        else:
            parts: Any = space if isinstance(space, spaces.Tuple) else [space]
            sizes, starts = np.array([[part.n, part.start] for part in parts]).T
        self.sizes: list[int] = sizes.ravel().tolist()
        self.starts: list[int] = starts.ravel().tolist()
        self.n_states = math.prod(self.sizes)

    def __call__(self, observation: Any) -> int:
        """Return the observation's number."""
        if type(observation) is int and len(self.sizes) == 1 and 0 <= observation - self.starts[0] < self.n_states:
            return observation - self.starts[0]  # This usual case is several times quicker.
        digits = np.ravel(observation).tolist()
        if len(digits) != len(self.sizes):
            raise self._outside(observation)
        state = 0
        for digit, start, size in zip(digits, self.starts, self.sizes, strict=True):
            if not start <= digit < start + size or digit % 1:
                raise self._outside(observation)
            state = state * size + int(digit) - start
        return state

    def observation(self, state: int) -> Any:
        """Return the observation with this number."""
        digits = np.add(np.unravel_index(state, self.sizes), self.starts)
        if isinstance(self.space, spaces.Tuple):
            return tuple(digits.tolist())
        return digits.reshape(self.space.shape).astype(self.space.dtype) if self.space.shape else digits.item()

    def _outside(self, observation: Any) -> UsageError:
        return UsageError(f"The observation {observation!r} is not in {self.space}.")


def unbatch(observation: Any, space: Any) -> list[Any] | None:
    """Split a ``VecEnv``'s observation into one for each environment. Return None for a single observation."""
    if isinstance(space, spaces.Dict):
        parts = [unbatch(observation[key], space[key]) for key in space]
        return None if None in parts else [dict(zip(space, row, strict=True)) for row in zip(*parts, strict=True)]
    if isinstance(space, spaces.Tuple):
        parts = [unbatch(part, part_space) for part, part_space in zip(observation, space, strict=True)]
        return None if None in parts else list(zip(*parts, strict=True))
    if space.shape is None or np.shape(observation) == space.shape:
        return None
    if np.shape(observation)[1:] != space.shape:
        raise UsageError(f"An observation of shape {np.shape(observation)} does not fit {space}, alone or in a batch.")
    return list(np.asarray(observation))


def describe_space(space: Any) -> dict[str, Any]:
    """Return what an agent needs to know of a space, fit for JSON."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": {key: describe_space(space[key]) for key in space}}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [describe_space(part) for part in space]}
    shape = None if space.shape is None else [int(length) for length in space.shape]
    if not is_finite(space):
        return {"kind": "Continuous", "shape": shape}
    index = StateIndex(space)
    return {"kind": "Finite", "shape": shape, "sizes": index.sizes, "starts": index.starts}


def rebuild_space(description: dict[str, Any]) -> gym.Space:
    """Return a space with this description."""
    if description["kind"] == "Dict":
        return spaces.Dict({key: rebuild_space(part) for key, part in description["parts"].items()})
    if description["kind"] == "Tuple":
        return spaces.Tuple(rebuild_space(part) for part in description["parts"])
    if description["kind"] == "Continuous":
        return gym.Space(description["shape"])
    sizes, starts = (np.reshape(description[key], description["shape"]) for key in ("sizes", "starts"))
    return spaces.MultiDiscrete(sizes, start=starts) if sizes.ndim else spaces.Discrete(int(sizes), start=int(starts))
