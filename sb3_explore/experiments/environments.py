"""Making the environments of a run: in this process, in a process each, or in envpool."""

import math
import signal
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_explore.envs.adapters import EnvPoolAdapter
from sb3_explore.envs.borrowed import borrow
from sb3_explore.envs.vector import DirectVecEnv, ExactMonitor, FiniteSteps, copy_last_steps
from sb3_explore.errors import UsageError, check_integer, check_size
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.held import instance_in, is_vector
from sb3_explore.experiments.settings.making import (
    ATARI_FRAMES_A_STEP,
    ONLY_OF_ENVPOOL,
    make_bare_env,
    readable,
    same_in_envpool,
    wrap_all,
)
from sb3_explore.experiments.settings.naming import env_id, registering_module, spec_of
from sb3_explore.experiments.settings.presets import read_presets
from sb3_explore.experiments.settings.presets.observations import ONLY_THE_VIEW
from sb3_explore.experiments.settings.tables import Table, with_none, without
from sb3_explore.features.spaces import parts

_FINISHED = "finished_episode"
# envpool adds each environment's index to a 32-bit seed.
_SEEDS = 2**30
_NO_LIMIT = 2**30
_ELSEWHERE = "Use vec_env=subprocess, or leave vec_env out."


def make_envs(
    settings: Settings, step_limit: int | None = None, n_envs: int | None = None, is_stored: bool = False
) -> VecEnv:
    """Return the run's environments, before any ``VecNormalize``.

    :param step_limit: for an environment that has none
    :param n_envs: in place of the run's
    :param is_stored: the run exists already, so it keeps its task in envpool even if a new run would be refused
    """
    n_envs = n_envs or settings.n_envs
    # By its spec, since a worker process may lack what this one has registered.
    make = partial(_make_env, settings, spec_of(settings.env), step_limit)
    if is_vector(instance := instance_in(settings.env)):
        venv = borrow(instance)
    elif settings.vec_env == "envpool":
        venv = in_envpool(settings, n_envs, step_limit, is_stored)
    else:
        venv = (_InSubprocesses if settings.vec_env == "subprocess" else _InProcess)(make, n_envs, settings)
    stack = [partial(_stack_frames, settings=settings)] if settings.frame_stack > 1 else []
    return wrap_all(venv, [*stack, *settings.vec_wrappers])


def in_process(settings: Settings) -> Settings:
    """Return the settings of the same task, as Gymnasium makes it in this process."""
    env_kwargs = without(settings.env_kwargs, ONLY_OF_ENVPOOL if settings.vec_env == "envpool" else ())
    return replace(settings, vec_env="dummy", env_kwargs=env_kwargs)


def _stack_frames(venv: VecEnv, settings: Settings) -> VecEnv:
    if not all(isinstance(part, spaces.Box) for part in parts(venv.observation_space)):
        raise UsageError(f"frame_stack needs Box observations, not {venv.observation_space}.")
    size = spaces.flatdim(venv.observation_space)
    check_size("n_envs × frame_stack × the observation", settings.n_envs, settings.frame_stack, size)
    return VecFrameStack(venv, settings.frame_stack)


def _make_env(settings: Settings, spec: EnvSpec | None, step_limit: int | None) -> gym.Env:
    if spec is not None:
        gym.registry.setdefault(spec.id, spec)
    env_id(settings.env, settings.env_dir)  # a worker process has yet to import it
    env = make_bare_env(settings.env, settings.env_kwargs)
    if step_limit and not (env.spec and env.spec.max_episode_steps):
        env = gym.wrappers.TimeLimit(env, step_limit)
    # Beneath the user's wrappers, so that the return is the environment's own whatever they do to the reward.
    monitor = ExactMonitor(env, reports=not settings.wrappers)
    report = [partial(_ReportOnReset, monitor=monitor)] if settings.wrappers else []
    return wrap_all(monitor, [*settings.wrappers, *report, readable])


class _ReportOnReset(gym.Wrapper):
    """Puts the finished episode in the reset's ``info``, when the user's wrappers reset the environment beneath them.

    A ``TimeLimit`` ends an episode that the ``Monitor`` cannot see end. ``EpisodicLifeEnv`` signals an end at each lost
    life, while the game goes on. Only the reset tells the two apart.
    """

    def __init__(self, env: gym.Env, monitor: ExactMonitor) -> None:
        super().__init__(env)
        self._monitor = monitor

    def reset(self, **kwargs: Any) -> Any:
        episode = self._monitor.episode_so_far
        observation, info = self.env.reset(**kwargs)
        return observation, info | {_FINISHED: None if self._monitor.episode_so_far is episode else episode}


class _ReportInStep(FiniteSteps):
    """Moves what ``_ReportOnReset`` reports into the last step's ``info``, where SB3 looks for an episode."""

    reset_infos: list[dict[str, Any]]

    def step_wait(self) -> Any:
        _, _, dones, infos = step = super().step_wait()
        for index in dones.nonzero()[0]:
            if _FINISHED in (reset_info := self.reset_infos[index]):
                infos[index].pop("episode", None)  # a wrapper's own count
                if reset_info[_FINISHED] is not None:
                    infos[index]["episode"] = reset_info[_FINISHED]
        return step


def _too_many_copies(settings: Settings, n_envs: int, cause: str) -> UsageError:
    return UsageError(
        f"One copy of {settings.env} can be made, but not {n_envs}: {cause}. "
        "Lower n_envs, to 1 if only one may be open at a time."
    )


class _InProcess(_ReportInStep, DirectVecEnv):
    def __init__(self, make: Callable[[], gym.Env], n_envs: int, settings: Settings) -> None:
        with ExitStack() as on_failure:
            first = on_failure.enter_context(make())
            try:
                super().__init__([lambda: first] + [lambda: on_failure.enter_context(make())] * (n_envs - 1))
            except Exception as error:
                raise _too_many_copies(settings, n_envs, repr(error)) from error
            on_failure.pop_all()


class _InSubprocesses(_ReportInStep, SubprocVecEnv):
    def __init__(self, make: Callable[[], gym.Env], n_envs: int, settings: Settings) -> None:
        make().close()  # bad settings are refused at once, and with their traceback
        try:
            super().__init__([partial(_make_in_worker, make)] * n_envs)
        except _NotMade as failure:
            self.close()
            if n_envs == 1:
                raise UsageError(f"Cannot make {settings.env} in a process of its own: {failure}") from failure
            raise _too_many_copies(settings, n_envs, str(failure)) from failure

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        values = super().get_attr(attr_name, indices)
        for value in values:
            if isinstance(value, _NotMade):
                raise value
        return values

    def step_wait(self) -> Any:
        try:
            return super().step_wait()
        except (EOFError, ConnectionError) as error:
            raise ChildProcessError("The process of an environment ended. Any error that it had is above.") from error

    def close(self) -> None:
        with suppress(EOFError, OSError):  # a worker has died
            super().close()
        for process in self.processes:
            process.kill()


def _make_in_worker(make: Callable[[], gym.Env]) -> gym.Env:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and the run must first be saved
    try:
        env = make()
    except Exception as error:
        return _FailedEnv(error)
    copy_last_steps(env)
    return env


class _NotMade(Exception):
    """Why a worker has no environment."""


class _FailedEnv(gym.Env):
    """Keeps a worker alive to tell of its error, which would otherwise arrive as a broken pipe."""

    observation_space = action_space = spaces.Discrete(1)

    def __init__(self, error: Exception) -> None:
        self._failure = _NotMade(repr(error))

    def get_wrapper_attr(self, name: str) -> Any:
        return self._failure  # SB3 asks each worker for its render_mode as soon as it starts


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
    if (spec := spec_of(settings.env)) is None:
        raise UsageError(f"envpool has no {settings.env}. {_ELSEWHERE}")
    kwargs = with_none(settings.env_kwargs)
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
