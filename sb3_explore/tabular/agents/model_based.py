"""Agents over numbered states, and those among them that count transitions and plan on that empirical model."""

from array import array
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_bool, check_size
from sb3_explore.tabular.agents.episodic import Episode, EpisodicAgent, as_env
from sb3_explore.tabular.agents.state_index import StateIndex, is_finite
from sb3_explore.tabular.problems.planning import Kernel, backward_induction, kernel_from_entries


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


class TabularAgent(EpisodicAgent):
    """An agent for ``Discrete``, ``MultiDiscrete`` or ``MultiBinary`` observations, or a ``Tuple`` of ``Discrete``."""

    def __init__(self, env: gym.Env | str, horizon: int | None = None, **kwargs: Any) -> None:
        env = as_env(env)
        if not is_finite(env.observation_space):
            raise UsageError(
                f"{type(self).__name__} needs discrete observations, not {env.observation_space}. For continuous ones, "
                'use LinUCBVI or discretise them; DeepSea takes observation="index".'
            )
        super().__init__(env, horizon, **kwargs)
        self._index = StateIndex(self.observation_space)
        self.n_states = self._index.n_states
        check_size("horizon × states × actions", self.horizon, self.n_states, self.n_actions)

    def _encode(self, observation: Any) -> int:
        return self._index(observation)


class ModelBasedAgent(TabularAgent):
    """An agent that counts transitions, and plans on what it has counted.

    :param rewards: known mean rewards, as [S, A] or [H, S, A]. By default they are estimated.
    :param per_step: keep counts for each step, not pooled. By default, only if the exposed model depends on the step.
    """

    def __init__(
        self,
        env: gym.Env | str,
        horizon: int | None = None,
        *,
        rewards: ArrayLike | None = None,
        per_step: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, horizon, **kwargs)
        self.rewards = self._known_rewards(rewards, self.n_states)
        if per_step is None:
            per_step = self.mdp is not None and not self.mdp.stationary
        self.per_step = check_bool("per_step", per_step)
        self.counts = EmpiricalModel(self.n_states, self.n_actions, self.horizon if self.per_step else 1)

    def _mean_rewards(self) -> np.ndarray:
        """Return the known rewards or else R̂, mapped to [0, 1]. R̂ is 0 where n = 0."""
        if self.rewards is not None:
            return self._to_unit(self.rewards)
        visits = self.counts.visits
        return np.where(visits > 0, self._to_unit(self.counts.reward_sums / np.maximum(visits, 1)), 0.0)

    def _solve(self, kernels: list[Kernel], rewards: np.ndarray, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return Q and V, for kernels and mapped rewards that are pooled or per step."""
        kernels = kernels if self.per_step else kernels * self.horizon
        return backward_induction(kernels, rewards, reward_after_end=self._to_unit(0.0), **options)

    def _update(self, episode: Episode) -> None:
        states, actions, rewards = episode
        for step, action in enumerate(actions):
            self.counts.add(step, states[step], action, rewards[step], states[step + 1])

    def _settings(self) -> dict[str, Any]:
        return {"rewards": self.rewards, "per_step": self.per_step}

    def _state_dict(self) -> dict[str, np.ndarray]:
        return self.counts.state_dict()

    def _load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        self.counts.load_state_dict(arrays)
