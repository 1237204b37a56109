"""Adam on one flat array, which holds the memory of a network's torch parameters."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from torch import nn

from sb3_explore.networks.clipping import clip_factor

# A dead unit's moments decay into denormal numbers, on which many processors are a hundred times slower.
_NEGLIGIBLE = 1e-30
_STEPS_BETWEEN_FLUSHES = 128


class FlatAdam:
    """Takes the steps of a torch ``Adam`` for some of its parameters (Kingma and Ba, 2015).

    The parameters, their ``grad`` and the optimiser's state become views of flat arrays. So torch saves, loads and
    shows them as ever, and the optimiser itself can take the next step.
    """

    def __init__(self, optimizer: th.optim.Optimizer, parameters: Sequence[nn.Parameter]) -> None:
        self._group = next(group for group in optimizer.param_groups if parameters[0] in set(group["params"]))
        self._decouples_decay = type(optimizer) is th.optim.AdamW or self._group.get("decoupled_weight_decay", False)
        arrays = np.zeros((5, sum(parameter.numel() for parameter in parameters)), np.float32)
        self._weights, self._gradients, self._means, self._squares, self._scratch = arrays
        self._moments = arrays[2:4]
        self._steps = np.zeros(len(parameters), np.float32)
        start = 0
        for index, parameter in enumerate(parameters):
            own = arrays[:4, start : start + parameter.numel()]
            weights, gradients, means, squares = (th.from_numpy(row.reshape(parameter.shape)) for row in own)
            parameter.data, parameter.grad = weights.copy_(parameter.data), gradients
            state = optimizer.state[parameter]
            views = {"step": th.from_numpy(self._steps[index, ...]), "exp_avg": means, "exp_avg_sq": squares}
            state.update({name: view.copy_(state.get(name, 0)) for name, view in views.items()})
            start += parameter.numel()

    def step(self, max_grad_norm: float, learning_rate: float | None = None) -> None:
        """Clip the gradient and descend, at the optimiser's own learning rate unless one is given."""
        group, gradients, means, squares, scratch = (
            self._group,
            self._gradients,
            self._means,
            self._squares,
            self._scratch,
        )
        rate = float(group["lr"]) if learning_rate is None else learning_rate
        beta1, beta2 = group["betas"]
        if (factor := clip_factor(math.sqrt(gradients.dot(gradients)), max_grad_norm)) < 1:
            gradients *= factor
        if (decay := group["weight_decay"]) and self._decouples_decay:
            self._weights *= 1 - rate * decay
        elif decay:
            gradients = gradients + decay * self._weights
        steps = self._steps.item(0) + 1
        self._steps.fill(steps)

        means *= beta1
        means += np.multiply(gradients, 1 - beta1, scratch)
        squares *= beta2
        scratch *= gradients
        scratch *= (1 - beta2) / (1 - beta1)
        squares += scratch
        # Both bias corrections go into scalars, which spares two passes over the array.
        correction = math.sqrt(1 - beta2**steps)
        np.sqrt(squares, scratch)
        scratch += group["eps"] * correction
        np.divide(means, scratch, scratch)
        scratch *= rate * correction / (1 - beta1**steps)
        self._weights -= scratch
        if steps % _STEPS_BETWEEN_FLUSHES == 0:
            self._moments[np.abs(self._moments) < _NEGLIGIBLE] = 0
