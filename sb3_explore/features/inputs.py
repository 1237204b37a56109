"""Observations and actions as inputs to a bonus's networks."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.core import Observations
from sb3_explore.errors import UsageError
from sb3_explore.features.moments import Moments
from sb3_explore.features.networks import small_cnn
from sb3_explore.features.spaces import Selection, categories, finite_bounds, flat_size, is_code_grid, is_picture

MAX_FLAT_INPUTS = 1_000_000
_CODES = np.arange(12)  # MiniGrid's largest is 10
_STANDARD_LIMIT = 5.0


class Inputs:
    """Turns the selected parts of a batch into tensors, and makes extractors that read them.

    Bounded values go to [−1, 1], unbounded ones are standardised, discrete ones are one-hot, and pictures get a CNN.
    """

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self._coders = [_make_coder(space) for space in selection.spaces.values()]
        if (size := sum(coder.shape[0] for coder in self._coders)) > MAX_FLAT_INPUTS:
            raise UsageError(
                f"This space makes {size:,} network inputs, and the limit is {MAX_FLAT_INPUTS:,}. "
                "Use select=, or a bonus that counts."
            )

    def __call__(self, observations: Observations, device: th.device) -> Any:
        return [th.as_tensor(array, dtype=th.float32, device=device) for array in self.arrays(observations)]

    def arrays(self, observations: Observations) -> list[np.ndarray]:
        return [coder(array) for coder, array in zip(self._coders, self.selection(observations), strict=True)]

    @property
    def is_one_vector(self) -> bool:
        """Tell whether the extractor hands its input on unchanged."""
        return len(self._coders) == 1 and len(self._coders[0].shape) == 1

    def make_extractor(self) -> BaseFeaturesExtractor:
        """Return a new module that maps these inputs to one vector a row."""
        return _JoinedParts(spaces.Dict(self.selection.spaces), [coder.shape for coder in self._coders])

    def update(self, observations: Observations) -> None:
        """Follow the mean and variance of unbounded values."""
        for coder, array in zip(self._coders, self.selection(observations), strict=True):
            if isinstance(coder, _Scaled):
                coder.update(array)

    def state_dict(self) -> list[dict[str, Any]]:
        return [coder.moments.state_dict() for coder in self._coders if isinstance(coder, _Scaled)]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for coder, moments in zip([c for c in self._coders if isinstance(c, _Scaled)], state, strict=True):
            coder.moments = Moments(**moments)


class ExtractorInputs(Inputs):
    """Inputs for one of SB3's feature extractors, prepared as a policy would, but with a grid's codes left whole."""

    def __init__(self, selection: Selection, extractor: Callable[[spaces.Space], BaseFeaturesExtractor]) -> None:
        self.selection, self._extractor = selection, extractor
        self._transposed = [is_image_space(space) and _channels_last(space) for space in selection.spaces.values()]
        self._spaces = {
            key: spaces.Box(0, 255, np.roll(space.shape or (), 1).tolist(), np.uint8) if transposed else space
            for (key, space), transposed in zip(selection.spaces.items(), self._transposed, strict=True)
        }
        self._coders = []

    def __call__(self, observations: Observations, device: th.device) -> Any:
        tensors = {}
        parts = zip(self._spaces.items(), self.selection(observations), self._transposed, strict=True)
        for (key, space), array, transposed in parts:
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                array = array - space.start
            tensor = th.tensor(array, device=device)
            tensor = tensor.permute(0, 3, 1, 2) if transposed else tensor
            tensors[key] = preprocess_obs(tensor, space, normalize_images=not is_code_grid(space))
        return tensors if self.selection.is_dict else tensors["observation"]

    def make_extractor(self) -> BaseFeaturesExtractor:
        # A copy, since extractors sample their space to find their size.
        parts = deepcopy(self._spaces)
        return self._extractor(spaces.Dict(parts) if self.selection.is_dict else parts["observation"])

    def update(self, observations: Observations) -> None:
        pass


class _JoinedParts(BaseFeaturesExtractor):
    def __init__(self, space: spaces.Space, shapes: list[tuple[int, ...]]) -> None:
        cnns = {str(index): small_cnn(*shape) for index, shape in enumerate(shapes) if len(shape) == 3}
        flat_dim = sum(shape[0] for shape in shapes if len(shape) == 1)
        super().__init__(space, flat_dim + sum(dim for _, dim in cnns.values()))
        self.cnns = nn.ModuleDict({index: cnn for index, (cnn, _) in cnns.items()})

    def forward(self, parts: list[th.Tensor]) -> th.Tensor:
        features = [part if part.ndim == 2 else self.cnns[str(index)](part) for index, part in enumerate(parts)]
        return features[0] if len(features) == 1 else th.cat(features, dim=1)


def _channels_last(space: spaces.Space) -> bool:
    return bool(np.argmin(space.shape or ()) != 0)


class _Scaled:
    def __init__(self, space: spaces.Box) -> None:
        low, width, bounded = finite_bounds(space)
        self._centre = np.where(bounded, low + width / 2, 0).astype(np.float32)
        self._gain = np.where(bounded, 2 / width, 1).astype(np.float32)
        self._unbounded = np.flatnonzero(~bounded)
        self._transposed = is_picture(space) and _channels_last(space)
        self._stored_shape = space.shape if is_picture(space) else (len(low),)
        self.shape = tuple(np.roll(self._stored_shape, int(self._transposed)).tolist())
        self.moments = Moments()

    def __call__(self, array: np.ndarray) -> np.ndarray:
        values = (array.reshape(len(array), len(self._gain)) - self._centre) * self._gain
        if len(self._unbounded):
            standard = (values[:, self._unbounded] - self.moments.mean) / np.sqrt(self.moments.variance + 1e-12)
            values[:, self._unbounded] = standard.clip(-_STANDARD_LIMIT, _STANDARD_LIMIT)
        values = values.reshape(len(array), *self._stored_shape)
        return values.transpose(0, 3, 1, 2) if self._transposed else values

    def update(self, array: np.ndarray) -> None:
        if len(self._unbounded):
            self.moments.update(array.reshape(len(array), -1)[:, self._unbounded])


class _OneHot:
    def __init__(self, space: spaces.Space) -> None:
        sizes, starts = categories(space)
        self._offsets = np.cumsum(sizes) - sizes - starts
        self.shape: tuple[int, ...] = (int(sizes.sum()),)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        columns = array.reshape(len(array), len(self._offsets)).astype(np.int64) + self._offsets
        values = np.zeros((len(array), *self.shape), dtype=np.float32)
        values[np.arange(len(array))[:, None], columns] = 1
        return values


class _Codes:
    """Each byte of a tiny image as a code and as a brightness, since its space cannot say which it is."""

    def __init__(self, space: spaces.Space) -> None:
        byte = np.arange(256)[:, None]
        self._table = np.hstack([byte == _CODES, byte / 255]).astype(np.float32)
        self.shape: tuple[int, ...] = (flat_size(space) * self._table.shape[1],)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return self._table.take(array.astype(np.uint8, copy=False), axis=0).reshape(len(array), *self.shape)


def _make_coder(space: spaces.Space) -> _Scaled | _OneHot | _Codes:
    if is_code_grid(space):
        return _Codes(space)
    return _Scaled(space) if isinstance(space, spaces.Box) else _OneHot(space)
