"""Discounted sums. The arrays of a rollout are [steps, environments]."""

import math
from typing import Any

import numpy as np

# With fewer environments than this, a loop over plain floats is quicker than one over rows.
_MANY_ENVS = 12
_OUTLIER_RARITY = 500
_OUTLIER_FACTOR = 10
# In ordinary rewards. An end that pays more than this is as likely to be a rare accident.
_LARGEST_GOAL = 3000


def discounted_sum(terms: np.ndarray, dones: np.ndarray, discount: float) -> np.ndarray:
    """Return D_t = terms_t + discount·(1 − done_t)·D_(t+1), with D = 0 after the last step."""
    terms, carries = np.asarray(terms, dtype=np.float64), discount * np.logical_not(dones)
    if terms.ndim == 2 and terms.shape[1] < _MANY_ENVS:
        return np.transpose(list(map(_sum_backward, terms.T.tolist(), carries.T.tolist())))
    return np.array(_sum_backward(list(terms), list(carries)))


def _sum_backward(terms: list[Any], carries: list[Any]) -> list[Any]:
    total = 0.0
    return [total := term + carry * total for term, carry in zip(terms[::-1], carries[::-1], strict=True)][::-1]


def gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Return generalised advantage estimates (Schulman et al., 2016).

    :param values: V(s)
    :param next_values: V(s′): 0 at a terminal s′, and the value of the true final observation at a time limit
    :param dones: where an episode ends, for either reason
    """
    return discounted_sum(rewards + gamma * next_values - values, dones, gamma * gae_lambda)


def n_step_weights(ends: np.ndarray, gamma: float) -> np.ndarray:
    """Return γᵏ for step k of each window, and 0 for the steps after the window's first end.

    :param ends: [windows, n], true at a step that nothing follows
    """
    has_ended = ends.cumsum(axis=1) > ends
    return np.where(has_ended, 0.0, gamma ** np.arange(ends.shape[1]))


def normalized_advantages(advantages: np.ndarray, batch_size: int) -> np.ndarray:
    """Give each minibatch mean 0 and deviation 1. As in SB3, a minibatch of one row stays as it is."""
    whole = len(advantages) - len(advantages) % batch_size
    parts = []
    for part in (advantages[:whole].reshape(-1, batch_size), advantages[None, whole:]):
        if part.shape[1] > 1:
            part = part - part.mean(axis=1, keepdims=True)
            part /= np.sqrt(np.square(part).sum(axis=1, keepdims=True) / (part.shape[1] - 1)) + 1e-8
        parts.append(part.ravel())
    return np.concatenate(parts)


def outlier_limit(rewards: np.ndarray, terminated: np.ndarray, n_steps: int = 1) -> float:
    """Return ten times the size that one reward in 500 reaches, or that a typical end pays if that is more.

    It is infinite if nearly all rewards are zero, since the few others are then all that there is to learn from.

    :param terminated: true for the rewards that end an episode
    :param n_steps: the limit is for sums of this many rewards
    """
    sizes, rank = np.abs(rewards).ravel(), rewards.size // _OUTLIER_RARITY + 3  # a few more, since luck comes in runs
    if rewards.size < 4 * rank:
        return math.inf
    common = float(np.partition(sizes, -rank)[-rank])
    if len(at_ends := sizes[terminated.ravel()]):
        typical_end = float(np.partition(at_ends, middle := len(at_ends) // 2)[middle])
        if common < typical_end and not 0 < _LARGEST_GOAL * common < typical_end:
            common = typical_end
    return max(_OUTLIER_FACTOR, 2 * n_steps) * common or math.inf
