"""A GRU on the NumPy back end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.formulas import scalar
from sb3_explore.networks import layers
from sb3_explore.networks.flat import FlatNetwork
from sb3_explore.networks.plain import Mlp


class FlatGru(FlatNetwork):
    """Runs an ``Mlp`` whose last layer is a ``GRUCell``. It gives that cell's inputs, followed by its next states.

    Its inputs are a pair: the encoded observations, and the states from before them.
    """

    def _layer(self, mlps: Sequence[Mlp], index: int) -> layers.Layer:
        cell = mlps[0].layers[index]
        return self._cell(cell) if isinstance(cell, nn.GRUCell) else super()._layer(mlps, index)

    def forward(self, inputs: Any, needs_input_gradients: bool = False) -> np.ndarray:
        encoded, self._states = inputs
        return super().forward(encoded)

    def predict(self, inputs: Any) -> np.ndarray:
        return self.forward(inputs)

    def _cell(self, cell: nn.GRUCell) -> layers.Layer:
        """h′ = n + z·(h − n), where n = tanh(x_n + r·h_n), r = σ(x_r + h_r) and z = σ(x_z + h_z)."""
        size, half, one = cell.hidden_size, scalar(0.5), scalar(1)
        # Each gate has an array of its own, since NumPy is slow on a block of columns.
        input_gates, state_gates = (
            [_gate(weight, bias, slice(start, start + size), is_first) for start in range(0, 3 * size, size)]
            for weight, bias, is_first in ((cell.weight_ih, cell.bias_ih, False), (cell.weight_hh, cell.bias_hh, True))
        )

        def sigmoid(gate: int, x: np.ndarray) -> np.ndarray:
            values = input_gates[gate].forward(x)
            values += state_gates[gate].forward(self._states)
            values *= half
            np.tanh(values, values)
            values *= half
            values += half
            return values

        def forward(x: np.ndarray) -> np.ndarray:
            reset, update = sigmoid(0, x), sigmoid(1, x)
            recalled = reset * state_gates[2].forward(self._states)
            new = np.tanh(input_gates[2].forward(x) + recalled)
            kept = update * (self._states - new)
            self._gates = reset, update, recalled, new, kept
            return np.concatenate([x, new + kept], axis=1)

        def backward(x: np.ndarray, y: np.ndarray, gradient: np.ndarray) -> np.ndarray:
            reset, update, recalled, new, kept = self._gates
            past_update = gradient[:, -size:] * (one - update)
            grad_new = past_update * (one - new * new)
            grad_reset, grad_update = grad_new * recalled * (one - reset), past_update * kept
            total = np.ascontiguousarray(gradient[:, :-size])
            for gate, grad_gate in enumerate((grad_reset, grad_update, grad_new)):
                total += input_gates[gate].backward(x, y, grad_gate)
                state_gates[gate].backward(self._states, y, grad_gate * reset if gate == 2 else grad_gate)
            return total

        return layers.Layer(forward, backward)


def _gate(weight: Any, bias: Any, rows: slice, is_first: bool) -> layers.Layer:
    views: Any = (x if x is None else x.detach().numpy()[rows] for x in (weight, bias, weight.grad, bias.grad))
    return layers.linear_on(*views, is_first=is_first)
