"""Torch's common layers in NumPy, on views of their weights.

``forward`` may overwrite its input, unless the layer is linear. ``backward`` takes the input and output of that call
and the gradient at the output, which it may overwrite, and returns the gradient at the input.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from torch import nn

_ZEROS = np.zeros(2**18, np.float32)


class Layer:
    def __init__(self, module: Any) -> None:
        pass

    @staticmethod
    def can_run(module: Any) -> bool:
        return True

    def forward(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@lru_cache(maxsize=1024)
def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    """NumPy combines two arrays of one shape several times as fast as an array and a number."""
    size = math.prod(shape)
    return (_ZEROS[:size] if size <= len(_ZEROS) else np.broadcast_to(_ZEROS[0], size)).reshape(shape)


@lru_cache(maxsize=64)
def _ones(size: int) -> np.ndarray:
    """A product with ones sums rows several times as fast as ``sum`` does."""
    return np.ones(size, np.float32)


class _Weighted(Layer):
    def __init__(self, module: Any) -> None:
        self.weight, self.bias = module.weight.detach().numpy(), module.bias.detach().numpy()[None]
        if module.weight.grad is not None and module.bias.grad is not None:
            self.weight_gradient, self.bias_gradient = module.weight.grad.numpy(), module.bias.grad.numpy()

    @staticmethod
    def can_run(module: Any) -> bool:
        return module.weight is not None and module.bias is not None


class Linear(_Weighted):
    def __init__(self, module: nn.Linear) -> None:
        super().__init__(module)
        self._transposed = self.weight.T

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x.dot(self._transposed)
        y += self.bias
        return y

    def backward_to_weights(self, x: np.ndarray, gradient: np.ndarray) -> None:
        gradient.T.dot(x, self.weight_gradient)
        _ones(len(x)).dot(gradient, self.bias_gradient)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        self.backward_to_weights(x, gradient)
        return gradient.dot(self.weight)


class LayerNorm(_Weighted):
    def __init__(self, module: nn.LayerNorm) -> None:
        super().__init__(module)
        self._eps = module.eps
        self._averaging = np.full((len(self.weight), 1), 1 / len(self.weight), np.float32)

    def forward(self, x: np.ndarray) -> np.ndarray:
        x -= x.dot(self._averaging)
        inverse_deviation = (np.square(x).dot(self._averaging) + self._eps) ** -0.5
        x *= inverse_deviation
        self._inverse_deviation = inverse_deviation
        return x * self.weight + self.bias

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        # By now x holds the standardised input.
        ones = _ones(len(x))
        ones.dot(gradient * x, self.weight_gradient)
        ones.dot(gradient, self.bias_gradient)
        gradient *= self.weight
        gradient -= gradient.dot(self._averaging) + x * (gradient * x).dot(self._averaging)
        gradient *= self._inverse_deviation
        return gradient


class ReLU(Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, _zeros(x.shape), out=x)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient *= (y > _zeros(y.shape)).astype(np.float32)
        return gradient


class Tanh(Layer):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x, x)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        scaled = gradient * y
        scaled *= y
        gradient -= scaled
        return gradient


class LeakyReLU(Layer):
    def __init__(self, module: nn.LeakyReLU) -> None:
        self._slope = module.negative_slope

    @staticmethod
    def can_run(module: Any) -> bool:
        return 0 <= module.negative_slope <= 1

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, self._slope * x)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient *= np.maximum((y > 0).astype(np.float32), self._slope)
        return gradient


class ELU(Layer):
    @staticmethod
    def can_run(module: Any) -> bool:
        return module.alpha == 1

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, np.expm1(np.minimum(x, 0)))

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient *= np.minimum(y, 0) + 1
        return gradient


LAYERS: dict[type, type[Layer]] = {
    nn.Linear: Linear,
    nn.LayerNorm: LayerNorm,
    nn.ReLU: ReLU,
    nn.Tanh: Tanh,
    nn.LeakyReLU: LeakyReLU,
    nn.ELU: ELU,
}
