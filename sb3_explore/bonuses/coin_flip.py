"""The coin flip network (Lobel et al., 2023)."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_explore.bonuses.fields import layer_width, on_setting, seed_setting, states, subject, whole
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Encoder, predict, trainable
from sb3_explore.core import Observations, Transitions
from sb3_explore.features.moments import Moments
from sb3_explore.features.spaces import Selection
from sb3_explore.formulas.losses import squared_error, squared_norms

# While the states seen are all alike the prior's variance is near 0, and any other state would score without limit.
_LEAST_VARIANCE = 1e-4
_PRIOR_LIMIT = 5.0
_MOST_BYTES = 2**28


class FlipReplay:
    """The latest visits, each with its coin flips. Those that are new, or to rare states, are replayed the most.

    :param keys: the parts of a Dict observation to keep
    :param size: how many visits to keep; fewer if they would take over 256 MiB
    """

    def __init__(
        self, observation_space: spaces.Space, keys: list[str] | None, action_space: spaces.Space, flips: int, size: int
    ) -> None:
        self._parts = Selection(observation_space, keys)
        parts = [*self._parts.spaces.values(), action_space]
        row = [*(np.zeros(part.shape or (), part.dtype) for part in parts), np.zeros(flips, np.int8)]
        self.size = max(1, min(size, _MOST_BYTES // sum(field.nbytes for field in row)))
        self._columns = [np.zeros((self.size, *field.shape), field.dtype) for field in row]
        self._priorities, self._replays = np.zeros(self.size), np.zeros(self.size, np.int32)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, self.size)

    def add(self, observations: Observations, actions: np.ndarray, flips: np.ndarray) -> None:
        slots = (self._added + np.arange(len(flips))) % self.size
        for column, values in zip(self._columns, [*self._parts(observations), actions, flips], strict=True):
            column[slots] = values.reshape(len(slots), *column.shape[1:])
        self._priorities[slots], self._replays[slots] = 1, 0
        self._added += len(slots)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return ``count`` slots, each drawn in proportion to its priority."""
        ends = self._priorities[: len(self)].cumsum()
        return ends.searchsorted(rng.random(count) * ends[-1])

    def __getitem__(self, slots: np.ndarray) -> tuple[Observations, np.ndarray, np.ndarray]:
        """Return the observations, actions and flips in these slots."""
        *parts, actions, flips = (column[slots] for column in self._columns)
        return dict(zip(self._parts.spaces, parts, strict=True)) if self._parts.is_dict else parts[0], actions, flips

    def note_replay(self, slots: np.ndarray, inverse_counts: np.ndarray) -> None:
        """Take in that these slots were replayed, and the estimate of 1/n for each."""
        self._replays[slots] += 1
        self._priorities[slots] = (1 / (self._replays[slots] + 1) + inverse_counts) / 2

    def _arrays(self) -> list[np.ndarray]:
        return [array[: len(self)] for array in (*self._columns, self._priorities, self._replays)]

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": [array.copy() for array in self._arrays()], "added": self._added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._added = state["added"]
        for array, saved in zip(self._arrays(), state["arrays"], strict=True):
            array[:] = saved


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

    on: str = on_setting()
    seed: int | None = seed_setting()
    _: KW_ONLY
    n_flips: int = layer_width(20)
    buffer_size: int = whole(100_000)
    replay_ratio: int = whole(4, high=1000)
    learning_rate: float = 5e-3  # a count is only as fresh as the fit, and each visit moves the target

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
        return prior.clip(-_PRIOR_LIMIT, _PRIOR_LIMIT).astype(np.float32)

    def _score(self, batch: Transitions) -> np.ndarray:
        inputs = self._encode(*subject(batch, self.on))
        return np.sqrt(squared_norms(predict(self.predictor, inputs) + self._standard_prior(inputs)) / self.n_flips)

    def _learn(self, batch: Transitions) -> float:
        self.prior_moments.update(predict(self.prior, self._encode(*subject(batch, self.on))))
        new_flips = 2 * self.rng.integers(2, size=(len(batch), self.n_flips)) - 1
        self.replay.add(states(batch, self.on), batch.actions, new_flips)
        slots = self.replay.draw(self.replay_ratio * len(batch), self.rng)
        observations, actions, flips = self.replay[slots]
        inputs = self._encode(observations, actions if self.on == "state_action" else None)
        predictor = trainable(self.predictor)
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
