"""Gymnasium's toy-text model: ``table[state][action]`` lists (probability, next state, reward, terminated)."""

from typing import Any

import numpy as np

from sb3_explore.errors import UsageError
from sb3_explore.tabular.problems.checks import as_finite_array, check_totals
from sb3_explore.tabular.problems.kernels import draw, kernel_from_entries, running_sum

OUTCOME = "(probability, next_state, reward, terminated)"


class Outcomes:
    """A toy-text table as arrays, with one entry for each outcome that can happen."""

    def __init__(self, table: Any, n_states: int, n_actions: int) -> None:
        entries = as_finite_array("outcomes", _flatten(table, n_states, n_actions))
        rows = entries[:, 0].astype(int)
        for wrong, fault in [
            (entries[:, 1] < 0, "a negative probability"),
            (~np.isin(entries[:, 2], np.arange(n_states)), f"a next state outside 0 to {n_states - 1}"),
        ]:
            if wrong.any():
                raise UsageError(f"outcomes{list(divmod(int(rows[wrong][0]), n_actions))} has {fault}.")
        totals = np.bincount(rows, entries[:, 1], minlength=n_states * n_actions)
        check_totals("outcomes", totals.reshape(n_states, n_actions))

        possible = entries[:, 1] > 0
        rows, (_, probabilities, next_states, self.rewards, terminated) = rows[possible], entries[possible].T
        self.probabilities = probabilities / totals[rows]
        self.next_states = next_states.astype(int)
        self.terminated = terminated.astype(bool)
        self.mean_rewards = np.bincount(rows, self.probabilities * self.rewards).reshape(n_states, n_actions)
        columns = np.where(self.terminated, n_states, self.next_states)
        self.kernel = kernel_from_entries((n_states * n_actions, n_states + 1), rows, columns, self.probabilities)
        self._starts = rows.searchsorted(np.arange(n_states * n_actions + 1))

    def sample(self, row: int, rng: np.random.Generator) -> tuple[int, float, bool]:
        """Draw the next state, the reward and whether the episode terminates, for row s·A + a."""
        start, stop = self._starts[row : row + 2]
        entry = start + draw(running_sum(self.probabilities[start:stop]), rng)
        return self.next_states.item(entry), self.rewards.item(entry), self.terminated.item(entry)


def _flatten(table: Any, n_states: int, n_actions: int) -> list[tuple]:
    entries = []
    for state, action in np.ndindex(n_states, n_actions):
        try:
            row = state * n_actions + action
            entries += [(row, chance, to, reward, ends) for chance, to, reward, ends in table[state][action]]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"outcomes[{state}][{action}] must be a list of {OUTCOME}.") from error
    return entries
