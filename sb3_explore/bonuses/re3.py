"""Random encoders for efficient exploration (Seo et al., 2021)."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_explore.bonuses.fields import layer_width, on_setting, seed_setting, subject, whole
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Encoder, predict
from sb3_explore.core import Transitions
from sb3_explore.core.migrations import upgraded
from sb3_explore.errors import check_integer, check_size
from sb3_explore.features.inputs import Inputs
from sb3_explore.features.spaces import SquashedSelection

_ROUNDING = 1e-5  # features this near, as a share of their size, are the same features
_DISTANCES_AT_ONCE = 2**19


@dataclass(eq=False)
class RE3(LearnedBonus):
    """ξ = ln(1 + D), where D is the distance to the k-th nearest other stored state, in frozen random features.

    :param on: judge the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param seed: of the encoder and the sample; derived from the model's if left out
    :param k: which neighbour's distance counts
    :param buffer_size: how many states are stored. Past that, they are a uniform sample of all steps so far.
    :param feature_dim: how many numbers the encoder gives
    """

    on: str = on_setting()
    seed: int | None = seed_setting()
    _: KW_ONLY
    k: int = whole(3)
    buffer_size: int = whole(4096)
    feature_dim: int = layer_width(32)
    # Its encoder is frozen, so it takes no gradient steps.
    learning_rate: float = field(default=0.0, init=False, repr=False)
    batch_size: None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("buffer_size", self.buffer_size, self.k + 1)
        check_size("buffer_size × feature_dim", self.buffer_size, self.feature_dim, limit=500_000_000)

    def _make_inputs(self) -> Inputs:
        if self.features_extractor_class is None:
            return Inputs(SquashedSelection(self.observation_space, self.select), self._coding)
        return super()._make_inputs()

    def _make_networks(self) -> dict[str, nn.Module]:
        action_dim = self.action_inputs.width if self.on == "state_action" else 0
        self.encoder = Encoder(self.inputs, self.net_arch, self.feature_dim, action_dim).requires_grad_(False)
        return {"encoder": self.encoder}

    def build(self) -> None:
        super().build()
        # Each row is y, then ‖y‖². As a buffer, it is saved and moved with the encoder.
        self.networks.register_buffer("store", th.zeros(self.buffer_size, self.feature_dim + 1, device=self.device))
        self.steps_seen = 0
        self._rows_at_once = min(self._rows_at_once, max(1, _DISTANCES_AT_ONCE // self.buffer_size))

    @property
    def _store(self) -> th.Tensor:
        return self.networks.get_buffer("store")

    def _features(self, batch: Transitions) -> th.Tensor:
        return th.as_tensor(predict(self.encoder, self._encode(*subject(batch, self.on))), device=self.device)

    def _score(self, batch: Transitions) -> np.ndarray:
        if self.steps_seen <= self.k:
            return np.log1p(np.ones(len(batch)))
        queries, stored = self._features(batch), self._store[: self.steps_seen]
        # ‖y‖² − 2·x·y ranks the neighbours in one product, but rounds too coarsely to be their distance.
        ranks = nn.functional.pad(-2 * queries, (0, 1), value=1.0) @ stored.T
        nearest = stored[ranks.topk(self.k + 1, largest=False, sorted=False).indices, :-1]
        distances = (nearest - queries[:, None]).norm(dim=2).sort().values
        is_stored = distances[:, 0] <= _ROUNDING * queries.norm(dim=1)
        return th.where(is_stored, distances[:, self.k], distances[:, self.k - 1]).log1p().numpy(force=True)

    def update(self, batch: Transitions) -> None:
        self._require_setup()
        if isinstance(self.inputs.selection, SquashedSelection):
            self.inputs.selection.fix_origins(batch.observations)
        self.inputs.find_stacks(batch)  # but its pixels' scale stays, so that the stored features do too
        # Reservoir sampling: once the store is full, step t replaces a random row with probability buffer_size/t.
        steps = self.steps_seen + np.arange(len(batch))
        slots = np.where(steps < self.buffer_size, steps, self.rng.random(len(batch)) * (steps + 1)).astype(np.int64)
        row_by_slot = {slot: row for row, slot in enumerate(slots.tolist()) if slot < self.buffer_size}
        if row_by_slot:
            kept = batch[list(row_by_slot.values())]
            with self._threads_for(len(kept)):
                features = th.cat([self._features(part) for part in kept.split(self._rows_at_once)])
            if not features.isfinite().all():
                raise FloatingPointError("The environment returned an observation that is not finite.")
            self._store[list(row_by_slot)] = th.cat([features, features.square().sum(1, keepdim=True)], dim=1)
        self.steps_seen += len(batch)

    def metrics(self) -> dict[str, float]:
        return {"stored": min(self.steps_seen, self.buffer_size)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"steps_seen": self.steps_seen, "origins": self.inputs.selection.origins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.steps_seen = state["steps_seen"]
        self.inputs.selection.origins = upgraded("RE3", state)["origins"]
