"""Backward induction, the one recursion behind every tabular agent, and three ways to hold its P(s' | s, a).

Row s·A + a of a kernel belongs to the pair (s, a). There are S + 1 columns: the last stands for "terminated".
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

# A sparse entry costs about as much time as this many dense ones.
SPARSE_ENTRY_COST = 12
# Rows are gathered in blocks of this many entries, which stay in the processor's cache.
BLOCK_ENTRIES = 2**16
# Takes h, V_(h+1) as [S + 1], and its mean and variance under each row of P_h. Returns a bonus for each row.
ValueBonus = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Kernel(ABC):
    """A transition matrix, known by what it does to a value function."""

    @abstractmethod
    def expect(self, values: np.ndarray) -> np.ndarray:
        """Return P·V for every row, given V as [S + 1]."""

    @abstractmethod
    def row(self, row: int) -> np.ndarray:
        """Return one row of P, as [S + 1]."""

    def expect_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return P·V for the given rows."""
        return self.expect(values)[rows]

    def sample(self, row: int, rng: np.random.Generator) -> int:
        """Draw a column from one row."""
        return draw(running_sum(self.row(row)), rng)


class DenseKernel(Kernel):
    """The whole matrix, [S·A, S + 1]."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self._cumulative: dict[int, array] = {}

    def expect(self, values: np.ndarray) -> np.ndarray:
        return self.matrix.dot(values)

    def row(self, row: int) -> np.ndarray:
        return self.matrix[row]

    def sample(self, row: int, rng: np.random.Generator) -> int:
        if row not in self._cumulative:
            self._cumulative[row] = running_sum(self.matrix[row])
        return draw(self._cumulative[row], rng)

    def expect_rows(self, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        block = 1 + BLOCK_ENTRIES // len(values)
        if len(rows) <= block:
            return self.matrix.take(rows, axis=0).dot(values)
        return np.concatenate([self.expect_rows(values, rows[i : i + block]) for i in range(0, len(rows), block)])


class SparseKernel(Kernel):
    """The entries that are not zero, in any order. Repeats add up."""

    def __init__(
        self, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, probabilities: np.ndarray
    ) -> None:
        self.shape = shape
        self.rows = rows
        self.columns = columns
        self.probabilities = probabilities

    def expect(self, values: np.ndarray) -> np.ndarray:
        sums = np.bincount(self.rows, self.probabilities * values.take(self.columns), minlength=self.shape[0])
        return sums.astype(float, copy=False)  # With no entries, bincount returns integers.

    def row(self, row: int) -> np.ndarray:
        order, starts = self._by_row
        entries = order[starts[row] : starts[row + 1]]
        return np.bincount(self.columns[entries], self.probabilities[entries], minlength=self.shape[1])

    @cached_property
    def _by_row(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.rows.argsort(kind="stable")
        return order, self.rows[order].searchsorted(np.arange(self.shape[0] + 1))


class LowRankKernel(Kernel):
    """P = φ·μᵀ, from features φ [S·A, d] and measures μ [S, d]. It never terminates."""

    def __init__(self, features: np.ndarray, measures: np.ndarray) -> None:
        self.features = features
        self.measures = measures

    def expect(self, values: np.ndarray) -> np.ndarray:
        return self.features.dot(values[:-1].dot(self.measures))

    def row(self, row: int) -> np.ndarray:
        return np.append(self.measures.dot(self.features[row]), 0.0)


def kernel_from_entries(
    shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, probabilities: np.ndarray
) -> Kernel:
    """Hold these entries in the quicker form. Either way, memory is in proportion to their number."""
    size = shape[0] * shape[1]
    if size > SPARSE_ENTRY_COST * len(rows) + BLOCK_ENTRIES // 4:
        return SparseKernel(shape, rows, columns, probabilities)
    return DenseKernel(np.bincount(rows * shape[1] + columns, probabilities, minlength=size).reshape(shape))


def kernel_from_array(transitions: np.ndarray) -> Kernel:
    """Hold an [S, A, S] array in the quicker form."""
    matrix = transitions.reshape(-1, transitions.shape[-1])
    shape = (matrix.shape[0], matrix.shape[1] + 1)
    totals = matrix.sum(axis=1)  # Dividing by these removes the rounding of float32 input.
    if matrix.size > SPARSE_ENTRY_COST * np.count_nonzero(matrix):
        rows, columns = matrix.nonzero()
        return kernel_from_entries(shape, rows, columns, matrix[rows, columns] / totals[rows])
    padded = np.zeros(shape)
    np.divide(matrix, totals[:, None], out=padded[:, :-1])
    return DenseKernel(padded)


def running_sum(probabilities: np.ndarray) -> array:
    """Prepare a distribution for ``draw``. One search is much quicker in a plain array than in NumPy's."""
    return array("d", probabilities.cumsum().tobytes())


def draw(cumulative: array, rng: np.random.Generator) -> int:
    """Draw an index, given the running sum of its probabilities."""
    return bisect(cumulative, rng.random() * cumulative[-1])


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
