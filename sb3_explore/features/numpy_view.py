"""Running a small torch network on a few rows, where torch's dispatch costs several times the arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_explore.features.extractors import ScaledExtractor

# Past this many multiplications in a layer, NumPy starts threads that torch's settings do not govern.
_MOST_MULTIPLICATIONS = 2**18

_Layer = Callable[[np.ndarray], np.ndarray]


class NumpyView:
    """The forward pass of a chain of modules, read through NumPy views of their weights. It learns nothing itself."""

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules
        parts = [part for module in modules for part in module.modules()]
        self._tables: list[Any] = [table for part in parts for table in (part._parameters, part._buffers) if table]
        self._addresses: list[int] | None = None

    def __reduce__(self) -> tuple[type, tuple[nn.Module, ...]]:
        return NumpyView, self._modules  # a copy of a view would no longer follow the weights

    def fits(self, rows: int) -> bool:
        """Tell whether the modules are plain ones on the CPU, and the job is small."""
        if th.jit.is_tracing():  # as for TorchScript or ONNX, which would record NumPy's result as a constant
            return False
        # A tensor that was moved or assigned anew has left its view behind.
        addresses = [tensor.data_ptr() for table in self._tables for tensor in table.values() if tensor is not None]
        if addresses != self._addresses:
            self._addresses = addresses
            self._make_views()
        return 0 < rows <= self._most_rows

    def _make_views(self) -> None:
        chain = [m for module in self._modules for m in (module if isinstance(module, nn.Sequential) else [module])]
        weights = [parameter for module in chain for parameter in module.parameters()]
        is_hooked = any(m._forward_hooks or m._forward_pre_hooks for m in (*self._modules, *chain))
        is_plain = all(weight.is_cpu and weight.dtype == th.float32 for weight in weights) and not is_hooked
        self._layers: list[Any] = [_layer(module) for module in chain] if is_plain else [None]
        largest = max((weight.numel() for weight in weights), default=1)
        self._most_rows = _MOST_MULTIPLICATIONS // largest if all(self._layers) else 0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        values = rows.reshape(len(rows), -1).astype(np.float32, copy=False)
        for layer in self._layers:
            values = layer(values)
        return values


def _layer(module: Any) -> _Layer | None:
    kind = type(module)
    if kind not in (nn.Linear, nn.LayerNorm, ScaledExtractor):
        weightless: dict[type, _Layer] = {FlattenExtractor: np.asarray, nn.ReLU: _relu, nn.Tanh: np.tanh}
        return weightless.get(kind)
    arrays = [tensor.numpy() for tensor in module.state_dict().values()]
    if len(arrays) != 2:
        return None
    weight, bias = arrays[0].T, arrays[1]
    if kind is nn.Linear:
        return lambda x: x.dot(weight) + bias
    if kind is nn.LayerNorm:
        return lambda x: _standardised(x, module.eps) * weight + bias
    return lambda x: x * weight + bias


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def _standardised(x: np.ndarray, eps: float) -> np.ndarray:
    x = x - x.sum(axis=1, keepdims=True) / x.shape[1]
    return x / np.sqrt((x * x).sum(axis=1, keepdims=True) / x.shape[1] + eps)
