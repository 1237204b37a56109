"""Activations for SB3's ``activation_fn``. An exported zip holds this file as text, so it may import only torch."""

import torch as th
from torch import nn


class LayerNormReLU(nn.Module):
    """Layer normalisation with no weights of its own, followed by a ReLU.

    As a policy's ``activation_fn``, it normalises every hidden layer of the actor and the critics.
    """

    eps = 1e-5

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return nn.functional.layer_norm(inputs, inputs.shape[-1:], eps=self.eps).relu()
