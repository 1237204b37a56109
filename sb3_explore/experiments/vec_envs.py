"""The ways to step a run's environments outside this process's Python: the setting ``vec_env``."""

import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecExtractDictObs, VecMonitor

from sb3_explore.envs.adapters import EnvPoolAdapter
from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.env_ids import registered_id, registering_module
from sb3_explore.experiments.settings.presets import read_presets
from sb3_explore.experiments.settings.presets.general import ONLY_THE_VIEW
from sb3_explore.experiments.settings.tables import Table
from sb3_explore.experiments.settings.values import with_none

# envpool adds each environment's index to a 32-bit seed.
_SEEDS = 2**30
_SKIPPED_FRAMES = 4


def in_subprocesses(make: Callable[[], gym.Env], n_envs: int) -> VecEnv:
    make().close()  # a worker's error would arrive as a broken pipe
    return _Subprocesses([partial(_make_in_worker, make)] * n_envs)


def _make_in_worker(make: Callable[[], gym.Env]) -> gym.Env:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, and the run must first be saved
    return make()


class _Subprocesses(SubprocVecEnv):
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


def in_envpool(settings: Settings, n_envs: int) -> VecEnv:
    try:
        import envpool
    except ImportError as error:
        raise UsageError(
            "vec_env=envpool needs envpool. Install the envpool extra, on Python 3.11 or later."
        ) from error
    name, kwargs = registered_id(settings.env), with_none(settings.env_kwargs)
    if is_atari := registering_module(name) == "ale_py":
        name, kwargs = _as_envpool_game(settings)
    elif others := [wrapper for wrapper in settings.wrappers if wrapper != ONLY_THE_VIEW]:
        raise UsageError(f"envpool's environments are not Python objects, so {others[0]} cannot wrap them.")
    if name not in envpool.list_all_envs():
        raise UsageError(f"envpool has no {name}. Use vec_env=subprocess, or leave vec_env out.")
    # On small tasks, handing steps to more threads takes longer than the steps. With 0, envpool takes every core.
    kwargs = {"num_threads": settings.threads or (0 if is_atari else 1)} | kwargs

    def make(seed: int) -> Any:
        return envpool.make(name, env_type="gymnasium", num_envs=n_envs, seed=seed % _SEEDS, **kwargs)

    try:
        venv: VecEnv = EnvPoolAdapter(make(0), make)
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise UsageError(f"envpool cannot make {name} with env_kwargs {settings.env_kwargs}: {error}") from error
    if is_atari:
        return _ClipRewards(VecMonitor(venv))
    return VecMonitor(VecExtractDictObs(venv, "image") if settings.wrappers else venv)


def _as_envpool_game(settings: Settings) -> tuple[str, Table]:
    """Return the name and the keywords under which envpool does what the Atari preset's wrappers do."""
    if settings.wrappers != read_presets()["atari"]["all"]["wrappers"]:
        raise UsageError("envpool has the Atari preset's wrappers built in, and takes no others.")
    kwargs = gym.spec(registered_id(settings.env)).kwargs | with_none(settings.env_kwargs)
    if kwargs.pop("frameskip") != 1:
        raise UsageError("envpool skips four frames itself, so env_kwargs.frameskip must be 1.")
    name = kwargs.pop("game").title().replace("_", "")
    steps = (kwargs.pop("max_num_frames_per_episode") or 2**30) // _SKIPPED_FRAMES
    # With noop_max = 1, a game starts with no idle steps.
    return f"{name}-v5", {"max_episode_steps": steps, "stack_num": 1, "noop_max": 1, "use_fire_reset": False} | kwargs


class _ClipRewards(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for env in dones.nonzero()[0].tolist():
            infos[env]["episode"]["l"] *= _SKIPPED_FRAMES  # as the monitor beneath the wrappers counts
        return observations, np.sign(rewards), dones, infos
