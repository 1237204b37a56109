"""Nested tables of settings: read from TOML or ``KEY=VALUE``, laid over one another, written, and made objects."""

import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import tomli
import tomli_w
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_explore.errors import UsageError, check_number, choose, unknown
from sb3_explore.files import replacing
from sb3_explore.lookup import import_object, is_import_path

Table: TypeAlias = dict[str, Any]

#: TOML has no null, so this word stands for None.
NONE = "none"
_WORDS = {"true": True, "false": False, "null": NONE}

SCHEDULES = (
    "learning_rate",
    "value_learning_rate",
    "bonus_value_learning_rate",
    "clip_range",
    "clip_range_vf",
    "bonus_coef",
    "ent_coef",
)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _parse_float(text: str) -> float:
    """Read 1e6 as the count that it usually is. A setting that takes a real number turns it back."""
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) <= 2**53 else value


def read_table(path: str | os.PathLike[str]) -> Table:
    try:
        table = tomli.loads(read_text(path), parse_float=_parse_float)
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    folded = fold_keys(table)
    if len(folded) < len(table):
        twice = next(key for key in folded if sum(fold_key(other) == key for other in table) > 1)
        raise UsageError(f"{path} sets {twice} twice, in two spellings.")
    return folded


def write_table(path: str | os.PathLike[str], table: Table) -> None:
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps(table), encoding="utf-8")


def parse_assignment(text: str) -> Table:
    """Turn ``a.b=value`` into a table. The value is TOML, or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise UsageError(f"Expected KEY=VALUE, not {text!r}.")
    return nest({key: _parse_value(value)})


def _parse_value(text: str) -> Any:
    if (word := text.lower()) in _WORDS:
        return _WORDS[word]
    try:
        return tomli.loads(f"value = {text}", parse_float=_parse_float)["value"]
    except tomli.TOMLDecodeError as error:
        if text[0] in "[{":
            raise UsageError(f"{text!r} is not a TOML list or table. Text inside one needs quotes.") from error
    try:
        return _parse_float(text)  # forms that TOML forbids, such as .5
    except ValueError:
        return text


def fold_keys(table: Mapping[str, Any]) -> Table:
    """Spell the top-level keys in lower case, with underscores. Nested keys belong to other code, and stay."""
    return {fold_key(key): value for key, value in table.items()}


def fold_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def merge(*tables: Mapping[str, Any]) -> Table:
    """Lay each table over the ones before it. Nested tables are merged, and anything else is replaced."""
    merged: Table = {}
    for table in tables:
        for key, value in table.items():
            if isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = value
    return merged


def nest(dotted: Mapping[str, Any]) -> Table:
    """Turn {"a.b": 1} into {"a": {"b": 1}}."""
    tables = []
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part.strip(): value}
        tables.append(value)
    return merge(*tables)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted key."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each setting that differs."""
    before, after = dict(flatten(old)), dict(flatten(new))
    return [
        f"{key} was {before.get(key, 'not set')}, and is now {after.get(key, 'not set')}"
        for key in sorted(before | after)
        if before.get(key) != after.get(key)
    ]


def without(table: Mapping[str, Any], keys: Container[str]) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value.strip().lower() in words


def is_none(value: Any) -> bool:
    return value is None or is_word(value, NONE)


def with_none(value: Any) -> Any:
    """Turn the word for None into None, at any depth."""
    if isinstance(value, dict):
        return {key: with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_none(item) for item in value]
    return None if is_none(value) else value


def make_schedule(name: str, table: Table) -> LinearSchedule:
    for key in table.keys() - {"start", "end", "fraction"}:
        raise unknown(f"part of the schedule {name}", key, ("start", "end", "fraction"))
    start, end = (check_number(f"{name}.{key}", table.get(key), 0) for key in ("start", "end"))
    return LinearSchedule(start, end, check_number(f"{name}.fraction", table.get("fraction", 1), 0, 1, above=True))


def to_python(table: Table) -> Table:
    """Turn the words for None, classes and schedules into those objects."""
    return {name: _to_python(name, value) for name, value in table.items()}


def _to_python(name: str, value: Any) -> Any:
    if is_none(value) or (name == "bonus_coef" and is_word(value, "auto")):
        return None
    if isinstance(value, dict):
        return make_schedule(name, value) if name in SCHEDULES else to_python(value)
    if isinstance(value, str) and name == "activation_fn" and not is_import_path(value):
        return getattr(nn, choose("activation_fn", value, nn.modules.activation.__all__))
    if isinstance(value, str) and name.endswith(("_class", "_fn")):
        return import_object(value)
    if name == "train_freq" and isinstance(value, list):
        return tuple(value)
    return value
