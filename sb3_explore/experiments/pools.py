"""A run's environments in envpool, as Gymnasium's task of the same id and keywords."""

import math
import warnings
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.envs.adapters import EnvPoolAdapter
from sb3_explore.envs.vector import FiniteSteps
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.making import (
    ATARI_FRAMES_A_STEP,
    ONLY_OF_ENVPOOL,
    registered_id,
    registering_module,
    same_in_envpool,
)
from sb3_explore.experiments.settings.presets import read_presets
from sb3_explore.experiments.settings.presets.observations import ONLY_THE_VIEW
from sb3_explore.experiments.settings.tables import Table, with_none

# envpool adds each environment's index to a 32-bit seed.
_SEEDS = 2**30
_NO_LIMIT = 2**30
_ELSEWHERE = "Use vec_env=subprocess, or leave vec_env out."


class _InEnvPool(FiniteSteps, EnvPoolAdapter):
    pass


def in_envpool(settings: Settings, n_envs: int, step_limit: int | None, is_stored: bool) -> VecEnv:
    """Return the pool for ``make_envs``, which describes the parameters."""
    try:
        import envpool
    except ImportError as error:
        raise UsageError(
            "vec_env=envpool needs envpool. Install the envpool extra, on Python 3.11 or later."
        ) from error
    spec, kwargs = gym.spec(registered_id(settings.env)), with_none(settings.env_kwargs)
    name, family = spec.id, registering_module(spec.id)
    limit = _limit_of_make(spec, kwargs.pop("max_episode_steps", None)) or step_limit
    adapter: Table = {"step_limit": limit}
    # On small tasks, handing steps to more threads takes longer than the steps. With 0, envpool takes every core.
    kwargs.setdefault("num_threads", settings.threads or (0 if family == "ale_py" else 1))
    if family == "ale_py":
        name, kwargs, adapter = _as_game(settings, spec.kwargs | kwargs, limit)
    elif family == "minigrid" and settings.wrappers == [ONLY_THE_VIEW]:
        adapter["key"] = "image"
    elif settings.wrappers:
        wrapper = settings.wrappers[-1]
        raise UsageError(f"envpool's environments are not Python objects, so {wrapper} cannot wrap them. {_ELSEWHERE}")
    if family != "minigrid":
        # The adapter keeps the time. A pool would call an episode cut short even if it ends on its last step.
        kwargs["max_episode_steps"] = _NO_LIMIT
    elif (max_steps := kwargs.pop("max_steps", None)) is not None:
        kwargs["max_episode_steps"] = max_steps  # MiniGrid's own limit, on which its reward depends
    if name not in envpool.list_all_envs():
        raise UsageError(f"envpool has no {name}. {_ELSEWHERE}")
    if doubt := _doubt(settings):
        if not is_stored:
            raise UsageError(f"{doubt} {_ELSEWHERE}")
        warnings.warn(f"{doubt} This run was made in envpool, and stays there.", stacklevel=2)

    def make(seed: int) -> Any:
        return envpool.make(name, env_type="gymnasium", num_envs=n_envs, seed=seed % _SEEDS, **kwargs)

    try:
        return _InEnvPool(make(0), make, **adapter)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UsageError(f"envpool cannot make {name} with env_kwargs {settings.env_kwargs}: {error}") from error


def _limit_of_make(spec: gym.envs.registration.EnvSpec, given: int | None) -> int | None:
    """Return the limit that ``gym.make`` would set."""
    if given is None:
        return spec.max_episode_steps
    return None if given == -1 else check_integer("env_kwargs.max_episode_steps", given)


def _doubt(settings: Settings) -> str | None:
    """Say why this may be another task than Gymnasium's, if it may."""
    if (keywords := same_in_envpool(settings.env)) is None:
        return f"envpool's {settings.env} differs from Gymnasium's, or has not been checked against it."
    for keyword in settings.env_kwargs:
        if keyword not in (*keywords, *ONLY_OF_ENVPOOL):
            return f"With env_kwargs.{keyword}, envpool's {settings.env} is not known to be Gymnasium's task."
    return None


def _as_game(settings: Settings, kwargs: Table, frame_limit: int | None) -> tuple[str, Table, Table]:
    """Return the name, the pool's keywords and the adapter's that do what the Atari preset's wrappers do."""
    if kwargs.pop("frameskip") != 1:
        raise UsageError("envpool skips four frames itself, so env_kwargs.frameskip must be 1.")
    if "obs_type" in settings.env_kwargs:
        raise UsageError(f"envpool gives grey pictures, and takes no env_kwargs.obs_type. {_ELSEWHERE}")
    if settings.wrappers != read_presets()["atari"]["all"]["wrappers"]:
        raise UsageError("envpool has the Atari preset's wrappers built in, and takes no others.")
    name = kwargs.pop("game").title().replace("_", "")
    frames = min(kwargs.pop("max_num_frames_per_episode") or _NO_LIMIT, frame_limit or _NO_LIMIT)
    # With noop_max = 1, a game starts with no idle steps.
    usual = {"stack_num": 1, "noop_max": 1, "use_fire_reset": False, "reward_clip": True}
    given = {key: value for key, value in kwargs.items() if value is not None and key != "obs_type"}
    adapter = {"step_limit": math.ceil(frames / ATARI_FRAMES_A_STEP), "frames_a_step": ATARI_FRAMES_A_STEP}
    return f"{name}-v5", usual | given, adapter
