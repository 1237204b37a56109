"""The empirical model: visit counts, reward sums and the transitions seen."""

from array import array

import numpy as np

from sb3_explore.tabular.problems.kernels import Kernel, kernel_from_entries


class TransitionCounts:
    """How often each (row, column) of one transition matrix was seen. Unseen pairs take no memory."""

    def __init__(self, n_columns: int) -> None:
        self.n_columns = n_columns
        self.rows, self.columns, self.counts = array("q"), array("q"), array("d")
        self._slots: dict[int, int] = {}

    def add(self, row: int, column: int, times: float) -> None:
        """Count a transition."""
        slot = self._slots.setdefault(row * self.n_columns + column, len(self._slots))
        if slot < len(self.counts):
            self.counts[slot] += times
        else:
            self.rows.append(row)
            self.columns.append(column)
            self.counts.append(times)

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, columns and counts as arrays."""
        return np.array(self.rows), np.array(self.columns), np.array(self.counts)


class EmpiricalModel:
    """All that a tabular agent has seen, in T tables: one for each step, or one for them all.

    :ivar visits: n as [T, S, A]
    :ivar reward_sums: as [T, S, A], in the environment's units
    :ivar reward_square_sums: Σr², likewise
    """

    def __init__(self, n_states: int, n_actions: int, n_tables: int) -> None:
        self.n_states, self.n_actions, self.n_tables = n_states, n_actions, n_tables
        self.visits = np.zeros((n_tables, n_states, n_actions))
        self.reward_sums = np.zeros_like(self.visits)
        self.reward_square_sums = np.zeros_like(self.visits)
        self.transitions = [TransitionCounts(n_states + 1) for _ in range(n_tables)]

    def add(self, step: int, state: int, action: int, reward: float, next_state: int | None, times: int = 1) -> None:
        """Count a transition ``times`` over. ``next_state`` is None if it terminated."""
        table = step % self.n_tables
        pair = table, state, action
        self.visits[pair] += times
        self.reward_sums[pair] += times * reward
        self.reward_square_sums[pair] += times * reward * reward
        column = self.n_states if next_state is None else next_state
        self.transitions[table].add(state * self.n_actions + action, column, times)

    def kernels(self) -> list[Kernel]:
        """Return P̂ for each table. The row of an unvisited pair is zero."""
        shape = (self.n_states * self.n_actions, self.n_states + 1)
        entries = (transitions.entries() for transitions in self.transitions)
        return [
            kernel_from_entries(shape, rows, columns, counts / visits.take(rows))
            for (rows, columns, counts), visits in zip(entries, self.visits, strict=True)
        ]

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the model as arrays. Each row of "transitions" is (table, row, column, count)."""
        tables = [
            np.column_stack([np.full(len(transitions.counts), table), *transitions.entries()])
            for table, transitions in enumerate(self.transitions)
        ]
        return {
            "visits": self.visits,
            "reward_sums": self.reward_sums,
            "reward_square_sums": self.reward_square_sums,
            "transitions": np.vstack(tables).astype(np.int64),
        }

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        """Fill an empty model from ``state_dict()``."""
        self.visits[:], self.reward_sums[:] = arrays["visits"], arrays["reward_sums"]
        self.reward_square_sums[:] = arrays["reward_square_sums"]
        for table, row, column, count in arrays["transitions"].tolist():
            self.transitions[table].add(row, column, count)
