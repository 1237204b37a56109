"""Output that must do no harm: a terminal or a figure that fails, and users' text in a CSV file."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO


def say(text: str, file: TextIO) -> None:
    """Print a line, unless the terminal or the pipe is gone."""
    try:
        print(text, file=file, flush=True)
    except OSError:
        # Python flushes the stream again at exit, and would replace the exit status with its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def format_number(value: float) -> str:
    """Write a return in any units: with two decimals, or with three digits where those would hide it."""
    return f"{value:.2f}" if value == 0 or 1 <= abs(value) < 1e12 else f"{value:#.3g}"


def as_cell(value: Any) -> Any:
    """Keep text from being run as a spreadsheet's formula."""
    is_formula = isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


@contextmanager
def warning_on_failure(what: str, errors: type[Exception] = Exception) -> Iterator[None]:
    """Turn an error in the block into a warning that ``what`` failed."""
    try:
        yield
    except errors as error:
        warnings.warn(f"{what} failed: {error}", stacklevel=3)
