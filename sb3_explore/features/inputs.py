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

from sb3_explore.core import Observations, Transitions
from sb3_explore.errors import UsageError
from sb3_explore.features.channels import OneHot
from sb3_explore.features.moments import Moments
from sb3_explore.features.pictures import Frames, frame_cnn, has_frames
from sb3_explore.features.spaces import (
    LARGEST_CODE,
    Selection,
    categories,
    finite_bounds,
    flat_size,
    is_bytes,
    is_code_grid,
    is_picture,
    may_hold_codes,
)

MAX_FLAT_INPUTS = 1_000_000
_ONE_HOT_CODES = np.arange(12)  # MiniGrid's largest is 10
_STANDARD_LIMIT = 5.0
# It stretches codes from 0 to 16 over the range that bytes from 0 to 255 get.
_CODE_GAIN = 16


class Inputs:
    """Turns the selected parts of a batch into float32 arrays, and makes extractors that read them.

    Bounded values go to [−1, 1], unbounded ones are standardised, discrete ones are one-hot, and pictures get a CNN.

    :param reads_frames: read a picture as :class:`Frames` does. Otherwise all of it is scaled by its bounds.
    """

    #: Whether a grid of nothing but small bytes is stretched.
    #: A bonus that was stored without this has learned on unstretched bytes.
    reads_codes = False
    reads_frames = False

    def __init__(self, selection: Selection, reads_frames: bool = False) -> None:
        self.selection, self.reads_codes = selection, True
        self.reads_frames = reads_frames and any(map(has_frames, selection.spaces.values()))
        self._coders = [_make_coder(space, reads_frames) for space in selection.spaces.values()]
        self.is_flat = all(len(coder.shape) == 1 for coder in self._coders)
        #: How many inputs there are, if every part is flat.
        self.width = sum(coder.shape[0] for coder in self._coders)
        if self.width > MAX_FLAT_INPUTS:
            raise UsageError(
                f"This space makes {self.width:,} network inputs, and the limit is {MAX_FLAT_INPUTS:,}. "
                "Use select=, or a bonus that counts."
            )

    def __call__(self, observations: Observations) -> Any:
        """Return one array of rows if every part is flat, and otherwise a list of the parts."""
        parts = [
            _scale(coder, array, self.reads_codes) if type(coder) is _Scaled else coder(array)
            for coder, array in zip(self._coders, self.selection(observations), strict=True)
        ]
        if not self.is_flat:
            return parts
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def make_extractor(self) -> BaseFeaturesExtractor:
        """Return a new module that maps these inputs to one vector a row."""
        return _JoinedParts(spaces.Dict(self.selection.spaces), self._coders)

    def preprocess(self, tensors: Any) -> Any:
        """Finish, on the network's device, what calling this object began."""
        pairs = zip(self._coders, tensors, strict=True)
        return [coder.standardize(tensor) if type(coder) is Frames else tensor for coder, tensor in pairs]

    def find_stacks(self, steps: Transitions) -> None:
        if self.reads_frames:
            arrays = self.selection(steps.observations), self.selection(steps.next_observations)
            for coder, before, after in zip(self._coders, *arrays, strict=True):
                if type(coder) is Frames:
                    coder.find_stack(before, after)

    def update(self, observations: Observations) -> None:
        """Follow the mean and variance of pixels and of unbounded values."""
        for coder, array in zip(self._coders, self.selection(observations), strict=True):
            if type(coder) is Frames:
                coder.update(array)
            elif isinstance(coder, _Scaled) and len(coder.unbounded):
                coder.moments.update(array.reshape(len(array), -1)[:, coder.unbounded])
                _standardise_by(coder, coder.moments)

    def state_dict(self) -> list[dict[str, Any]]:
        return [coder.state_dict() for coder in self._coders if isinstance(coder, _Scaled | Frames)]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for coder, own in zip([c for c in self._coders if isinstance(c, _Scaled | Frames)], state, strict=True):
            coder.load_state_dict(own)


class ExtractorInputs(Inputs):
    """Inputs for one of SB3's feature extractors, prepared as a policy would, but with a grid's codes left whole."""

    def __init__(self, selection: Selection, extractor: Callable[[spaces.Space], BaseFeaturesExtractor]) -> None:
        self.selection, self._extractor = selection, extractor
        self._transposed = [is_image_space(space) and _channels_last(space) for space in selection.spaces.values()]
        self._spaces = {
            key: spaces.Box(0, 255, np.roll(space.shape or (), 1).tolist(), np.uint8) if transposed else space
            for (key, space), transposed in zip(selection.spaces.items(), self._transposed, strict=True)
        }
        self._coders, self.is_flat = [], False

    def __call__(self, observations: Observations) -> Any:
        arrays = []
        for space, array, transposed in zip(
            self._spaces.values(), self.selection(observations), self._transposed, strict=True
        ):
            # A copy, since an extractor may work in place.
            array = array - space.start if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else array.copy()
            arrays.append(array.transpose(0, 3, 1, 2) if transposed else array)
        return arrays

    def preprocess(self, tensors: Any) -> Any:
        parts = {
            key: preprocess_obs(tensor, space, normalize_images=not is_code_grid(space))
            for (key, space), tensor in zip(self._spaces.items(), tensors, strict=True)
        }
        return parts if self.selection.is_dict else parts["observation"]

    def make_extractor(self) -> BaseFeaturesExtractor:
        # A copy, since extractors sample their space to find their size.
        parts = deepcopy(self._spaces)
        return self._extractor(spaces.Dict(parts) if self.selection.is_dict else parts["observation"])

    def update(self, observations: Observations) -> None:
        pass


class _JoinedParts(BaseFeaturesExtractor):
    def __init__(self, space: spaces.Space, coders: list[Any]) -> None:
        cnns = {
            str(index): (frame_cnn if type(coder) is Frames else _small_cnn)(*coder.shape)
            for index, coder in enumerate(coders)
            if len(coder.shape) == 3
        }
        flat_dim = sum(coder.shape[0] for coder in coders if len(coder.shape) == 1)
        super().__init__(space, flat_dim + sum(dim for _, dim in cnns.values()))
        self.cnns = nn.ModuleDict({index: cnn for index, (cnn, _) in cnns.items()})

    def forward(self, parts: list[th.Tensor]) -> th.Tensor:
        # Convolutions run quickest with the channels last in memory.
        features = [
            part if part.ndim == 2 else self.cnns[str(index)](part.contiguous(memory_format=th.channels_last))
            for index, part in enumerate(parts)
        ]
        return features[0] if len(features) == 1 else th.cat(features, dim=1)


def _small_cnn(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """Return convolutions that halve an image of any size until it is small, and their number of outputs."""
    layers: list[nn.Module] = []
    while max(height, width) > 6:
        filters = 32 if layers else 16
        layers += [nn.Conv2d(channels, filters, kernel_size=3, stride=2, padding=1), nn.ReLU(inplace=True)]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width


def _channels_last(space: spaces.Space) -> bool:
    return bool(np.argmin(space.shape or ()) != 0)


class _Scaled:
    """How a Box is scaled: (x − centre)·gain, within low and high."""

    def __init__(self, space: spaces.Box) -> None:
        low, width, bounded = finite_bounds(space)
        # Single precision would lose the small changes of a large 64-bit value.
        precision = np.float64 if space.dtype.itemsize > 4 and not bounded.all() else np.float32
        self.centre = np.where(bounded, low + width / 2, 0).astype(precision)[None]
        self.gain = np.where(bounded, 2 / width, 1).astype(precision)[None]
        self.unbounded = np.flatnonzero(~bounded)
        self.high = np.where(bounded, np.inf, _STANDARD_LIMIT).astype(np.float32)[None]
        self.low = -self.high
        self.may_hold_codes = may_hold_codes(space) and is_bytes(space)
        self.picture_shape = space.shape if is_picture(space) else None
        self.transposed = is_picture(space) and _channels_last(space)
        self.shape = tuple(np.roll(self.picture_shape or (len(low),), int(self.transposed)).tolist())
        self.moments = Moments()

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _standardise_by(self, Moments(**state))


def _scale(part: _Scaled, array: np.ndarray, reads_codes: bool) -> np.ndarray:
    array = array.reshape(len(array), part.gain.size)
    values = array.astype(part.centre.dtype)
    values -= part.centre
    if part.may_hold_codes and reads_codes and True in (rows := array.max(axis=1) <= LARGEST_CODE).tolist():
        values[rows] += (_CODE_GAIN - 1) * array[rows].astype(values.dtype)
    values *= part.gain
    values = values.astype(np.float32, copy=False)
    if len(part.unbounded):
        np.minimum(np.maximum(values, part.low, out=values), part.high, out=values)
    if part.picture_shape is None:
        return values
    values = values.reshape(len(array), *part.picture_shape)
    return values.transpose(0, 3, 1, 2) if part.transposed else values


def _standardise_by(part: _Scaled, moments: Moments) -> None:
    part.moments = moments
    part.centre[0, part.unbounded] = moments.mean
    part.gain[0, part.unbounded] = 1 / np.sqrt(moments.variance + 1e-12)


class Codes:
    """Each byte of a tiny image as a code and as a brightness, since its space cannot say which it is."""

    def __init__(self, space: spaces.Space) -> None:
        byte = np.arange(256)[:, None]
        self._table = np.hstack([byte == _ONE_HOT_CODES, byte / 255]).astype(np.float32)
        self.shape: tuple[int, ...] = (flat_size(space) * self._table.shape[1],)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return self._table.take(array.astype(np.uint8, copy=False), axis=0).reshape(len(array), *self.shape)


def _make_coder(space: Any, reads_frames: bool) -> Any:
    if reads_frames and has_frames(space):
        return Frames(space)
    if is_code_grid(space):
        return Codes(space)
    return _Scaled(space) if isinstance(space, spaces.Box) else OneHot(*categories(space))
