"""Invalid action masking (Huang and Ontañón, 2020). Masks are [rows, choices], and true where a choice is allowed."""

import numpy as np

from sb3_explore.formulas import scalar

# Finite, as in MaskablePPO, so that p·log p is 0 and not NaN.
_OFFSETS = np.array([-1e8, 0], np.float32)


def logit_offsets(masks: np.ndarray, n_logits: int) -> np.ndarray:
    """Return what to add to logits, so that a forbidden choice has no probability, and so no gradient."""
    offsets = _OFFSETS.take(masks)
    # A bit has two choices but one logit, which is that of 1 less that of 0.
    return offsets if masks.shape[1] == n_logits else offsets[:, 1::2] - offsets[:, ::2]


def allowed_values(q_values: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """Return action values whose highest is that of an allowed action."""
    return q_values if masks is None else np.where(masks, q_values, scalar(-np.inf))
