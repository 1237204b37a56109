"""Making the environments of a run."""

import math
from functools import partial, reduce
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack

from sb3_explore.envs.vector import DirectVecEnv
from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.limits import check_frames
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.env_ids import registered_id
from sb3_explore.experiments.settings.making import make_bare_env, wrap
from sb3_explore.experiments.vec_envs import in_envpool, in_subprocesses
from sb3_explore.features.spaces import parts

_FINISHED = "finished_episode"


class NonFiniteStep(FloatingPointError):
    """The environment returned NaN or infinity. It is raised before the agent, its replay or its bonus sees that."""


def _not_finite(what: str) -> NonFiniteStep:
    return NonFiniteStep(f"The environment returned {what} that is not finite.")


def make_envs(settings: Settings, step_limit: int | None = None, n_envs: int | None = None) -> VecEnv:
    """Return the run's environments, before any ``VecNormalize``.

    :param step_limit: for an environment that has none
    """
    n_envs = n_envs or settings.n_envs
    if settings.vec_env == "envpool":
        venv = in_envpool(settings, n_envs)
    else:
        # By its spec, since a worker process may lack what this one has registered.
        make = partial(_make_env, settings, gym.spec(registered_id(settings.env)), step_limit)
        venv = in_subprocesses(make, n_envs) if settings.vec_env == "subprocess" else DirectVecEnv([make] * n_envs)
        venv = _ReportInStep(venv) if settings.wrappers else venv
    venv = _RequireFinite(venv)
    if settings.frame_stack > 1:
        if not all(isinstance(part, spaces.Box) for part in parts(venv.observation_space)):
            raise UsageError(f"frame_stack needs Box observations, not {venv.observation_space}.")
        check_frames(settings, venv.observation_space)
        venv = VecFrameStack(venv, settings.frame_stack)
    return reduce(wrap, settings.vec_wrappers, venv)


def _make_env(settings: Settings, spec: EnvSpec, step_limit: int | None) -> gym.Env:
    gym.registry.setdefault(spec.id, spec)
    env = make_bare_env(settings.env, settings.env_kwargs)
    if step_limit and not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, step_limit)
    # Beneath the user's wrappers, so that the return is the environment's own whatever they do to the reward.
    env = monitor = _Monitor(env, reports=not settings.wrappers)
    for wrapper in settings.wrappers:
        env = wrap(env, wrapper)
    if settings.wrappers:
        env = _ReportOnReset(env, monitor)
    return env if _is_readable(env.observation_space) else _flattened(env, settings.env)


def _is_readable(space: spaces.Space, is_nested: bool = False) -> bool:
    """Tell whether SB3's policies take this space as it is."""
    if isinstance(space, spaces.Dict):
        return not is_nested and all(_is_readable(part, is_nested=True) for part in space.values())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return not space.start.any() and len(space.shape or ()) <= 1
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


def _flattened(env: gym.Env, name: str) -> gym.Env:
    try:
        return gym.wrappers.FlattenObservation(env)
    except (NotImplementedError, ValueError, TypeError) as error:
        raise UsageError(f"SB3 cannot read {name}'s observations, {env.observation_space}. Add a wrapper.") from error


class _Monitor(Monitor):
    """Stops at a reward that is not finite, which would spoil the reported return even if a wrapper hid it.

    :param reports: whether to put episodes in ``info``. ``RecordEpisodeStatistics`` fails if one is there already.
    """

    def __init__(self, env: gym.Env, reports: bool) -> None:
        super().__init__(env)
        self._reports = reports

    def step(self, action: Any) -> Any:
        result = super().step(action)
        if not math.isfinite(self.rewards[-1]):
            raise _not_finite("a reward")
        if not self._reports:
            result[-1].pop("episode", None)
        return result


class _ReportOnReset(gym.Wrapper):
    """Puts the finished episode in the reset's ``info``, when the user's wrappers reset the environment beneath them.

    A ``TimeLimit`` ends an episode that the ``Monitor`` cannot see end. ``EpisodicLifeEnv`` signals an end at each lost
    life, while the game goes on. Only the reset tells the two apart.
    """

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self._monitor = monitor

    def reset(self, **kwargs: Any) -> Any:
        rewards = self._monitor.rewards
        observation, info = self.env.reset(**kwargs)
        if self._monitor.rewards is not rewards:  # the Monitor starts a new list when it is reset
            info = info | {_FINISHED: {"r": round(sum(rewards), 6), "l": len(rewards)}}
        return observation, info


class _ReportInStep(VecEnvWrapper):
    """Moves what ``_ReportOnReset`` reports into the last step's ``info``, where SB3 looks for an episode."""

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in dones.nonzero()[0]:
            infos[index].pop("episode", None)  # a wrapper's own count
            if _FINISHED in (reset_info := self.venv.reset_infos[index]):
                infos[index]["episode"] = reset_info[_FINISHED]
        return observations, rewards, dones, infos


class _RequireFinite(VecEnvWrapper):
    """Stops at NaN or infinity, which would stay in the replay buffer, the normaliser or the bonus for good."""

    def reset(self) -> Any:
        observations = self.venv.reset()
        _require_finite(observations)
        return observations

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        _require_finite(observations)
        for info in infos:
            if "terminal_observation" in info:
                _require_finite(info["terminal_observation"])
        if not math.isfinite(sum(rewards.tolist())):
            raise _not_finite("a reward")
        return observations, rewards, dones, infos


def _require_finite(observations: Any) -> None:
    for part in observations.values() if isinstance(observations, dict) else [observations]:
        array = np.asarray(part)
        # On the few numbers of one step, counting is twice as fast as all().
        if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
            raise _not_finite("an observation")
