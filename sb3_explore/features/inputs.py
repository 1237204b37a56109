"""Observations and actions as inputs to a bonus's networks. Each kind of space has a coder."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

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
from sb3_explore.features.spaces import (
    LARGEST_CODE,
    Selection,
    categories,
    finite_bounds,
    flat_size,
    is_bytes,
    is_code_grid,
    is_picture,
    is_wide,
    may_hold_codes,
)

#: Which coders may be used. A stored bonus keeps the coding that it has learned on.
Coding: TypeAlias = Mapping[str, bool]
FULL_CODING: Coding = {"reads_codes": True, "reads_frames": True, "reads_residues": True}

MAX_FLAT_INPUTS = 1_000_000
_STANDARD_LIMIT = 5.0
_ONE_HOT_CODES = np.arange(12)  # MiniGrid's largest is 10
# It stretches codes from 0 to 16 over the range that bytes from 0 to 255 get.
_CODE_GAIN = 16
_MOST_CATEGORIES = 10_000
# Primes, so that the remainders tell 10¹² values apart, and two values under a million share one at most.
_MODULI = (1009, 1013, 1019, 1021)
# As a share of the pixels' range. Without it, a pixel that flickers by one grey level would count as much as a sprite.
_LEAST_DEVIATION = 0.01
_WITHOUT_BOUNDS = np.reshape([0, 1, 1e-6], (3, 1, 1, 1))
_SMALLEST_SIDE = 32
_LARGEST_LAST_SIDE = 6
_VALUES_AT_ONCE = 2**18


class Inputs:
    """Turns the selected parts of a batch into float32 arrays, and makes extractors that read them.

    Bounded values go to [−1, 1], unbounded ones are standardised, discrete ones are one-hot, and pictures get a CNN.
    """

    def __init__(self, selection: Selection, coding: Coding = FULL_CODING) -> None:
        self.selection, self.coding = selection, coding
        self._coders = [make_coder(space, coding) for space in selection.spaces.values()]
        self.reads_frames = any(type(coder) is Frames for coder in self._coders)
        self.is_flat = all(len(coder.shape) == 1 for coder in self._coders)
        #: How many inputs there are, if every part is flat.
        self.width = sum(coder.shape[0] for coder in self._coders)
        if self.width > MAX_FLAT_INPUTS:
            raise UsageError(
                f"This space makes {self.width:,} network inputs, and the limit is {MAX_FLAT_INPUTS:,}. "
                "Use select=, or a bonus that counts."
            )

    @property
    def layout(self) -> list[tuple[type, tuple[int, ...]]]:
        """How each part is coded. Networks that were made for one layout do not fit another."""
        return [(type(coder), coder.shape) for coder in self._coders]

    @property
    def block_sizes(self) -> list[int]:
        """How many columns each one-hot block of categories has."""
        return [size for coder in self._coders if type(coder) is Categories for size in coder.sizes.tolist()]

    def __call__(self, observations: Observations) -> Any:
        """Return one array of rows if every part is flat, and otherwise a list of the parts."""
        parts = [coder(array) for coder, array in zip(self._coders, self.selection(observations), strict=True)]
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
        """Update the mean and variance of pixels and of unbounded values."""
        for coder, array in zip(self._coders, self.selection(observations), strict=False):
            if isinstance(coder, _Scaled | Frames):
                coder.update(array)

    def state_dict(self) -> list[dict[str, Any]]:
        return [coder.state_dict() for coder in self._coders if isinstance(coder, _Scaled | Frames)]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for coder, own in zip([c for c in self._coders if isinstance(c, _Scaled | Frames)], state, strict=True):
            coder.load_state_dict(own)


class ExtractorInputs(Inputs):
    """Inputs for one of SB3's feature extractors, prepared as a policy would, but with a grid's codes left whole."""

    def __init__(
        self, selection: Selection, extractor: Callable[[spaces.Space], BaseFeaturesExtractor], coding: Coding
    ) -> None:
        self.selection, self._extractor, self.coding = selection, extractor, coding
        self._transposed = [is_image_space(space) and _channels_last(space) for space in selection.spaces.values()]
        self._spaces = {
            key: spaces.Box(0, 255, np.roll(space.shape or (), 1).tolist(), np.uint8) if transposed else space
            for (key, space), transposed in zip(selection.spaces.items(), self._transposed, strict=True)
        }
        self._coders, self.is_flat, self.reads_frames = [], False, False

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


def make_coder(space: Any, coding: Coding) -> Any:
    """Return a function from a part's rows to its inputs, which has the ``shape`` of one row of those."""
    if coding["reads_frames"] and has_frames(space):
        return Frames(space)
    if is_code_grid(space):
        return Codes(space)
    if not isinstance(space, spaces.Box):
        return Categories(space, coding["reads_residues"])
    is_stretched = coding["reads_codes"] and may_hold_codes(space) and is_bytes(space)
    return _ScaledCodes(space) if is_stretched else _Scaled(space)


class Categories:
    """Each entry one-hot. An entry with very many values gives a few remainders, each one-hot, to bound the cost."""

    def __init__(self, space: spaces.Space, reads_residues: bool) -> None:
        sizes, starts = categories(space)
        blocks = [_MODULI if reads_residues and size > _MOST_CATEGORIES else (size,) for size in sizes.tolist()]
        #: How many columns each block has.
        self.sizes = np.concatenate(blocks)
        self._entries = np.arange(len(sizes)).repeat(list(map(len, blocks))) if len(self.sizes) > len(sizes) else None
        self._one_hot = OneHot(self.sizes, starts if self._entries is None else 0)
        self._starts, self.shape = starts, self._one_hot.shape

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if self._entries is None:
            return self._one_hot(array)
        values = array.astype(np.int64).reshape(len(array), len(self._starts)) - self._starts
        return self._one_hot(values[:, self._entries] % self.sizes)


class Codes:
    """Each byte of a tiny image as a code and as a brightness, since its space cannot say which it is."""

    def __init__(self, space: spaces.Space) -> None:
        byte = np.arange(256)[:, None]
        self._table = np.hstack([byte == _ONE_HOT_CODES, byte / 255]).astype(np.float32)
        self.shape: tuple[int, ...] = (flat_size(space) * self._table.shape[1],)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return self._table.take(array.astype(np.uint8, copy=False), axis=0).reshape(len(array), *self.shape)


class _Scaled:
    """A Box as (x − centre)·gain. Its bounds give those two, or its running moments where it has none."""

    def __init__(self, space: spaces.Box) -> None:
        low, width, bounded = finite_bounds(space)
        # Single precision would lose the small changes of a large value.
        is_far = is_wide(space) and not (bounded & (np.abs(low) <= width)).all()
        precision = np.float64 if is_far else np.float32
        self.centre = np.where(bounded, low + width / 2, 0).astype(precision)[None]
        self.gain = np.where(bounded, 2 / width, 1).astype(precision)[None]
        self.unbounded = np.flatnonzero(~bounded)
        self.high = np.where(bounded, np.inf, _STANDARD_LIMIT).astype(np.float32)[None]
        self.low = -self.high
        self.picture_shape = space.shape if is_picture(space) else None
        self.transposed = is_picture(space) and _channels_last(space)
        self.shape = tuple(np.roll(self.picture_shape or (len(low),), int(self.transposed)).tolist())
        self.moments = Moments()

    def _as_floats(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(self.centre.dtype)

    def __call__(self, array: np.ndarray) -> np.ndarray:
        values = self._as_floats(array.reshape(len(array), self.gain.size))
        values -= self.centre
        values *= self.gain
        values = values.astype(np.float32, copy=False)
        if len(self.unbounded):
            np.minimum(np.maximum(values, self.low, out=values), self.high, out=values)
        if self.picture_shape is None:
            return values
        values = values.reshape(len(array), *self.picture_shape)
        return values.transpose(0, 3, 1, 2) if self.transposed else values

    def update(self, array: np.ndarray) -> None:
        if len(self.unbounded):
            self.moments.update(array.reshape(len(array), -1)[:, self.unbounded])
            self._standardize_by(self.moments)

    def _standardize_by(self, moments: Moments) -> None:
        self.moments = moments
        self.centre[0, self.unbounded] = moments.mean
        self.gain[0, self.unbounded] = 1 / np.sqrt(moments.variance + 1e-12)

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._standardize_by(Moments(**state))


class _ScaledCodes(_Scaled):
    """Many bytes. A row of nothing but small ones is a grid of codes, and is stretched."""

    def _as_floats(self, rows: np.ndarray) -> np.ndarray:
        values = super()._as_floats(rows)
        if True in (is_grid := rows.max(axis=1) <= LARGEST_CODE).tolist():
            values[is_grid] *= _CODE_GAIN
        return values


def _channels_last(space: spaces.Space) -> bool:
    return bool(np.argmin(space.shape or ()) != 0)


def has_frames(space: spaces.Space) -> bool:
    """Tell whether this is a picture: [height, width], that with channels first or last, or a stack of the latter."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 4):
        return is_picture(space)
    sides = space.shape if len(space.shape) == 2 else space.shape[1:3]
    return is_bytes(space) and min(sides) >= _SMALLEST_SIDE


class Frames:
    """Picks the newest frame out of each observation, and keeps each of its pixels' mean and variance.

    That is what RND's authors feed their networks (Burda et al., 2018). A whole stack would make the padding at the
    start of an episode look new, and with it every change of pace.

    A space cannot say whether its channels are a stack, so all of them are read until the steps show one.
    """

    def __init__(self, space: spaces.Box) -> None:
        self._is_channels_last = len(space.shape) == 4 or (len(space.shape) == 3 and np.argmin(space.shape) != 0)
        self._is_wide = is_wide(space)
        low, width, bounded = (self._channels_first(x.reshape(1, *space.shape))[0] for x in finite_bounds(space))
        #: Channels, height and width. The channels are those of the whole stack.
        self.shape = low.shape
        # Each pixel's centre and deviation before any has been seen, and its least deviation.
        self._from_bounds = np.where(bounded, [low + width / 2, width / 2, _LEAST_DEVIATION * width], _WITHOUT_BOUNDS)
        self.frame_channels, self._is_settled = self.shape[0], len(space.shape) != 3
        self._standardize_by(Moments())

    def _channels_first(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 3:
            return array[:, None]
        array = array[:, -1] if array.ndim == 5 else array
        return array.transpose(0, 3, 1, 2) if self._is_channels_last else array

    def _newest(self, array: np.ndarray) -> np.ndarray:
        return np.require(self._channels_first(array)[:, -self.frame_channels :], requirements=["W", "C"])

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """Return the newest frames with channels first: in their own type, or centred if float32 cannot hold that."""
        frames = self._newest(array)
        return (frames - self._wide_centre).astype(np.float32) if self._is_wide else frames

    def standardize(self, frames: th.Tensor) -> th.Tensor:
        centre, gain = (th.as_tensor(array, device=frames.device) for array in (self._centre, self._gain))
        return frames.to(th.float32, copy=True).sub_(centre).mul_(gain).clamp_(-_STANDARD_LIMIT, _STANDARD_LIMIT)

    def find_stack(self, observations: np.ndarray, next_observations: np.ndarray) -> None:
        """In a stack, each step moves the channels along by one frame. The first steps that change anything tell.

        Until then, a stack shows by frames that agree in most of their pixels that are not black.
        """
        if self._is_settled:
            return
        before, after = self._channels_first(observations), self._channels_first(next_observations)
        moved, channels = (before != after).any(axis=(1, 2, 3)), self.shape[0]

        def is_frame(size: int) -> bool:
            if moved.any():  # in half of the steps, since a simulator may give no true final observation
                return (before[moved, size:] == after[moved, :-size]).all(axis=(1, 2, 3)).mean() > 0.5
            newer, older = after[:, size:], after[:, :-size]
            return ((newer == older) & (newer != 0)).sum() > 0.6 * np.count_nonzero(np.maximum(newer, older))

        found = next((size for size in range(1, channels) if channels % size == 0 and is_frame(size)), channels)
        moments = self.moments if found == self.frame_channels else Moments()
        self.frame_channels, self._is_settled = found, bool(moved.any())
        self._standardize_by(moments)

    def update(self, array: np.ndarray) -> None:
        frames = self._newest(array)
        for part in np.array_split(frames, math.ceil(frames.size / _VALUES_AT_ONCE)):
            self.moments.update(part)
        self._standardize_by(self.moments)

    def _standardize_by(self, moments: Moments) -> None:
        self.moments, (centre, deviation, least) = moments, self._from_bounds[:, -self.frame_channels :]
        if moments.count:
            centre, deviation = moments.mean, np.sqrt(moments.variance)
        self._wide_centre, self._centre = centre, np.asarray(0 if self._is_wide else centre, np.float32)
        self._gain = np.asarray(1 / np.maximum(deviation, least), np.float32)

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict() | {"frame_channels": self.frame_channels, "is_settled": self._is_settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moments = dict(state)
        self.frame_channels, self._is_settled = moments.pop("frame_channels"), moments.pop("is_settled")
        self._standardize_by(Moments(**moments))


class _JoinedParts(BaseFeaturesExtractor):
    def __init__(self, space: spaces.Space, coders: list[Any]) -> None:
        cnns = {
            str(index): (_frame_cnn if type(coder) is Frames else _small_cnn)(*coder.shape)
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
    while max(height, width) > _LARGEST_LAST_SIDE:
        filters = 32 if layers else 16
        layers += [nn.Conv2d(channels, filters, kernel_size=3, stride=2, padding=1), nn.ReLU(inplace=True)]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width


class _FirstConvolution(nn.Conv2d):
    """Has weights for a whole stack, and uses as many as the frames that it is given have channels."""

    def forward(self, frames: th.Tensor) -> th.Tensor:
        channels = frames.shape[1]
        weight = self.weight[:, -channels:] * math.sqrt(self.in_channels / channels)
        return nn.functional.conv2d(frames, weight, self.bias, self.stride, self.padding)


def _frame_cnn(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """Return convolutions that shrink a frame of any size until it is small, and their number of outputs."""
    layers: list[nn.Module] = []
    while max(height, width) > _LARGEST_LAST_SIDE:
        stride = 4 if not layers and min(height, width) >= 2 * _SMALLEST_SIDE else 2
        kind, filters = (nn.Conv2d, 32) if layers else (_FirstConvolution, 16)
        layers += [kind(channels, filters, 2 * stride - 1, stride, stride - 1), nn.LeakyReLU(0.2, inplace=True)]
        channels, height, width = filters, math.ceil(height / stride), math.ceil(width / stride)
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width
