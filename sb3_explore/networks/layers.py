"""Torch's common layers in NumPy, on views of their weights.

``forward`` may overwrite its input, unless the layer is linear. ``backward`` takes the input and output of that call
and the gradient at the output, which it may overwrite, and returns the gradient at the input.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.formulas.scalars import multiples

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
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._transposed = self.weight.T

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x.dot(self._transposed)
        y += self.bias if len(y) == 1 else self.bias.repeat(len(y), 0)  # quicker than broadcasting
        return y

    def backward_to_weights(self, x: np.ndarray, gradient: np.ndarray) -> None:
        gradient.T.dot(x, self.weight_gradient)
        _ones(len(x)).dot(gradient, self.bias_gradient)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        self.backward_to_weights(x, gradient)
        return gradient.dot(self.weight)


class LinearOnOneHot(Linear):
    """A wide first layer. Where each row has at most one entry that is not zero, it looks that column up."""

    _may_be_one_hot = True

    def _hot_entries(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if self._may_be_one_hot and len(x) > 1:
            columns = x.argmax(axis=1)
            values = x.take(multiples(x.shape[1], len(x)) + columns)
            if np.count_nonzero(x != _zeros(x.shape)) == np.count_nonzero(values):
                return columns, values[:, None]
            self._may_be_one_hot = False
        return None

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._input, self._hot = x, self._hot_entries(x)
        if self._hot is None:
            return super().forward(x)
        columns, values = self._hot
        return np.multiply(self.weight.take(columns, axis=1).T, values, order="C") + self.bias

    def backward_to_weights(self, x: np.ndarray, gradient: np.ndarray) -> None:
        hot = self._hot if self._input is x else None  # the layer may have predicted since
        if hot is None or len(x) > len(self._transposed) // 2:
            super().backward_to_weights(x, gradient)
            return
        columns, values = hot
        self.weight_gradient.fill(0)
        # Rows with the same column each write the sum over all of them.
        self.weight_gradient[:, columns] = gradient.T.dot((columns[:, None] == columns) * values)
        _ones(len(x)).dot(gradient, self.bias_gradient)


class StackedLinear:
    """The same linear layer of several MLPs. Each array has a first axis over the MLPs."""

    def __init__(
        self, weight: np.ndarray, weight_gradient: np.ndarray, bias: np.ndarray, bias_gradient: np.ndarray
    ) -> None:
        self._weight, self._weight_gradient = weight.reshape(*bias.shape, -1), weight_gradient.reshape(*bias.shape, -1)
        self._transposed, self._bias, self._bias_gradient = self._weight.swapaxes(1, 2), bias[:, None], bias_gradient

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x @ self._transposed
        y += self._bias.repeat(y.shape[1], 1)
        return y

    def backward_to_weights(self, x: np.ndarray, gradient: np.ndarray) -> None:
        np.matmul(gradient.swapaxes(1, 2), x, self._weight_gradient)
        np.matmul(_ones(gradient.shape[1]), gradient, self._bias_gradient)

    def backward(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        self.backward_to_weights(x, gradient)
        # With one output the product is an outer one, for which matmul has no quick way.
        return gradient * self._weight if gradient.shape[2] == 1 else gradient @ self._weight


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
