"""The built-in bonuses' coding of observations, for a bonus of the user's own. Stored files name this class."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Observations, Transitions
from sb3_explore.errors import UsageError
from sb3_explore.features.inputs import FULL_CODING, Inputs
from sb3_explore.features.spaces import Select, Selection


class ObservationEncoder:
    """Turns observations into rows of float32 numbers, as the built-in bonuses do for their networks.

    Bounded values go to [−1, 1], unbounded ones are standardised, discrete ones are one-hot, and the parts of a Dict
    are joined. A picture is scaled by its bounds and flattened, with its channels first.

    :param space: of the observations, or of the actions to encode those
    :param select: the indices or Dict keys to keep, as in the built-in bonuses
    """

    def __init__(self, space: spaces.Space, select: Select = None) -> None:
        self._arguments = space, select
        # The width of a stack's newest frame is not known before the first steps.
        self._inputs = Inputs(Selection(space, select), {**FULL_CODING, "reads_frames": False})

    @property
    def features_dim(self) -> int:
        """How many numbers a row has."""
        return sum(math.prod(shape) for _, shape in self._inputs.layout)

    def __call__(self, observations: Observations) -> np.ndarray:
        """Return a new array of shape [rows, ``features_dim``]. This changes nothing, so ``score`` may call it."""
        _count_rows(observations)
        inputs = self._inputs(observations)
        if self._inputs.is_flat:
            return inputs
        return np.concatenate([part.reshape(len(part), math.prod(part.shape[1:])) for part in inputs], axis=1)

    def update(self, observations: Observations) -> None:
        """Update the mean and variance of the unbounded values. Until the first call, they are 0 and 1."""
        if _count_rows(observations):
            self._inputs.update(observations)

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics, for the bonus's own ``state_dict``."""
        return {"coding": dict(self._inputs.coding), "inputs": self._inputs.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what :meth:`state_dict` returned."""
        self._inputs = Inputs(self._inputs.selection, state["coding"])
        self._inputs.load_state_dict(state["inputs"])

    def __reduce__(self) -> tuple[Any, ...]:
        # A bonus with no state_dict is stored as a pickle, which must pin none of our internals.
        return type(self), self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)


def _count_rows(observations: Any) -> int:
    if isinstance(observations, Transitions):
        raise UsageError("ObservationEncoder takes batch.observations or batch.next_observations, not the batch.")
    part = next(iter(observations.values())) if isinstance(observations, dict) else observations
    if not np.ndim(part):
        raise UsageError("ObservationEncoder takes observations with rows first, not a single one.")
    return len(part)
