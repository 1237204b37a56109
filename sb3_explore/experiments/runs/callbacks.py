"""The user's own callbacks: objects, or import paths as RL Zoo has them."""

from collections.abc import Sequence
from typing import Any

import cloudpickle
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings.tables import with_none, without
from sb3_explore.experiments.settings.user_code import describe_failure
from sb3_explore.lookup import import_object


def as_list(callbacks: Any) -> list[Any]:
    """Take one callback, several or None, as SB3's ``learn`` does."""
    return list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]


def make_callbacks(callbacks: Sequence[Any]) -> list[BaseCallback]:
    """:param callbacks: objects, classes or factories, their import paths, or tables of ``class`` and keywords"""
    return [each if isinstance(each, BaseCallback) else _make(each) for each in callbacks]


def check_callbacks(callbacks: Sequence[Any]) -> None:
    """Refuse a wrong import path without making anything. A factory may start a W&B run, say."""
    for callback in callbacks:
        _creator_of(callback)


def _creator_of(callback: Any) -> Any:
    name = callback.get("class") if isinstance(callback, dict) else callback
    creator = import_object(name) if isinstance(name, str) else name
    if not (callable(creator) or isinstance(creator, BaseCallback)):
        raise UsageError(f'A callback is an object, an import path, or a table with "class", not {callback!r}.')
    return creator


def _make(callback: Any) -> BaseCallback:
    creator, kwargs = _creator_of(callback), without(callback, ["class"]) if isinstance(callback, dict) else {}
    try:
        made = creator(**with_none(kwargs)) if callable(creator) else creator
    except Exception as error:
        raise UsageError(f"Cannot make the callback {callback}: {describe_failure(error)}") from error
    if not isinstance(made, BaseCallback):
        raise UsageError(f"A callback must be an SB3 BaseCallback, or make one, and {callback!r} does not.")
    return made


def pickled(callbacks: Any) -> bytes:
    """Return callbacks in a form that gives each of many runs a fresh copy, in any process."""
    try:
        return cloudpickle.dumps(as_list(callbacks))
    except Exception as error:
        raise UsageError(
            f"Cannot copy the callbacks for each run: {error}. Give their classes or factories."
        ) from error
