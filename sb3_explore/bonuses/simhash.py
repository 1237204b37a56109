"""Counts of hashed states (Tang et al., 2017)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np
import torch as th

from sb3_explore.bonuses.count import CountingBonus
from sb3_explore.bonuses.fields import on_setting, seed_setting, states, whole
from sb3_explore.core import Observations, Transitions
from sb3_explore.core.bonus import derive_seed
from sb3_explore.core.migrations import upgraded
from sb3_explore.errors import check_size
from sb3_explore.features.cells import Cells
from sb3_explore.features.inputs import FULL_CODING, Inputs
from sb3_explore.features.spaces import Select, SquashedSelection
from sb3_explore.networks.flat import MULTIPLICATIONS_ON_ONE_THREAD


class Hyperplanes:
    """Maps each row x to a key for sign(A·x + b). Without the offset b, x and 2x would always share one."""

    def __init__(self, selection: SquashedSelection, bits: int, rng: np.random.Generator) -> None:
        self._inputs = Inputs(selection, {**FULL_CODING, "reads_frames": False})
        width = sum(math.prod(shape) for _, shape in self._inputs.layout)
        check_size("bits × inputs", bits, width)
        self.normals = rng.standard_normal((bits, width), dtype=np.float32)
        self.offsets = rng.standard_normal(bits, dtype=np.float32)
        self._weights = rng.integers(2**63, size=bits)  # folds any number of bits into 64

    @property
    def selection(self) -> SquashedSelection:
        return cast(SquashedSelection, self._inputs.selection)

    def _products(self, rows: Observations) -> np.ndarray:
        inputs = self._inputs(rows)
        if self._inputs.is_flat and len(inputs) * self.normals.size <= MULTIPLICATIONS_ON_ONE_THREAD:
            return inputs.dot(self.normals.T)
        # Through torch, since NumPy's threads would compete with the learner's.
        parts = [th.from_numpy(part).flatten(1) for part in ([inputs] if self._inputs.is_flat else inputs)]
        return (th.cat(parts, dim=1) @ th.from_numpy(self.normals.T)).numpy()

    def __call__(self, rows: Observations) -> list[int]:
        heights = self._products(rows) + self.offsets
        if not np.isfinite(heights).all():
            raise FloatingPointError("The environment returned an observation that is not finite, and has no hash.")
        return ((heights > 0) @ self._weights).tolist()

    def state_dict(self) -> dict[str, Any]:
        arrays = {"normals": self.normals, "offsets": self.offsets, "weights": self._weights}
        return arrays | {"origins": self.selection.origins, **self._inputs.coding}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded("Hyperplanes", state)
        self._inputs = Inputs(self.selection, {name: state[name] for name in FULL_CODING})
        self.selection.origins = state["origins"]
        self.normals, self.offsets, self._weights = state["normals"], state["offsets"], state["weights"]


@dataclass(eq=False)
class SimHash(CountingBonus):
    """ξ = 1/√max(n, 1), where n counts the visits to the same side of each of some random hyperplanes.

    :param bits: how many hyperplanes; more make finer cells
    :param on: count the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param seed: of the hyperplanes; derived from the model's if left out
    :param select: the indices or Dict keys that count as novel
    """

    bits: int = whole(32)
    on: str = on_setting()
    seed: int | None = seed_setting()
    _: KW_ONLY
    select: Select = None

    def build(self) -> None:
        super().build()
        rng = np.random.default_rng(derive_seed(self.seed, stream=0))
        self.state_hash = Hyperplanes(SquashedSelection(self.observation_space, self.select), self.bits, rng)
        self.action_hash = Hyperplanes(SquashedSelection(self.action_space, name="action"), self.bits, rng)

    def _fix_origins(self, observations: Observations) -> None:
        self.state_hash.selection.fix_origins(observations)

    def keys(self, batch: Transitions) -> list[int]:
        keys = self.state_hash(states(batch, self.on))
        return Cells.pair(keys, self.action_hash(batch.actions)) if self.on == "state_action" else keys

    def state_dict(self) -> dict[str, Any]:
        # The seed alone would not do: NumPy may draw other numbers from it in a later release.
        hashes = {"state_hash": self.state_hash.state_dict(), "action_hash": self.action_hash.state_dict()}
        return super().state_dict() | hashes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.state_hash.load_state_dict(state["state_hash"])
        self.action_hash.load_state_dict(state["action_hash"])
