"""Importing a user's module wherever the command runs, and saying where their code failed."""

import site
import sys
import sysconfig
import traceback
import warnings
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from sb3_explore.errors import UsageError

_LIBRARIES = [Path(path).resolve() for path in (sysconfig.get_path("stdlib"), *site.getsitepackages())]
_LIBRARIES += [Path(site.getusersitepackages()).resolve(), Path(__file__).resolve().parents[2]]


def _is_users(file: str) -> bool:
    return not file.startswith("<frozen") and not any(map(Path(file).resolve().is_relative_to, _LIBRARIES))


def describe_failure(error: BaseException) -> str:
    """Return an exception in one line, with the last line of the user's own code that it passed through."""
    if " was raised from the environment creator" in str(error):  # Gymnasium's copy, which repeats the keywords
        error = error.__cause__ or error.__context__ or error
    text = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
    if isinstance(error, SyntaxError):  # it names its own file and line
        return text
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line})" if frames else text


def import_from(name: str, folder: str | None = None) -> ModuleType:
    """Import a module by its name, or a file by its path.

    :param folder: where to look first. It may have gone since a run recorded it.
    """
    if name.endswith(".py"):
        return _import_file(Path(name).expanduser().resolve())
    if folder is None or PathFinder.find_spec(name.partition(".")[0], [folder]) is None:
        return _import(name)
    module = _import_first_from(name, folder)
    if (found := folder_of(name)) != str(Path(folder).resolve()):
        warnings.warn(f"Using {name} from {found or 'the installed packages'}, and not from {folder}.", stacklevel=2)
    return module


def _import(name: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:
        raise UsageError(f"Cannot import {name!r}: {describe_failure(error)}") from error


def _import_first_from(name: str, folder: str) -> ModuleType:
    sys.path.insert(0, folder)
    try:
        invalidate_caches()
        return _import(name)
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:  # for the files beside it, which must not hide a library
            sys.path.append(folder)


def _import_file(file: Path) -> ModuleType:
    """Import it under its own name, so that pickles and worker processes find its classes."""
    if not file.is_file():
        raise UsageError(f"There is no file {file}.")
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    parts = file.relative_to(root).with_suffix("").parts
    if any("." in part for part in parts):
        raise UsageError(f"Python cannot import {file}, which has a dot in its name. Rename it.")
    name = ".".join(parts).removesuffix(".__init__")
    module = _import_first_from(name, str(root))
    if Path(other := getattr(module, "__file__", None) or "Python itself").resolve() != file:
        raise UsageError(f"Cannot import {file}, since the name {name!r} is taken by {other}. Rename the file.")
    return module


def folder_of(name: str) -> str | None:
    """Return the folder from which a module has been imported, or None if it is installed."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if file is None or not _is_users(file):
        return None
    return str(Path(file).absolute().parents[name.count(".") + (Path(file).stem == "__init__")].resolve())
