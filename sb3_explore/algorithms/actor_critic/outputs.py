"""What PPO's loss is a function of."""

from typing import Any, NamedTuple

import numpy as np


class Outputs(NamedTuple):
    """One entry a row, or a loss's gradient at each. The gradient at the entropies is one number for all rows."""

    log_probs: np.ndarray
    entropies: Any
    values: np.ndarray
    bonus_values: np.ndarray | None
