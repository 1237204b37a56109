"""Three ways to hold one step's transition probabilities P(s' | s, a).

Row s·A + a belongs to the pair (s, a). There are S + 1 columns: the last stands for "terminated".
"""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect
from functools import cached_property

import numpy as np

# A sparse entry costs about as much time as this many dense ones.
SPARSE_ENTRY_COST = 12
# Rows are gathered in blocks of this many entries, which stay in the processor's cache.
BLOCK_ENTRIES = 2**16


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
