"""What SB3's policies do to an observation before the first layer with weights, in NumPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_explore.features.channels import MANY_INPUTS, OneHot, as_hot_columns, flat_floats
from sb3_explore.features.extractors import EgocentricExtractor, GridExtractor, ScaledExtractor, StandardizedExtractor
from sb3_explore.features.missions import CodeExtractor
from sb3_explore.features.spaces import categories

#: Turns a batch of observations into float32 rows.
Encoding: TypeAlias = Callable[[Any], np.ndarray]


def encoding_of(extractor: Any, space: spaces.Space, normalize_images: bool, is_part: bool = False) -> Encoding | None:
    """Return SB3's preprocessing followed by ``extractor``, or None unless that is a known one with no weights.

    :param is_part: other columns will be put beside these, so none may be left out
    """
    kind = type(extractor)
    # Both of these leave a category one-hot, unless the second is told to write it as digits.
    is_one_hot = kind in (FlattenExtractor, StandardizedExtractor) and isinstance(space, spaces.Discrete)
    if is_one_hot and extractor.features_dim == spaces.flatdim(space) >= MANY_INPUTS and not is_part:
        return as_hot_columns
    if kind is StandardizedExtractor:
        return extractor.encoding() if extractor.gain.is_cpu else None
    if kind is EgocentricExtractor:
        return extractor.encoding(may_skip_columns=not is_part) if extractor.gain.is_cpu else None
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
