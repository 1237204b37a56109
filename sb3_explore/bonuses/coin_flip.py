"""The coin flip network (Lobel et al., 2023)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.bonuses.flip_replay import FlipReplay
from sb3_explore.bonuses.learned import MAX_WIDTH, LearnedBonus
from sb3_explore.bonuses.models import Encoder, predict, trainable
from sb3_explore.bonuses.subject import check_on, states, subject
from sb3_explore.core import Transitions
from sb3_explore.errors import check_integer
from sb3_explore.features.moments import Moments
from sb3_explore.formulas.losses import squared_error, squared_norms

# While the states seen are all alike the prior's variance is near 0, and any other state would score without limit.
_LEAST_VARIANCE = 1e-4
_PRIOR_LIMIT = 5.0


@dataclass(eq=False)
class CoinFlip(LearnedBonus):
    """ξ = √mean(f(s)²) ≈ 1/√n, where f learns the mean of the ±1 coin flips that were drawn at each visit to s.

    f is a trained network plus a frozen, standardised one, the prior, which makes unseen states score about 1.

    :param on: count the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param seed: of the networks and the flips; derived from the model's if left out
    :param n_flips: how many coins each visit flips
    :param buffer_size: how many of the latest visits are kept, and so counted; fewer if they take over 256 MiB
    :param replay_ratio: how many kept visits are replayed for each new one
    """

    on: str = "state"
    seed: int | None = None
    _: KW_ONLY
    n_flips: int = 20
    buffer_size: int = 100_000
    replay_ratio: int = 4
    learning_rate: float = 5e-3  # a count is only as fresh as the fit, and each visit moves the target

    def __post_init__(self) -> None:
        super().__post_init__()
        self.on = check_on(self.on)
        self.n_flips = check_integer("n_flips", self.n_flips, high=MAX_WIDTH)
        self.buffer_size = check_integer("buffer_size", self.buffer_size)
        self.replay_ratio = check_integer("replay_ratio", self.replay_ratio, high=1000)

    def _make_networks(self) -> dict[str, nn.Module]:
        action_dim = self.action_inputs.width if self.on == "state_action" else 0
        self.predictor = Encoder(self.inputs, self.net_arch, self.n_flips, action_dim)
        self.prior = Encoder(self.inputs, self.net_arch, self.n_flips, action_dim).requires_grad_(False)
        return {"predictor": self.predictor, "prior": self.prior}

    def build(self) -> None:
        super().build()
        nn.init.zeros_(self.predictor.head[-1].get_parameter("weight"))  # so that f starts as the prior
        self.prior_moments = Moments(0, np.zeros(self.n_flips), np.ones(self.n_flips))
        keys = list(self.inputs.selection.spaces) if self.inputs.selection.is_dict else None
        self.replay = FlipReplay(self.observation_space, keys, self.action_space, self.n_flips, self.buffer_size)

    def _standard_prior(self, inputs: Any) -> np.ndarray:
        moments = self.prior_moments
        prior = (predict(self.prior, inputs) - moments.mean) / np.sqrt(moments.variance + _LEAST_VARIANCE)
        return prior.clip(-_PRIOR_LIMIT, _PRIOR_LIMIT)

    def _score(self, batch: Transitions) -> np.ndarray:
        inputs = self._encode(*subject(batch, self.on))
        return np.sqrt(squared_norms(predict(self.predictor, inputs) + self._standard_prior(inputs)) / self.n_flips)

    def _learn(self, batch: Transitions) -> float:
        self.prior_moments.update(predict(self.prior, self._encode(*subject(batch, self.on))))
        new_flips = 2 * self.rng.integers(2, size=(len(batch), self.n_flips)) - 1
        self.replay.add(states(batch, self.on), batch.actions, new_flips)
        slots = self.replay.draw(self.replay_ratio * len(batch), self.rng)
        observations, actions, flips = self.replay[slots]
        inputs, predictor = (
            self._encode(observations, actions if self.on == "state_action" else None),
            trainable(self.predictor),
        )
        means = predictor.forward(inputs) + self._standard_prior(inputs)
        loss, gradient = squared_error(means - flips, weight=1 / self.n_flips)
        predictor.backward(gradient)
        predictor.step()
        self.replay.note_replay(slots, squared_norms(means) / self.n_flips)
        return loss

    def state_dict(self) -> dict[str, Any]:
        own = {"prior_moments": self.prior_moments.state_dict(), "replay": self.replay.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.prior_moments = Moments(**state["prior_moments"])
        self.replay.load_state_dict(state["replay"])
