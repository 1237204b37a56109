"""Making one environment and its wrappers from their names."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym

from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings.env_ids import ONLY_OF_ENVPOOL, registered_id, registering_module, same_in_envpool
from sb3_explore.experiments.settings.tables import Table, without
from sb3_explore.experiments.settings.values import to_python, with_none
from sb3_explore.lookup import import_object

_BAD_KEYWORDS = (TypeError, ValueError, AssertionError, LookupError, MemoryError, OverflowError)
ATARI_FRAMES_A_STEP = 4


def make_bare_env(env: str, env_kwargs: Table) -> gym.Env:
    """Call ``gym.make``, and report its failure as bad input."""
    try:
        return gym.make(env, **with_none(env_kwargs))
    except (gym.error.Error, ImportError, *_BAD_KEYWORDS) as error:
        cause = str(error).partition(" was raised from")[0]  # Gymnasium goes on to repeat the keywords
        raise UsageError(f"Cannot make {env} with env_kwargs {env_kwargs}: {cause}") from error


def _wrap(env: Any, wrapper: Any) -> Any:
    """:param wrapper: an import path, or a table with ``class`` and keywords"""
    kwargs = dict(wrapper) if isinstance(wrapper, dict) else {"class": wrapper}
    cls = kwargs.pop("class")
    if "bonus_kwargs" in kwargs:  # a bonus wrapper's are written as the run's own are
        kwargs |= to_python({"bonus_kwargs": kwargs["bonus_kwargs"]})
    if isinstance(kwargs.get("shape"), list):  # Gymnasium's wrappers demand a tuple, which a file cannot hold
        kwargs["shape"] = tuple(kwargs["shape"])
    try:
        return (cls if callable(cls) else import_object(str(cls)))(env, **with_none(kwargs))
    except UsageError:
        raise
    except _BAD_KEYWORDS as error:
        raise UsageError(f"Cannot apply the wrapper {cls}: {error}") from error


def wrap_all(env: Any, wrappers: list[Any]) -> Any:
    """Apply the wrappers in turn. If one fails, close the environment."""
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        for wrapper in wrappers:
            env = _wrap(env, wrapper)
        on_failure.pop_all()
    return env


def make_wrapped_env(env: str, env_kwargs: Table, wrappers: list[Any]) -> gym.Env:
    """Return Gymnasium's task, to look at its spaces. So keywords that are meant for envpool are left out."""
    if same_in_envpool(env) is not None:
        env_kwargs = without(env_kwargs, ONLY_OF_ENVPOOL)
    return wrap_all(make_bare_env(env, env_kwargs), wrappers)


def for_atari_kwargs(env: str, preset: Table, env_kwargs: Any) -> Table:
    """Return a preset. Atari's gets the wrappers that suit the ``obs_type`` and the ``frameskip`` asked for."""
    is_atari = registering_module(registered_id(env)) == "ale_py"
    if not (is_atari and "wrappers" in preset and isinstance(env_kwargs, dict)):
        return preset
    skip, *picture, clip = preset["wrappers"]
    if env_kwargs.get("obs_type") == "ram":  # the maximum of two frames would be no state of the memory
        skip, picture = {"class": "sb3_explore.ActionRepeat", "repeats": ATARI_FRAMES_A_STEP}, []
    elif env_kwargs.get("obs_type") == "grayscale":
        picture = [
            {"class": "gymnasium.wrappers.ResizeObservation", "shape": [84, 84]},
            {"class": "gymnasium.wrappers.ReshapeObservation", "shape": [84, 84, 1]},
        ]
    skips_itself = env_kwargs.get("frameskip", 1) != 1
    return preset | {"wrappers": [*picture, clip] if skips_itself else [skip, *picture, clip]}
