"""Writing a file so that a failure leaves the previous one whole, and checking the format of one that is read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sb3_explore.errors import UsageError

_DRAFT = ".draft-"


def check_format_version(source: object, version: int, newest: int) -> None:
    """Refuse what a later release stored."""
    if version > newest:
        raise UsageError(f"{source} has format version {version}. Upgrade sb3-explore to open it.")


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put ``path`` in the error of a failed write. The system names no file when the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and (error.filename is None or _DRAFT in str(error.filename)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft path beside ``path``, with the same suffix, and move it into place if the block succeeds."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{_DRAFT}{os.getpid()}-{target.name}")
    try:
        with naming(path):
            yield draft
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def refuse_taken(folder: Path, names: Iterable[str]) -> None:
    """Raise if writing these files would overwrite someone else's."""
    if taken := next((name for name in names if (folder / name).exists()), None):
        raise UsageError(f"{folder} already holds a {taken} from elsewhere. Choose another --out.")


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that a killed process left. Call it while holding the folder's lock."""
    for draft in folder.glob(f"{_DRAFT}*"):
        draft.unlink(missing_ok=True)
