"""Checks on the arrays and sizes that describe a finite problem."""

from typing import Any

import numpy as np

from sb3_explore.errors import UsageError, check_integer, check_number, check_size

MAX_HORIZON = 100_000
MAX_TRANSITIONS = 500_000_000  # entries in a dense transition array
TOLERANCE = 1e-6  # This leaves room for float32.


def check_horizon(horizon: Any) -> int:
    """Return ``horizon`` as an int if it is a whole number within the limit."""
    return check_integer("horizon", horizon, high=MAX_HORIZON)


def as_finite_array(name: str, values: Any) -> np.ndarray:
    """Return a read-only float copy of ``values``, so that later edits cannot change a model behind its back."""
    check_size(name, *getattr(values, "shape", ()), limit=MAX_TRANSITIONS)
    try:
        array = np.array(values, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a rectangular array of numbers: {error}") from error
    if array.size == 0:
        raise UsageError(f"{name} is empty: its shape is {array.shape}.")
    refuse_entries(name, array, ~np.isfinite(array), "every entry must be finite")
    array.flags.writeable = False
    return array


def check_shape(name: str, array: np.ndarray, axes: str, shape: tuple[int, ...], horizon: int) -> None:
    """Require ``shape``, with or without a leading axis for the step."""
    if array.shape not in (shape, (horizon, *shape)):
        raise UsageError(
            f"{name} must have shape [{axes}] = {shape} or, with the horizon first, {(horizon, *shape)}, "
            f"not {array.shape}."
        )


def check_distributions(name: str, rows: np.ndarray) -> None:
    """Require a probability distribution along the last axis."""
    refuse_entries(name, rows, rows < 0, "a probability cannot be negative")
    check_totals(name, rows.sum(axis=-1))


def check_totals(name: str, totals: np.ndarray) -> None:
    """Require that each row's total probability is 1."""
    wrong = ~(np.abs(totals - 1) <= TOLERANCE)
    if wrong.any():
        where, total = _first(totals, wrong)
        raise UsageError(f"{name}{where} sums to {total:.9g}, but probabilities must sum to 1.")


def check_reward_range(reward_range: Any) -> tuple[float, float]:
    """Return ``reward_range`` as (low, high), with low below high."""
    if not isinstance(reward_range, tuple | list | np.ndarray) or len(reward_range) != 2:
        raise UsageError(f"reward_range must be a pair (low, high), not {reward_range!r}.")
    low = check_number("The low end of reward_range", reward_range[0])
    return low, check_number("The high end of reward_range", reward_range[1], low, above=True)


def with_margin(reward_range: tuple[float, float]) -> tuple[float, float]:
    """Widen a range by what rounding may add to a reward."""
    low, high = reward_range
    margin = TOLERANCE * max(abs(low), abs(high))
    return low - margin, high + margin


def check_rewards(rewards: np.ndarray, reward_range: tuple[float, float]) -> None:
    """Require every reward to lie in ``reward_range``."""
    low, high = with_margin(reward_range)
    refuse_entries("rewards", rewards, (rewards < low) | (rewards > high), f"reward_range is {reward_range}")


def refuse_entries(name: str, array: np.ndarray, wrong: np.ndarray, rule: str) -> None:
    """Name the first entry where ``wrong`` holds, and the rule that it breaks."""
    if wrong.any():
        where, value = _first(array, wrong)
        raise UsageError(f"{name}{where} is {value:.9g}, but {rule}.")


def _first(array: np.ndarray, wrong: np.ndarray) -> tuple[str, float]:
    index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
    return str(index) if index else "", array[tuple(index)]
