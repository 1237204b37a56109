"""The error for bad input, and the checks that raise it."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

MAX_ENTRIES = 100_000_000


class UsageError(ValueError):
    """The caller asked for something that cannot be done. The command line prints it and exits 2."""


def without_passwords(text: str) -> str:
    """Hide the password of any database URL in ``text``."""
    return re.sub(r"(?i)(password=)[^&\s]*", r"\1***", re.sub(r"(://[^:/\s]*:).*@", r"\1***@", text))


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """Return the error for a name that is not among ``known``, with the nearest one that is."""
    by_folded = {option.casefold(): option for option in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    hint = f"Did you mean {by_folded[nearest[0]]!r}?" if nearest else f"Choose from: {', '.join(by_folded.values())}."
    return UsageError(f"Unknown {kind} {name!r}. {hint}")


def choose(kind: str, name: str, known: Iterable[str]) -> str:
    """Return ``name`` as ``known`` spells it, whatever its letter case and surrounding spaces."""
    options = list(known)
    for option in options:
        if option.casefold() == str(name).strip().casefold():
            return option
    raise unknown(kind, str(name), options)


def check_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """Return ``value`` if it is finite and within [low, high], or (low, high] with ``above``."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and low <= value <= high) or (above and value == low):
        raise UsageError(f"{name} must be a finite number{_describe_range(low, high, above)}, not {value!r}.")
    return float(value)


def check_integer(name: str, value: Any, low: float = 1, high: float = math.inf) -> int:
    """Return ``value`` as an int if it is a whole number within [low, high]. 1e6 is one, so use what is returned."""
    is_whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
    if isinstance(value, bool) or not is_whole or not low <= int(value) <= high:
        raise UsageError(f"{name} must be a whole number{_describe_range(low, high, False)}, not {value!r}.")
    return int(value)


def check_bool(name: str, value: Any) -> bool:
    """Return ``value`` if it is true or false. Text is refused, since Python takes "no" for true."""
    if isinstance(value, str) or value not in (True, False):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def check_size(name: str, *lengths: int, limit: int = MAX_ENTRIES) -> None:
    """Refuse an array with these axes before it is allocated."""
    if math.prod(int(length) for length in lengths) > limit:
        raise UsageError(f"{name} is {' × '.join(f'{n:,}' for n in lengths)}, past the limit of {limit:,} entries.")


def require_finite_rewards(total: float) -> None:
    """Raise unless this sum of the task's rewards is finite. DQN would train on NaN without complaint."""
    if not math.isfinite(total):
        raise FloatingPointError(f"The environment returned a reward that is not finite: {total}.")


def _describe_range(low: float, high: float, above: bool) -> str:
    limits = [f"{'above' if above else 'at least'} {low:,}"] if low > -math.inf else []
    limits += [f"at most {high:,}"] if high < math.inf else []
    return f", {' and '.join(limits)}" if limits else ""
