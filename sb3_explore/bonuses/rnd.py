"""Random network distillation (Burda et al., 2018)."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch as th
from torch import nn

from sb3_explore.bonuses.network import Encoder, NetworkBonus
from sb3_explore.bonuses.subject import check_on, states
from sb3_explore.core import Transitions
from sb3_explore.errors import check_integer
from sb3_explore.features.numpy_view import NumpyView


@dataclass(eq=False)
class RND(NetworkBonus):
    """ξ = ‖f(s) − f̄(s)‖²: how far a trained network f still is from a frozen random one f̄.

    :param on: judge the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param seed: of the networks; derived from the model's if left out
    :param output_dim: how many numbers each network gives
    """

    on: str = "state"
    seed: int | None = None
    _: KW_ONLY
    output_dim: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on = check_on(self.on)
        check_integer("output_dim", self.output_dim)

    def _make_networks(self) -> dict[str, nn.Module]:
        action_dim = self.action_dim if self.on == "state_action" else 0
        self.predictor = Encoder(self.inputs, self.net_arch, self.output_dim, action_dim)
        self.target = Encoder(self.inputs, self.net_arch, self.output_dim, action_dim).requires_grad_(False)
        self._views = NumpyView(self.predictor.head), NumpyView(self.target.head)
        return {"predictor": self.predictor, "target": self.target}

    def score(self, batch: Transitions) -> np.ndarray:
        self._require_setup()
        predictor, target = self._views
        rows = len(batch)
        if self._reads_one_vector and predictor.fits(rows) and target.fits(rows):
            (inputs,) = self.inputs.arrays(states(batch, self.on))
            return np.square(predictor(inputs) - target(inputs)).sum(axis=1, dtype=np.float64)
        return super().score(batch)

    def _score(self, batch: Transitions) -> th.Tensor:
        inputs = self._encode(states(batch, self.on))
        actions = self._encode_actions(batch.actions) if self.on == "state_action" else None
        return (self.predictor(inputs, actions) - self.target(inputs, actions)).square().sum(dim=1)

    def _losses(self, batch: Transitions, size: int) -> Iterator[th.Tensor]:
        if not self._reads_one_vector:
            yield from super()._losses(batch, size)
            return
        # The target is frozen, so one pass of it serves many steps.
        for part in batch.split(size * max(self._chunk // size, 1)):
            (inputs,) = self._encode(states(part, self.on))
            for rows, targets in zip(inputs.split(size), self.target.head(inputs).split(size), strict=True):
                yield (self.predictor.head(rows) - targets).square().sum(dim=1).mean()

    @property
    def _reads_one_vector(self) -> bool:
        return self.on != "state_action" and self.inputs.is_one_vector
