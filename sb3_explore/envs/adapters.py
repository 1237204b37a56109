"""Gymnasium's vector environments and envpool's, as an SB3 ``VecEnv``.

Both reset on the step *after* an episode ends, and ignore that step's action. Taken as it is, that step would be a
false transition from one episode into the next. So the environments that ended are reset at once, as SB3 expects.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_explore.core.transitions import map_arrays, put, take
from sb3_explore.envs.vector import ExactMonitor, StepThenResetVecEnv, copied, copy_last_steps
from sb3_explore.errors import UsageError

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def as_vec_env(env: Any) -> Any:
    """Return an environment in a form that an SB3 algorithm takes, and refuse one whose spaces it cannot use.

    :param env: a Gymnasium vector environment or an envpool one, which becomes a ``VecEnv`` that reports its episodes.
        A ``VecEnv`` is returned as it is, and a single environment with a monitor, for SB3 to vectorise.
    """
    if isinstance(env := adapted(env), gym.Env | VecEnv):
        check_spaces(env)
    return ExactMonitor(env) if isinstance(env, gym.Env) and not is_wrapped(env, Monitor) else env


def adapted(env: Any) -> Any:
    """Return any library's vector environment as a ``VecEnv``, whatever its spaces, and anything else as it is."""
    if isinstance(env, gym.Env | VectorEnv) and hasattr(env, "all_env_ids"):
        return EnvPoolAdapter(env)
    if isinstance(env, VecEnv) and type(env.unwrapped) is SubprocVecEnv:
        env.unwrapped.__class__ = StepThenResetVecEnv
    return GymnasiumAdapter(env) if isinstance(env, VectorEnv) else env


class UnsupportedSpace(UsageError, NotImplementedError):
    """SB3 cannot use a space. It is also the error that SB3 itself raises for a nested one."""


def check_spaces(env: gym.Env | VecEnv) -> None:
    """Refuse observations other than arrays or a Dict of them, and actions other than arrays."""
    space = env.observation_space
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    if not (parts and all(isinstance(part, _ARRAYS) for part in parts)):
        raise UnsupportedSpace(
            f"SB3 cannot read the observations {space}. Add a wrapper that gives arrays of a fixed shape, or a Dict of "
            "them. gymnasium.wrappers.FlattenObservation does so unless there is a Sequence or a Graph."
        )
    if not isinstance(env.action_space, _ARRAYS):
        raise UnsupportedSpace(
            f"SB3 cannot act in {env.action_space}. Add a wrapper whose actions are a Box, Discrete, MultiDiscrete or "
            "MultiBinary."
        )


class _Adapter(VecEnv):
    """What the two share. Each reports episodes itself: a ``VecMonitor`` would add up rewards in float32."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self._returns, self._lengths = np.zeros(envs.num_envs), np.zeros(envs.num_envs, int)
        self._start_time = time.time()
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def _forget_episodes(self) -> None:
        self._returns[:] = self._lengths[:] = 0
        self._reset_seeds()
        self._reset_options()

    def _finish_episode(self, env: int) -> dict[str, Any]:
        episode = {"r": self._returns[env].item(), "l": self._lengths[env].item(), "t": time.time() - self._start_time}
        self._returns[env] = self._lengths[env] = 0
        return episode

    def close(self) -> None:
        self.envs.close()

    def _on_members(self, function: Callable[[Any], Any], indices: VecEnvIndices = None) -> list[Any]:
        """Return what ``function`` gives for each of these environments."""
        raise AttributeError(f"The members of {type(self.envs).__name__} are not Python objects.")

    def _has_members(self) -> bool:
        return False

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if self._has_members():
            return self._on_members(methodcaller("get_wrapper_attr", attr_name), indices)
        value = None if attr_name in ("spec", "render_mode") else getattr(self.envs, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._on_members(methodcaller("__setattr__", attr_name, value), indices)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._on_members(partial(_call_method, method_name, args, kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if self._has_members() and wrapper_class is not Monitor:
            return self._on_members(partial(is_wrapped, wrapper_class=wrapper_class), indices)
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


class GymnasiumAdapter(_Adapter):
    """Takes any of Gymnasium's three ways to reset, and its vector wrappers."""

    def __init__(self, envs: VectorEnv) -> None:
        self._base: Any = envs.unwrapped
        self._wrappers = list(_vector_wrappers(envs))
        mode = getattr(self._base, "autoreset_mode", None) or envs.metadata.get("autoreset_mode")
        self._resets_itself = getattr(mode, "name", None) == "SAME_STEP"
        self._check(mode)
        if isinstance(self._base, AsyncVectorEnv):
            self._base.set_attr(_InWorker.NAME, [_InWorker(index) for index in range(envs.num_envs)])
        self._task_rewards = _TaskRewards(self._base)
        if self._wrappers:
            self._wrappers[-1].env = self._task_rewards
        super().__init__(envs if self._wrappers else self._task_rewards)
        self._is_monitored = self._on_members(_has_monitor) if self._has_members() else [False] * self.num_envs
        if self._resets_itself and self._has_members():
            self._on_members(copy_last_steps)

    def _check(self, mode: Any) -> None:
        if not (self._resets_itself or (mode and self._has_members())):
            raise UsageError(
                f"{type(self._base).__name__} cannot reset one environment while the others go on. With "
                'Gymnasium 1.1 or later, use gym.make_vec(..., vectorization_mode="sync"), or "async".'
            )
        if mode.name == "NEXT_STEP" and not getattr(self._base, "shared_memory", True):
            raise UsageError(
                "With shared_memory=False, AsyncVectorEnv would reset a second time after each episode. "
                "Give it autoreset_mode=gym.vector.AutoresetMode.DISABLED."
            )
        for wrapper in self._wrappers:
            if isinstance(wrapper, gym.wrappers.vector.NormalizeObservation | gym.wrappers.vector.DictInfoToList):
                raise UsageError(f"Remove {type(wrapper).__name__}: SB3 splits infos itself, and has VecNormalize.")

    def reset(self) -> Any:
        first, *others = self._options
        is_shared = all(options is first for options in others) or not self._has_members()
        for env, options in enumerate(self._options):
            if options and not is_shared:
                self._on_members(partial(_give_options, options), env)
        observations, info = self.envs.reset(seed=list(self._seeds), options=first if first and is_shared else None)
        self._forget_episodes()
        self.reset_infos = self._split(info)
        return map_arrays(np.array, observations)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        observations, dones, infos = map_arrays(np.array, observations), terminated | truncated, self._split(info)
        self._returns += self._task_rewards.latest
        self._lengths += 1
        for env in (ended := dones.nonzero()[0].tolist()):
            if self._resets_itself:
                self.reset_infos[env] = infos[env]
                final, infos[env] = infos[env].pop("final_obs"), infos[env].pop("final_info", {})
            else:
                final = map_arrays(np.copy, take(observations, env))
            infos[env] |= {"terminal_observation": final, "TimeLimit.truncated": not terminated[env]}
            if not self._is_monitored[env]:
                infos[env]["episode"] = self._finish_episode(env)
        if ended and not self._resets_itself:
            put(observations, ended, take(self._reset_some(dones), ended))
        return observations, rewards.astype(np.float32), dones, infos

    def _reset_some(self, dones: np.ndarray) -> Any:
        """Reset the members that ended. Vector wrappers would forget the sums of the others too, so put those back."""
        kept = [
            (wrapper, name, rows.copy())
            for wrapper in self._wrappers
            for name, rows in vars(wrapper).items()
            if isinstance(rows, np.ndarray) and rows.shape[:1] == dones.shape
        ]
        observations, info = self.envs.reset(options={"reset_mask": dones.copy()})
        for wrapper, name, rows in kept:
            if np.shape(fresh := getattr(wrapper, name)) == rows.shape:
                rows[dones] = fresh[dones]
                setattr(wrapper, name, rows)
        for env, reset_info in enumerate(self._split(info)):
            if dones[env]:
                self.reset_infos[env] = reset_info
        return observations

    def _split(self, info: dict[str, Any]) -> list[dict[str, Any]]:
        """Return each member's info. A key's mask, ``_key``, says which of them gave it."""
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for key, values in info.items():
            if (is_given := info.get(f"_{key}")) is not None:
                rows = self._split(values) if isinstance(values, dict) else values
                is_shared = not isinstance(values, dict) and values.dtype.hasobject  # with a member that may change it
                for env in is_given.nonzero()[0].tolist():
                    infos[env][key] = copied(rows[env]) if is_shared else rows[env]
        return infos

    def _has_members(self) -> bool:
        return isinstance(self._base, SyncVectorEnv | AsyncVectorEnv)

    def _on_members(self, function: Callable[[Any], Any], indices: VecEnvIndices = None) -> list[Any]:
        chosen = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        if isinstance(self._base, SyncVectorEnv):
            return [function(self._base.envs[env]) for env in chosen]
        if not self._has_members():
            return super()._on_members(function, indices)
        outcomes = self._base.call(_InWorker.NAME, function, chosen)
        for _, error in outcomes:
            if error is not None:
                raise error
        return [outcomes[env][0] for env in chosen]

    def has_attr(self, attr_name: str) -> bool:
        if self._has_members():  # without sending the attribute from a worker
            return all(self._on_members(methodcaller("has_wrapper_attr", attr_name)))
        return super().has_attr(attr_name)

    def get_images(self) -> list[np.ndarray | None]:
        return self._on_members(methodcaller("render"))


def _vector_wrappers(envs: VectorEnv) -> Iterator[VectorWrapper]:
    while isinstance(envs, VectorWrapper):
        if not isinstance(envs, _TaskRewards):
            yield envs
        envs = envs.env


class _TaskRewards(VectorWrapper):
    """Notes the rewards beneath the vector wrappers, which may scale or clip them."""

    def step(self, actions: Any) -> Any:
        step = self.env.step(actions)
        self.latest = np.array(step[1])
        return step


class _InWorker:
    """Calls a function on a member of an ``AsyncVectorEnv``.

    Its own ``call`` reaches all members or none, calls any attribute that it can, and ends the worker at an error.
    """

    NAME = "_sb3_explore_in_worker"

    def __init__(self, index: int) -> None:
        self._index = index

    def __call__(self, function: Callable[[Any], Any], chosen: list[int]) -> tuple[Any, Exception | None]:
        # No message can name the member, so it is taken from the worker's loop, which is the caller.
        member = next(value for value in sys._getframe(1).f_locals.values() if isinstance(value, gym.Env))
        try:
            return function(member) if self._index in chosen else None, None
        except Exception as error:
            return None, error


def _call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], member: gym.Env) -> Any:
    return member.get_wrapper_attr(name)(*args, **kwargs)


def _has_monitor(member: gym.Env) -> bool:
    return is_wrapped(member, Monitor) or is_wrapped(member, gym.wrappers.RecordEpisodeStatistics)


def _give_options(own: dict[str, Any], member: gym.Env) -> None:
    """Give the member's next reset these options. A vector environment has one set for all its members."""

    def reset(seed: int | None = None, options: Any = None) -> Any:
        del vars(member)["reset"]
        return member.reset(seed=seed, options=own)

    vars(member)["reset"] = reset


class EnvPoolAdapter(_Adapter):
    """An envpool pool. Its ``info`` is not passed on, since splitting it would cost more than the step.

    :param remake: returns the same pool with another seed. Without it, the pool keeps the seed that it was given.
    :param step_limit: cuts episodes short, without the pool's knowledge
    :param key: the one entry of a Dict observation to give
    :param frames_a_step: episodes' lengths are reported in frames
    """

    def __init__(
        self,
        envs: Any,
        remake: Callable[[int], Any] | None = None,
        step_limit: int | None = None,
        key: str | None = None,
        frames_a_step: int = 1,
    ) -> None:
        if envs.is_async:
            raise UsageError("SB3 steps all environments together. Leave batch_size out of envpool.make.")
        super().__init__(envs)
        self._remake, self._key, self._frames_a_step = remake, key, frames_a_step
        # Some pools ignore their own limit.
        self._step_limit = min(step_limit or sys.maxsize, envs.config["max_episode_steps"])
        self._is_atari = "episodic_life" in envs.config
        if key is not None:
            self.observation_space = envs.single_observation_space[key]

    def _seen(self, observations: Any) -> Any:
        return map_arrays(np.array, observations if self._key is None else observations[self._key])

    def reset(self) -> Any:
        if self._remake is not None and self._seeds[0] is not None:
            self.envs.close()
            self.envs = self._remake(self._seeds[0])
        self._forget_episodes()
        return self._seen(self.envs.reset()[0])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        self._returns += info["reward"] if self._is_atari else rewards  # a game's score, before any clipping
        self._lengths += 1
        truncated = truncated | (self._lengths >= self._step_limit)
        observations, dones = self._seen(observations), terminated | truncated
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        over, going_on = [], []
        for env in dones.nonzero()[0].tolist():
            infos[env]["terminal_observation"] = map_arrays(np.copy, take(observations, env))
            infos[env]["TimeLimit.truncated"] = not terminated[env]
            frames = self._lengths[env].item() * self._frames_a_step
            if self._is_atari and not (truncated[env] or info["terminated"][env]):  # only a life is lost
                infos[env] |= {"lives": info["lives"][env].item(), "episode_frame_number": frames}
                going_on.append(env)
            else:
                infos[env]["episode"] = self._finish_episode(env) | {"l": frames}
                over.append(env)
        if over:
            firsts, info = self.envs.reset(np.array(over, np.int32))
            put(observations, info["env_id"], self._seen(firsts))
        if going_on:  # a reset would start a new game, while the pool's next step starts the next life
            firsts, *_, info = self.envs.step(self._actions[going_on], np.array(going_on, np.int32))
            put(observations, info["env_id"], self._seen(firsts))
        return observations, rewards.astype(np.float32), dones, infos
