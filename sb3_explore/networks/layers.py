"""Torch's common layers in NumPy, as pairs of functions on views of their weights."""

import math
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_explore.features.channels import HotColumns, UsedColumns
from sb3_explore.formulas import multiples, ones, scalar
from sb3_explore.networks.activations import LayerNormReLU

_ZEROS = np.zeros(2**18, np.float32)


class Layer(NamedTuple):
    """One layer's two passes.

    :param forward: maps the input to the output. It may overwrite the input, unless the layer is linear.
    :param backward: takes that input and output, and the gradient at the output, which it may overwrite. It fills in
        the gradients of any weights, and returns the gradient at the input. A first layer leaves that last part out.
    :param to_inputs: does the same and spares the weights' gradients, for a layer where that saves much
    """

    forward: Callable[[np.ndarray], np.ndarray]
    backward: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    to_inputs: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None


class Heads(nn.ModuleList):
    """Describes linear layers that read the same input, and whose outputs lie side by side."""


@lru_cache(maxsize=2048)
def _zeros(shape: tuple[int, ...]) -> np.ndarray:
    """NumPy combines two arrays of one shape several times as fast as an array and a number."""
    size = math.prod(shape)
    return (_ZEROS[:size] if size <= len(_ZEROS) else np.broadcast_to(_ZEROS[0], size)).reshape(shape)


def _views(module: Any) -> list[Any]:
    """Return the weight and the bias, and then their gradients if they are trained."""
    tensors = [module.weight, module.bias, module.weight.grad, module.bias.grad]
    return [None if tensor is None else tensor.detach().numpy() for tensor in tensors]


def linear(module: nn.Linear, is_first: bool = False) -> Layer:
    return linear_on(*_views(module), is_first=is_first)


def linear_on(*views: np.ndarray, is_first: bool) -> Layer:
    """:param views: the weight, the bias and their gradients"""
    weight, bias, weight_gradient, bias_gradient = views
    transposed, bias = weight.T, bias[None]

    def forward(x: np.ndarray) -> np.ndarray:
        y = x.dot(transposed)
        y += bias if len(y) == 1 else bias.repeat(len(y), 0)  # quicker than broadcasting
        return y

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient.T.dot(x, weight_gradient)
        ones(len(x)).dot(gradient, bias_gradient)
        return gradient if is_first else gradient.dot(weight)

    return Layer(forward, backward, lambda x, y, gradient: gradient if is_first else gradient.dot(weight))


def heads(module: Heads) -> Layer:
    parts = list(map(linear, module))  # type: ignore[arg-type]

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        shares = np.ascontiguousarray(gradient.reshape(len(x), len(parts), -1).swapaxes(0, 1))
        return reduce(np.add, [part.backward(x, y, own) for part, own in zip(parts, shares, strict=True)])

    return Layer(lambda x: np.concatenate([part.forward(x) for part in parts], axis=1), backward)


def wide_linear(module: nn.Linear) -> Layer:
    """A first layer that skips unused columns. While each row has one entry that is not zero, it looks that one up."""
    weight, bias, weight_gradient, bias_gradient = _views(module)
    dense, is_one_hot = linear(module, is_first=True), True
    row_starts = multiples(weight.shape[1], len(weight))

    def hot_entries(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = x.argmax(axis=1)
        return columns, x.take(multiples(x.shape[1], len(x)) + columns)[:, None]

    def forward(x: np.ndarray) -> np.ndarray:
        nonlocal is_one_hot
        if type(x) is HotColumns:
            return weight.take(np.asarray(x) + row_starts) + bias
        if type(x) is UsedColumns:
            return np.asarray(x).dot(weight.take(x.columns, axis=1).T) + bias
        if is_one_hot and len(x) > 1:
            columns, values = hot_entries(x)
            if is_one_hot := np.count_nonzero(x != _zeros(x.shape)) == np.count_nonzero(values):
                return np.multiply(weight.take(columns, axis=1).T, values, order="C") + bias
        return dense.forward(x)

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if type(x) is HotColumns:
            weight_gradient.fill(0)
            np.add.at(weight_gradient.ravel(), (np.asarray(x) + row_starts).ravel(), gradient.ravel())
            ones(len(x)).dot(gradient, bias_gradient)
            return gradient
        if type(x) is UsedColumns:
            columns, used = x.columns, np.asarray(x)
        elif is_one_hot and 1 < len(x) <= x.shape[1] // 2:
            columns, values = hot_entries(x)
            used = (columns[:, None] == columns) * values  # rows with one column each write the sum over all of them
        else:
            return dense.backward(x, y, gradient)
        weight_gradient.fill(0)
        weight_gradient[:, columns] = gradient.T.dot(used)
        ones(len(x)).dot(gradient, bias_gradient)
        return gradient

    return Layer(forward, backward)


def stacked_linear(weights: np.ndarray, biases: np.ndarray, is_first: bool) -> Layer:
    """The same linear layer of several MLPs. Both arrays are [parameter or gradient, MLPs, values]."""
    bias, bias_gradient = biases
    weight, weight_gradient = weights.reshape(2, *bias.shape, -1)
    transposed, bias = weight.swapaxes(1, 2), bias[:, None]

    def forward(x: np.ndarray) -> np.ndarray:
        y = x @ transposed
        y += bias.repeat(y.shape[1], 1)
        return y

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        np.matmul(gradient.swapaxes(1, 2), x, weight_gradient)
        np.matmul(ones(gradient.shape[1]), gradient, bias_gradient)
        if is_first:
            return gradient
        # With one output the product is an outer one, for which matmul has no quick way.
        return gradient * weight if gradient.shape[2] == 1 else gradient @ weight

    return Layer(forward, backward)


def layer_norm(module: nn.LayerNorm) -> Layer:
    weight, bias, weight_gradient, bias_gradient = _views(module)
    averaging = np.full((len(weight), 1), 1 / len(weight), np.float32)

    def standardise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred = x - x.dot(averaging)
        inverse_deviation = (np.square(centred).dot(averaging) + module.eps) ** -0.5
        return centred * inverse_deviation, inverse_deviation

    latest: tuple[Any, ...] = (None,)

    def forward(x: np.ndarray) -> np.ndarray:
        nonlocal latest
        latest = (x, *standardise(x))
        return latest[1] * weight + bias

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        standard, inverse_deviation = latest[1:] if latest[0] is x else standardise(x)
        ones(len(x)).dot(gradient * standard, weight_gradient)
        ones(len(x)).dot(gradient, bias_gradient)
        gradient *= weight
        gradient -= gradient.dot(averaging) + standard * (gradient * standard).dot(averaging)
        gradient *= inverse_deviation
        return gradient

    return Layer(forward, backward)


def layer_norm_relu(module: LayerNormReLU) -> Layer:
    """It centres its input in place, and the way back reads that."""
    rectify = relu(module)

    def mean_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first[:, None] @ second[:, :, None])[:, 0] / first.shape[1]

    def centre(x: np.ndarray) -> np.ndarray:
        x -= x.dot(ones(x.shape[1]))[:, None] / x.shape[1]
        return x

    def forward(x: np.ndarray) -> np.ndarray:
        return rectify.forward(centre(x) * (mean_product(x, x) + module.eps) ** -0.5)

    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        inverse_deviation = (mean_product(x, x) + module.eps) ** -0.5
        along_output = x * (mean_product(gradient, y) * inverse_deviation)
        gradient = centre(rectify.backward(x, y, gradient))
        gradient -= along_output
        gradient *= inverse_deviation
        return gradient

    return Layer(forward, backward)


def relu(module: nn.Module) -> Layer:
    zero = scalar(0)
    return Layer(
        lambda x: np.maximum(x, zero) if len(x) == 1 else np.maximum(x, _zeros(x.shape), out=x),
        lambda x, y, gradient: np.multiply(gradient, (y > zero).astype(np.float32), gradient),
    )


def tanh(module: nn.Tanh) -> Layer:
    def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        scaled = gradient * y
        scaled *= y
        gradient -= scaled
        return gradient

    return Layer(lambda x: np.tanh(x, x), backward)


def leaky_relu(module: nn.LeakyReLU) -> Layer:
    slope = module.negative_slope
    return Layer(
        lambda x: np.maximum(x, slope * x),
        lambda x, y, gradient: gradient * np.maximum((x > 0).astype(np.float32), slope),
    )


def elu(module: nn.ELU) -> Layer:
    return Layer(
        lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
        lambda x, y, gradient: gradient * (np.minimum(y, 0) + 1),
    )


LAYERS: dict[type, Callable[[Any], Layer]] = {
    nn.Linear: linear,
    Heads: heads,
    nn.LayerNorm: layer_norm,
    LayerNormReLU: layer_norm_relu,
    nn.ReLU: relu,
    nn.Tanh: tanh,
    nn.LeakyReLU: leaky_relu,
    nn.ELU: elu,
}


def can_run(module: Any, following: Any) -> bool:
    """Tell whether this file has the module with its settings, in front of the ``following`` one or of None."""
    kind = type(module)
    if kind is Heads:
        return all(type(head) is nn.Linear and can_run(head, following) for head in module)
    if kind in (nn.Linear, nn.LayerNorm):
        return module.weight is not None and module.bias is not None
    if kind is nn.GRUCell:  # which gru.py has
        return module.bias and following is None
    # An activation's way back needs its output, which only these leave as it is.
    is_kept = isinstance(following, nn.Linear | nn.LayerNorm | nn.GRUCell | Heads)
    return (
        kind in LAYERS
        and is_kept
        and getattr(module, "alpha", 1) == 1
        and 0 <= getattr(module, "negative_slope", 0) <= 1
    )
