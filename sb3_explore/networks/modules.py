"""Making and changing torch modules."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.utils import get_parameters_by_name, polyak_update
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sb3_explore.errors import check_size
from sb3_explore.features.spaces import is_picture, parts
from sb3_explore.formulas import scalar

_WIDEST_SMALL_LAYER = 256


def mlp(input_dim: int, net_arch: Sequence[int], output_dim: int) -> nn.Sequential:
    """Return a ReLU network."""
    check_widths([input_dim, *net_arch, output_dim])
    return nn.Sequential(*create_mlp(input_dim, output_dim, list(net_arch)))


def check_widths(widths: Sequence[int], copies: int = 1) -> None:
    """Refuse layers too large to allocate."""
    for index in range(1, len(widths)):
        check_size("A layer of the bonus's network", *([copies] if copies > 1 else []), *widths[index - 1 : index + 1])


def has_small_networks(observation_space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> bool:
    """Tell whether such a policy runs faster on one CPU thread than its inputs would travel to a GPU."""
    net_arch = policy_kwargs.get("net_arch") or []
    widths = [width for own in (net_arch.values() if isinstance(net_arch, dict) else [net_arch]) for width in own]
    extractor = policy_kwargs.get("features_extractor_class")
    # Someone else's extractor may be of any size.
    is_known = extractor is None or extractor.__module__.startswith(("stable_baselines3.", "sb3_explore."))
    is_narrow = all(width <= _WIDEST_SMALL_LAYER for width in widths if isinstance(width, int))
    return is_known and is_narrow and not any(map(is_picture, parts(observation_space)))


@contextmanager
def own_random_stream(seed: int) -> Iterator[None]:
    """Draw new weights from ``seed``, and leave the agent's random stream where it was."""
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield


def polyak_average(targets: list[Any], online: list[Any], tau: float) -> None:
    """Move a target network's ``weights`` the share ``tau`` of the way to the online one's."""
    if not (isinstance(targets[0], np.ndarray) and isinstance(online[0], np.ndarray)):
        _averaging(tau)(list(map(th.as_tensor, targets)), list(map(th.as_tensor, online)), None)
        return
    kept, moved = scalar(1 - tau), scalar(tau)
    for target, own in zip(targets, online, strict=True):
        target *= kept
        target += moved * own


def copy_batch_norm_stats(online: nn.Module, target: nn.Module) -> None:
    """They are averages already, so a target network takes them as they are."""
    polyak_update(get_parameters_by_name(online, ["running_"]), get_parameters_by_name(target, ["running_"]), 1.0)


@lru_cache(maxsize=8)
def _averaging(tau: float) -> Callable[..., None]:
    return get_ema_multi_avg_fn(1 - tau)  # it moves all the tensors in one call


def rescale(head: nn.Module, factor: float, shift: float = 0.0) -> bool:
    """Multiply a module's outputs by ``factor`` and add ``shift``. Return False unless it ends in a linear layer."""
    *_, layer = head.modules()
    if not isinstance(layer, nn.Linear) or layer.bias is None:
        return False
    with th.no_grad():
        layer.weight.mul_(factor)
        layer.bias.mul_(factor).add_(shift)
    return True
