"""A policy's action distributions: the log-probability and entropy of each row, and the way back from them.

Each function takes the actor's outputs as [rows, outputs], and the actions as [rows, entries].
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from sb3_explore.formulas import multiples, scalar

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Likelihood(NamedTuple):
    """How likely each row's action is.

    :param backward: takes a loss's gradient at each log-probability, and the one number that is its gradient at every
        entropy. It returns the gradient at the outputs, followed by that at ``log_std`` if there is one.
    """

    log_probs: np.ndarray
    entropies: np.ndarray
    backward: Callable[[np.ndarray, float], tuple[np.ndarray, ...]]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return log-probabilities for logits given as [classes, rows], the layout in which NumPy sums quickly."""
    shifted = np.array(logits, order="C")
    shifted -= np.maximum.reduce(shifted)
    shifted -= np.log(np.add.reduce(np.exp(shifted)))
    return shifted


def categorical(logits: np.ndarray, actions: np.ndarray) -> Likelihood:
    """p = softmax(z). Then ∂log p(a)/∂z = onehot(a) − p, and ∂H/∂z = −p·(log p + H)."""
    log_p = log_softmax(logits.T)
    p = np.exp(log_p)
    entropies = -np.add.reduce(p * log_p)
    taken = actions[:, 0] * len(logits) + multiples(1, len(logits))

    def backward(grad_log_probs: np.ndarray, grad_entropy: float) -> tuple[np.ndarray, ...]:
        gradient = p * (-grad_entropy * (log_p + entropies) - grad_log_probs if grad_entropy else -grad_log_probs)
        gradient.ravel()[taken] += grad_log_probs
        return (gradient.T,)

    return Likelihood(log_p.take(taken), entropies, backward)


def multi_categorical(logits: np.ndarray, actions: np.ndarray, columns: Sequence[slice]) -> Likelihood:
    """Independent categorical entries, each with its own ``columns`` of the logits."""
    parts = [categorical(logits[:, own], actions[:, entry, None]) for entry, own in enumerate(columns)]
    log_probs, entropies, backwards = zip(*parts, strict=True)

    def backward(grad_log_probs: np.ndarray, grad_entropy: float) -> tuple[np.ndarray, ...]:
        return (
            np.concatenate([part_backward(grad_log_probs, grad_entropy)[0] for part_backward in backwards], axis=1),
        )

    return Likelihood(reduce(np.add, log_probs), reduce(np.add, entropies), backward)


def bernoulli(logits: np.ndarray, actions: np.ndarray) -> Likelihood:
    """p = sigmoid(z) for each entry. Then ∂log p(a)/∂z = a − p, and ∂H/∂z = −z·p·(1 − p)."""
    softplus = np.logaddexp(0, logits)
    p = np.exp(logits - softplus)

    def backward(grad_log_probs: np.ndarray, grad_entropy: float) -> tuple[np.ndarray, ...]:
        return (grad_log_probs[:, None] * (actions - p) - grad_entropy * logits * p * (1 - p),)

    return Likelihood((actions * logits - softplus).sum(axis=1), (softplus - p * logits).sum(axis=1), backward)


def gaussian(means: np.ndarray, actions: np.ndarray, log_std: np.ndarray) -> Likelihood:
    """With u = (a − μ)/σ: ∂log p(a)/∂μ = u/σ, ∂log p(a)/∂log σ = u² − 1, and ∂H/∂log σ = 1."""
    inverse_std = np.exp(-log_std)
    standard = (actions - means) * inverse_std
    squares = standard * standard
    log_normalizer = sum(log_std.tolist()) + len(log_std) * _LOG_SQRT_2PI

    def backward(grad_log_probs: np.ndarray, grad_entropy: float) -> tuple[np.ndarray, ...]:
        grad_log_std = grad_log_probs.dot(squares - scalar(1)) + grad_entropy * len(means)
        return standard * inverse_std * grad_log_probs[:, None], grad_log_std

    entropies = np.full(len(means), log_normalizer + len(log_std) / 2, means.dtype)
    return Likelihood(scalar(-0.5) * np.add.reduce(squares, axis=1) - log_normalizer, entropies, backward)


class Draw(NamedTuple):
    """Actions as a function of the actor's outputs and some fixed noise.

    :param backward: takes a loss's gradient at the actions, and the one number that is its gradient at every
        log-probability. It returns the gradient at the outputs.
    """

    actions: np.ndarray
    log_probs: np.ndarray
    backward: Callable[[np.ndarray, float], np.ndarray]


def squashed_gaussian(outputs: np.ndarray, noise: np.ndarray, log_std_range: tuple[float, float]) -> Draw:
    """a = tanh(μ + σε), and log p(a) = log N(ε) − Σ log σ − Σ log(1 − a²) (Haarnoja et al., 2018).

    :param outputs: μ and then log σ, which is clipped to ``log_std_range``
    """
    size = noise.shape[1]
    log_std = np.minimum(np.maximum(outputs[:, size:], scalar(log_std_range[0])), scalar(log_std_range[1]))
    offsets = np.exp(log_std) * noise
    actions = np.tanh(outputs[:, :size] + offsets)
    slopes = scalar(1) - actions * actions
    padded = slopes + scalar(1e-6)  # as in SB3
    log_probs = -np.add.reduce(scalar(0.5) * noise * noise + log_std + np.log(padded), axis=1) - size * _LOG_SQRT_2PI

    def backward(grad_actions: np.ndarray, grad_log_prob: float) -> np.ndarray:
        grad_means = (grad_actions + 2 * grad_log_prob * actions / padded) * slopes
        return np.concatenate(
            [grad_means, (grad_means * offsets - grad_log_prob) * (log_std == outputs[:, size:])], axis=1
        )

    return Draw(actions, log_probs, backward)
