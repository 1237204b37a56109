"""Backward induction: the one recursion behind exact planning and every tabular agent."""

from collections.abc import Callable, Sequence

import numpy as np

from sb3_explore.tabular.problems.kernels import Kernel

# Takes h, V_(h+1) as [S + 1], and its mean and variance under each row of P_h. Returns a bonus for each row.
ValueBonus = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def backward_induction(
    kernels: Sequence[Kernel],
    rewards: np.ndarray,
    *,
    reward_after_end: float = 0.0,
    ceilings: np.ndarray | None = None,
    value_bonus: ValueBonus | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve Q_h = r_h + P_h·V_(h+1) and V_h = max_a Q_h, backward from V_H = 0.

    :param kernels: P_h, one for each of the H steps
    :param rewards: r_h as [H, S, A] or [S, A], with any bonus that does not depend on V
    :param reward_after_end: the reward of each step after termination
    :param ceilings: [H]; V_h is clipped to these, and Q_h is not
    :param value_bonus: a bonus that depends on V_(h+1), added to Q_h
    :return: Q as [H, S, A], and V as [H + 1, S]
    """
    horizon, (n_states, n_actions) = len(kernels), rewards.shape[-2:]
    q_values = np.empty((horizon, n_states * n_actions))
    q_values[:] = rewards.reshape(-1, n_states * n_actions)
    values = np.zeros((horizon + 1, n_states + 1))  # The last column is the value after termination.
    values[:, -1] = reward_after_end * np.arange(horizon, -1, -1)
    first_rows = np.arange(0, n_states * n_actions, n_actions)
    zeros = np.zeros(n_states * n_actions)  # V_H = 0 needs no product with P.
    for step in reversed(range(horizon)):
        q, current, following = q_values[step], values[step, :-1], values[step + 1]
        is_last = step == horizon - 1
        mean = zeros if is_last else kernels[step].expect(following)
        q += mean
        if value_bonus is not None:
            variance = zeros if is_last else _variance(kernels[step], following, mean)
            q += value_bonus(step, following, mean, variance)
        np.maximum.reduceat(q, first_rows, out=current)  # This is far quicker than max(axis=1).
        if ceilings is not None:
            np.minimum(current, ceilings[step, ...], out=current)
    return q_values.reshape(horizon, n_states, n_actions), values[:, :-1]


def best_values(q_values: np.ndarray) -> np.ndarray:
    """Return the maximum along the last axis. For a few actions, ``max(axis=-1)`` takes several times as long."""
    return _pick(q_values, q_values.argmax(axis=-1))


def greedy_policy(q_values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the best action along the last axis, breaking ties at random."""
    policy = q_values.argmax(axis=-1)
    is_best = q_values == _pick(q_values, policy).repeat(q_values.shape[-1]).reshape(q_values.shape)
    if np.count_nonzero(is_best) == policy.size:
        return policy
    return (is_best + rng.random(q_values.shape)).argmax(axis=-1)


def _variance(kernel: Kernel, values: np.ndarray, mean: np.ndarray) -> np.ndarray:
    variance = kernel.expect(np.square(values))
    variance -= np.square(mean)
    return np.abs(variance, out=variance)  # Rounding can take it just below 0.


def _pick(q_values: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return q_values.take(np.arange(0, q_values.size, q_values.shape[-1]).reshape(actions.shape) + actions)
