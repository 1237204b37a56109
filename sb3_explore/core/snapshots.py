"""A bonus as plain data: its recipe, which makes a fresh one, and its snapshot, which adds what it has learned."""

import inspect
import io
import os
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from sb3_explore.core import archive
from sb3_explore.core.bonus import Bonus
from sb3_explore.core.migrations import upgraded_arguments
from sb3_explore.errors import UsageError
from sb3_explore.files import replacing
from sb3_explore.lookup import importing_nothing

# These may differ between a saved bonus and the one that takes over from it.
_FREE_TO_CHANGE = ("max_score", "first_visit_only", "seed", "learning_rate", "batch_size")


def save_bonus(bonus: Bonus, path: str | os.PathLike[str]) -> None:
    data = archive.dumps(snapshot(bonus))
    with replacing(path) as draft:
        draft.write_bytes(data)


def load_bonus(path: str | os.PathLike[str]) -> Bonus:
    saved = archive.loads(Path(path).read_bytes(), str(path))
    try:
        with importing_nothing():
            return restore(from_recipe(saved["recipe"]), saved)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged, or does not fit the class that it names: {error}") from error


def _arguments(bonus: Bonus) -> dict[str, Any]:
    call = inspect.signature(bonus.__init__).bind(*bonus._call[0], **bonus._call[1])  # type: ignore[misc]
    call.apply_defaults()
    return call.arguments


def recipe(bonus: Bonus) -> dict[str, Any]:
    """Return the class and its arguments. Defaults are filled in, since a later release may change them."""
    arguments = {
        name: {"recipe": recipe(value)} if isinstance(value, Bonus) else value
        for name, value in _arguments(bonus).items()
    }
    return {"class": type(bonus), "arguments": arguments}


def from_recipe(saved: dict[str, Any]) -> Bonus:
    """Return a fresh bonus like the one that gave this :func:`recipe`."""
    cls = saved["class"]
    if not issubclass(cls, Bonus):
        raise TypeError(f"{cls.__name__} is not a bonus")
    call = inspect.signature(cls.__init__).bind_partial(None)
    for name, value in upgraded_arguments(cls, saved["arguments"]).items():
        is_bonus = isinstance(value, dict) and list(value) == ["recipe"]
        call.arguments[name] = from_recipe(value["recipe"]) if is_bonus else value
    return cls(*call.args[1:], **call.kwargs)


def describe(value: Any, in_full: bool = False, free: Sequence[str] = _FREE_TO_CHANGE) -> str:
    """Spell out a recipe so that equal settings read alike, in any process.

    :param in_full: tell functions apart by their code and modules by their weights, and not by their type alone
    :param free: the settings to leave out
    """
    again = partial(describe, in_full=in_full, free=free)
    if isinstance(value, dict) and "class" in value and "arguments" in value:
        return f"{value['class'].__name__}({again({k: x for k, x in value['arguments'].items() if k not in free})})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={again(item)}" for name, item in sorted(value.items(), key=lambda pair: str(pair[0])))
    if in_full and isinstance(value, nn.Module):
        checksums = [zlib.crc32(tensor.numpy(force=True).tobytes()) for tensor in value.state_dict().values()]
        return f"{type(value).__name__}{checksums}"
    if in_full and inspect.isfunction(value):
        return again([value.__qualname__, value.__code__.co_names, value.__code__.co_consts])
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(again, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    if value is None or isinstance(value, int | str):
        return repr(value)
    return getattr(value if in_full or inspect.isclass(value) else None, "__name__", type(value).__name__)


def snapshot(bonus: Bonus) -> dict[str, Any]:
    """Return everything that :func:`from_recipe` and :func:`restore` need."""
    cls = type(bonus)
    if cls.load_state_dict is Bonus.load_state_dict:
        raise NotImplementedError(f"{cls.__name__} needs state_dict and load_state_dict to be saved.")
    saved = {"recipe": recipe(bonus), "spaces": vars(bonus).get("_spaces"), "seed": bonus.seed, "state": None}
    if bonus.is_set_up or (cls.build is Bonus.build and cls.setup is Bonus.setup):
        return saved | {"state": bonus.state_dict()}
    # It has no state yet, but the bonuses that it was made from may have.
    parts = {name: snapshot(part) for name, part in _arguments(bonus).items() if isinstance(part, Bonus)}
    return saved | {"parts": parts}


def snapshot_or_pickle(bonus: Bonus) -> dict[str, Any]:
    """Return a :func:`snapshot`. A bonus with no ``state_dict`` is pickled instead, as any attribute of a model is."""
    try:
        return snapshot(bonus)
    except NotImplementedError:
        return {"recipe": recipe(bonus), "whole": _Whole(bonus)}


def restore(bonus: Bonus, saved: dict[str, Any]) -> Bonus:
    """Bring a fresh bonus to where it was when it was saved, and return it."""
    if "whole" in saved:
        vars(bonus).update(vars(saved["whole"]))
        return bonus
    bonus.seed = saved["seed"]
    for name, part in saved.get("parts", {}).items():
        restore(_arguments(bonus)[name], part)
    if saved["spaces"] is not None:
        bonus.setup(*saved["spaces"])
    if saved["state"] is not None:
        bonus.load_state_dict(saved["state"])
    return bonus


class _Whole:
    """Pickles as a bonus, with any built-in bonus inside it as a snapshot. So the pickle pins none of our internals."""

    def __init__(self, bonus: Bonus) -> None:
        self._bonus = bonus

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _Pickler(file).dump(self._bonus)
        return archive.unpickle, (file.getvalue(),)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Bonus) and type(value).__module__.startswith("sb3_explore.bonuses."):
            try:
                return from_bytes, (archive.dumps(snapshot(value), allow_pickle=True),)
            except NotImplementedError:
                pass  # it holds a user's bonus that has no state_dict
        return super().reducer_override(value)


def from_bytes(data: bytes) -> Bonus:
    """Return a built-in bonus that was stored inside a pickle. Stored models name this function."""
    saved = archive.loads(data, "The bonus in this model", allow_pickle=True)
    return restore(from_recipe(saved["recipe"]), saved)
