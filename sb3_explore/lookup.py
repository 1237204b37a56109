"""Finding classes and keywords that a user named in text."""

import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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


def import_object(path: str) -> Any:
    """Return the object at ``package.module.Name`` or ``package.module:Name``."""
    if not _may_import.get():
        raise UsageError(f"This file asks to import {path!r}, but loading imports nothing.")
    try:
        return pkgutil.resolve_name(path.strip())
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path!r}: {error}.") from error


def keywords(cls: type) -> dict[str, inspect.Parameter] | None:
    """Return the keywords of a class, following ``**kwargs`` to its parents; or None if it may take any."""
    found: dict[str, inspect.Parameter] = {}
    for ancestor in cls.__mro__[:-1]:
        if "__init__" in vars(ancestor):
            parameters = list(inspect.signature(vars(ancestor)["__init__"]).parameters.values())[1:]
            found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
                return found
    return None if cls.__init__ is not object.__init__ else {}  # type: ignore[misc]


def check_keywords(cls: type, names: Iterable[str]) -> None:
    """Raise for the first name that ``cls`` does not take, and suggest the nearest that it does."""
    known = keywords(cls)
    for name in names:
        if known is not None and name not in known:
            raise unknown(f"{cls.__name__} setting", name, known)
