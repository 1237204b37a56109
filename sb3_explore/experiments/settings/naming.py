"""A task's name: ``[MODULE:]ID`` for a registered one, and ``MODULE:NAME`` for a class or a factory."""

import os
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import reduce
from inspect import getmodule
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, parse_env_id

from sb3_explore.errors import UsageError, choose
from sb3_explore.experiments.settings.held import PREFIX, Held, instance_in, is_instance
from sb3_explore.experiments.settings.user_code import folder_of, import_from

DEFAULT_ENV = "MountainCar-v0"

# The packages that register well-known tasks, and need not be named.
_MINATAR = "minatar.gym"
_MODULES = {
    "minigrid-*": "minigrid",
    "babyai-*": "minigrid",
    "ale/*": "ale_py",
    "*noframeskip*": "ale_py",
    "dm_control/*": "shimmy",
    "popgym-*": "popgym",
    "bsuite/*": "sb3_explore.envs.bsuite",
    "minatar/*": _MINATAR,
}
# These ids are too plain to import a package for, so they only get a hint.
_HINTS = {
    ("gymnasium-robotics", "gymnasium_robotics"): "fetch* hand[mr]* pointmaze* antmaze* adroithand* frankakitchen*",
    ("highway-env", "highway_env"): "highway-* merge-* roundabout-* parking-* intersection-* racetrack-* two-way-* "
    "u-turn-* lane-keeping-* exit-*",
}


def registering_module(name: str) -> str | None:
    """Return the package to import for this id, in any letter case and with - or _, if it is a well-known one."""
    folded = name.lower().replace("_", "-")
    return next((module for ids, module in _MODULES.items() if fnmatchcase(folded, ids.replace("_", "-"))), None)


def env_id(env: Any, folder: Any = None) -> str:
    """Return the name that a run stores for a task, importing the module that registers or defines it.

    :param folder: where to look for that module first
    """
    if not isinstance(env, str | os.PathLike):
        return _name_of_object(env)
    if isinstance(env, str) and env.startswith(PREFIX):
        return env
    path, _, name = str(env).strip().rpartition(":")
    if name.endswith(".py"):
        raise UsageError(f"Name the class or the factory in that file too, as in {env}:MyEnv.")
    module = None
    if needed := path or registering_module(name):
        module = import_from(needed, str(folder) if path and folder else None)
    if needed == _MINATAR and not any(known.startswith("MinAtar/") for known in gym.registry):
        vars(module)["register_envs"]()  # it leaves that to a hook which Gymnasium 1.0 dropped
    own = module if path else None
    if name not in gym.registry and not callable(_attribute(own, name)):
        name = _registered_spelling(name, own)
    return f"{own.__name__}:{name}" if own else name


def env_in(table: Mapping[str, Any]) -> str:
    """Return the name of the task in a table of settings."""
    return env_id(table.get("env", DEFAULT_ENV), table.get("env_dir"))


def _name_of_object(task: Any) -> str:
    if not (is_instance(task) or callable(task)):
        raise UsageError(f"env takes an id, a class, a factory or an environment, not {task!r}.")
    module, name = getattr(task, "__module__", ""), getattr(task, "__qualname__", "")
    # Importing a script again would run it again.
    is_importable = module not in ("__main__", "__mp_main__") and _attribute(sys.modules.get(module), name) is task
    return f"{module}:{name}" if is_importable and name not in gym.registry else Held.of(task)


def _attribute(module: Any, name: str) -> Any:
    return module and reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _registered_spelling(name: str, module: ModuleType | None) -> str:
    folded = name.casefold()
    if versions := [known for known in gym.registry if known.rpartition("-v")[0].casefold() == folded]:
        return max(versions, key=lambda known: parse_env_id(known)[2] or 0)
    if folded in map(str.casefold, gym.registry):
        return choose("environment", name, gym.registry)
    raise UsageError(f"Unknown environment {name!r}. {_hint(name, module)}")


def _hint(name: str, module: ModuleType | None) -> str:
    for (package, needed), ids in _HINTS.items():
        if needed not in sys.modules and any(fnmatchcase(name.lower(), pattern) for pattern in ids.split()):
            return f"If it is from {package}, install that and write {needed}:{name}, so that it is imported."
    own = [key for key, it in vars(module).items() if getmodule(it) is module and callable(it)] if module else []
    known = {option.casefold(): option for option in [*gym.registry, *own]}
    if nearest := get_close_matches(name.casefold(), known, n=1):
        return f"Did you mean {known[nearest[0]]!r}?"
    if module:
        return f"{module.__name__} registers no such id, and has no class or function of that name."
    return f"For a class or a factory of your own, write MODULE:{name} or FILE.py:{name}."


def registered_id(env: str) -> str:
    """Return what follows the module."""
    return env.rpartition(":")[2]


def env_dir(env: str) -> str | None:
    """Return the folder that a later command needs in order to import the task, if it needs one."""
    return folder_of(env.rpartition(":")[0])


def spec_of(env: str) -> EnvSpec | None:
    """Return the task's entry in Gymnasium's registry, or None if it is not made from there."""
    return None if env.startswith(PREFIX) else gym.registry.get(registered_id(env))


def source_of(env: str) -> Any:
    """Return the class, the factory or the instance of a task that is not registered, or None if it is not at hand."""
    if env.startswith(PREFIX):
        return env.task if isinstance(env, Held) else None
    return _attribute(import_from(env.rpartition(":")[0]), registered_id(env))


def reward_threshold(env: str) -> float | None:
    return getattr(spec_of(env) or getattr(instance_in(env), "spec", None), "reward_threshold", None)
