"""The pair of networks that other bonuses borrow from RND."""

from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_explore.bonuses.network import Encoder
from sb3_explore.features.inputs import Inputs


class Distillation(nn.Module):
    """Gives f(s) − f̄(s), for a network f to train and a frozen random one f̄."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int) -> None:
        super().__init__()
        self.predictor = Encoder(inputs, net_arch, output_dim)
        self.target = Encoder(inputs, net_arch, output_dim).requires_grad_(False)

    def forward(self, inputs: Any) -> th.Tensor:
        return self.predictor(inputs) - self.target(inputs)
