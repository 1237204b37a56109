"""A saved agent: a zip of NumPy arrays with a JSON header. Nothing in it is pickled, so loading runs no code."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sb3_explore.errors import UsageError
from sb3_explore.files import replacing

FORMAT_VERSION = 1


def write(path: str | os.PathLike[str], header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Write the file, adding ``.zip`` to a path without a suffix, as SB3 does."""
    target = Path(path) if Path(path).suffix else Path(f"{path}.zip")
    text = json.dumps({"format_version": FORMAT_VERSION, **header})
    with replacing(target) as draft, draft.open("wb") as file:
        np.savez_compressed(file, header=np.array(text), **arrays)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays."""
    source = Path(path) if Path(path).suffix else Path(f"{path}.zip")
    with source.open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").item())
            version = header["format_version"]
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{source} is damaged, or is not a saved tabular or linear agent ({error}).") from error
    if version != FORMAT_VERSION:
        raise UsageError(f"{source} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade it.")
    return header, arrays
