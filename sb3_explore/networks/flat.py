"""The NumPy back end."""

import math
from typing import Any

import numpy as np

from sb3_explore.networks.adam import FlatAdam
from sb3_explore.networks.layers import LAYERS
from sb3_explore.networks.plain import Mlp

# More rows at once would fall out of the processor's cache.
_ROWS_AT_ONCE = 256


class FlatNetwork:
    """Runs an MLP on views of its torch parameters, so that torch sees each update and nothing is copied."""

    def __init__(self, mlp: Mlp) -> None:
        self.encode = mlp.encode
        # First, since it moves the parameters into one array.
        self._adam: Any = None if mlp.optimizer is None else FlatAdam(mlp.optimizer, mlp.parameters())
        self._layers: list[Any] = [LAYERS[type(module)](module) for module in mlp.layers]
        self.parameters = mlp.parameters()
        self._weights = [parameter.detach().numpy() for parameter in self.parameters]
        self._free_gradients = [p.grad.numpy() for p in mlp.free_parameters if p.grad is not None]
        self._forwards = [layer.forward for layer in self._layers]

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        if len(inputs) > _ROWS_AT_ONCE:
            starts = range(0, len(inputs), _ROWS_AT_ONCE)
            return np.concatenate([self.predict(inputs[start : start + _ROWS_AT_ONCE]) for start in starts])
        for forward in self._forwards:
            inputs = forward(inputs)
        return inputs

    def forward(self, inputs: np.ndarray, needs_input_gradients: bool = False) -> np.ndarray:
        self._values = values = [inputs]
        for forward in self._forwards:
            inputs = forward(inputs)
            values.append(inputs)
        return inputs

    def backward(self, gradients: np.ndarray, *of_free_parameters: np.ndarray) -> None:
        for index, gradient in enumerate(of_free_parameters):
            self._free_gradients[index][:] = gradient
        values, layers = self._values, self._layers
        gradients = gradients.astype(np.float32, copy=False)
        for index in range(len(layers) - 1, 0, -1):
            gradients = layers[index].backward(values[index], values[index + 1], gradients)
        layers[0].backward_to_weights(values[0], gradients)
        self._first_gradients = gradients

    def input_gradients(self) -> np.ndarray:
        return self._first_gradients.dot(self._layers[0].weight)

    def weight_bytes(self) -> list[bytes]:
        """Return the weights in a form that is quick to compare, to tell whether someone has changed them."""
        return [array.tobytes() for array in self._weights]

    def step(self, max_grad_norm: float = math.inf, learning_rate: float | None = None) -> None:
        self._adam.step(max_grad_norm, learning_rate)
