"""The steps of torch's ``Adam``, on one flat array that holds the memory of its parameters (Kingma and Ba, 2015)."""

import math
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_explore.formulas.scalars import scalar
from sb3_explore.networks.clipping import clip_factor
from sb3_explore.networks.plain import Mlp

# A dead unit's moments decay into denormal numbers, on which many processors are a hundred times slower.
_NEGLIGIBLE = 1e-30
_STEPS_BETWEEN_FLUSHES = 128


class _Member(NamedTuple):
    group: dict[str, Any]
    decouples_decay: bool
    weights: np.ndarray
    gradients: np.ndarray
    scratch: np.ndarray
    steps: np.ndarray


class FlatAdam(NamedTuple):
    """The state of some MLPs that share Adam's betas.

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


def flatten(mlps: Sequence[Mlp]) -> FlatAdam:
    """Make the parameters, their ``grad`` and the optimisers' state views of flat arrays.

    So torch saves, loads and shows them as ever, and the optimiser itself can take the next step.
    """
    sizes = zip_longest(*([parameter.numel() for parameter in mlp.parameters()] for mlp in mlps), fillvalue=0)
    starts = list(accumulate(map(max, sizes), initial=0))
    arrays = np.zeros((5, len(mlps), starts[-1]), np.float32)
    members = [_adopt(mlp, arrays[:, row], starts) for row, mlp in enumerate(mlps)]
    return FlatAdam(arrays, tuple(arrays.reshape(5, -1)), starts, members, np.zeros((), np.float32))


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


def stacked(adam: FlatAdam, index: int) -> np.ndarray:
    """Return every MLP's parameter of this index, and its gradient, as [2, MLPs, values]."""
    return adam.arrays[:2, :, adam.starts[index] : adam.starts[index + 1]]


def adam_step(adam: FlatAdam, max_grad_norm: float, learning_rates: Sequence[float | None]) -> None:
    """Clip each MLP's gradient apart, and descend. A learning rate of None stands for the optimiser's own."""
    members, number = adam.members, adam.number
    for member in members:
        if (factor := clip_factor(math.sqrt(member.gradients.dot(member.gradients)), max_grad_norm)) < 1:
            number.fill(factor)
            np.multiply(member.gradients, number, member.gradients)
    for member, rate in zip(members, learning_rates, strict=False):
        if decay := member.group["weight_decay"]:
            _decay(member, decay, float(member.group["lr"]) if rate is None else rate)

    weights, gradients, means, squares, scratch = adam.flat
    beta1, beta2 = members[0].group["betas"]
    means *= scalar(beta1)
    means += np.multiply(gradients, scalar(1 - beta1), scratch)
    squares *= scalar(beta2)
    scratch *= gradients
    scratch *= scalar((1 - beta2) / (1 - beta1))
    squares += scratch
    np.sqrt(squares, scratch)

    # Both bias corrections go into single numbers, which spares two passes over the array.
    step_sizes = []
    for (group, _, _, _, own, steps), rate in zip(members, learning_rates, strict=False):
        steps.fill(step := steps.item(0) + 1)
        correction = math.sqrt(1 - beta2**step)
        number.fill(group["eps"] * correction)
        own += number
        step_sizes.append((own, (float(group["lr"]) if rate is None else rate) * correction / (1 - beta1**step)))
    np.divide(means, scratch, scratch)
    for own, step_size in step_sizes:
        number.fill(step_size)
        own *= number
    weights -= scratch
    if step % _STEPS_BETWEEN_FLUSHES == 0:
        adam.arrays[2:4] *= np.abs(adam.arrays[2:4]) > _NEGLIGIBLE


def _decay(member: _Member, decay: float, rate: float) -> None:
    if member.decouples_decay:
        member.weights[:] *= 1 - rate * decay
    else:
        member.gradients[:] += decay * member.weights
