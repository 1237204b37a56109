"""Clipping a gradient by its norm, as ``torch.nn.utils.clip_grad_norm_`` does."""

import math


def clip_factor(norm: float, max_grad_norm: float) -> float:
    """Return what to multiply a gradient of this norm by. One that is not finite must not reach the weights."""
    if not math.isfinite(norm):
        raise FloatingPointError(
            "A gradient is NaN or infinite. Either the environment returned such a reward or observation, "
            "or training has diverged and needs a lower learning_rate."
        )
    return max_grad_norm / (norm + 1e-6) if norm > max_grad_norm else 1.0
