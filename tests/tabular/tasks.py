"""Small environments that the tests share."""

import gymnasium as gym
import numpy as np

RIVER = "sb3_explore/RiverSwim-v0"


def toy_text(name, **kwargs):
    """Make a toy-text task in whichever version this Gymnasium has."""
    return gym.make(max(env_id for env_id in gym.registry if env_id.startswith(f"{name}-v")), **kwargs)


class Opaque(gym.Env):
    """Plays another environment without exposing its model, and keeps each (h, s, a, r, s', terminated)."""

    def __init__(self, inner):
        self._inner = inner
        self.observation_space, self.action_space = inner.observation_space, inner.action_space
        self.steps = []

    def reset(self, *, seed=None, options=None):
        self._observation, info = self._inner.reset(seed=seed)
        self._step = 0
        return self._observation, info

    def step(self, action):
        result = observation, reward, terminated, _, _ = self._inner.step(action)
        self.steps.append((self._step, self._observation, action, reward, observation, terminated))
        self._observation, self._step = observation, self._step + 1
        return result


class Signpost(gym.Env):
    """A continuous linear MDP. The observation is x in [0, 1]; action 1 pays x and action 0 pays 1 − x."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.random(1, dtype=np.float32)
        return self.position, {}

    def step(self, action):
        reward = self.rewards(self.position)[action]
        return self.reset()[0], reward, False, False, {}

    @staticmethod
    def features(observation):
        x = float(observation[0])
        return [[1 - x, x], [x, 1 - x]]

    @staticmethod
    def rewards(observation):
        return [1 - float(observation[0]), float(observation[0])]
