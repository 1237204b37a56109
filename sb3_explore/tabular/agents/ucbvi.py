"""UCBVI: value iteration on the empirical model plus a bonus (Azar, Osband and Munos, 2017)."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_number, choose
from sb3_explore.tabular.agents.adaptive_bonus import AdaptiveBonus
from sb3_explore.tabular.agents.plans import TablePlan
from sb3_explore.tabular.agents.tabular_agent import ModelBasedAgent
from sb3_explore.tabular.problems.planning import ValueBonus, greedy_policy

# The forms from the proofs keep their constants. With no scale, "bernstein" uses the adaptive bonus.
DEFAULT_SCALES = {"bernstein": None, "hoeffding": 1.0, "l1": 1.0, "bandit": 1.0}


class UCBVI(ModelBasedAgent):
    """Before each episode, solve Q_h = R̂ + b + P̂·V_(h+1); then act greedily, breaking ties at random.

    :param confidence: the form of the bonus b: "bernstein", "hoeffding", "l1", or "bandit" for H = 1
    :param bonus_scale: multiplies b, and is 1 by default for the forms from the proofs. For "bernstein" the default is
        :class:`AdaptiveBonus`, and a number selects the fixed bonus, which does not grow for a neglected action.
    :param delta: δ, the probability that the confidence bounds fail. "bernstein" does not use it.
    :param kwargs: ``rewards`` and ``per_step`` of :class:`ModelBasedAgent`, and those of :class:`EpisodicAgent`
    """

    def __init__(
        self,
        env: gym.Env | str,
        horizon: int | None = None,
        confidence: str = "bernstein",
        *,
        bonus_scale: float | None = None,
        delta: float = 0.1,
        **kwargs: Any,
    ) -> None:
        self.confidence = choose("confidence", confidence, DEFAULT_SCALES)
        scale = DEFAULT_SCALES[self.confidence] if bonus_scale is None else bonus_scale
        self.bonus_scale: Any = None if scale is None else check_number("bonus_scale", scale, 0)
        self.delta = check_number("delta", delta, 0, 1, above=True)
        super().__init__(env, horizon, **kwargs)
        if self.confidence == "bandit" and self.horizon != 1:
            raise UsageError(f'confidence="bandit" needs horizon=1, not {self.horizon}.')

    @property
    def optimistic_values(self) -> np.ndarray:
        """Ṽ of the latest plan as [H + 1, S], in the environment's units. That plan has seen every episode so far."""
        return self._planned_values()

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> TablePlan:
        bernstein = partial(self._bernstein, episodes=self.num_episodes if explore else 0)
        forms: dict[str, Callable] = {
            "bernstein": bernstein,
            "hoeffding": self._hoeffding,
            "l1": self._l1,
            "bandit": self._bandit,
        }
        q_values, values = forms[self.confidence](self.counts.visits, self._mean_rewards())
        return TablePlan(greedy_policy(q_values, rng), values)

    def _bernstein(self, visits: np.ndarray, rewards: np.ndarray, episodes: int) -> tuple[np.ndarray, np.ndarray]:
        """b is adaptive, or else √(Var_P̂(V_(h+1))/n) + (H − h)/n. Q_h is at most H − h, and is that where n = 0."""
        steps_left = np.arange(self.horizon, 0.0, -1)[:, None, None]
        raised = np.where(visits > 0, rewards, np.inf)
        if self.bonus_scale is None:
            bonus = self._adaptive_bonus(visits, rewards, episodes)
        else:
            n = np.maximum(visits, 1)
            raised = raised + steps_left * (self.bonus_scale / n)
            bonus = _deviation_bonus((self.bonus_scale / np.sqrt(n)).reshape(len(n), -1))
        q_values, values = self._solve(self.counts.kernels(), raised, ceilings=steps_left.ravel(), value_bonus=bonus)
        return np.minimum(q_values, steps_left, out=q_values), values

    def _adaptive_bonus(self, visits: np.ndarray, rewards: np.ndarray, episodes: int) -> ValueBonus:
        episodes_per_pair = episodes / max(int(np.count_nonzero(visits)), 1)
        reachable = slice(self.n_states + self._ends_early)  # The entry after the states stands for termination.

        @lru_cache(maxsize=1)  # Pooled counts need one table's weights, and counts for each step need one at a time.
        def table_bonus(table: int) -> AdaptiveBonus:
            n = visits[table].ravel()
            inverse_visits = (n > 0) / np.maximum(n, 1)  # An untried pair is at the ceiling, and needs no bonus.
            if self.rewards is not None:
                return AdaptiveBonus(inverse_visits, episodes_per_pair, None)
            sums, square_sums = self.counts.reward_sums[table].ravel(), self.counts.reward_square_sums[table].ravel()
            mean_squares = self._unit_square_sums(n, sums, square_sums) * inverse_visits
            return AdaptiveBonus(inverse_visits, episodes_per_pair, (rewards[table].ravel(), mean_squares))

        def bonus(step: int, next_values: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
            return table_bonus(step % len(visits))(self.horizon - step, next_values[reachable], mean, variance)

        return bonus

    def _hoeffding(self, visits: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """b = H·√(ln(SAHK/δ)/n). Q_h is at most H, and is that where n = 0."""
        log_term = math.log(self.n_states * self.n_actions * self.horizon * max(self.episodes_asked, 1) / self.delta)
        bonus = self.bonus_scale * self.horizon * np.sqrt(log_term / np.maximum(visits, 1))
        q_values, values = self._solve_up_to_horizon(np.where(visits > 0, rewards + bonus, np.inf))
        return np.minimum(q_values, self.horizon, out=q_values), values

    def _l1(self, visits: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """b = 4H·√(S·ln(1/δ)/(n + 1)). V_h is at most H, and Q_h is not clipped."""
        bonus = self.bonus_scale * 4 * self.horizon * np.sqrt(self.n_states * math.log(1 / self.delta) / (visits + 1))
        return self._solve_up_to_horizon(rewards + bonus)

    def _bandit(self, visits: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """b = √(ln(2KAS/δ)/(2n)). An untried arm ranks just above every other, and above any reward."""
        log_term = math.log(2 * max(self.episodes_asked, 1) * self.n_actions * self.n_states / self.delta)
        indices = rewards + self.bonus_scale * np.sqrt(log_term / (2 * np.maximum(visits, 1)))
        indices[visits == 0] = np.nextafter(indices[visits > 0].max(initial=1.0), np.inf)
        return self._solve(self.counts.kernels(), indices)

    def _solve_up_to_horizon(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._solve(self.counts.kernels(), rewards, ceilings=np.full(self.horizon, float(self.horizon)))

    def _settings(self) -> dict[str, Any]:
        names = ("confidence", "bonus_scale", "delta")
        return {**super()._settings(), **{name: getattr(self, name) for name in names}}


def _deviation_bonus(weights: np.ndarray) -> ValueBonus:
    """Return the standard deviation of V_(h+1) times these weights, which have one row or one for each step."""
    return lambda step, _values, _mean, variance: np.sqrt(variance) * weights[step % len(weights)]
