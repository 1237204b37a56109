"""Toy environments that write down what really happened, a bonus that tells rows apart, and tiny models."""

import itertools
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from hypothesis import strategies as st
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_explore import Bonus, BonusCallback, BonusDQN, BonusSAC, DualCriticPPO, Transitions

ON_POLICY = [PPO, A2C, TRPO, MaskablePPO, RecurrentPPO]
OFF_POLICY = [DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ]
OWN = [BonusDQN, DualCriticPPO]
#: One algorithm for each way in which a bonus reaches a learner.
ATTACHED = [PPO, DQN, *OWN]

PLANE = spaces.Box(-1, 1, (2,))
CHOICES = spaces.Discrete(3)
FORCES = spaces.Box(np.float32([2, -8]), np.float32([6, 0]))

#: For each environment, the lengths of its episodes and whether each terminates or meets a time limit.
scripts = st.lists(
    st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=3), min_size=1, max_size=3
)


class Step(NamedTuple):
    observation: Any
    action: Any
    reward: float
    next_observation: Any
    terminated: bool
    truncated: bool

    @property
    def done(self):
        return self.terminated or self.truncated


class Scripted(gym.Env):
    """Random observations and rewards, in episodes of set lengths and endings. ``steps`` is the truth."""

    def __init__(self, episodes=((3, True), (4, False)), space=PLANE, actions=CHOICES, reward=None, seed=0):
        self.observation_space, self.action_space = deepcopy(space), deepcopy(actions)
        self._source = deepcopy(space)
        self._source.seed(seed)
        self._rng = np.random.default_rng(seed)
        self._episodes = itertools.cycle(episodes)
        self._reward = reward
        self.steps = []

    def draw(self):
        return self._source.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left, self._terminates = next(self._episodes)
        self._observation = self.draw()
        return deepcopy(self._observation), {}

    def step(self, action):
        before, self._observation = self._observation, self.draw()
        reward = self._rng.normal() if self._reward is None else self._reward
        self._left -= 1
        ends = (self._left == 0 and self._terminates, self._left == 0 and not self._terminates)
        self.steps.append(Step(before, deepcopy(action), reward, self._observation, *ends))
        return deepcopy(self._observation), reward, *ends, {}


class Masked(Scripted):
    """Each state has a random mask, and a forbidden action is an error. ``masks`` has that of each step."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        space, self.masks = self.action_space, []
        is_binary = isinstance(space, spaces.MultiBinary)
        self._sizes = np.full(space.n, 2) if is_binary else np.ravel(space.nvec if space.shape else space.n)
        self._starts = self._sizes.cumsum() - self._sizes

    def draw(self):
        self._mask = self._rng.random(self._sizes.sum()) < 0.4
        self._mask[self._starts + self._rng.integers(self._sizes)] = True
        return super().draw()

    def action_masks(self):
        return self._mask.tolist()

    def step(self, action):
        assert self._mask[self._starts + np.asarray(action, int)].all(), "a forbidden action"
        self.masks.append(self._mask)
        return super().step(action)


class Goals(Scripted):
    """What ``HerReplayBuffer`` needs."""

    def __init__(self, **kwargs):
        keys = ("observation", "achieved_goal", "desired_goal")
        super().__init__(space=spaces.Dict({key: deepcopy(PLANE) for key in keys}), **kwargs)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.full(len(achieved_goal), 7.0)


class TinyGrid(Scripted):
    """MiniGrid's view: a byte image that holds only small codes."""

    def __init__(self, **kwargs):
        super().__init__(space=spaces.Box(0, 255, (7, 7, 3), np.uint8), **kwargs)

    def draw(self):
        return self._rng.integers((11, 6, 3), size=(7, 7, 3)).astype(np.uint8)


def scripted_envs(script=(((3, True), (4, False)), ((2, False), (5, True))), cls=Scripted, **kwargs):
    return DummyVecEnv([partial(cls, episodes=episodes, seed=seed, **kwargs) for seed, episodes in enumerate(script)])


def envs_for(algorithm, *args, **kwargs):
    actions = FORCES if algorithm in (SAC, BonusSAC, TD3, DDPG, TQC, CrossQ) else CHOICES
    task = {"actions": actions} | ({"cls": Masked} if algorithm is MaskablePPO else {})
    return scripted_envs(*args, **task | kwargs)


def true_steps(venv):
    """Return every step so far, in the order of collection."""
    return [step for row in zip(*venv.unwrapped.get_attr("steps"), strict=True) for step in row]


def flat(value):
    if isinstance(value, dict):
        return np.concatenate([flat(value[key]) for key in sorted(value)])
    return np.ravel(value).astype(np.float64)


def rows(column):
    if isinstance(column, dict):
        return [dict(zip(column, parts, strict=True)) for parts in zip(*column.values(), strict=True)]
    return list(column)


def table(steps):
    """Return (s, a, s′) as one row of numbers a step."""
    if isinstance(steps, Transitions):
        triples = zip(rows(steps.observations), steps.actions, rows(steps.next_observations), strict=True)
    else:
        triples = [(step.observation, step.action, step.next_observation) for step in steps]
    return np.array([np.concatenate([flat(part) for part in triple]) for triple in triples])


def states(observations, next_observations=None, actions=None):
    """Return a batch in which only the given parts matter."""
    observations = observations if isinstance(observations, dict) else np.asarray(observations)
    return Transitions(
        observations,
        np.zeros(len(rows(observations)), dtype=int) if actions is None else np.asarray(actions),
        observations if next_observations is None else np.asarray(next_observations),
    )


def probe_scores(steps):
    numbers = table(steps)
    return 2 + np.sin(numbers @ np.linspace(0.5, 1.5, numbers.shape[1]))


class Probe(Bonus):
    """A score that depends on every part of the step, and a record of each call."""

    def __init__(self):
        self.calls = []

    def score(self, batch):
        self.calls.append(("score", table(batch)))
        return probe_scores(batch)

    def update(self, batch):
        self.calls.append(("update", table(batch)))

    def seen(self, method):
        return np.concatenate([numbers for name, numbers in self.calls if name == method])


def tiny(algorithm, env=None, **kwargs):
    """Return a model that collects eight steps an environment between updates."""
    env = envs_for(algorithm) if env is None else env
    settings = {"seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}, "batch_size": 8}
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    if issubclass(algorithm, OffPolicyAlgorithm):
        settings |= {"buffer_size": 200, "learning_starts": 0, "train_freq": 8, "gradient_steps": 2}
    else:
        settings |= {"n_steps": 8} | ({} if algorithm in (A2C, TRPO) else {"n_epochs": 2})
    if algorithm is A2C:
        del settings["batch_size"]
    if algorithm is RecurrentPPO:
        policy = policy.replace("Policy", "LstmPolicy")
        settings["policy_kwargs"]["lstm_hidden_size"] = 4
    return algorithm(env=env, **{"policy": policy} | settings | kwargs)


def attach(algorithm, bonus, env=None, bonus_coef=0.5, reward_coef=1.0, **kwargs):
    """Return a tiny model and the callbacks that give it ``bonus``."""
    keywords = {"bonus": bonus, "bonus_coef": bonus_coef, "reward_coef": reward_coef}
    if algorithm in OWN:
        return tiny(algorithm, env, **keywords, **kwargs), []
    return tiny(algorithm, env, **kwargs), [BonusCallback(**keywords)]


def train(algorithm, bonus, env=None, steps=32, also=(), **kwargs):
    model, callbacks = attach(algorithm, bonus, env, **kwargs)
    return model.learn(steps, callback=[*callbacks, *also])


def weights(module):
    return th.cat([tensor.flatten().float() for tensor in module.state_dict().values()]).cpu().numpy()


class AtRolloutEnd(BaseCallback):
    """Collects ``look(model)`` after each rollout."""

    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.seen.append(self.look(self.model))


class StopAt(BaseCallback):
    def __init__(self, timesteps):
        super().__init__()
        self.timesteps = timesteps

    def _on_step(self):
        return self.num_timesteps < self.timesteps


def reference_gae(steps, rewards, value, gamma, gae_lambda, next_start=None):
    """Return one environment's advantages as forward sums of δ.

    :param next_start: the observation after the last step, if the return runs on through episode ends
    """
    if next_start is None:
        following = [0.0 if step.terminated else value(step.next_observation) for step in steps]
    else:
        following = [*(value(step.observation) for step in steps[1:]), value(next_start)]
    deltas = [r + gamma * v - value(step.observation) for step, r, v in zip(steps, rewards, following, strict=True)]
    advantages = np.zeros(len(steps))
    for start in range(len(steps)):
        for k in range(start, len(steps)):
            advantages[start] += (gamma * gae_lambda) ** (k - start) * deltas[k]
            if steps[k].done and next_start is None:
                break
    return advantages


def reference_window(venv, observation, n_steps):
    """Return the true steps that a replay row starting at ``observation`` stands for."""
    for steps in venv.unwrapped.get_attr("steps"):
        for start, step in enumerate(steps):
            if np.array_equal(flat(step.observation), flat(observation)):
                window = [step]
                for later in steps[start + 1 : start + n_steps]:
                    if later.observation is not window[-1].next_observation:
                        break
                    window.append(later)
                return window
    raise AssertionError(f"No step started at {observation}.")


def reference_reward(window, gamma, bonus_coef, reward_coef=1.0):
    weighted = reward_coef * np.array([step.reward for step in window]) + bonus_coef * probe_scores(window)
    return sum(gamma**k * reward for k, reward in enumerate(weighted))


def value_of(critic):
    """Return a critic as a function from one observation to a number."""
    return lambda observation: critic(th.as_tensor(observation)[None]).item()


class Reusing(gym.Env):
    """Counts to three in one array, which every observation and one info share. Its return needs float64."""

    observation_space = spaces.Dict(count=spaces.Box(0, 9, (1,)))
    action_space = spaces.Discrete(2)
    REWARDS = (1e-9, 2e-18, 3e-9)
    RETURN = 1e-9 + 2e-18 + 3e-9

    def __init__(self):
        self.count = np.zeros(1, np.float32)
        self.observation, self.info = {"count": self.count}, {"count": self.count, "seen": []}

    def reset(self, seed=None, options=None):
        self.count[:] = 0
        self.info["seen"].clear()
        return self.observation, self.info

    def step(self, action):
        self.count += 1
        self.info["seen"].append(count := int(self.count[0]))
        return self.observation, self.REWARDS[count - 1], False, count == 3, self.info

    @classmethod
    def check(cls, venv):
        """Play two episodes in a ``VecEnv`` of these, and only then look at what it gave."""
        venv.reset()
        steps = [venv.step(np.zeros(venv.num_envs, int)) for _ in range(6)]
        for count, (observations, _, dones, infos) in zip([1, 2, 3] * 2, steps, strict=True):
            info = infos[-1]
            assert observations["count"][-1] == count % 3
            assert (info["count"], info["seen"]) == (count, [1, 2, 3][:count])
            assert dones[-1] == ("episode" in info) == ("terminal_observation" in info) == (count == 3)
            if dones[-1]:
                assert (info["terminal_observation"]["count"], info["TimeLimit.truncated"]) == (3, True)
                assert (info["episode"]["r"], info["episode"]["l"]) == (cls.RETURN, 3)
