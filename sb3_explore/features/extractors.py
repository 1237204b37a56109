"""Feature extractors for policies. Scaling lives inside the policy, so ``predict`` takes raw observations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.errors import UsageError, check_bool, check_integer, check_number
from sb3_explore.features.channels import STANDARD_LIMIT, Channels, ChannelStatistics, standardize
from sb3_explore.features.spaces import finite_bounds, flat_size
from sb3_explore.features.sparse import as_inputs
from sb3_explore.formulas.scalars import scalar

_MOST_FREQUENCIES = 4096
# Of a sine, beside channels of deviation 1.
_AMPLITUDE = 0.5
# With more, a network has enough to tell states apart by, and sines slowed it down.
_MOST_CHANNELS_WITH_SINES = 3

# How many objects, colours and states a MiniGrid tile can have. Each is one flag, of a channel and a code.
_CODES_BY_CHANNEL = (11, 6, 3)
_GRID_CHANNELS = np.arange(len(_CODES_BY_CHANNEL)).repeat(_CODES_BY_CHANNEL)
_GRID_CODES = np.concatenate([np.arange(size, dtype=np.uint8) for size in _CODES_BY_CHANNEL])[:, None]
_FLAG_DEVIATION = 0.5
# So that the rarest flag counts 5 at most.
_LEAST_FLAG_VARIANCE = 0.01
# A rarer flag stays zero while it is down, so that its column can be skipped.
_LEAST_CENTRED_SHARE = 0.02


class ScaledExtractor(BaseFeaturesExtractor):
    """Flattens a Box and maps its bounds to ±``limit``. Dimensions with no bounds pass unchanged."""

    gain: th.Tensor
    offset: th.Tensor

    def __init__(self, observation_space: spaces.Space, limit: float = 1.0) -> None:
        if not isinstance(observation_space, spaces.Box):
            raise UsageError(f"ScaledExtractor needs a Box observation space, not {observation_space}.")
        super().__init__(observation_space, flat_size(observation_space))
        check_number("limit", limit, 0, above=True)
        low, width, bounded = finite_bounds(observation_space)
        gain = np.where(bounded, 2 * limit / width, 1.0)
        self.register_buffer("gain", th.tensor(gain, dtype=th.float32))
        self.register_buffer("offset", th.tensor(np.where(bounded, -limit - low * gain, 0.0), dtype=th.float32))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return th.addcmul(self.offset, observations.flatten(1), self.gain)


class StandardizedExtractor(BaseFeaturesExtractor):
    """Flattens any observation, standardises each channel, and can add Fourier features of the result.

    Our algorithms keep the running mean and deviation up to date as they learn. Those are saved with the policy.
    A channel that has only ever been 0 or 1 passes unchanged.

    :param n_frequencies: how many sines to add, each of one channel. They let a policy differ between nearby states.
    :param frequency: the typical one, in radians for each deviation of the channel
    """

    statistics: th.Tensor
    centre: th.Tensor
    gain: th.Tensor
    projection: th.Tensor
    phases: th.Tensor

    def __init__(self, observation_space: spaces.Space, n_frequencies: int = 0, frequency: float = 4.0) -> None:
        channels = Channels(observation_space)
        count = check_integer("n_frequencies", n_frequencies, 0, _MOST_FREQUENCIES) * channels.has_numbers
        super().__init__(observation_space, (width := channels.shape[0]) + count)
        self._channels = channels
        # By a formula, so that all networks of a model have the same ones. Irrational steps spread them evenly.
        spread = np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1
        self._frequencies = check_number("frequency", frequency, 0) * (0.25 + 1.5 * spread)
        self._phases = np.arange(1, count + 1) * math.sqrt(2) % 1 * 2 * math.pi
        self.register_buffer("statistics", th.zeros(ChannelStatistics.ROWS, width, dtype=th.float64))
        self.register_buffer("centre", th.zeros(width))
        self.register_buffer("gain", th.ones(width))
        self.register_buffer("projection", th.zeros(width, count))
        self.register_buffer("phases", th.zeros(count))

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        parts = [observations[key] for key in self._channels.keys] if isinstance(observations, dict) else [observations]
        rows = (th.cat([part.flatten(1) for part in parts], dim=1) - self.centre) * self.gain
        rows = rows.clamp(-STANDARD_LIMIT, STANDARD_LIMIT)
        return th.cat([rows, _AMPLITUDE * th.addmm(self.phases, rows, self.projection).sin()], dim=1)

    def encoding(self) -> Callable[[Any], np.ndarray]:
        """Return SB3's preprocessing followed by this module, in NumPy, on the memory of its buffers."""
        centre, gain, phases = (buffer.numpy()[None] for buffer in (self.centre, self.gain, self.phases))
        channels, projection, amplitude = self._channels, self.projection.numpy(), scalar(_AMPLITUDE)

        def encode(observations: Any) -> np.ndarray:
            rows = standardize(channels(observations), centre, gain)
            if not phases.size:
                return rows
            return np.concatenate([rows, amplitude * np.sin(rows.dot(projection) + phases)], axis=1)

        return encode if channels.has_numbers else channels

    def update(self, observations: Any, n_envs: int) -> None:
        """Take in consecutive observations: one row for each environment, then one for each again, and so on."""
        if not self._channels.has_numbers:
            return
        statistics, rows = ChannelStatistics(self.statistics.numpy(force=True)), self._channels(observations)
        statistics.update(rows, rows[n_envs:] - rows[:-n_envs])
        # Sines of noise, or of a flag, would only give the networks more to overfit. The others take turns.
        smooth = (statistics.is_number & ~statistics.is_noise()).nonzero()[0]
        smooth = smooth if len(smooth) <= _MOST_CHANNELS_WITH_SINES else smooth[:0]
        projection = np.zeros(self.projection.shape)
        if len(smooth):
            projection[np.resize(smooth, len(self.phases)), np.arange(len(self.phases))] = self._frequencies
        buffers = self.statistics, self.centre, self.gain, self.projection, self.phases
        arrays = statistics.table, *statistics.centre_and_gain(), projection, self._phases * bool(len(smooth))
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.copy_(th.from_numpy(array))


class GridExtractor(BaseFeaturesExtractor):
    """MiniGrid's view, with each tile's object, colour and state one-hot.

    :param standardize: centre and scale each flag by how often it has been up, so that a key or a door stands out
        from the walls. Our algorithms and learned bonuses keep those frequencies up to date, and save them.
    """

    channels: th.Tensor
    codes: th.Tensor
    counts: th.Tensor
    centre: th.Tensor
    gain: th.Tensor
    standardize = False

    def __init__(self, observation_space: spaces.Space, standardize: bool = False) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or observation_space.dtype != np.uint8 or shape[0] != len(_CODES_BY_CHANNEL):
            raise UsageError(f"GridExtractor needs MiniGrid's view, channels first, not {observation_space}.")
        super().__init__(observation_space, sum(_CODES_BY_CHANNEL) * shape[1] * shape[2])
        self.register_buffer("channels", th.tensor(_GRID_CHANNELS), persistent=False)
        self.register_buffer("codes", th.tensor(_GRID_CODES).float(), persistent=False)
        self.standardize = check_bool("standardize", standardize)
        if standardize:
            # How often each flag was up, and then the number of views.
            self.register_buffer("counts", th.zeros(self.features_dim + 1, dtype=th.int64))
            self.register_buffer("centre", th.zeros(self.features_dim))
            self.register_buffer("gain", th.ones(self.features_dim))

    def forward(self, observations: th.Tensor) -> th.Tensor:
        # SB3 takes the view for a picture and divides it by 255, unless the policy has normalize_images=False.
        tiles = observations.flatten(2)
        tiles = th.where(tiles < 1, (tiles * 255).round_(), tiles)
        flags = tiles.index_select(1, self.channels).eq_(self.codes).flatten(1)
        return (flags - self.centre) * self.gain if self.standardize else flags

    def _flags(self, observations: np.ndarray) -> np.ndarray:
        tiles = np.asarray(observations, dtype=np.uint8).reshape(len(observations), len(_CODES_BY_CHANNEL), -1)
        return (tiles.take(_GRID_CHANNELS, axis=1) == _GRID_CODES).reshape(len(tiles), -1)

    def encode(self, observations: np.ndarray) -> np.ndarray:
        """Do the same in NumPy, for views that nothing has divided. Unused columns may be left out."""
        if self.standardize:
            return as_inputs(self._flags(observations), self.centre.numpy(), self.gain.numpy())
        return as_inputs(self._flags(observations))

    def update(self, observations: Any, n_envs: int = 1) -> None:
        """:param observations: views; or a dict that holds them, where this is a part of another extractor"""
        if isinstance(observations, dict):
            observations = next(x for x in observations.values() if x.shape[1:] == self._observation_space.shape)
        flags = self._flags(observations)
        self.counts += th.as_tensor(np.append(np.add.reduce(flags, dtype=np.int32), len(flags))).to(self.counts)
        shares = self.counts[:-1] / self.counts[-1]
        self.centre.copy_(shares * (shares > _LEAST_CENTRED_SHARE))
        self.gain.copy_(_FLAG_DEVIATION / (shares * (1 - shares) + _LEAST_FLAG_VARIANCE).sqrt())


def standardizers(network: nn.Module) -> list[StandardizedExtractor | GridExtractor]:
    """Return the extractors in a network whose ``update`` must be shown new observations."""
    extractors = (part for part in network.modules() if isinstance(part, StandardizedExtractor | GridExtractor))
    return [part for part in extractors if isinstance(part, StandardizedExtractor) or part.standardize]
