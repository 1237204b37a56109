"""What SB3's policies do to an observation before the first layer with weights, in NumPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_explore.features.extractors import GridExtractor, ScaledExtractor
from sb3_explore.features.spaces import categories
from sb3_explore.formulas.scalars import multiples

#: Turns a batch of observations into float32 rows.
Encoding: TypeAlias = Callable[[Any], np.ndarray]


def encoding_of(extractor: Any, space: spaces.Space, normalize_images: bool) -> Encoding | None:
    """Return SB3's preprocessing followed by ``extractor``, or None unless that is a known one with no weights."""
    kind = type(extractor)
    if isinstance(space, spaces.Dict):
        if kind is not CombinedExtractor:
            return None
        parts: dict[str, Any] = {
            key: encoding_of(part, space[key], normalize_images) for key, part in extractor.extractors.items()
        }
        if not all(parts.values()):
            return None
        return lambda rows: np.concatenate([encode(rows[key]) for key, encode in parts.items()], axis=1)
    if kind is GridExtractor:
        return extractor.encode
    preprocess: Encoding = flat_floats
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        preprocess = OneHot(categories(space)[0])
    elif normalize_images and is_image_space(space):
        preprocess = _brightness
    if kind is ScaledExtractor and extractor.gain.is_cpu:
        gain, offset = extractor.gain.numpy()[None], extractor.offset.numpy()[None]
        return lambda rows: preprocess(rows) * gain + offset
    return preprocess if kind in (FlattenExtractor, nn.Flatten) else None


def flat_floats(rows: Any) -> np.ndarray:
    rows = np.asarray(rows, np.float32)
    return rows if rows.ndim == 2 else rows.reshape(len(rows), -1)


def _brightness(rows: Any) -> np.ndarray:
    return flat_floats(rows) / 255


class OneHot:
    """Gives each entry of a row a block of columns, with a 1 in the column of its value.

    :param sizes: how many values each entry takes
    :param starts: the first value of each entry
    """

    def __init__(self, sizes: np.ndarray, starts: np.ndarray | int = 0) -> None:
        self._offsets = (np.cumsum(sizes) - sizes - starts)[None]
        self.shape: tuple[int, ...] = (int(sizes.sum()),)

    def __call__(self, rows: Any) -> np.ndarray:
        columns = np.asarray(rows, dtype=np.int64).reshape(len(rows), self._offsets.size) + self._offsets
        values = np.zeros((len(rows), *self.shape), dtype=np.float32)
        values[multiples(1, len(rows))[:, None], columns] = 1
        return values
