"""A user's vector environment, as a run needs it: it reports episodes, stops at NaN, and is never closed."""

from typing import Any

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecNormalize, is_vecenv_wrapped

from sb3_explore.envs.adapters import as_vec_env
from sb3_explore.envs.vector import FiniteSteps
from sb3_explore.errors import UsageError


class _Unchanged(VecEnvWrapper):
    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()


class _Borrowed(FiniteSteps, _Unchanged):
    def close(self) -> None:
        """Whoever made the environment closes it."""


def borrow(env: Any) -> VecEnv:
    """:param env: SB3's, Gymnasium's or envpool's"""
    venv = as_vec_env(env)
    if is_vecenv_wrapped(venv, VecNormalize):
        raise UsageError("A run saves its own VecNormalize. Give the environment without one, and set normalize=True.")
    reports_episodes = venv is not env or is_vecenv_wrapped(venv, VecMonitor) or venv.env_is_wrapped(Monitor)[0]
    return _Borrowed(venv if reports_episodes else VecMonitor(venv))
