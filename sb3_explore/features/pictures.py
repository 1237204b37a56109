"""Pictures as inputs to a bonus's networks: the newest frame alone, with each pixel standardised.

That is what RND's authors feed theirs (Burda et al., 2018). A whole stack would make the padding at the start of an
episode look new, and with it every change of pace.
"""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_explore.features.moments import Moments
from sb3_explore.features.spaces import finite_bounds, is_bytes, is_picture

_LIMIT = 5.0
# As a share of the pixels' range. Without it, a pixel that flickers by one grey level would count as much as a sprite.
_LEAST_DEVIATION = 0.01
_WITHOUT_BOUNDS = np.reshape([0, 1, 1e-6], (3, 1, 1, 1))
_SMALLEST_SIDE = 32
_LARGEST_LAST_SIDE = 6
_VALUES_AT_ONCE = 2**18


def has_frames(space: spaces.Space) -> bool:
    """Tell whether this is a picture: [height, width], that with channels first or last, or a stack of the latter."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 4):
        return is_picture(space)
    sides = space.shape if len(space.shape) == 2 else space.shape[1:3]
    return is_bytes(space) and min(sides) >= _SMALLEST_SIDE


class Frames:
    """Picks the newest frame out of each observation, and follows each of its pixels' mean and variance.

    A space cannot say whether its channels are a stack, so all of them are read until the steps show one.
    """

    def __init__(self, space: spaces.Box) -> None:
        self._is_channels_last = len(space.shape) == 4 or (len(space.shape) == 3 and np.argmin(space.shape) != 0)
        low, width, bounded = (self._channels_first(x.reshape(1, *space.shape))[0] for x in finite_bounds(space))
        #: Channels, height and width. The channels are those of the whole stack.
        self.shape = low.shape
        # Each pixel's centre and deviation before any has been seen, and its least deviation.
        self._from_bounds = np.where(bounded, [low + width / 2, width / 2, _LEAST_DEVIATION * width], _WITHOUT_BOUNDS)
        self.frame_channels, self._is_settled = self.shape[0], len(space.shape) != 3
        self._follow(Moments())

    def _channels_first(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 3:
            return array[:, None]
        array = array[:, -1] if array.ndim == 5 else array
        return array.transpose(0, 3, 1, 2) if self._is_channels_last else array

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """Return the newest frames with channels first, still in the environment's own type."""
        return np.require(self._channels_first(array)[:, -self.frame_channels :], requirements=["W", "C"])

    def standardize(self, frames: th.Tensor) -> th.Tensor:
        centre, gain = (th.as_tensor(array, device=frames.device) for array in (self._centre, self._gain))
        return frames.to(th.float32, copy=True).sub_(centre).mul_(gain).clamp_(-_LIMIT, _LIMIT)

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
        self._follow(moments)

    def update(self, array: np.ndarray) -> None:
        frames = self(array)
        for part in np.array_split(frames, math.ceil(frames.size / _VALUES_AT_ONCE)):
            self.moments.update(part)
        self._follow(self.moments)

    def _follow(self, moments: Moments) -> None:
        self.moments, (centre, deviation, least) = moments, self._from_bounds[:, -self.frame_channels :]
        if moments.count:
            centre, deviation = moments.mean, np.sqrt(moments.variance)
        self._centre = np.asarray(centre, np.float32)
        self._gain = np.asarray(1 / np.maximum(deviation, least), np.float32)

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict() | {"frame_channels": self.frame_channels, "is_settled": self._is_settled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        moments = dict(state)
        self.frame_channels, self._is_settled = moments.pop("frame_channels"), moments.pop("is_settled")
        self._follow(Moments(**moments))


class _FirstConvolution(nn.Conv2d):
    """Has weights for a whole stack, and uses as many as the frames that it is given have channels."""

    def forward(self, frames: th.Tensor) -> th.Tensor:
        channels = frames.shape[1]
        weight = self.weight[:, -channels:] * math.sqrt(self.in_channels / channels)
        return nn.functional.conv2d(frames, weight, self.bias, self.stride, self.padding)


def frame_cnn(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """Return convolutions that shrink a frame of any size until it is small, and their number of outputs."""
    layers: list[nn.Module] = []
    while max(height, width) > _LARGEST_LAST_SIDE:
        stride = 4 if not layers and min(height, width) >= 2 * _SMALLEST_SIDE else 2
        kind, filters = (nn.Conv2d, 32) if layers else (_FirstConvolution, 16)
        layers += [kind(channels, filters, 2 * stride - 1, stride, stride - 1), nn.LeakyReLU(0.2, inplace=True)]
        channels, height, width = filters, math.ceil(height / stride), math.ceil(width / stride)
    return nn.Sequential(*layers, nn.Flatten()), channels * height * width
