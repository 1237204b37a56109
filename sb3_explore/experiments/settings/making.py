"""Making one environment and its wrappers from their names."""

from functools import reduce
from typing import Any

import gymnasium as gym

from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings.tables import Table
from sb3_explore.experiments.settings.values import to_python, with_none
from sb3_explore.lookup import import_object

_BAD_KEYWORDS = (TypeError, ValueError, AssertionError, LookupError, MemoryError, OverflowError)


def make_bare_env(env: str, env_kwargs: Table) -> gym.Env:
    """Call ``gym.make``, and report its failure as bad input."""
    try:
        return gym.make(env, **with_none(env_kwargs))
    except (gym.error.Error, ImportError, *_BAD_KEYWORDS) as error:
        cause = str(error).partition(" was raised from")[0]  # Gymnasium goes on to repeat the keywords
        raise UsageError(f"Cannot make {env} with env_kwargs {env_kwargs}: {cause}") from error


def wrap(env: Any, wrapper: Any) -> Any:
    """:param wrapper: an import path, or a table with ``class`` and keywords"""
    kwargs = dict(wrapper) if isinstance(wrapper, dict) else {"class": wrapper}
    cls = kwargs.pop("class")
    if "bonus_kwargs" in kwargs:  # a bonus wrapper's are written as the run's own are
        kwargs |= to_python({"bonus_kwargs": kwargs["bonus_kwargs"]})
    try:
        return (cls if callable(cls) else import_object(str(cls)))(env, **with_none(kwargs))
    except UsageError:
        raise
    except _BAD_KEYWORDS as error:
        raise UsageError(f"Cannot apply the wrapper {cls}: {error}") from error


def make_wrapped_env(env: str, env_kwargs: Table, wrappers: list[Any]) -> gym.Env:
    return reduce(wrap, wrappers, make_bare_env(env, env_kwargs))
