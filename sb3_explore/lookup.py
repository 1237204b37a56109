"""Finding classes and keywords that a user named in text."""

import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from sb3_explore.errors import UsageError, unknown

_may_import = ContextVar("may_import", default=True)


@contextmanager
def importing_nothing() -> Iterator[None]:
    """Refuse import paths in this block. Importing runs code, so a saved file must not be able to ask for it."""
    token = _may_import.set(False)
    try:
        yield
    finally:
        _may_import.reset(token)


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def import_object(path: str) -> Any:
    """Return the object at ``package.module.Name`` or ``package.module:Name``."""
    if not _may_import.get():
        raise UsageError(f"This file asks to import {path!r}, but loading imports nothing.")
    try:
        return pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path!r}: {error}.") from error


def _signatures(target: Any) -> Iterator[list[inspect.Parameter]]:
    """Yield the parameters of a function, or of a class and each parent that its ``**kwargs`` may reach."""
    if not isinstance(target, type):
        with suppress(TypeError, ValueError):  # it is not callable, or it is compiled
            yield list(inspect.signature(target).parameters.values())
        return
    for ancestor in target.__mro__[:-1]:
        if "__init__" in vars(ancestor):
            parameters = list(inspect.signature(vars(ancestor)["__init__"]).parameters.values())[1:]
            yield parameters
            if not _takes_any(parameters):
                return


def _takes_any(parameters: list[inspect.Parameter]) -> bool:
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def named_keywords(target: Any) -> dict[str, inspect.Parameter]:
    """Return the keywords that a class or function names, following a class's ``**kwargs`` to its parents."""
    found: dict[str, inspect.Parameter] = {}
    for parameters in _signatures(target):
        found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
    return found


def keywords(cls: type) -> dict[str, inspect.Parameter] | None:
    """Return :func:`named_keywords`, or None if the class may take any others too."""
    signatures = list(_signatures(cls))
    return None if signatures and _takes_any(signatures[-1]) else named_keywords(cls)


def check_keywords(cls: type, names: Iterable[str]) -> None:
    """Raise for the first name that ``cls`` does not take, and suggest the nearest that it does."""
    known = keywords(cls)
    for name in names:
        if known is not None and name not in known:
            raise unknown(f"{cls.__name__} setting", name, known)
