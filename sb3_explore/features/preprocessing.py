"""What SB3's policies do to an observation before the first layer with weights, in NumPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_explore.features.channels import OneHot, flat_floats
from sb3_explore.features.extractors import GridExtractor, ScaledExtractor, StandardizedExtractor
from sb3_explore.features.missions import CodeExtractor
from sb3_explore.features.spaces import categories
from sb3_explore.features.sparse import MANY_INPUTS, as_hot_columns

#: Turns a batch of observations into float32 rows.
Encoding: TypeAlias = Callable[[Any], np.ndarray]


def encoding_of(extractor: Any, space: spaces.Space, normalize_images: bool, is_part: bool = False) -> Encoding | None:
    """Return SB3's preprocessing followed by ``extractor``, or None unless that is a known one with no weights.

    :param is_part: other columns will be put beside these, so none may be left out
    """
    kind = type(extractor)
    is_wide_category = isinstance(space, spaces.Discrete) and space.n >= MANY_INPUTS and not is_part
    if is_wide_category and kind in (FlattenExtractor, StandardizedExtractor):  # which leaves a category as it is
        return as_hot_columns
    if kind is StandardizedExtractor:
        return extractor.encoding() if extractor.gain.is_cpu else None
    if kind in (GridExtractor, CodeExtractor):
        return None if is_part else extractor.encode
    if isinstance(space, spaces.Dict):
        if kind is not CombinedExtractor:
            return None
        parts: dict[str, Any] = {
            key: encoding_of(part, space[key], normalize_images, True) for key, part in extractor.extractors.items()
        }
        if not all(parts.values()):
            return None
        return lambda rows: np.concatenate([encode(rows[key]) for key, encode in parts.items()], axis=1)
    preprocess: Encoding = flat_floats
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        preprocess = OneHot(categories(space)[0])
    elif normalize_images and is_image_space(space):
        preprocess = _brightness
    if kind is ScaledExtractor and extractor.gain.is_cpu:
        gain, offset = extractor.gain.numpy()[None], extractor.offset.numpy()[None]
        return lambda rows: preprocess(rows) * gain + offset
    return preprocess if kind in (FlattenExtractor, nn.Flatten) else None


def _brightness(rows: Any) -> np.ndarray:
    return flat_floats(rows) / 255
