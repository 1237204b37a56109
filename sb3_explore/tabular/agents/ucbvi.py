"""UCBVI: value iteration on the empirical model plus a bonus (Azar, Osband and Munos, 2017)."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_number, choose
from sb3_explore.tabular.agents.plans import Episode, TablePlan
from sb3_explore.tabular.agents.tabular_agent import ModelBasedAgent
from sb3_explore.tabular.problems.planning import greedy_policy

# The forms from the proofs keep their constants. Bernstein's scale is measured: see docs/regret.md.
DEFAULT_SCALES = {"bernstein": 0.05, "hoeffding": 1.0, "l1": 1.0, "bandit": 1.0}
# That form has no term for noise in the rewards: at a small scale, one unlucky reward rules an action out for good.
NOISY_REWARDS_SCALE = 1.0
STEPS_WATCHED_FOR_NOISE = 2_000


class UCBVI(ModelBasedAgent):
    """Before each episode, solve Q_h = R̂ + b + P̂·V_(h+1); then act greedily, breaking ties at random.

    :param confidence: the form of the bonus b: "bernstein", "hoeffding", "l1", or "bandit" for H = 1
    :param bonus_scale: multiplies b. By default it is 1 for the forms from the proofs. For "bernstein" it is 0.05, and
        1 from the moment that one transition has paid two different rewards.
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
        self.bonus_scale = check_number("bonus_scale", scale, 0)
        self.delta = check_number("delta", delta, 0, 1, above=True)
        super().__init__(env, horizon, **kwargs)
        if self.confidence == "bandit" and self.horizon != 1:
            raise UsageError(f'confidence="bandit" needs horizon=1, not {self.horizon}.')
        self._trusts_rewards = self.confidence == "bernstein" and bonus_scale is None and self.rewards is None
        self._first_rewards: dict[tuple, float] = {}

    @property
    def optimistic_values(self) -> np.ndarray:
        """Ṽ of the latest plan as [H + 1, S], in the environment's units. That plan has seen every episode so far."""
        return self._planned_values()

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> TablePlan:
        forms = {"bernstein": self._bernstein, "hoeffding": self._hoeffding, "l1": self._l1, "bandit": self._bandit}
        q_values, values = forms[self.confidence](self.counts.visits, self._mean_rewards())
        return TablePlan(greedy_policy(q_values, rng), values)

    def _bernstein(self, visits: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """b = √(Var_P̂(V_(h+1))/n) + (H − h)/n. Q_h is at most H − h, and is that where n = 0."""
        n = np.maximum(visits, 1)
        steps_left = np.arange(self.horizon, 0.0, -1)[:, None, None]
        raised = np.where(visits > 0, rewards, np.inf) + steps_left * (self.bonus_scale / n)
        weights = self.bonus_scale / np.sqrt(n)
        q_values, values = self._solve(
            self.counts.kernels(), raised, ceilings=steps_left.ravel(), deviation_weights=weights
        )
        return np.minimum(q_values, steps_left, out=q_values), values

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

    def _update(self, episode: Episode) -> None:
        if self._trusts_rewards and self.num_timesteps < STEPS_WATCHED_FOR_NOISE and self._shows_noise(episode):
            self._trusts_rewards = False
            self.bonus_scale = NOISY_REWARDS_SCALE
        super()._update(episode)

    def _shows_noise(self, episode: Episode) -> bool:
        states, actions, rewards = episode
        for step, reward in enumerate(rewards):
            transition = (step * self.per_step, states[step], actions[step], states[step + 1])
            comparable = states[step + 1] is not None or self.horizon == 1  # a goal and a pit both just terminate
            if comparable and self._first_rewards.setdefault(transition, reward) != reward:
                return True
        return False

    def _settings(self) -> dict[str, Any]:
        return {
            **super()._settings(),
            "confidence": self.confidence,
            "bonus_scale": None if self._trusts_rewards else self.bonus_scale,
            "delta": self.delta,
        }
