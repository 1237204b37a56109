"""Environment ids, written as ``[MODULE:]ID``."""

from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import parse_env_id

from sb3_explore.errors import UsageError, choose

DEFAULT_ENV = "MountainCar-v0"


# The packages that register well-known tasks, and need not be named.
_MODULES = {
    "minigrid-*": "minigrid",
    "babyai-*": "minigrid",
    "ale/*": "ale_py",
    "*noframeskip*": "ale_py",
    "dm_control/*": "shimmy",
}


def registering_module(name: str) -> str | None:
    """Return the package to import for this id, in any letter case and with - or _, if it is a well-known one."""
    folded = name.lower().replace("_", "-")
    return next((module for ids, module in _MODULES.items() if fnmatchcase(folded, ids.replace("_", "-"))), None)


def env_id(name: Any) -> str:
    """Return ``[MODULE:]ID`` with the id spelled as it is registered, importing the module that registers it."""
    module, _, name = str(name).strip().rpartition(":")
    if needed := module or registering_module(name):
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
