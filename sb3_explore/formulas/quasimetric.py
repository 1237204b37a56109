"""A distance that need not be the same both ways (Liu et al., 2023), and the loss that makes it count steps.

Each embedding is split into halves u and v. Then d(x, y) = max_j relu(u_j(x) − u_j(y)) + ‖v(x) − v(y)‖.
"""

import numpy as np

from sb3_explore.formulas.distributions import log_softmax
from sb3_explore.formulas.losses import Loss, squared_norms

# The differences between u's are made in blocks that stay in the processor's cache.
_VALUES_AT_ONCE = 2**17
# Keeps the gradient of ‖v(x) − v(y)‖ finite where the two are equal.
_LEAST_NORM = 1e-3


def distances(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return d from each row of ``x`` to each row of ``y``."""
    half = x.shape[1] // 2
    u_x, u_y = np.ascontiguousarray(x[:, :half].T)[:, :, None], np.ascontiguousarray(y[:, :half].T)[:, None]
    lead, size = np.empty((len(x), len(y)), x.dtype), max(_VALUES_AT_ONCE // (half * len(y)), 1)
    for start in range(0, len(x), size):
        np.maximum.reduce(u_x[:, start : start + size] - u_y, initial=0, out=lead[start : start + size])
    v_x, v_y = x[:, half:] - y[0, half:], y[:, half:] - y[0, half:]  # near zero, where less is lost to rounding
    squares = v_x.dot(-2 * v_y.T)
    squares += squared_norms(v_x)[:, None]
    squares += squared_norms(v_y)
    return lead + np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _leads(u_x: np.ndarray, u_y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return max_j relu(u_j(x) − u_j(y)) for each pair of rows, and the first j that has the largest difference."""
    gaps = np.ascontiguousarray(u_x.T)[:, :, None] - np.ascontiguousarray(u_y.T)[:, None]
    largest, last = gaps.max(axis=0), len(gaps) - 1
    # Along so short an axis, argmax takes several times as long.
    countdown = np.arange(last, -1, -1).astype(np.min_scalar_type(last))[:, None, None]
    return np.maximum(largest, 0), last - ((gaps == largest) * countdown).max(axis=0)


def contrastive_loss(starts: np.ndarray, goals: np.ndarray) -> Loss:
    """Symmetric InfoNCE on the logits c(y) − d(x, y), where row i of ``goals`` came after row i of ``starts``.

    L is the mean of two cross-entropies: of picking each start's goal, and of picking each goal's start.
    Each row is an embedding followed by c. The gradient has the starts' rows, and then the goals'.
    """
    x, y, rows, half = starts[:, :-1], goals[:, :-1], len(starts), (starts.shape[1] - 1) // 2
    lead, leaders = _leads(x[:, :half], y[:, :half])
    v_x, v_y = x[:, half:], y[:, half:]
    squares = squared_norms(v_x)[:, None] + squared_norms(v_y) - 2 * v_x.dot(v_y.T)
    norm = np.sqrt(np.maximum(squares, _LEAST_NORM**2))
    logits = goals[:, -1] - lead - norm
    of_goals, of_starts = log_softmax(logits), log_softmax(logits.T).T
    at_logits = (np.exp(of_starts) + np.exp(of_goals) - 2 * np.eye(rows, dtype=logits.dtype)) / (2 * rows)

    gradient = np.zeros((2, *starts.shape), starts.dtype)
    at_lead, firsts = (at_logits * (lead > 0)).ravel(), np.arange(0, rows * half, half)
    gradient[0, :, :half] = -np.bincount((leaders + firsts[:, None]).ravel(), at_lead, rows * half).reshape(rows, -1)
    gradient[1, :, :half] = np.bincount((leaders + firsts).ravel(), at_lead, rows * half).reshape(rows, -1)
    pulls = at_logits / norm * (norm > _LEAST_NORM)
    gradient[0, :, half:-1] = pulls.dot(v_y) - pulls.sum(axis=1)[:, None] * v_x
    gradient[1, :, half:-1] = pulls.T.dot(v_x) - pulls.sum(axis=0)[:, None] * v_y
    gradient[1, :, -1] = at_logits.sum(axis=0)
    return Loss(-float(of_starts.trace() + of_goals.trace()) / (2 * rows), gradient.reshape(2 * rows, -1))
