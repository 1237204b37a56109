"""What lies between a raw observation and a policy's features extractor, as a torch module."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, VecTransposeImage
from torch import nn

from sb3_explore.algorithms.base import BonusAlgorithm
from sb3_explore.errors import UsageError
from sb3_explore.features.extractors import reads_all_digits
from sb3_explore.features.spaces import is_wide, parts


def raw_env(model: BaseAlgorithm) -> VecEnv:
    """Return the model's environment, beneath ``VecNormalize`` and the transposing of images."""
    venv, normalizer = model.get_env(), model.get_vec_normalize_env()
    if venv is None:
        raise UsageError(
            f"An export is checked on the model's task. Load it as {type(model).__name__}.load(path, env)."
        )
    while isinstance(venv, VecEnvWrapper) and (normalizer is not None or isinstance(venv, VecTransposeImage)):
        is_known = isinstance(venv, VecNormalize | VecTransposeImage)
        if not is_known and venv.observation_space != venv.venv.observation_space:
            raise UsageError(f"Cannot export {type(venv).__name__} on top of VecNormalize. Put it beneath.")
        venv, normalizer = venv.venv, None if venv is normalizer else normalizer
    return venv


def by_key(space: spaces.Space, values: list[Any]) -> Any:
    """Return one value for each of the space's parts, laid out as an observation is."""
    return dict(zip(space, values, strict=True)) if isinstance(space, spaces.Dict) else values[0]


def in_order(space: spaces.Space, observations: Any) -> list[Any]:
    """Undo :func:`by_key`."""
    return [observations[key] for key in space] if isinstance(space, spaces.Dict) else [observations]


def transposed(batch: Any, shape: Any) -> Any:
    """Move the channels of a batch of images to where ``shape`` has them. Anything else has that shape already."""
    if batch.shape[1:] == shape:
        return batch
    is_last = (batch.shape[3], *batch.shape[1:3]) == shape
    return batch.swapaxes(1, 3).swapaxes(2, 3) if is_last else batch.swapaxes(1, 3).swapaxes(1, 2)


class Preprocessing(nn.Module):
    """Transposes images, applies ``VecNormalize``, and does SB3's own preprocessing.

    :param is_one_hot: categories arrive one-hot, as SB3 hands them to an extractor
    """

    def __init__(self, model: BaseAlgorithm, is_one_hot: bool = False) -> None:
        super().__init__()
        self._space, self._is_one_hot = model.observation_space, is_one_hot
        self._normalize_images = model.policy.normalize_images
        self._keeps_digits = isinstance(model, BonusAlgorithm) and reads_all_digits(model.policy)
        self.normalizers = nn.ModuleList(_normalizers(model))

    def forward(self, observations: Any) -> Any:
        each = map(self._of_part, in_order(self._space, observations), parts(self._space), self.normalizers)
        return by_key(self._space, list(each))

    def _of_part(self, batch: th.Tensor, space: spaces.Space, normalize: nn.Module) -> Any:
        if isinstance(space, spaces.Box):
            batch = normalize(transposed(batch, space.shape))
        elif self._is_one_hot:
            return batch
        if self._keeps_digits and is_wide(space):
            return batch
        return preprocess_obs(batch, space, self._normalize_images)


class Normalize(nn.Module):
    """``VecNormalize`` with its statistics frozen. It works in float64, as that does."""

    mean: th.Tensor
    deviation: th.Tensor

    def __init__(self, normalizer: VecNormalize, moments: RunningMeanStd) -> None:
        super().__init__()
        self._limit = float(normalizer.clip_obs)
        self.register_buffer("mean", th.tensor(moments.mean))
        self.register_buffer("deviation", th.tensor(np.sqrt(moments.var + normalizer.epsilon)))

    def forward(self, batch: th.Tensor) -> th.Tensor:
        return ((batch.double() - self.mean) / self.deviation).float().clamp(-self._limit, self._limit)


def _normalizers(model: BaseAlgorithm) -> list[nn.Module]:
    space, normalizer = model.observation_space, model.get_vec_normalize_env()
    if normalizer is None or not normalizer.norm_obs:
        return [nn.Identity() for _ in parts(space)]
    moments: Any = normalizer.obs_rms
    each = [moments.get(key) for key in space] if isinstance(space, spaces.Dict) else [moments]
    return [nn.Identity() if part is None else Normalize(normalizer, part) for part in each]
