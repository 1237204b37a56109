"""UCBVI: value iteration on the empirical model plus a bonus (Azar, Osband and Munos, 2017)."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_number, choose
from sb3_explore.tabular.agents.episodic import TablePlan
from sb3_explore.tabular.agents.model_based import ModelBasedAgent
from sb3_explore.tabular.problems.planning import ValueBonus, greedy_policy

# The forms from the proofs keep their constants. With no scale, "bernstein" uses the adaptive bonus.
DEFAULT_SCALES = {"bernstein": None, "hoeffding": 1.0, "l1": 1.0, "bandit": 1.0}
# The adaptive bonus's c. It is small, so that a large deterministic task is not explored many times over.
BASE_SCALE = 0.05
# Trying a pair again can cost a whole episode. This is about the largest share of episodes that can go on that.
RETRY_SHARE = 0.2


class UCBVI(ModelBasedAgent):
    """Before each episode, solve Q_h = R̂ + b + P̂·V_(h+1); then act greedily, breaking ties at random.

    :param confidence: the form of the bonus b: "bernstein", "hoeffding", "l1", or "bandit" for H = 1
    :param bonus_scale: multiplies b, and is 1 by default for the forms from the proofs. For "bernstein" the default is
        the adaptive bonus, and a number selects the fixed bonus, which does not grow for a neglected action.
    :param delta: δ, the probability that the confidence bounds fail. "bernstein" does not use it.
    :param kwargs: those of :class:`EpisodicAgent`, and two more. ``rewards`` holds known mean rewards, as [S, A] or
        [H, S, A]. ``per_step`` keeps counts for each step, and by default follows the exposed model.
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


class AdaptiveBonus:
    """The default bonus of UCBVI and LinUCBVI: an empirical Bernstein bound that never rules an action out for good.

    For rewards in [0, 1], and a pair with n visits, and m episodes played for each pair tried so far:

        b = √((c² + 2·ln(1 + m/n))·σ²/n) + c·(H − h)/n + 2·ln⁺(m/(5n))·gain/n

    σ² is the variance of the reward plus that of the next value. The gain is the most that an outcome not yet seen
    could add, by a better reward or a better next state. The logarithms follow MOSS (Audibert and Bubeck, 2009). They
    are small for a pair that is tried often, and grow without limit for one that is left alone.

    All arrays have one entry for each pair (s, a).

    :param inverse_visits: 1/n
    :param episodes_per_pair: m, the episodes played divided by the number of pairs tried. 0 drops both logarithms.
    :param reward_moments: the estimated E[r] and E[r²], or None if the mean rewards are known
    """

    def __init__(
        self, inverse_visits: np.ndarray, episodes_per_pair: float, reward_moments: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        neglect = episodes_per_pair * inverse_visits
        self._range_weights = BASE_SCALE * inverse_visits
        self._variance_weights = (BASE_SCALE**2 + 2 * np.log1p(neglect)) * inverse_visits
        self._retry_weights = None
        if neglect.max(initial=0) * RETRY_SHARE > 1:
            self._retry_weights = 2 * np.log(np.maximum(RETRY_SHARE * neglect, 1)) * inverse_visits
        self._reward_variance: Any = 0.0
        self._reward_gain: Any = 0.0
        if reward_moments is not None:
            mean, mean_square = reward_moments
            self._reward_variance = np.maximum(mean_square - np.square(mean), 0)
            self._reward_gain = np.maximum(1 - mean, 0)

    def __call__(self, steps_left: int, next_values: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return b.

        :param steps_left: H − h
        :param next_values: V_(h+1) of every state that could come next
        :param mean: the estimated mean of V_(h+1)
        :param variance: its estimated variance
        """
        bonus = np.sqrt((variance + self._reward_variance) * self._variance_weights)
        bonus += steps_left * self._range_weights
        if self._retry_weights is not None:
            bonus += self._retry_weights * np.maximum(self._reward_gain, next_values.max(initial=0) - mean)
        return bonus
