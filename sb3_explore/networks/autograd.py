"""The back end for any torch module, on any device."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_explore.core.transitions import map_arrays
from sb3_explore.features.extractors import reads_all_digits
from sb3_explore.formulas.losses import clip_factor

_KNOWN_PACKAGES = ("torch.", "stable_baselines3.", "sb3_explore.")


class AutogradNetwork:
    """Runs ``function``, which maps tensors to a tensor or a tuple of them.

    :param modules: all that the function uses. Their gradients are cleared before each backward pass.
    """

    def __init__(
        self, function: Callable[[Any], Any], modules: Sequence[nn.Module], optimizer: th.optim.Optimizer | None = None
    ) -> None:
        self._function, self._optimizer = function, optimizer
        self.weights = [parameter for module in modules for parameter in module.parameters()]
        self.device = self.weights[0].device
        self._takes_channels_last = self.device.type == "cpu" and _has_only_stock_cnns(modules)
        self._keeps_digits = self.device.type != "mps" and reads_all_digits(modules[0])
        if optimizer is not None:
            fuse(optimizer)

    def encode(self, observations: Any) -> Any:
        return map_arrays(self._input if self._keeps_digits else self.tensor, observations)

    def _input(self, array: Any) -> th.Tensor:
        return unrounded(th.as_tensor(array, device=self.device))

    def tensor(self, array: Any) -> th.Tensor:
        if isinstance(array, np.ndarray) and array.dtype == np.float64:
            array = array.astype(np.float32)  # as the weights are, and MPS has no float64
        tensor = th.as_tensor(array, device=self.device)
        # Convolutions then train a third faster, and over twice as fast on large batches.
        return (
            tensor.contiguous(memory_format=th.channels_last)
            if self._takes_channels_last and tensor.ndim == 4
            else tensor
        )

    def predict(self, inputs: Any) -> Any:
        with th.no_grad():
            return map_arrays(to_numpy, self._function(self.encode(inputs)))

    def forward(self, inputs: Any, needs_input_gradients: bool = False) -> Any:
        self._inputs = self.encode(inputs)
        if needs_input_gradients:
            self._inputs.requires_grad_()
        with th.enable_grad():
            self._outputs = self._function(self._inputs)
        return map_arrays(to_numpy, self._outputs)

    def backward(self, gradients: Any, only: th.Tensor | None = None) -> None:
        """A gradient of None leaves its output out.

        :param only: an input whose gradient alone is wanted
        """
        for parameter in self.weights:
            parameter.grad = None
        outputs, self._outputs = self._outputs, None
        pairs = zip(outputs, gradients, strict=True) if isinstance(outputs, tuple) else [(outputs, gradients)]
        live = [
            (y, self.tensor(gradient).to(y.dtype)) for y, gradient in pairs if gradient is not None and y.requires_grad
        ]
        if live:
            th.autograd.backward([y for y, _ in live], [gradient for _, gradient in live], inputs=only)

    def input_gradients(self) -> np.ndarray:
        return to_numpy(self._inputs.grad)

    def step(self, max_grad_norm: float = math.inf) -> None:
        assert self._optimizer is not None
        clip_gradients(self.weights, max_grad_norm)
        self._optimizer.step()


class _Unrounded(th.Tensor):
    """SB3's preprocessing calls ``float`` on every observation, before any extractor can take off its offset."""

    def float(self) -> th.Tensor:
        return self.as_subclass(th.Tensor)


def unrounded(observations: th.Tensor) -> th.Tensor:
    """Mark observations that have more digits than float32, so that they reach the extractor with all of them."""
    is_wide = observations.element_size() >= 4 and observations.dtype != th.float32
    return observations.as_subclass(_Unrounded) if is_wide else observations


def _has_only_stock_cnns(modules: Sequence[nn.Module]) -> bool:
    """Tell whether pictures may lie in another order in memory. Someone else's code might call ``view`` on them."""
    kinds = {type(part) for module in modules for part in module.modules()}
    return NatureCNN in kinds and all(kind.__module__.startswith(_KNOWN_PACKAGES) for kind in kinds)


def to_numpy(tensor: th.Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def clip_gradients(parameters: Iterable[nn.Parameter], max_grad_norm: float) -> None:
    """Scale these parameters' gradients down to a joint norm of ``max_grad_norm``."""
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        norms = th.stack([th.linalg.vector_norm(gradient) for gradient in gradients])
        if (factor := clip_factor(math.hypot(*norms.tolist()), max_grad_norm)) < 1:
            for gradient in gradients:
                gradient.mul_(factor)


def fuse(optimizer: th.optim.Optimizer) -> None:
    """Have Adam update each group of parameters in one kernel, unless its maker chose otherwise."""
    if type(optimizer) in (th.optim.Adam, th.optim.AdamW):
        for group in optimizer.param_groups:
            is_undecided = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            # The kernel wants the step counts on the parameters' device, and unfused steps leave them on the CPU.
            if is_undecided and (not optimizer.state or all(parameter.is_cpu for parameter in group["params"])):
                group["fused"] = True
