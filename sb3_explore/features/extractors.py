"""Feature extractors for policies. Scaling lives inside the policy, so ``predict`` takes raw observations."""

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_explore.errors import UsageError, check_number
from sb3_explore.features.spaces import finite_bounds, flat_size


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


class GridExtractor(BaseFeaturesExtractor):
    """MiniGrid's view, with each tile's object, colour and state one-hot."""

    channels: th.Tensor
    codes: th.Tensor
    CODES_BY_CHANNEL = (11, 6, 3)

    def __init__(self, observation_space: spaces.Space) -> None:
        shape = observation_space.shape or ()
        if len(shape) != 3 or observation_space.dtype != np.uint8 or shape[0] != len(self.CODES_BY_CHANNEL):
            raise UsageError(f"GridExtractor needs MiniGrid's view, channels first, not {observation_space}.")
        super().__init__(observation_space, sum(self.CODES_BY_CHANNEL) * shape[1] * shape[2])
        sizes = th.tensor(self.CODES_BY_CHANNEL)
        self.register_buffer("channels", th.repeat_interleave(sizes), persistent=False)
        self.register_buffer("codes", th.cat([th.arange(size) for size in sizes])[:, None].float(), persistent=False)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        # SB3 takes the view for a picture and divides it by 255, unless the policy has normalize_images=False.
        tiles = observations.flatten(2)
        tiles = th.where(tiles < 1, (tiles * 255).round_(), tiles)
        return tiles.index_select(1, self.channels).eq_(self.codes).flatten(1)

    def encode(self, observations: np.ndarray) -> np.ndarray:
        """Do the same in NumPy, for views that nothing has divided."""
        tiles = np.asarray(observations, dtype=np.uint8).reshape(len(observations), len(self.CODES_BY_CHANNEL), -1)
        matches = tiles.take(self.channels.numpy(), axis=1) == self.codes.numpy().astype(np.uint8)
        return matches.reshape(len(tiles), -1).astype(np.float32)
