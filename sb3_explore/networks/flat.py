"""The NumPy back end."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.networks.adam import FlatAdam
from sb3_explore.networks.layers import LAYERS, LinearOnOneHot, StackedLinear
from sb3_explore.networks.plain import Mlp

# More rows at once would fall out of the processor's cache.
_ROWS_AT_ONCE = 1024
# From this many inputs on, it is worth a look at whether they are one-hot.
_MANY_INPUTS = 128
_MOST_WEIGHTS_TO_STACK = 20_000


class _Layers:
    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._forwards = [layer.forward for layer in layers]

    def _forward(self, inputs: np.ndarray) -> np.ndarray:
        self._values = values = [inputs]
        for forward in self._forwards:
            inputs = forward(inputs)
            values.append(inputs)
        return inputs

    def _backward(self, gradients: np.ndarray) -> np.ndarray:
        values, layers = self._values, self._layers
        for index in range(len(layers) - 1, 0, -1):
            gradients = layers[index].backward(values[index], values[index + 1], gradients)
        layers[0].backward_to_weights(values[0], gradients)
        return gradients


class FlatNetwork(_Layers):
    """Runs an MLP on views of its torch parameters, so that torch sees each update and nothing is copied."""

    def __init__(self, mlp: Mlp) -> None:
        self.encode, self.parameters = mlp.encode, mlp.parameters()
        # First, since it moves the parameters into one array.
        self._adam: Any = None if mlp.optimizer is None else FlatAdam([mlp])
        layers = [LAYERS[type(module)](module) for module in mlp.layers]
        if self.parameters[0].shape[1] >= _MANY_INPUTS:
            layers[0] = LinearOnOneHot(mlp.layers[0])
        super().__init__(layers)
        self._weights = [parameter.detach().numpy() for parameter in self.parameters]

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        if len(inputs) > _ROWS_AT_ONCE:
            starts = range(0, len(inputs), _ROWS_AT_ONCE)
            return np.concatenate([self.predict(inputs[start : start + _ROWS_AT_ONCE]) for start in starts])
        for forward in self._forwards:
            inputs = forward(inputs)
        return inputs

    def forward(self, inputs: np.ndarray, needs_input_gradients: bool = False) -> np.ndarray:
        return self._forward(inputs)

    def backward(self, gradients: np.ndarray) -> None:
        self._first_gradients = self._backward(gradients.astype(np.float32, copy=False))

    def input_gradients(self) -> np.ndarray:
        return self._first_gradients.dot(self._layers[0].weight)

    def weight_bytes(self) -> list[bytes]:
        """Return the weights in a form that is quick to compare, to tell whether someone has changed them."""
        return [array.tobytes() for array in self._weights]

    def step(self, max_grad_norm: float = math.inf, learning_rate: float | None = None) -> None:
        self._adam.step(max_grad_norm, (learning_rate,))


class SideBySide:
    """Trains several MLPs in step, one after another. Inputs, outputs and gradients are lists, with one entry each."""

    def __init__(self, mlps: Sequence[Mlp]) -> None:
        self._networks = list(map(FlatNetwork, mlps))

    def forward(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [network.forward(own) for network, own in zip(self._networks, inputs, strict=True)]

    def backward(self, gradients: Sequence[np.ndarray]) -> None:
        for network, own in zip(self._networks, gradients, strict=False):
            network.backward(own)

    def step(self, max_grad_norm: float, learning_rates: Sequence[float | None]) -> None:
        for network, rate in zip(self._networks, learning_rates, strict=False):
            network.step(max_grad_norm, rate)


class Stacked(_Layers):
    """:class:`SideBySide` in one pass, for small MLPs that differ only in their number of outputs."""

    def __init__(self, mlps: Sequence[Mlp]) -> None:
        adam = FlatAdam(mlps)
        layers: list[Any] = []
        for module in mlps[0].layers:
            if isinstance(module, nn.Linear):
                index = 2 * sum(isinstance(layer, StackedLinear) for layer in layers)
                layers.append(StackedLinear(*adam.stacked(index), *adam.stacked(index + 1)))
            else:
                layers.append(LAYERS[type(module)](module))
        super().__init__(layers)
        self.step = adam.step
        self._outputs = [(row, slice(None), slice(mlp.layers[-1].out_features)) for row, mlp in enumerate(mlps)]

    @staticmethod
    def suits(mlps: Sequence[Mlp]) -> bool:
        forms = {(mlp.encode, repr(mlp.layers[:-1]), mlp.parameter_group()["betas"]) for mlp in mlps}
        weights = mlps[0].parameters()
        is_small = sum(map(np.prod, (p.shape for p in weights))) <= _MOST_WEIGHTS_TO_STACK
        has_norm = any(isinstance(layer, nn.LayerNorm) for layer in mlps[0].layers)
        return len(forms) == 1 and is_small and weights[0].shape[1] < _MANY_INPUTS and not has_norm

    def forward(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._forward(inputs[0])
        return [outputs[own] for own in self._outputs]

    def backward(self, gradients: Sequence[np.ndarray]) -> None:
        stacked = np.zeros(self._values[-1].shape, np.float32)
        for own, gradient in zip(self._outputs, gradients, strict=False):
            stacked[own] = gradient
        self._backward(stacked)
