"""SB3's ``Monitor``, ``DummyVecEnv`` and ``SubprocVecEnv``, made exact, and safe with reused observations and infos."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs
from stable_baselines3.common.vec_env.util import dict_to_obs

_IMMUTABLE = frozenset({bool, int, float, str, np.bool_, np.int64, np.float32, np.float64})


class NonFiniteStep(FloatingPointError):
    """The environment returned NaN or infinity. It is raised before the agent, its replay or its bonus sees that."""

    @classmethod
    def of(cls, what: str) -> "NonFiniteStep":
        return cls(f"The environment returned {what} that is not finite.")


class ExactMonitor(Monitor, gym.utils.RecordConstructorArgs):
    """A ``Monitor`` that neither rounds the return to six decimals nor keeps each reward of an episode.

    :param reports: whether to put episodes in ``info``. ``RecordEpisodeStatistics`` fails if one is there already.
    """

    def __init__(self, env: gym.Env, reports: bool = True) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, reports=reports)
        super().__init__(env)
        self._reports = reports
        #: The return and the length so far. Each reset starts a new dict.
        self.episode_so_far: dict[str, Any] = {"r": 0.0, "l": 0}

    def reset(self, **kwargs: Any) -> Any:
        self.episode_so_far = {"r": 0.0, "l": 0}
        return super().reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self.needs_reset:
            raise RuntimeError("Tried to step an environment that needs a reset.")
        observation, reward, terminated, truncated, info = self.env.step(action)
        episode = self.episode_so_far
        episode["r"] += float(reward)
        episode["l"] += 1
        self.total_steps += 1
        if not math.isfinite(episode["r"]):  # it would spoil the report even if a wrapper hid it from the agent
            raise NonFiniteStep.of("a reward")
        if terminated or truncated:
            self.needs_reset, episode["t"] = True, time.time() - self.t_start
            self.episode_returns.append(episode["r"])
            self.episode_lengths.append(episode["l"])
            self.episode_times.append(episode["t"])
            if self._reports:
                info = info | {"episode": episode}
        return observation, reward, terminated, truncated, info


def copied(value: Any) -> Any:
    """Return a deep copy, quickly where that is a dict of numbers and arrays."""
    if type(value) is dict:
        return {key: item if type(item) in _IMMUTABLE else copied(item) for key, item in value.items()}
    return value.copy() if type(value) is np.ndarray and not value.dtype.hasobject else deepcopy(value)


def copy_last_steps(env: gym.Env) -> None:
    """Keep an episode's last observation and info from the reset that follows at once, which may reuse them."""
    vars(env).setdefault("step", partial(_step_and_copy_last, env.step))


def _step_and_copy_last(step: Callable[[Any], Any], action: Any) -> Any:
    result = step(action)
    return tuple(map(copied, result)) if result[2] or result[3] else result


def step_in_process(venv: DummyVecEnv) -> VecEnvStepReturn:
    """Do what ``DummyVecEnv.step_wait`` does. On a simple task, its deep copies cost more than the step."""
    rows: dict[Any, np.ndarray] = venv.buf_obs
    infos, actions, plain_rows = [], venv.actions, rows.get(None)
    for index, env in enumerate(venv.envs):
        observation, venv.buf_rews[index], terminated, truncated, info = env.step(actions[index])
        is_plain = not info or _IMMUTABLE.issuperset(map(type, info.values()))
        venv.buf_infos[index] = info = info.copy() if is_plain else copied(info)
        venv.buf_dones[index] = done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        infos.append(info)
        if done:
            info["terminal_observation"] = copied(observation)
            observation, venv.reset_infos[index] = env.reset()
        if plain_rows is None:
            for key, array in rows.items():
                array[index] = observation[key]
        else:
            plain_rows[index] = observation
    if plain_rows is None:
        copies: Any = dict_to_obs(venv.observation_space, {key: array.copy() for key, array in rows.items()})
    else:
        copies = plain_rows.copy()
    return copies, venv.buf_rews.copy(), venv.buf_dones.copy(), infos


class DirectVecEnv(DummyVecEnv):
    step_wait = step_in_process


class StepThenResetVecEnv(SubprocVecEnv):
    """Asks each worker for the step and for the reset apart, where it is too late for :func:`copy_last_steps`.

    SB3's worker resets before it sends the last step, by when a reused array holds the next episode's observation.
    """

    def step_async(self, actions: np.ndarray) -> None:
        for remote, action in zip(self.remotes, actions, strict=True):
            remote.send(("env_method", ("step", (action,), {})))
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        steps = []
        for remote in self.remotes:
            observation, reward, terminated, truncated, info = remote.recv()
            info["TimeLimit.truncated"] = truncated and not terminated
            if done := terminated or truncated:
                info["terminal_observation"] = observation
                remote.send(("reset", (None, None)))
            steps.append((observation, reward, done, info))
        self.waiting = False
        observations, rewards, dones, infos = map(list, zip(*steps, strict=True))
        self.reset_infos = list(self.reset_infos)
        for index in np.flatnonzero(dones):
            observations[index], self.reset_infos[index] = self.remotes[index].recv()
        return _stack_obs(observations, self.observation_space), np.stack(rewards), np.stack(dones), infos


class FiniteSteps:
    """Makes a ``VecEnv`` stop at NaN or infinity, which would stay in replay, the normaliser or the bonus for good.

    It is a base class and no wrapper, since ``EvalCallback`` demands the same wrappers around its own environment.
    """

    def reset(self) -> Any:
        observations = super().reset()  # type: ignore[misc]
        _require_finite(observations)
        return observations

    def step_wait(self) -> Any:
        observations, rewards, _, infos = step = super().step_wait()  # type: ignore[misc]
        _require_finite(observations)
        for info in infos:
            if "terminal_observation" in info:
                _require_finite(info["terminal_observation"])
        if not math.isfinite(sum(rewards.tolist())):
            raise NonFiniteStep.of("a reward")
        return step


def _require_finite(observations: Any) -> None:
    for part in observations.values() if isinstance(observations, dict) else [observations]:
        array = np.asarray(part)
        # On the few numbers of one step, counting is twice as fast as all().
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            raise NonFiniteStep.of("an observation")
