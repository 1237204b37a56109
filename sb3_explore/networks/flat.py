"""The NumPy back end: an MLP, and the steps of torch's ``Adam`` on one flat array."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch as th
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]
from torch import nn

from sb3_explore.features.channels import MANY_INPUTS
from sb3_explore.formulas import scalar
from sb3_explore.formulas.losses import clip_factor
from sb3_explore.networks import layers
from sb3_explore.networks.plain import Mlp

#: OpenBLAS starts no threads for a product this small.
MULTIPLICATIONS_ON_ONE_THREAD = 2**18
# More rows at once would fall out of the processor's cache.
_ROWS_AT_ONCE = 1024
_MOST_WEIGHTS_TO_STACK = 20_000
# A dead unit's moments decay into denormal numbers, on which many processors are a hundred times slower.
_NEGLIGIBLE = 1e-30
_STEPS_BETWEEN_FLUSHES = 128

_is_blas_limited = False


class FlatNetwork:
    """Runs an MLP on views of its torch parameters, so that torch sees each update and nothing is copied.

    Given several that :func:`can_stack` accepts, it trains them in one pass. Their outputs and gradients are then
    [MLPs, rows, outputs], with zeros after the outputs of an MLP that has fewer than another.
    """

    def __init__(self, *mlps: Mlp) -> None:
        self.encode = mlps[0].encode
        # First, since it moves the parameters into one array.
        self._adam: Any = None if mlps[0].optimizer is None else _flatten(mlps)
        own = [self._layer(mlps, index) for index in range(len(mlps[0].layers))]
        self._forwards = [layer.forward for layer in own]
        self._backwards = [(index, layer.backward) for index, layer in enumerate(own)][::-1]
        self._to_inputs = [(index, layer.to_inputs or layer.backward) for index, layer in enumerate(own)][::-1]
        #: Views of the parameters, and of the gradients that the caller must fill in for the free ones.
        self.weights = [parameter.detach().numpy() for parameter in mlps[0].parameters()]
        self.free_gradients = [p.grad.numpy() for p in mlps[0].free_parameters if p.grad is not None]

    def _layer(self, mlps: Sequence[Mlp], index: int) -> layers.Layer:
        module: Any = mlps[0].layers[index]
        if len(mlps) > 1 and type(module) is nn.Linear:
            number = 2 * sum(type(earlier) is nn.Linear for earlier in mlps[0].layers[:index])
            return layers.stacked_linear(_stacked(self._adam, number), _stacked(self._adam, number + 1), index == 0)
        if index > 0:
            return layers.LAYERS[type(module)](module)
        is_wide = module.weight.shape[1] >= MANY_INPUTS
        return layers.wide_linear(module) if is_wide else layers.linear(module, is_first=True)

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

    def backward(self, gradients: np.ndarray) -> None:
        self._first_gradients = _through(self._backwards, self._values, gradients)

    def input_gradients(self) -> np.ndarray:
        return self._first_gradients.dot(self.weights[0])

    def back_to_inputs(self, gradients: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Return the gradient at the latest inputs, or at these rows of them, and spare those of the weights."""
        values = self._values
        if rows is not None:
            # A layer that works in place gives back its input, which need not be gathered twice.
            gathered = {id(own): own.take(rows, axis=0) for own in {id(own): own for own in values}.values()}
            values, gradients = [gathered[id(own)] for own in values], gradients.take(rows, axis=0)
        return _through(self._to_inputs, values, gradients).dot(self.weights[0])

    def fingerprint(self) -> bytes:
        """Return the last bias, which tells at a glance whether someone has loaded or averaged in other weights."""
        return self.weights[-1].tobytes()

    def step(self, max_grad_norm: float = math.inf, learning_rates: Sequence[float | None] = (None,)) -> None:
        """:param learning_rates: one for each MLP, where None stands for its optimiser's own"""
        _adam_step(self._adam, max_grad_norm, learning_rates)


def _through(backwards: list[tuple[int, Any]], values: list[np.ndarray], gradients: np.ndarray) -> np.ndarray:
    gradients = np.asarray(gradients, np.float32)
    for index, backward in backwards:
        gradients = backward(values[index], values[index + 1], gradients)
    return gradients


def can_stack(mlps: Sequence[Mlp]) -> bool:
    """Tell whether these are small MLPs on the same inputs, which differ only in their number of outputs."""
    forms = {(mlp.encode, repr(mlp.layers[:-1]), tuple(mlp.parameter_group()["betas"])) for mlp in mlps}
    weights = mlps[0].parameters()
    is_small = sum(weight.numel() for weight in weights) <= _MOST_WEIGHTS_TO_STACK
    has_norm = any(isinstance(layer, nn.LayerNorm) for layer in mlps[0].layers)
    return len(forms) == 1 and is_small and weights[0].shape[1] < MANY_INPUTS and not has_norm


class _Member(NamedTuple):
    group: dict[str, Any]
    decouples_decay: bool
    weights: np.ndarray
    gradients: np.ndarray
    scratch: np.ndarray
    steps: np.ndarray


class _FlatAdam(NamedTuple):
    """The state of Adam (Kingma and Ba, 2015), for some MLPs that share its betas.

    :param arrays: [5, MLPs, values]: the weights, their gradients, both moments, and room to work in
    :param flat: the same five, each with one axis
    :param starts: the column of each MLP's n-th parameter. One that is smaller than the others is followed by zeros.
    :param number: holds the factors that change at each step
    """

    arrays: np.ndarray
    flat: tuple[np.ndarray, ...]
    starts: list[int]
    members: list[_Member]
    number: np.ndarray


def _flatten(mlps: Sequence[Mlp]) -> _FlatAdam:
    """Make the parameters, their ``grad`` and the optimisers' state views of flat arrays.

    So torch saves, loads and shows them as ever, and the optimiser itself can take the next step.
    """
    sizes = zip_longest(*([parameter.numel() for parameter in mlp.parameters()] for mlp in mlps), fillvalue=0)
    starts = list(accumulate(map(max, sizes), initial=0))
    arrays = np.zeros((5, len(mlps), starts[-1]), np.float32)
    members = [_adopt(mlp, arrays[:, row], starts) for row, mlp in enumerate(mlps)]
    return _FlatAdam(arrays, tuple(arrays.reshape(5, -1)), starts, members, np.zeros((), np.float32))


def _adopt(mlp: Mlp, arrays: np.ndarray, starts: list[int]) -> _Member:
    optimizer, parameters = mlp.optimizer, mlp.parameters()
    assert optimizer is not None
    steps = np.zeros(len(parameters), np.float32)
    for index, (parameter, start) in enumerate(zip(parameters, starts, strict=False)):
        own = arrays[:4, start : start + parameter.numel()]
        weights, gradients, means, squares = (th.from_numpy(row.reshape(parameter.shape)) for row in own)
        parameter.data, parameter.grad = weights.copy_(parameter.data), gradients
        state = optimizer.state[parameter]
        views = {"step": th.from_numpy(steps[index, ...]), "exp_avg": means, "exp_avg_sq": squares}
        state.update({name: view.copy_(state.get(name, 0)) for name, view in views.items()})
    group = mlp.parameter_group()
    decouples_decay = type(optimizer) is th.optim.AdamW or group.get("decoupled_weight_decay", False)
    return _Member(group, decouples_decay, arrays[0], arrays[1], arrays[4], steps)


def _stacked(adam: _FlatAdam, index: int) -> np.ndarray:
    """Return every MLP's parameter of this index, and its gradient, as [2, MLPs, values]."""
    return adam.arrays[:2, :, adam.starts[index] : adam.starts[index + 1]]


def _adam_step(adam: _FlatAdam, max_grad_norm: float, learning_rates: Sequence[float | None]) -> None:
    """Clip each MLP's gradient apart, and descend. A learning rate of None stands for the optimiser's own."""
    _, (weights, gradients, means, squares, scratch), _, members, number = adam
    for member in members:
        if (factor := clip_factor(math.sqrt(member.gradients.dot(member.gradients)), max_grad_norm)) < 1:
            number.fill(factor)
            np.multiply(member.gradients, number, member.gradients)

    # Both bias corrections go into single numbers, which spares two passes over the array.
    (beta1, beta2), corrected = members[0].group["betas"], []
    for index, member in enumerate(members):
        group, rate = member.group, learning_rates[index]
        rate = float(group["lr"]) if rate is None else rate
        if group["weight_decay"]:
            _decay(member, group["weight_decay"], rate)
        member.steps.fill(step := member.steps.item(0) + 1)
        correction = math.sqrt(1 - beta2**step)
        corrected.append((member.scratch, group["eps"] * correction, rate * correction / (1 - beta1**step)))

    kept1, added1, kept2, added2 = _moment_factors(beta1, beta2)
    means *= kept1
    means += np.multiply(gradients, added1, scratch)
    squares *= kept2
    scratch *= gradients
    scratch *= added2
    squares += scratch
    np.sqrt(squares, scratch)
    for own, epsilon, _ in corrected:
        number.fill(epsilon)
        own += number
    np.divide(means, scratch, scratch)
    for own, _, step_size in corrected:
        number.fill(step_size)
        own *= number
    weights -= scratch
    if step % _STEPS_BETWEEN_FLUSHES == 0:
        adam.arrays[2:4] *= np.abs(adam.arrays[2:4]) > _NEGLIGIBLE


@lru_cache(maxsize=16)
def _moment_factors(beta1: float, beta2: float) -> tuple[np.ndarray, ...]:
    """The last multiplies (1 − β₁)·g², since (1 − β₁)·g is at hand."""
    return tuple(map(scalar, (beta1, 1 - beta1, beta2, (1 - beta2) / (1 - beta1))))


def _decay(member: _Member, decay: float, rate: float) -> None:
    if member.decouples_decay:
        member.weights[:] *= 1 - rate * decay
    else:
        member.gradients[:] += decay * member.weights


def one_blas_thread() -> AbstractContextManager[None]:
    """Limit BLAS to one thread in this block. On small matrices, further threads only spin and slow other runs."""
    return nullcontext() if _is_blas_limited else _limited()


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _limited() -> Iterator[None]:
    global _is_blas_limited
    with _blas().limit(limits=1):
        _is_blas_limited = True
        try:
            yield
        finally:
            _is_blas_limited = False
