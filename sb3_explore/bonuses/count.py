"""Visit counts on a grid."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from sb3_explore.bonuses.counting import CountingBonus
from sb3_explore.bonuses.subject import check_on, states
from sb3_explore.core import Transitions
from sb3_explore.features.cells import Cells, check_bins
from sb3_explore.features.spaces import Select, Selection


@dataclass(eq=False)
class CountBonus(CountingBonus):
    """ξ = 1/√max(n, 1), where n is the number of visits to the step's cell.

    :param bins: cells along each continuous dimension: one number, or one a dimension
    :param bounds: (low, high) of the grid, in place of the observation space's
    :param on: count the ``"state"``, the ``"next_state"`` or the ``"state_action"`` pair
    :param select: the indices or Dict keys that count as novel
    """

    bins: int | Sequence[int] = 20
    bounds: Any = None
    on: str = "state"
    _: KW_ONLY
    select: Select = None

    def __post_init__(self) -> None:
        check_bins(self.bins)
        self.on = check_on(self.on)

    def build(self) -> None:
        super().build()
        self._selection = Selection(self.observation_space, self.select)
        self._cells = self._make_cells()
        if self.on == "state_action":
            self._action_cells = Cells([self.action_space], int(np.max(self.bins)))
            self._action_cells.reads_codes = False

    def _make_cells(self) -> Cells:
        return Cells(list(self._selection.spaces.values()), self.bins, self.bounds)

    def keys(self, batch: Transitions) -> list[int]:
        keys = self._cells(self._selection(states(batch, self.on)))
        if self.on == "state_action":
            return Cells.pair(keys, self._action_cells([batch.actions]))
        return keys

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reads_codes": self._cells.reads_codes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._cells = self._make_cells()
        self._cells.reads_codes = state.get("reads_codes", False)
