"""A gradient step without the bookkeeping that, on small networks, costs more than the step."""

import math
from itertools import chain, islice
from typing import Any

import torch as th

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def fuse(optimizer: th.optim.Optimizer) -> None:
    """Have a new Adam update each group of parameters in one kernel, unless its maker chose otherwise."""
    if type(optimizer) in (th.optim.Adam, th.optim.AdamW):
        for group in optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = True


class Descent:
    """``zero_grad``, ``backward``, ``clip_grad_norm_`` for each parameter group apart, and ``step``.

    It holds on to the optimiser's tensors, so make a new one for each run of steps.
    """

    def __init__(self, optimizer: th.optim.Optimizer, max_grad_norm: float = math.inf) -> None:
        self._optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self._groups = [(group, [p for p in group["params"] if p.requires_grad]) for group in optimizer.param_groups]
        self._adam_states = [self._adam_state(*group) for group in self._groups]

    def _adam_state(self, group: dict[str, Any], parameters: list[th.Tensor]) -> list[list[th.Tensor]] | None:
        """Return what the fused kernel needs, if ``optimizer.step`` would do nothing but call it."""
        optimizer = self._optimizer
        is_watched = (
            optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
        )
        if type(optimizer) is not th.optim.Adam or is_watched or not group["fused"] or group["amsgrad"]:
            return None
        states = [optimizer.state.get(parameter) for parameter in parameters]
        if not (states and all(states)) or group["weight_decay"] or group["maximize"]:
            return None
        return [[state[key] for state in states] for key in _ADAM_STATE]  # type: ignore[index]

    def step(self, loss: th.Tensor | dict[th.Tensor, th.Tensor]) -> None:
        """Descend on a loss, given as a scalar or as its slope at each of some tensors."""
        for _, parameters in self._groups:
            for parameter in parameters:
                parameter.grad = None
        if isinstance(loss, dict):
            outputs = [output for output in loss if output.requires_grad]
            th.autograd.backward(outputs, [loss[output] for output in outputs])
        else:
            loss.backward()
        gradients = [[g for p in parameters if (g := p.grad) is not None] for _, parameters in self._groups]
        self._clip(gradients)
        if not all(state and len(state[0]) == len(g) for state, g in zip(self._adam_states, gradients, strict=True)):
            self._optimizer.step()
            return
        with th.no_grad():
            for (group, parameters), of_group, state in zip(self._groups, gradients, self._adam_states, strict=True):
                _adam_step(group, parameters, of_group, *state or ())

    def _clip(self, gradients: list[list[th.Tensor]]) -> None:
        norms = iter(th.stack(th._foreach_norm(list(chain(*gradients)))).tolist())
        for of_group in gradients:
            norm = math.hypot(*islice(norms, len(of_group)))
            if not math.isfinite(norm):
                raise FloatingPointError(
                    "A gradient is NaN or infinite. Either the environment returned such a reward or observation, "
                    "or training has diverged and needs a lower learning_rate."
                )
            if norm > self._max_grad_norm:
                th._foreach_mul_(of_group, th.scalar_tensor(self._max_grad_norm / (norm + 1e-6)))


_ONE = th.tensor(1.0)


def _adam_step(
    group: dict[str, Any],
    parameters: list[th.Tensor],
    gradients: list[th.Tensor],
    means: list[th.Tensor],
    squares: list[th.Tensor],
    steps: list[th.Tensor],
) -> None:
    beta1, beta2 = group["betas"]
    th._foreach_add_(steps, [_ONE] * len(steps))
    th._fused_adam_(
        parameters, gradients, means, squares, [], steps,
        lr=group["lr"], beta1=beta1, beta2=beta2, eps=group["eps"], weight_decay=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip
