"""Each loss, once. A function returns the loss and its gradient at the network's outputs.

Every loss is a mean over the rows, which are the first axis. Either back end takes the gradient on from there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_explore.formulas import multiples, scalar
from sb3_explore.formulas.distributions import log_softmax

_MINUS_ONE, _ONE = scalar(-1), scalar(1)


class Loss(NamedTuple):
    value: float
    gradient: np.ndarray


def squared_error(errors: np.ndarray, weight: float = 1.0) -> Loss:
    """L = weight·mean ‖e‖², where e is a row's output minus its target."""
    flat = errors.ravel()
    return Loss(weight * float(flat.dot(flat)) / len(errors), errors * scalar(2 * weight / len(errors)))


def huber(errors: np.ndarray) -> Loss:
    """L = mean(e²/2 where |e| ≤ 1, and |e| − 1/2 elsewhere), for one error a row."""
    clipped = np.minimum(np.maximum(errors, _MINUS_ONE), _ONE)
    total = float(clipped.dot(errors)) - float(clipped.dot(clipped)) / 2
    clipped *= scalar(1 / len(errors))
    return Loss(total / len(errors), clipped)


def distance(errors: np.ndarray) -> Loss:
    """L = mean ‖e‖. A row with no error has no gradient."""
    norms = np.sqrt(squared_norms(errors))
    return Loss(float(norms.sum()) / len(errors), errors / np.maximum(norms * len(errors), 1e-30)[:, None])


def squared_norms(rows: np.ndarray) -> np.ndarray:
    """Return ‖x‖² for each row x."""
    return np.einsum("ij,ij->i", rows, rows)


def cross_entropy(logits: np.ndarray, one_hot: np.ndarray, sizes: Sequence[int]) -> Loss:
    """L = −mean Σ log p(true class), summed over several classifications that lie side by side.

    :param sizes: how many columns each classification has
    """
    log_probs = np.hstack([log_softmax(part.T).T for part in np.split(logits, np.cumsum(sizes)[:-1], axis=1)])
    return Loss(-float((one_hot * log_probs).sum()) / len(logits), (np.exp(log_probs) - one_hot) / len(logits))


def td_targets(
    rewards: np.ndarray, discounts: np.ndarray, next_q_values: np.ndarray, choosing_q_values: np.ndarray
) -> np.ndarray:
    """Return r + discount·Q̄(s′, a*), where a* is the best action by ``choosing_q_values``.

    DQN chooses by Q̄ itself (Mnih et al., 2015), and double DQN by the online network (van Hasselt et al., 2016).

    :param discounts: γⁿ after n steps, and 0 where s′ is terminal
    """
    return rewards + discounts * next_q_values.take(flat_indices(next_q_values, choosing_q_values.argmax(axis=1)))


def td_loss(
    q_values: np.ndarray, actions: np.ndarray, targets: np.ndarray, is_huber: bool, limits: np.ndarray | None = None
) -> Loss:
    """L = the Huber or squared error of Q(s, a) against its target. The other actions' values get no gradient.

    :param targets: one a row; or [rows, n] if ``q_values`` has n sets of action values a row, whose errors are averaged
    :param limits: the largest error that each row may count with
    """
    if targets.ndim == 2:
        sets, count = q_values.reshape(targets.size, -1), targets.shape[1]
        limits = None if limits is None else limits.repeat(count)
        value, gradient = td_loss(sets, actions.repeat(count), targets.ravel(), is_huber, limits)
        return Loss(value, gradient.reshape(q_values.shape))
    taken = flat_indices(q_values, actions)
    errors = q_values.take(taken) - targets
    if limits is not None:
        errors = errors.clip(-limits, limits)
    value, grad_taken = huber(errors) if is_huber else squared_error(errors)
    gradient = np.zeros(q_values.shape, q_values.dtype)
    gradient.put(taken, grad_taken)
    return Loss(value, gradient)


def lowest_value(values: np.ndarray) -> Loss:
    """Return the mean over the rows of the lowest of several critics' values, which are [critics, rows]."""
    gradient = (values.argmin(axis=0) == np.arange(len(values))[:, None]) * scalar(1 / values.shape[1])
    return Loss(float(gradient.ravel().dot(values.ravel())), gradient)


def mean_value(values: np.ndarray) -> Loss:
    """Return the mean over the rows and the critics."""
    return Loss(float(values.mean()), np.full(values.shape, 1 / values.size, np.float32))


def flat_indices(table: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return where one column of each row lies in the flattened table."""
    return multiples(table.shape[1], len(table)) + columns


def clipped_surrogate(ratios: np.ndarray, advantages: np.ndarray, clip_range: float) -> Loss:
    """L = −mean min(ρ·A, clip(ρ)·A), with its gradient at log π(a|s) (Schulman et al., 2017).

    :param ratios: ρ = π(a|s)/π_old(a|s)
    """
    clipped = np.minimum(np.maximum(ratios, scalar(1 - clip_range)), scalar(1 + clip_range)) * advantages
    unclipped = ratios * advantages
    terms = np.minimum(unclipped, clipped) * scalar(-1 / len(ratios))
    # Where the unclipped term is the smaller, it is its own derivative by log π.
    return Loss(float(np.add.reduce(terms)), terms * (unclipped <= clipped))


def value_loss(
    values: np.ndarray,
    returns: np.ndarray,
    vf_coef: float,
    old_values: np.ndarray | None = None,
    clip_range: float | None = None,
) -> Loss:
    """Return L = mean (V − return)², and the gradient of vf_coef·L.

    With a ``clip_range``, V counts only as far as that from its old value.
    """
    slopes = scalar(2 * vf_coef / len(values))
    if clip_range is not None and old_values is not None:
        change = values - old_values
        values, slopes = old_values + change.clip(-clip_range, clip_range), slopes * (np.abs(change) <= clip_range)
    errors = values - returns
    return Loss(float(errors.dot(errors)) / len(errors), errors * slopes)


def clip_factor(norm: float, max_grad_norm: float) -> float:
    """Return what to multiply a gradient of this norm by. One that is not finite must not reach the weights."""
    if not math.isfinite(norm):
        raise FloatingPointError(
            "A gradient is NaN or infinite. Either the environment returned such a reward or observation, "
            "or training has diverged and needs a lower learning_rate."
        )
    return max_grad_norm / (norm + 1e-6) if norm > max_grad_norm else 1.0
