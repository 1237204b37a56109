"""Action values that depend on a random index z: Q(s, a, z) = μ(s, a) + σ(s, a)·z (Li et al., 2024).

A network gives them as [rows, 1 + index_dim, actions], flattened after the rows: μ, and then the learned part of σ.
The other part of σ is a frozen prior, so σ is large wherever training has not taught the network to cancel that.
"""

import numpy as np


def _lengths(spreads: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("rda,rda->ra", spreads, spreads))[:, None]


def prior_spreads(outputs: np.ndarray, index_dim: int, scale: float) -> np.ndarray:
    """Return the prior's part of σ as [rows, index_dim, actions], with the length ``scale`` for every action."""
    spreads = outputs.reshape(len(outputs), index_dim, -1)
    return spreads * (scale / (_lengths(spreads) + 1e-15))


def optimistic_values(outputs: np.ndarray, prior: np.ndarray, scale: float, indices: np.ndarray) -> np.ndarray:
    """Return each action's highest Q over some indices, which are [count, index_dim] or that for each row.

    σ is first multiplied by ‖σ‖/scale. The error that any fit leaves in it would otherwise add up over the horizon,
    until an agent would rather go on than reach a goal that ends the episode.
    """
    values = outputs.reshape(len(prior), -1, prior.shape[2])
    spreads = values[:, 1:] + prior
    spreads *= _lengths(spreads) / scale
    if indices.ndim == 3:
        return values[:, 0] + (indices @ spreads).max(axis=1)
    guesses = indices.dot(spreads.swapaxes(0, 1).reshape(indices.shape[1], -1))
    return values[:, 0] + np.maximum.reduce(guesses).reshape(len(prior), -1)


def regression_targets(td_targets: np.ndarray, prior: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return [rows, 1 + index_dim]: what μ and the learned part of σ should be for the action that was taken.

    For a standard normal z, the mean of (Q(s, a, z) − y)² is (μ − y)² + ‖σ‖². So the loss needs no draws of z.
    """
    return np.column_stack([td_targets, -prior[np.arange(len(prior)), :, actions]])
