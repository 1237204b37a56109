"""Writing a file so that a failure leaves the previous one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sb3_explore.errors import UsageError


def check_format_version(source: object, version: int, newest: int) -> None:
    """Refuse what a later release stored."""
    if version > newest:
        raise UsageError(f"{source} has format version {version}. Upgrade sb3-explore to open it.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft path beside ``path``, with the same suffix, and move it into place if the block succeeds."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".draft-{os.getpid()}-{target.name}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
