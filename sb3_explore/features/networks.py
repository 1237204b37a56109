"""Small networks, without the overhead that outweighs their arithmetic."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn
from torch.nn import functional as F


class DirectSequential(nn.Sequential):
    """``nn.Sequential``, calling plain layers as functions. On one row, calling modules takes twice as long."""

    def forward(self, input: th.Tensor) -> th.Tensor:
        for layer in self:
            kind = None if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks else type(layer)
            if kind is nn.Linear:
                input = F.linear(input, layer._parameters["weight"], layer._parameters["bias"])  # type: ignore[arg-type]
            elif kind is nn.ReLU:
                input = input.relu()
            elif kind is nn.Tanh:
                input = input.tanh()
            else:
                input = layer(input)
        return input


def mlp(input_dim: int, net_arch: Sequence[int], output_dim: int) -> DirectSequential:
    """Return a ReLU network."""
    return DirectSequential(*create_mlp(input_dim, output_dim, list(net_arch)))


def small_cnn(channels: int, height: int, width: int) -> tuple[nn.Module, int]:
    """Return convolutions that halve an image of any size until it is small, and their number of outputs."""
    layers: list[nn.Module] = []
    while max(height, width) > 6:
        filters = 32 if layers else 16
        layers += [nn.Conv2d(channels, filters, kernel_size=3, stride=2, padding=1), nn.ReLU()]
        channels, height, width = filters, (height + 1) // 2, (width + 1) // 2
    return DirectSequential(*layers, nn.Flatten()), channels * height * width


@contextmanager
def own_random_stream(seed: int) -> Iterator[None]:
    """Draw new weights from ``seed``, and leave the agent's random stream where it was."""
    with th.random.fork_rng(devices=[]):
        th.default_generator.manual_seed(seed)
        yield


def fuse(optimizer: th.optim.Optimizer) -> None:
    """Have a new Adam update all its parameters in one kernel, unless its maker chose otherwise."""
    if type(optimizer) in (th.optim.Adam, th.optim.AdamW):
        for group in optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = True


def clip_gradients(parameters: Iterable[nn.Parameter], max_norm: float) -> None:
    """Do what ``clip_grad_norm_`` does, in a fifth of the time, and stop before a NaN reaches the weights."""
    if gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]:
        norm = sum(part**2 for part in th.stack(th._foreach_norm(gradients)).tolist()) ** 0.5
        if not math.isfinite(norm):
            raise FloatingPointError(
                "A gradient is NaN or infinite. Either the environment returned such a reward or observation, "
                "or training has diverged and needs a lower learning_rate."
            )
        if norm > max_norm:
            th._foreach_mul_(gradients, max_norm / (norm + 1e-6))
