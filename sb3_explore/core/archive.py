"""Nested data as bytes: a NumPy ``.npz`` file of arrays, with a JSON tree that says where each belongs."""

import io
import json
import zipfile
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces

import sb3_explore
from sb3_explore.core import migrations
from sb3_explore.errors import UsageError
from sb3_explore.files import check_format_version

FORMAT_VERSION = 1

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DEFAULTS: dict[str, type] = {"int": int, "float": float, "dict": dict} | _SEQUENCES
_SPACE_FIELDS = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
}


def dumps(value: Any, *, allow_pickle: bool = False) -> bytes:
    """Encode containers, numbers, text, arrays, tensors, spaces and classes.

    :param allow_pickle: pickle anything else, for the inside of a file that holds pickles anyway
    """
    writer = _Writer(allow_pickle)
    tree = json.dumps({"format_version": FORMAT_VERSION, "value": writer.encode(value)})
    file = io.BytesIO()
    np.savez(file, *writer.arrays, tree=np.frombuffer(tree.encode(), np.uint8))
    return file.getvalue()


def loads(data: bytes, source: str, *, allow_pickle: bool = False) -> Any:
    """Decode what :func:`dumps` made. Without ``allow_pickle``, nothing in the data is run or imported.

    :param source: what to call the data in an error
    """
    try:
        # NumPy reads no further than a header tells it to, and so can miss a checksum.
        if damaged := zipfile.ZipFile(io.BytesIO(data)).testzip():
            raise zipfile.BadZipFile(f"Bad checksum for {damaged}")
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        tree = json.loads(arrays["tree"].tobytes())
        check_format_version(source, tree["format_version"], FORMAT_VERSION)
        return _Reader(arrays, allow_pickle).decode(tree["value"])
    except UsageError:
        raise
    except Exception as error:  # zipfile, NumPy, JSON and Gymnasium each have errors of their own
        raise UsageError(f"{source} is damaged, or is not a saved bonus.") from error


def class_name(cls: type) -> str:
    """Name a class. Ours go by their public name, which stays when their file moves."""
    if cls.__name__ in sb3_explore.__all__ and getattr(sb3_explore, cls.__name__) is cls:
        return f"sb3_explore:{cls.__name__}"
    return f"{cls.__module__}:{cls.__qualname__}"


def _descendants(cls: type[object]) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def _find_class(name: str) -> type:
    module, _, qualname = name.partition(":")
    if module == "sb3_explore" and qualname in sb3_explore.__all__:
        getattr(sb3_explore, qualname)  # ours load on first use
    loaded = {class_name(cls): cls for base in (sb3_explore.Bonus, th.nn.Module) for cls in _descendants(base)}
    if name not in loaded:
        raise UsageError(f"This bonus uses {qualname}. Import {module} before you load it: loading imports nothing.")
    return loaded[name]


def _space_fields(space: spaces.Space) -> dict[str, Any]:
    fields = {name: getattr(space, name) for name in _SPACE_FIELDS[type(space).__name__]}
    if isinstance(space, spaces.Dict):
        return {"spaces": list(space.items())}  # given a dict, Gymnasium would sort the keys
    if isinstance(space, spaces.Discrete) and space.dtype != np.int64:
        return fields | {"dtype": space.dtype}  # a keyword that older Gymnasiums lack
    return fields


def unpickle(data: bytes) -> Any:
    """Load a pickle of this release or an earlier one. Stored models name this function."""
    try:
        return migrations.load_pickle(data)
    except (AttributeError, ImportError) as error:
        raise UsageError(f"This model's bonus needs code that cannot be imported: {error}.") from error


class _Writer:
    def __init__(self, allow_pickle: bool) -> None:
        self.allow_pickle = allow_pickle
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return ["array" if isinstance(value, np.ndarray) else "scalar", self._store(np.asarray(value))]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, th.Tensor):
            return ["tensor", self._store(value.detach().cpu().numpy())]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, np.dtype):
            return value.name
        if isinstance(value, range):
            return self.encode(list(value))
        if isinstance(value, deque):
            return ["deque", [self.encode(list(value)), value.maxlen]]
        if kind in _SEQUENCES:
            return [kind, [self.encode(item) for item in value]]
        if isinstance(value, defaultdict) and (default := value.default_factory) and default in _DEFAULTS.values():
            return ["defaultdict", [default.__name__, self.encode(dict(value))]]
        # Pickle keeps any other default, which plain data cannot.
        if isinstance(value, dict) and not (self.allow_pickle and isinstance(value, defaultdict)):
            items = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            return ["counter" if isinstance(value, Counter) else "dict", items]
        if isinstance(value, spaces.Space) and kind in _SPACE_FIELDS:
            return ["space", [kind, self.encode(_space_fields(value))]]
        if isinstance(value, type) and (not self.allow_pickle or class_name(value).startswith("sb3_explore:")):
            return ["class", class_name(value)]
        if self.allow_pickle:
            return ["pickle", self._store(np.frombuffer(cloudpickle.dumps(value), np.uint8))]
        raise UsageError(f"A bonus's file holds plain data only, and cannot hold this {kind}: {value!r}.")

    def _store(self, array: np.ndarray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1


class _Reader:
    def __init__(self, arrays: Any, allow_pickle: bool) -> None:
        self.arrays = arrays
        self.allow_pickle = allow_pickle

    def decode(self, node: Any) -> Any:
        match node:
            case ["array", index]:
                return self.arrays[f"arr_{index}"]
            case ["scalar", index]:
                return self.arrays[f"arr_{index}"][()]
            case ["tensor", index]:
                return th.tensor(self.arrays[f"arr_{index}"])
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["deque", [items, maxlen]]:
                return deque(self.decode(items), maxlen)
            case ["dict", items]:
                return {self.decode(key): self.decode(item) for key, item in items}
            case ["counter", items]:
                return Counter(self.decode(["dict", items]))
            case ["defaultdict", [default, items]]:
                return defaultdict(_DEFAULTS[default], self.decode(items))
            case ["space", [kind, fields]] if kind in _SPACE_FIELDS:
                return getattr(spaces, kind)(**self.decode(fields))
            case ["class", name]:
                return _find_class(name)
            case ["pickle", index] if self.allow_pickle:
                return unpickle(self.arrays[f"arr_{index}"].tobytes())
            case [kind, items]:
                return _SEQUENCES[kind](map(self.decode, items))
        return node
