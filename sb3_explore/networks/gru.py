"""A GRU over sequences of rows: their packing, which both back ends use, and both passes in NumPy."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_explore.formulas import ones, scalar
from sb3_explore.networks import layers
from sb3_explore.networks.flat import FlatNetwork
from sb3_explore.networks.plain import Mlp


class Packing(NamedTuple):
    """Rows in the order of torch's ``PackedSequence``: the first step of every sequence, then the second, and so on.

    Longer sequences come first, so each step goes on from the leading rows of the one before. Nothing is padded.

    :param order: the index that packs the rows
    :param inverse: the index that unpacks them
    :param steps: the packed rows of each step
    """

    order: Any
    inverse: Any
    steps: list[slice]


_ONE_STEP = Packing(slice(None), slice(None), [slice(None)])


def pack(starts: np.ndarray) -> Packing:
    """:param starts: true at the rows that begin a sequence. The first row begins one in any case."""
    firsts = np.append(0, np.flatnonzero(starts[1:]) + 1)
    lengths = np.diff(firsts, append=len(starts))
    longest_first, steps = np.argsort(-lengths, kind="stable"), np.arange(lengths.max())[:, None]
    is_running = steps < lengths[longest_first]
    order = (firsts[longest_first] + steps)[is_running]
    ends = accumulate(is_running.sum(axis=1).tolist(), initial=0)
    return Packing(order, order.argsort(), [slice(*pair) for pair in pairwise(ends)])


class _Step(NamedTuple):
    """h′ = n + z·(h − n), where n = tanh(x_n + r·h_n), r = σ(x_r + h_r) and z = σ(x_z + h_z).

    The fields are h, r, z, r·h_n, n and z·(h − n).
    """

    states: np.ndarray
    reset: np.ndarray
    update: np.ndarray
    recalled: np.ndarray
    new: np.ndarray
    kept: np.ndarray

    def gate_gradients(self, gradient: np.ndarray) -> np.ndarray:
        """Take a gradient at h′ to x_r, x_z and x_n. That at h_r and h_z is the same, and that at h_n is r times it."""
        one, gates = scalar(1), np.empty((3, *self.states.shape), np.float32)
        past_update = gradient * (one - self.update)
        np.multiply(past_update, one - self.new * self.new, gates[2])
        np.multiply(past_update, self.kept, gates[1])
        np.multiply(gates[2] * self.recalled, one - self.reset, gates[0])
        return gates


class _Gates:
    """A linear layer for each gate. It gives [gates, rows, size], since NumPy is slow on blocks of columns."""

    def __init__(self, weight: Any, bias: Any) -> None:
        tensors = weight, bias, weight.grad, bias.grad
        views: Any = (x if x is None else x.detach().numpy().reshape(3, -1, *x.shape[1:]) for x in tensors)
        self.weight, bias, self._weight_gradient, self._bias_gradient = views
        self._transposed, self._bias = self.weight.swapaxes(1, 2), bias[:, None]

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = x @ self._transposed
        y += self._bias
        return y

    def fill_gradients(self, x: np.ndarray, gradient: np.ndarray) -> None:
        np.matmul(gradient.swapaxes(1, 2), x, self._weight_gradient)
        np.matmul(ones(len(x)), gradient, self._bias_gradient)


class FlatGru(FlatNetwork):
    """Runs an ``Mlp`` whose last layer is a ``GRUCell``. It gives that cell's inputs, followed by its next states.

    Its inputs are the encoded observations, the states from before them, and optionally the ``starts`` of
    :func:`pack`. With those, only a sequence's first state is read, and gradients go back through the others.
    """

    def _layer(self, mlps: Sequence[Mlp], index: int) -> layers.Layer:
        if not isinstance(cell := mlps[0].layers[index], nn.GRUCell):
            return super()._layer(mlps, index)
        self._of_inputs, self._of_states = _Gates(cell.weight_ih, cell.bias_ih), _Gates(cell.weight_hh, cell.bias_hh)
        return layers.Layer(self._unroll, self._back_through_time)

    def forward(self, inputs: Any, needs_input_gradients: bool = False) -> np.ndarray:
        encoded, self._states, *starts = inputs
        self._packing = pack(*starts) if starts else _ONE_STEP
        return super().forward(encoded)

    def predict(self, inputs: Any) -> np.ndarray:
        return self.forward(inputs)

    def _unroll(self, x: np.ndarray) -> np.ndarray:
        order, inverse, steps = self._packing
        self._packed, self._steps = x[order], []
        projected, states, outputs = self._of_inputs.forward(self._packed), self._states[order], []
        for rows in steps:
            own = projected[:, rows]
            self._steps.append(step := self._step(own, states[: own.shape[1]]))
            outputs.append(states := step.new + step.kept)
        return np.concatenate([x, _joined(outputs)[inverse]], axis=1)

    def _step(self, projected: np.ndarray, states: np.ndarray) -> _Step:
        gates, half = self._of_states.forward(states), scalar(0.5)
        sigmoids, reset, update, recalled = gates[:2], gates[0], gates[1], gates[2]
        sigmoids += projected[:2]
        sigmoids *= half
        np.tanh(sigmoids, sigmoids)
        sigmoids *= half
        sigmoids += half
        recalled *= reset
        new = np.tanh(projected[2] + recalled)
        return _Step(states, reset, update, recalled, new, update * (states - new))

    def _back_through_time(self, x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        order, inverse, steps = self._packing
        whole, grad_states = _Step(*map(_joined, zip(*self._steps, strict=True))), gradient[order, x.shape[1] :]
        if len(steps) > 1:
            self._add_later_gradients(whole, grad_states)
        gates, total = whole.gate_gradients(grad_states), np.ascontiguousarray(gradient[order, : x.shape[1]])
        for gate, weight in zip(gates, self._of_inputs.weight, strict=True):
            total += gate.dot(weight)
        self._of_inputs.fill_gradients(self._packed, gates)
        gates[2] *= whole.reset
        self._of_states.fill_gradients(whole.states, gates)
        return total[inverse]

    def _add_later_gradients(self, whole: _Step, grad_states: np.ndarray) -> None:
        """Add to the gradient at each state what reaches it through the following steps of its sequence."""
        slopes = whole.gate_gradients(scalar(1))
        slopes[2] *= whole.reset
        for rows, before in pairwise(self._packing.steps[::-1]):
            later = grad_states[rows]
            earlier = grad_states[before][: len(later)]
            earlier += later * whole.update[rows]
            earlier += np.add.reduce((slopes[:, rows] * later) @ self._of_states.weight)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
