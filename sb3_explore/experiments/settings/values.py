"""From the words of a settings file to Python's objects: None, classes and schedules."""

from typing import Any

from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_explore.errors import check_number, choose, unknown
from sb3_explore.experiments.settings.tables import NONE, Table
from sb3_explore.lookup import import_object, is_import_path

SCHEDULES = (
    "learning_rate",
    "value_learning_rate",
    "bonus_value_learning_rate",
    "clip_range",
    "clip_range_vf",
    "bonus_coef",
    "ent_coef",
)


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
