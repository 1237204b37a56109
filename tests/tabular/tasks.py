"""Small environments that the tests share."""

import gymnasium as gym
import numpy as np

from sb3_explore.tabular import FiniteMDP

RIVER = "sb3_explore/RiverSwim-v0"


def toy_text(name, **kwargs):
    """Make a toy-text task in whichever version this Gymnasium has."""
    return gym.make(max(env_id for env_id in gym.registry if env_id.startswith(f"{name}-v")), **kwargs)


def one_hot(mdp):
    """Return a feature for each pair (s, a)."""
    return np.eye(mdp.n_states * mdp.n_actions).reshape(mdp.n_states, mdp.n_actions, -1)


def coin(chance, to=0, ends=True):
    """Return the outcomes of an action that gives a reward of 1 with this chance, and otherwise 0."""
    return [(chance, to, 1, ends), (1 - chance, to, 0, ends)]


def fork(worse, better, horizon):
    """Two actions reach the one rewarding state with these chances. Every reward is deterministic."""
    transitions = [[[0, worse, 1 - worse], [0, better, 1 - better]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2]
    return FiniteMDP(transitions, [[0, 0], [1, 1], [0, 0]], horizon)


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
    """A continuous linear MDP. The observation is x in [0, 1]; action 1 gives x and action 0 gives 1 − x."""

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
