"""Making the environments of a run."""

import math
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import parse_env_id
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_explore.envs.vector import DirectVecEnv
from sb3_explore.errors import UsageError, choose
from sb3_explore.experiments.keywords import with_none
from sb3_explore.lookup import import_object

if TYPE_CHECKING:
    from sb3_explore.experiments.settings import Settings


def env_id(name: Any) -> str:
    """Return ``[MODULE:]ID`` with the id spelled as it is registered, importing the module that registers it."""
    module, _, name = str(name).strip().rpartition(":")
    if needed := module or ("minigrid" if name.lower().startswith(("minigrid-", "babyai-")) else ""):
        try:
            import_module(needed)
        except (ImportError, TypeError) as error:
            raise UsageError(f"Cannot import {needed!r}, for the environment {name}: {error}.") from error
    if name not in gym.registry:
        versions = [known for known in gym.registry if known.rpartition("-v")[0].casefold() == name.casefold()]
        latest = max(versions, key=lambda known: parse_env_id(known)[2] or 0, default=None)
        name = latest or choose("environment", name, gym.registry)
    return f"{module}:{name}" if module else name


def registered_id(env: str) -> str:
    """Return the id in ``[MODULE:]ID``."""
    return env.rpartition(":")[2]


def reward_threshold(env: str) -> float | None:
    return gym.spec(registered_id(env)).reward_threshold


def parts(space: spaces.Space) -> list[spaces.Space]:
    return list(space.values()) if isinstance(space, spaces.Dict) else [space]


def make_envs(settings: "Settings", step_limit: int | None = None, n_envs: int | None = None) -> VecEnv:
    """Return the run's environments, before any ``VecNormalize``.

    :param step_limit: for an environment that has none
    """
    venv: VecEnv = DirectVecEnv([partial(_make_env, settings, step_limit)] * (n_envs or settings.n_envs))
    if settings.frame_stack > 1:
        if not all(isinstance(part, spaces.Box) for part in parts(venv.observation_space)):
            raise UsageError(f"frame_stack needs Box observations, not {venv.observation_space}.")
        venv = VecFrameStack(venv, settings.frame_stack)
    return venv


def _make_env(settings: "Settings", step_limit: int | None) -> gym.Env:
    try:
        env = gym.make(settings.env, **with_none(settings.env_kwargs))
    except (gym.error.Error, ImportError, TypeError, ValueError, AssertionError, KeyError) as error:
        cause = str(error).partition(" was raised from")[0]
        raise UsageError(f"Cannot make {settings.env} with env_kwargs {settings.env_kwargs}: {cause}") from error
    if step_limit and not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, step_limit)
    # Beneath the user's wrappers, so that the return is the environment's own whatever they do to the reward.
    env = monitor = _Monitor(env, reports=not settings.wrappers)
    for wrapper in settings.wrappers:
        env = _wrap(env, wrapper)
    if settings.wrappers:
        env = _ReportEveryEnd(env, monitor)
    return env if _is_readable(env.observation_space) else _flattened(env, settings.env)


def _wrap(env: gym.Env, wrapper: Any) -> gym.Env:
    kwargs = dict(wrapper) if isinstance(wrapper, dict) else {"class": wrapper}
    if "class" not in kwargs:
        raise UsageError(f'A wrapper is an import path, or a table with "class" and keywords, not {wrapper!r}.')
    cls = kwargs.pop("class")
    try:
        return (cls if callable(cls) else import_object(str(cls)))(env, **with_none(kwargs))
    except UsageError:
        raise
    except (TypeError, ValueError, AssertionError) as error:
        raise UsageError(f"Cannot apply the wrapper {cls}: {error}") from error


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
    """Stops at a reward that is not finite, which stock algorithms would learn from in silence.

    :param reports: whether to put episodes in ``info``. ``RecordEpisodeStatistics`` fails if one is there already.
    """

    def __init__(self, env: gym.Env, reports: bool) -> None:
        super().__init__(env)
        self._reports = reports

    def step(self, action: Any) -> Any:
        result = super().step(action)
        if not math.isfinite(self.rewards[-1]):
            raise FloatingPointError(f"The environment returned a reward that is not finite: {self.rewards[-1]}.")
        if not self._reports:
            result[-1].pop("episode", None)
        return result


class _ReportEveryEnd(gym.Wrapper):
    """Reports the episodes that a wrapper ends, which the ``Monitor`` beneath it cannot see."""

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self._monitor = monitor

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            rewards = self._monitor.rewards
            info = info | {"episode": {"r": round(sum(rewards), 6), "l": len(rewards)}}
        return observation, reward, terminated, truncated, info
