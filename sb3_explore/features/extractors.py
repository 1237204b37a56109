"""Feature extractors for policies. Scaling lives inside the policy, so ``predict`` takes raw observations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.core import migrations
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number
from sb3_explore.features.channels import Channels, ChannelStatistics, as_inputs
from sb3_explore.features.grids import Grid, holds_whole_numbers
from sb3_explore.features.spaces import LARGEST_CODE_GRID, finite_bounds, flat_size, has_numeric_goals, parts
from sb3_explore.formulas import multiples, scalar

_MOST_FREQUENCIES = 4096
# Of a sine, beside channels of deviation 1.
_AMPLITUDE = 0.5
# With more, a network has enough to tell states apart by, and sines slowed it down.
_MOST_CHANNELS_WITH_SINES = 3
# In deviations.
_LINEAR_RANGE = 6.0
_WILD_SHARE = 0.005
# About that of a channel that fills its bounds.
_DEVIATION_OF_WIDTH = 1 / 4
_LOOSE_BOUNDS = 300
# How much wider a state with no bounds is taken to become. With 1, PPO often stayed on a lure.
_USUAL_GROWTH = 2.5
# Values this many deviations out are in another range. Its features lie around 5, where the first range has few.
_FAR, _FAR_SHIFT = 100.0, 5.0
_LEAST_FAR_ROWS = 16
_LEAST_READABLE = 1 / 16
_PRECISION_OF_CENTRE = 1e-14

# Of a flag in a view, so that a network learns from the views sooner than from the grid as a whole.
_VIEW_GAIN = 3.0
_MOST_VIEWS = 16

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
    """Flattens a Box and maps its bounds to ``±limit``. Dimensions with no bounds pass unchanged."""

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

    Our algorithms measure each channel's mean and deviation before their first gradient step. Those then stay as they
    are, and are saved with the policy. Beyond six deviations a value grows by its logarithm. If a channel later
    moves to a quite different range, that range gets a scale of its own, and the first is read as before. A channel
    that has only been 0 or 1 passes unchanged.

    :param n_frequencies: how many sines to add, each of one channel. They let a policy differ between nearby states.
    :param frequency: the typical one, in radians for each deviation of the channel
    :param max_categories: a category with more values than this is one-hot as two digits, which keeps the network small
    :param relative_goal: read a Dict's ``desired_goal`` as its difference from ``achieved_goal``
    """

    #: [2, channels]. The mean is the sum of both rows: one float32 cannot hold a Unix time, and MPS has no float64.
    centre: th.Tensor
    gain: th.Tensor
    #: The same for values that are far from that range. The gain is 0 until there have been enough to measure.
    far_centre: th.Tensor
    far_gain: th.Tensor
    is_fitted: th.Tensor
    #: The channels that have had one value so far.
    is_constant: th.Tensor
    #: How far a value is left as it is, and the weight of the logarithm beyond.
    tail: th.Tensor
    projection: th.Tensor
    phases: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        n_frequencies: int = 0,
        frequency: float = 4.0,
        max_categories: int | None = None,
        relative_goal: bool = False,
    ) -> None:
        most = None if max_categories is None else check_integer("max_categories", max_categories)
        if check_bool("relative_goal", relative_goal) and not has_numeric_goals(observation_space):
            raise UsageError("relative_goal needs a Dict whose achieved_goal and desired_goal are Boxes of one shape.")
        channels = Channels(observation_space, most, relative_goal)
        count = check_integer("n_frequencies", n_frequencies, 0, _MOST_FREQUENCIES) * channels.has_numbers
        super().__init__(observation_space, (width := channels.shape[0]) + count)
        self._channels = channels
        # By a formula, so that all networks of a model have the same ones. Irrational steps spread them evenly.
        spread = np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1
        self._frequencies = check_number("frequency", frequency, 0) * (0.25 + 1.5 * spread)
        self._phases = np.arange(1, count + 1) * math.sqrt(2) % 1 * 2 * math.pi
        self.register_buffer("centre", th.zeros(2, width))
        self.register_buffer("gain", th.ones(width))
        self.register_buffer("far_centre", th.zeros(2, width))
        self.register_buffer("far_gain", th.zeros(width))
        self.register_buffer("is_fitted", th.tensor(False))
        self.register_buffer("is_constant", th.zeros(width, dtype=th.bool))
        self.register_buffer("tail", th.tensor([_LINEAR_RANGE, 1.0]))
        self.register_buffer("projection", th.zeros(width, count))
        self.register_buffer("phases", th.zeros(count))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        migrations.upgrade_standardizer(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        rows = self._channels.of_tensors(observations)
        if not self._channels.has_numbers:
            return rows
        near, far = (
            (rows - centre[0] - centre[1]).float() * gain
            for centre, gain in ((self.centre, self.gain), (self.far_centre, self.far_gain))
        )
        is_far, (limit, weight) = (near.abs() > _FAR) & (self.far_gain > 0), self.tail
        rows = th.where(is_far, far, near)
        rows = rows.clamp(-limit, limit) * (1 + weight * (rows.abs() / limit).clamp(min=1).log()) + _FAR_SHIFT * is_far
        return th.cat([rows, _AMPLITUDE * th.addmm(self.phases, rows, self.projection).sin()], dim=1)

    def encoding(self) -> Callable[[Any], np.ndarray]:
        """Return SB3's preprocessing followed by this module, in NumPy, on the memory of its buffers."""
        centre, far_centre = self.centre.numpy()[:, None], self.far_centre.numpy()[:, None]
        gain, far_gain, tail = self.gain.numpy()[None], self.far_gain.numpy(), self.tail.numpy()
        channels, projection, phases = self._channels, self.projection.numpy(), self.phases.numpy()

        def encode(observations: Any) -> np.ndarray:
            rows = _standardized(values := channels.exact(observations), centre, gain)
            if np.count_nonzero(far_gain):
                is_far = (np.abs(rows) > _FAR) & (far_gain > 0)
                rows = np.where(is_far, _standardized(values, far_centre, far_gain), rows)
                _shorten_tails(rows, *tail.tolist())
                rows[is_far] += _FAR_SHIFT
            else:
                _shorten_tails(rows, *tail.tolist())
            if not phases.size:
                return rows
            return np.concatenate([rows, scalar(_AMPLITUDE) * np.sin(rows.dot(projection) + phases)], axis=1)

        return encode if channels.has_numbers else channels

    def fit(self, observations: Any, n_envs: int = 1) -> None:
        """Measure the channels. This changes what any network on top computes, so call it before that is trained.

        :param observations: consecutive ones: a row for each environment, then one for each again, and so on
        """
        if not self._channels.has_numbers:
            return
        rows = _winsorized(self._channels.exact(observations))
        statistics = ChannelStatistics(np.zeros((ChannelStatistics.ROWS, rows.shape[1])))
        statistics.update(rows, rows[n_envs:] - rows[:-n_envs])
        is_constant = (rows == rows[0]).all(axis=0)
        is_scaled = statistics.is_number & ~is_constant
        is_smooth = is_scaled & ~statistics.is_noise()
        # Sines of noise, or of a flag, would only give the networks more to overfit. The others take turns.
        smooth = is_smooth.nonzero()[0]
        smooth = smooth if len(smooth) <= _MOST_CHANNELS_WITH_SINES else smooth[:0]
        projection = np.zeros(self.projection.shape)
        if len(smooth):
            projection[np.resize(smooth, len(self.phases)), np.arange(len(self.phases))] = self._frequencies
        _assign(self.centre, _in_two_parts(np.where(is_constant, rows[0], rows.mean(axis=0)) * statistics.is_number))
        deviation = np.sqrt(np.where(is_scaled, statistics.variance, 1))
        # The first steps cover little of what the agent will reach. Bounds hint at the rest, unless they are loose.
        room = self._channels.widths * _DEVIATION_OF_WIDTH / deviation
        has_hint = is_scaled & (room > 0) & (room < _LOOSE_BOUNDS)
        growth = np.where(has_hint, np.sqrt(np.maximum(room, 1)), np.where(is_smooth, _USUAL_GROWTH, 1))
        _assign(self.gain, 1 / (deviation * growth))
        _assign(self.is_constant, is_constant)
        _assign(self.projection, projection)
        _assign(self.phases, self._phases * bool(len(smooth)))
        self.far_gain.zero_()
        self.is_fitted.fill_(True)
        self.scale_new_ranges(observations)

    def scale_new_ranges(self, observations: Any) -> None:
        """Find a scale for values unlike any before. Those in the ranges that were known give what they gave."""
        if not (self.is_fitted and self.tail[1]):  # a network has learned from the values as they are
            return
        rows = self._channels.exact(observations)
        centre, gain, is_constant = (x.numpy(force=True) for x in (self.centre, self.gain, self.is_constant))
        distances = np.abs(_standardized(rows, centre, gain))
        # What two float32 cannot hold of a constant is no movement.
        has_moved = is_constant & ((sizes := distances.max(axis=0)) > _PRECISION_OF_CENTRE * np.abs(centre[0]))
        _assign(self.gain, gain / np.where(has_moved & (sizes < _LEAST_READABLE), sizes, 1))
        _assign(self.is_constant, is_constant & ~has_moved)
        for channel in np.flatnonzero((sizes > _FAR) & (self.far_gain.numpy(force=True) == 0)).tolist():
            values = _winsorized(rows[distances[:, channel] > _FAR, channel])
            if len(values) >= _LEAST_FAR_ROWS and np.ptp(values):
                _assign(self.far_centre[:, channel], _in_two_parts(values.mean()))
                self.far_gain[channel] = 1 / values.std()

    def update(self, observations: Any, n_envs: int = 1) -> None:
        """Take in a bonus's new steps. The first are measured."""
        if self.is_fitted:
            self.scale_new_ranges(observations)
        else:
            self.fit(observations, n_envs)


def _standardized(values: np.ndarray, centre: np.ndarray, gain: np.ndarray) -> np.ndarray:
    centred = values - centre[0]
    centred -= centre[1]
    return np.multiply(centred, gain, dtype=np.float32)


def _shorten_tails(rows: np.ndarray, limit: float, weight: float) -> None:
    sizes = np.abs(rows).ravel()
    if len(beyond := (sizes > limit).nonzero()[0]):
        rows.put(beyond, np.copysign(limit * (1 + weight * np.log(sizes[beyond] / limit)), rows.take(beyond)))


def _winsorized(rows: np.ndarray) -> np.ndarray:
    """One wild reading must not set a scale for good."""
    return rows.clip(*np.quantile(rows, [_WILD_SHARE, 1 - _WILD_SHARE], axis=0, method="nearest")).astype(np.float64)


def _in_two_parts(values: Any) -> list[Any]:
    return [rounded := np.float32(values), values - rounded]


def _assign(buffer: th.Tensor, values: Any) -> None:
    """Write in place, since the NumPy back end holds views."""
    buffer.copy_(th.from_numpy(np.array(values)))


class EgocentricExtractor(StandardizedExtractor):
    """Gives what ``StandardizedExtractor`` does, followed by views of a small grid around the things that move in it.

    Such a thing is a channel, or a code, that always marks one cell, as a player or a ball does. What a network learns
    from a view holds wherever that thing is. Our algorithms find these channels when they measure the inputs, and
    until then the views are blank. Of a Dict's grids, the first is read. Other keywords go to the parent class.

    :param radius: how many cells a view reaches to each side
    :param n_views: how many things to follow at most
    :param n_frames: how many frames ``VecFrameStack`` has laid along the last axis
    """

    #: The channel at the centre of each view, or −1 while it is blank.
    followed: th.Tensor
    codes: th.Tensor
    windows: th.Tensor

    def __init__(
        self, observation_space: spaces.Space, radius: int = 3, n_views: int = 2, n_frames: int = 1, **kwargs: Any
    ) -> None:
        n_frames, n_views = check_integer("n_frames", n_frames), check_integer("n_views", n_views, 1, _MOST_VIEWS)
        grids = [Grid.of(part, n_frames) for part in parts(observation_space)]
        if (grid := next(filter(None, grids), None)) is None:
            raise UsageError(f"EgocentricExtractor needs a small grid of flags or codes, not {observation_space}.")
        is_dict = isinstance(observation_space, spaces.Dict)
        # Standardising leaves these as they are, and gives them no sines.
        self._has_only_flags = not is_dict and grid.codes == range(1, 2) and holds_whole_numbers(observation_space)
        if self._has_only_flags:
            kwargs["n_frequencies"] = 0
        super().__init__(observation_space, **kwargs)
        self._grid, self._key = grid, self._channels.keys[grids.index(grid)] if is_dict else None
        self._windows = grid.windows(check_integer("radius", radius, 1, LARGEST_CODE_GRID))
        self._codes = np.array(grid.codes)
        in_views = n_views * self._windows.shape[1] * grid.n_channels
        self._gains = np.array([1, _VIEW_GAIN], np.float32).repeat([self.features_dim, in_views])
        self._features_dim += in_views
        self.register_buffer("followed", th.full((n_views,), -1))
        self.register_buffer("codes", th.tensor(self._codes).float(), persistent=False)
        self.register_buffer("windows", th.tensor(self._windows), persistent=False)

    def _grids_in(self, observations: Any) -> Any:
        return observations if self._key is None else observations[self._key]

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        cells = self._grid.cells(self._grids_in(observations).float(), th.movedim)
        flags = nn.functional.pad((cells == self.codes).flatten(2).float(), (0, 0, 1, 0))
        places = flags.index_select(2, self.followed.clamp(min=0)).argmax(dim=1) * (self.followed >= 0)
        views = flags.gather(1, self.windows[places].flatten(1)[:, :, None].expand(-1, -1, flags.shape[2]))
        return th.cat([super().forward(observations), _VIEW_GAIN * views.flatten(1)], dim=1)

    def _flags(self, observations: Any) -> np.ndarray:
        """Return [rows, cells, channels]. The first cell is blank, and stands for any outside the grid."""
        cells = self._grid.cells(np.asarray(self._grids_in(observations)), np.moveaxis)
        flags = np.zeros((len(cells), len(self._windows), self._grid.n_channels), bool)
        flags[:, 1:] = (cells if cells.dtype == bool else cells == self._codes).reshape(flags[:, 1:].shape)
        return flags

    def encoding(self, may_skip_columns: bool = False) -> Callable[[Any], np.ndarray]:
        """:param may_skip_columns: those that a batch does not use may be left out"""
        standardized, followed, zeros = super().encoding(), self.followed.numpy(), np.zeros_like(self._gains)

        def encode(observations: Any) -> np.ndarray:
            rows, cells, channels = (flags := self._flags(observations)).shape
            places = flags[:, :, followed].argmax(axis=1) * (followed >= 0)
            seen = self._windows[places].reshape(rows, -1) + multiples(cells, rows)[:, None]
            views = flags.reshape(-1, channels).take(seen, axis=0).reshape(rows, -1)
            if may_skip_columns and self._has_only_flags and holds_whole_numbers(grids := np.asarray(observations)):
                whole = grids.reshape(rows, -1).astype(bool, copy=False)
                return as_inputs(np.concatenate([whole, views], axis=1), zeros, self._gains)
            return np.concatenate([standardized(observations), views * scalar(_VIEW_GAIN)], axis=1)

        return encode

    def fit(self, observations: Any, n_envs: int = 1) -> None:
        """Measure the channels, and choose those that the views follow."""
        super().fit(observations, n_envs)
        moving = self._grid.moving_channels(self._flags(observations)[:, 1:], n_envs)
        _assign(self.followed, (moving + [-1] * len(self.followed))[: len(self.followed)])

    def scale_new_ranges(self, observations: Any) -> None:
        if not self._has_only_flags:
            super().scale_new_ranges(observations)


class GridExtractor(BaseFeaturesExtractor):
    """MiniGrid's view, with each tile's object, colour and state one-hot.

    :param standardize: centre and scale each flag by how often it has been up, so that a key or a door stands out
        from the walls. Our algorithms measure those frequencies before their first gradient step, and learned
        bonuses keep them up to date.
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

    def fit(self, observations: Any, n_envs: int = 1) -> None:
        """Measure the flags' frequencies in these views alone."""
        self.counts.zero_()
        self.update(observations)

    def scale_new_ranges(self, observations: Any) -> None:
        """A flag that has never been up has the largest gain already."""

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
    """Return the extractors in a network that must be shown observations."""
    extractors = (part for part in network.modules() if isinstance(part, StandardizedExtractor | GridExtractor))
    return [part for part in extractors if isinstance(part, StandardizedExtractor) or part.standardize]


def reads_all_digits(policy: nn.Module) -> bool:
    """Tell whether a policy, or one of its networks, takes observations in any precision."""
    owners = policy, getattr(policy, "q_net", None), getattr(policy, "actor", None)
    kinds = {type(getattr(owner, "features_extractor", None)) for owner in owners}
    return not kinds.isdisjoint((StandardizedExtractor, EgocentricExtractor))
