"""The same task, with the kinds of observation and reward that real ones have."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_integer, check_number

MAX_CHANNELS = 10_000
_OFFSET = 3.0


class Disguise(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Makes a vector observation unbounded, and optionally wider and noisy. The best policy stays the same.

    :param scale: multiplies the observation, after a shift away from zero
    :param sensors: replaces the observation with this many fixed, smooth, random functions of it
    :param noise_channels: how many channels of fresh Gaussian noise to append
    :param reward_scale: multiplies the reward
    """

    def __init__(
        self, env: gym.Env, scale: float = 1.0, sensors: int = 0, noise_channels: int = 0, reward_scale: float = 1.0
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, scale=scale, sensors=sensors, noise_channels=noise_channels, reward_scale=reward_scale
        )
        super().__init__(env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or len(space.shape) != 1:
            raise UsageError(f"Disguise needs observations in a flat Box, not {space}.")
        self._scale = check_number("scale", scale, 0, above=True)
        self._reward_scale = check_number("reward_scale", reward_scale, 0, above=True)
        sensors = check_integer("sensors", sensors, 0, MAX_CHANNELS)
        self._noise_channels = check_integer("noise_channels", noise_channels, 0, MAX_CHANNELS)
        rng = np.random.default_rng(0)  # the sensors are part of the task
        self._weights, self._phases = rng.normal(0, 2, (sensors, *space.shape)), rng.uniform(0, 2 * np.pi, sensors)
        width = (sensors or space.shape[0]) + self._noise_channels
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float32)

    def _disguised(self, observation: np.ndarray) -> np.ndarray:
        if len(self._phases):
            observation = np.sin(self._weights.dot(observation) + self._phases)
        noise = self.np_random.standard_normal(self._noise_channels)
        return np.concatenate([(observation + _OFFSET) * self._scale, noise], dtype=np.float32)

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._disguised(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._disguised(observation), self._reward_scale * float(reward), terminated, truncated, info
