"""Inputs that never move, for bonuses that store what they make of a state."""

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Observations
from sb3_explore.features.spaces import Select, Selection, finite_bounds

# The asinh(x) that stands in for a missing bound: x is about 3.6. Larger values stay distinct, beyond ±1.
_NOMINAL_BOUND = 2.0


class SquashedSelection(Selection):
    """Gives asinh(x) for each value with no bounds, so that scaling it needs no running statistics."""

    def __init__(self, space: spaces.Space, select: Select = None) -> None:
        super().__init__(space, select)
        self._unbounded: dict[int, np.ndarray] = {}
        for index, (key, part) in enumerate(self.spaces.items()):
            if isinstance(part, spaces.Box) and not (bounded := finite_bounds(part)[2].reshape(part.shape)).all():
                low, high = np.where(bounded, part.low, -_NOMINAL_BOUND), np.where(bounded, part.high, _NOMINAL_BOUND)
                self.spaces[key] = spaces.Box(low.astype(np.float64), high.astype(np.float64), dtype=np.float64)
                self._unbounded[index] = ~bounded

    def __call__(self, observations: Observations) -> list[np.ndarray]:
        arrays = super().__call__(observations)
        for index, unbounded in self._unbounded.items():
            arrays[index] = np.where(unbounded, np.arcsinh(arrays[index]), arrays[index])
        return arrays
