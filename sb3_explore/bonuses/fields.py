"""The bonuses' settings. Each is declared once, with its default and its range."""

import math
from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.errors import check_bool, check_integer, check_number, choose

#: The most numbers in a layer, or in a network's output.
MAX_WIDTH = 8192


class CheckedBonus(Bonus):
    """A bonus whose dataclass fields check themselves. A field keeps its range when a subclass changes its default."""

    def __post_init__(self) -> None:
        checks = {
            name: own.metadata["check"]
            for cls in reversed(type(self).__mro__)
            for name, own in vars(cls).get("__dataclass_fields__", {}).items()
            if "check" in own.metadata
        }
        for name, check in checks.items():
            setattr(self, name, check(name, getattr(self, name)))


def setting(default: Any, check: Callable[[str, Any], Any], optional: bool = False) -> Any:
    """Declare a field.

    :param check: takes the name and the value, and returns the value to keep or raises a ``UsageError``
    :param optional: let None through, as a default of None also does
    """

    def check_unless_none(name: str, value: Any) -> Any:
        return None if value is None else check(name, value)

    return field(default=default, metadata={"check": check_unless_none if optional or default is None else check})


def whole(default: int | None, low: int = 1, high: float = math.inf, optional: bool = False) -> Any:
    return setting(default, partial(check_integer, low=low, high=high), optional)


def number(default: float, low: float = 0, high: float = math.inf, above: bool = False, optional: bool = False) -> Any:
    return setting(default, partial(check_number, low=low, high=high, above=above), optional)


def flag(default: bool) -> Any:
    return setting(default, check_bool)


def layer_width(default: int) -> Any:
    return whole(default, high=MAX_WIDTH)


def seed_setting() -> Any:
    return whole(None, low=0)


def bins_setting() -> Any:
    return setting(20, _check_bins)


def _check_bins(name: str, bins: Any) -> Any:
    for count in np.ravel(bins).tolist():
        check_integer(name, count, high=10**15)
    return bins


def on_setting() -> Any:
    """Declare which part of a step is new or familiar."""
    return setting("state", lambda name, on: choose(f"value of {name}", on, ("state", "next_state", "state_action")))


def states(batch: Transitions, on: str) -> Observations:
    return batch.next_observations if on == "next_state" else batch.observations


def subject(batch: Transitions, on: str) -> tuple[Observations, np.ndarray | None]:
    """Return the states that are judged, and the actions if they are judged too."""
    return states(batch, on), batch.actions if on == "state_action" else None
