"""Three other ways to explore, to compare optimism with."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.errors import UsageError, check_number, check_size
from sb3_explore.tabular.agents.episodic import Episode, TablePlan
from sb3_explore.tabular.agents.model_based import ModelBasedAgent, TabularAgent
from sb3_explore.tabular.problems.planning import DenseKernel, Kernel, greedy_policy

MAX_POLICIES = 2**20


class EpsilonGreedy(ModelBasedAgent):
    """Plans on the empirical model with no bonus, and takes a random action with probability ε.

    The coins are tossed before the episode, one for each step and state. An episode meets each of those at most
    once, so it goes as if they were tossed on the way, and its regret is that of a deterministic policy.

    :param epsilon: ε; 0 is the greedy learner
    :param kwargs: those of :class:`EpisodicAgent`, and ``rewards`` and ``per_step`` as in :class:`UCBVI`
    """

    def __init__(self, env: gym.Env | str, horizon: int | None = None, *, epsilon: float = 0.1, **kwargs: Any) -> None:
        self.epsilon = check_number("epsilon", epsilon, 0, 1)
        super().__init__(env, horizon, **kwargs)

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> TablePlan:
        q_values, _ = self._solve(self.counts.kernels(), self._mean_rewards())
        policy = greedy_policy(q_values, rng)
        if explore:
            at_random = rng.random(policy.shape) < self.epsilon
            policy[at_random] = rng.integers(self.n_actions, size=at_random.sum())
        return TablePlan(policy)

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "epsilon": self.epsilon}


class PosteriorSampling(ModelBasedAgent):
    """Before each episode, draws an MDP from the posterior and follows its optimal policy.

    Each transition row is Dirichlet(α₀ + counts), and each mean reward is Normal(Σr/(n + 1), 1/(n + 1)).

    :param prior_count: α₀, for each next state
    :param kwargs: those of :class:`EpisodicAgent`, and ``rewards`` and ``per_step`` as in :class:`UCBVI`
    """

    def __init__(
        self, env: gym.Env | str, horizon: int | None = None, *, prior_count: float = 1.0, **kwargs: Any
    ) -> None:
        self.prior_count = check_number("prior_count", prior_count, 1e-6)
        super().__init__(env, horizon, **kwargs)
        check_size("The sampled model (tables × states × actions × states)", *self.counts.visits.shape, self.n_states)

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> TablePlan:
        kernels: list[Kernel] = []
        for transitions in self.counts.transitions:
            alphas = np.full((self.n_states * self.n_actions, self.n_states + 1), self.prior_count)
            alphas[:, -1] *= self._ends_early  # The prior allows termination only once it has been seen.
            rows, columns, counts = transitions.entries()
            alphas[rows, columns] += counts
            weights = _dirichlet_weights(alphas, rng) if explore else alphas
            kernels.append(DenseKernel(weights / weights.sum(axis=1, keepdims=True)))
        rewards, visits = self._mean_rewards(), self.counts.visits
        if self.rewards is None:
            rewards = rewards * visits / (visits + 1)
            rewards = rng.normal(rewards, 1 / np.sqrt(visits + 1)) if explore else rewards
        q_values, _ = self._solve(kernels, rewards)
        return TablePlan(greedy_policy(q_values, rng))

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "prior_count": self.prior_count}


class PolicyUCB(TabularAgent):
    """Treats each of the N = A^(SH) deterministic policies as a bandit's arm. Arms share no data.

    An arm's index is its mean return, mapped to [0, 1], plus √(ln(2KN/δ)/(2n)). Untried arms go first.

    :param bonus_scale: multiplies the bonus
    :param delta: δ, the probability that the confidence bounds fail
    :param kwargs: those of :class:`EpisodicAgent`
    """

    def __init__(
        self,
        env: gym.Env | str,
        horizon: int | None = None,
        *,
        bonus_scale: float = 1.0,
        delta: float = 0.1,
        **kwargs: Any,
    ) -> None:
        self.bonus_scale = check_number("bonus_scale", bonus_scale, 0)
        self.delta = check_number("delta", delta, 0, 1, above=True)
        super().__init__(env, horizon, **kwargs)
        decisions = self.horizon * self.n_states
        if decisions * math.log2(self.n_actions) > math.log2(MAX_POLICIES):
            raise UsageError(
                f"There are {self.n_actions}^{decisions} policies, past PolicyUCB's limit of {MAX_POLICIES:,}."
            )
        self._place_values = self.n_actions ** np.arange(decisions)  # An arm's digits in base A are its actions.
        self.pulls = np.zeros(self.n_actions**decisions)
        self.return_sums = np.zeros_like(self.pulls)

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> TablePlan:
        n = np.maximum(self.pulls, 1)
        indices = self._to_unit(self.return_sums / n / self.horizon)
        if explore:
            log_term = math.log(2 * max(self.episodes_asked, 1) * len(n) / self.delta)
            indices += self.bonus_scale * np.sqrt(log_term / (2 * n))
        indices[self.pulls == 0] = np.inf if explore else -np.inf
        actions = greedy_policy(indices, rng) // self._place_values % self.n_actions
        return TablePlan(actions.reshape(self.horizon, self.n_states))

    def _update(self, episode: Episode) -> None:
        arm = self.policy.ravel() @ self._place_values
        self.pulls[arm] += 1
        self.return_sums[arm] += sum(episode.rewards)

    def _settings(self) -> dict[str, Any]:
        return {"bonus_scale": self.bonus_scale, "delta": self.delta}

    def _state_dict(self) -> dict[str, np.ndarray]:
        return {"pulls": self.pulls, "return_sums": self.return_sums}

    def _load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        self.pulls[:], self.return_sums[:] = arrays["pulls"], arrays["return_sums"]


def _dirichlet_weights(alphas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw Gamma(α) as Gamma(α + 1)·U^(1/α), in logarithms: for small α a whole row would underflow to 0."""
    with np.errstate(divide="ignore"):
        logs = np.log(rng.standard_gamma(alphas + 1)) - rng.standard_exponential(alphas.shape) / alphas
    return np.exp(logs - logs.max(axis=1, keepdims=True))
