"""Discounted sums, as pure functions. Arrays of a rollout are [steps, environments]."""

import numpy as np


def discounted_sum(terms: np.ndarray, dones: np.ndarray, discount: float) -> np.ndarray:
    """Return D_t = terms_t + discount·(1 − done_t)·D_(t+1), with D = 0 after the last step."""
    sums = np.array(terms, dtype=np.float64)
    carries = discount * np.logical_not(dones)
    for step in reversed(range(len(sums) - 1)):
        sums[step] += carries[step] * sums[step + 1]
    return sums


def gae(
    rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, dones: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Return generalised advantage estimates.

    :param values: V(s)
    :param next_values: V(s′): 0 at a terminal s′, and the value of the true final observation at a time limit
    :param dones: where an episode ends, for either reason
    """
    return discounted_sum(rewards + gamma * next_values - values, dones, gamma * gae_lambda)


def n_step_weights(ends: np.ndarray, gamma: float) -> np.ndarray:
    """Return γᵏ for step k of each window, and 0 for the steps after the window's first end.

    :param ends: [windows, n], true at a step that nothing follows
    """
    has_ended = np.cumsum(ends, axis=1) > ends
    return np.where(has_ended, 0.0, gamma ** np.arange(ends.shape[1]))
