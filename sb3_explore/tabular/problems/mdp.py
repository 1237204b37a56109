"""Finite and linear MDPs with a horizon: exact planning, exact policy evaluation, and an environment to act in."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_integer, check_size
from sb3_explore.tabular.problems import checks
from sb3_explore.tabular.problems.planning import (
    Kernel,
    LowRankKernel,
    backward_induction,
    draw,
    kernel_from_array,
    kernel_from_entries,
    running_sum,
)

OUTCOME = "(probability, next_state, reward, terminated)"
CHANGING = (gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper)
# By name, since importing SB3's Monitor would load torch.
WATCHING = {
    "ExactMonitor",
    "Monitor",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "TimeLimit",
}


class Solution(NamedTuple):
    """The result of value iteration."""

    q_values: np.ndarray  # Q*, [H, S, A]
    values: np.ndarray  # V*, [H + 1, S]
    policy: np.ndarray  # an optimal action for each step and state, [H, S]


class FiniteMDP:
    """S states, A actions and H steps.

    :param transitions: P(s' | s, a) as [S, A, S], or [H, S, A, S] if it depends on the step
    :param rewards: r(s, a) as [S, A] or [H, S, A]
    :param horizon: H, the number of steps in an episode
    :param initial: the distribution of the first state as [S], or that state's index
    :param reward_range: bounds on a step's reward. By default (0, 1) if that holds them all, else the tightest.
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        horizon: int,
        initial: ArrayLike = 0,
        *,
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        horizon = checks.check_horizon(horizon)
        table = checks.as_finite_array("transitions", transitions)
        if table.ndim not in (3, 4):
            raise UsageError(f"transitions must have shape [S, A, S] or [H, S, A, S], not {table.shape}.")
        n_states, n_actions = table.shape[-3:-1]
        checks.check_shape("transitions", table, "S, A, S", (n_states, n_actions, n_states), horizon)
        checks.check_distributions("transitions", table)
        rewards = checks.as_finite_array("rewards", rewards)
        checks.check_shape("rewards", rewards, "S, A", (n_states, n_actions), horizon)
        kernels = [kernel_from_array(step) for step in table.reshape(-1, n_states, n_actions, n_states)]
        self._assemble(kernels, rewards, horizon, initial, reward_range)

    def _assemble(
        self,
        kernels: list[Kernel],
        rewards: np.ndarray,
        horizon: int,
        initial: Any,
        reward_range: tuple[float, float] | None,
        outcomes: "Outcomes | None" = None,
    ) -> None:
        self.horizon = horizon
        self.n_states, self.n_actions = rewards.shape[-2:]
        check_size("horizon × states × actions", horizon, self.n_states, self.n_actions)
        self.rewards = rewards
        self.initial = _initial_distribution(initial, self.n_states)
        self.stationary = len(kernels) == 1 and rewards.ndim == 2
        self._kernels = kernels * horizon if len(kernels) == 1 else kernels
        self._step_rewards = np.broadcast_to(rewards, (horizon, self.n_states, self.n_actions))
        self._outcomes = outcomes

        step_rewards = rewards if outcomes is None else outcomes.rewards
        if reward_range is None:
            reward_range = _default_range(
                step_rewards, terminates=outcomes is not None and bool(outcomes.terminated.any())
            )
        self.reward_range = checks.check_reward_range(reward_range)
        checks.check_rewards(step_rewards, self.reward_range)

    @staticmethod
    def from_outcomes(outcomes: Any, horizon: int, initial: ArrayLike = 0) -> "FiniteMDP":
        """Build a sparse MDP, whose episodes may terminate. After that, each step gives 0.

        :param outcomes: ``outcomes[state][action]`` lists (probability, next_state, reward, terminated)
        """
        horizon = checks.check_horizon(horizon)
        try:
            n_states, n_actions = len(outcomes), max(len(outcomes[state]) for state in range(len(outcomes)))
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError("outcomes must be indexed by state and then by action, both from 0.") from error
        check_size("horizon × states × actions", horizon, n_states, n_actions)
        table = Outcomes(outcomes, n_states, n_actions)
        mdp = FiniteMDP.__new__(FiniteMDP)
        mdp._assemble(
            [table.kernel], checks.as_finite_array("rewards", table.mean_rewards), horizon, initial, None, table
        )
        return mdp

    @staticmethod
    def from_env(env: gym.Env, horizon: int | None = None) -> "FiniteMDP":
        """Read the model of a toy-text task (its ``P`` and ``initial_state_distrib``), or of ``make_env()``.

        :param horizon: by default, the length of the environment's episodes
        """
        if reason := why_no_model(env):
            raise UsageError(reason)
        _warn_of_unknown_wrappers(env)
        horizon = default_horizon(env) if horizon is None else horizon
        task: Any = env.unwrapped
        if isinstance(task, MDPEnv):
            return task.mdp.with_horizon(horizon)
        return FiniteMDP.from_outcomes(task.P, horizon, task.initial_state_distrib)

    def with_horizon(self, horizon: int) -> "FiniteMDP":
        """Return the same MDP with another horizon. One that depends on the step can only be shortened."""
        horizon = checks.check_horizon(horizon)
        if horizon == self.horizon:
            return self
        if horizon > self.horizon and not self.stationary:
            raise UsageError(f"horizon is {horizon}, but this MDP defines only {self.horizon} steps.")
        mdp = copy.copy(self)
        vars(mdp).pop("optimal_value", None)
        kernels = self._kernels[: 1 if self.stationary else horizon]
        rewards = self.rewards if self.rewards.ndim == 2 else self.rewards[:horizon]
        mdp._assemble(kernels, rewards, horizon, self.initial, self.reward_range, self._outcomes)
        return mdp

    @property
    def transitions(self) -> np.ndarray:
        """P as a new dense array, with a leading H axis unless it is the same at every step.

        What a row lacks of 1 is the probability of terminating.
        """
        kernels = self._kernels[:1] if self._kernels[0] is self._kernels[-1] else self._kernels
        shape = (self.n_states, self.n_actions, self.n_states)
        check_size("transitions", len(kernels), *shape, limit=checks.MAX_TRANSITIONS)
        rows = np.array([kernel.row(row)[:-1] for kernel in kernels for row in range(shape[0] * shape[1])])
        return rows.reshape(shape if len(kernels) == 1 else (-1, *shape))

    def solve(self) -> Solution:
        """Return Q*, V* and an optimal policy, by value iteration."""
        q_values, values = backward_induction(self._kernels, self.rewards)
        return Solution(q_values, values, q_values.argmax(axis=-1))

    @cached_property
    def optimal_value(self) -> float:
        """E[V*_0(s_0)], over the initial distribution."""
        return float(self.initial @ self.solve().values[0])

    def evaluate(self, policy: ArrayLike) -> np.ndarray:
        """Return V^π as [H + 1, S].

        :param policy: integer actions as [S] or [H, S], or float probabilities as [S, A] or [H, S, A]
        """
        policy = np.asarray(policy)
        if policy.dtype.kind not in "iu":
            return self._evaluate_probabilities(checks.as_finite_array("policy", policy))
        checks.check_shape("A policy of integer actions", policy, "S", (self.n_states,), self.horizon)
        outside = (policy < 0) | (policy >= self.n_actions)
        checks.refuse_entries("policy", policy, outside, f"actions run from 0 to {self.n_actions - 1}")
        return self._evaluate_actions(np.broadcast_to(policy.astype(int), (self.horizon, self.n_states)))

    def regret(self, policy: ArrayLike) -> float:
        """Return E[V*_0(s_0) − V^π_0(s_0)]."""
        return self._shortfall(self.evaluate(policy))

    def make_env(self) -> "MDPEnv":
        """Return a Gymnasium environment that plays this MDP and exposes it as its model."""
        return MDPEnv(self)

    def sample(self, step: int, state: int, action: int, rng: np.random.Generator) -> tuple[int, float, bool]:
        """Draw the next state, the reward and whether the episode terminates."""
        row = state * self.n_actions + action
        if self._outcomes is not None:
            return self._outcomes.sample(row, rng)
        return self._kernels[step].sample(row, rng), self._step_rewards.item(step, state, action), False

    def _shortfall(self, values: np.ndarray) -> float:
        return max(self.optimal_value - float(self.initial.dot(values[0])), 0.0)  # Rounding can go below 0.

    def _evaluate_actions(self, actions: np.ndarray) -> np.ndarray:
        pairs = self.n_states * self.n_actions
        rows = np.arange(0, pairs, self.n_actions) + actions
        values = np.zeros((self.horizon + 1, self.n_states + 1))
        offsets = 0 if self.rewards.ndim == 2 else np.arange(self.horizon)[:, None] * pairs
        values[:-1, :-1] = self.rewards.take(rows + offsets)
        for step in reversed(range(self.horizon - 1)):
            current = values[step, :-1]
            current += self._kernels[step].expect_rows(values[step + 1], rows[step])
        return values[:, :-1]

    def _evaluate_probabilities(self, policy: np.ndarray) -> np.ndarray:
        shape = (self.n_states, self.n_actions)
        checks.check_shape("A policy of float probabilities", policy, "S, A", shape, self.horizon)
        checks.check_distributions("policy", policy)
        policy = np.broadcast_to(policy, (self.horizon, *shape))
        values = np.zeros((self.horizon + 1, self.n_states + 1))
        for step in reversed(range(self.horizon)):
            q_values = self._step_rewards[step] + self._kernels[step].expect(values[step + 1]).reshape(shape)
            values[step, :-1] = (policy[step] * q_values).sum(axis=1)
        return values[:, :-1]


class RegretMeter:
    """A quicker ``FiniteMDP.regret`` for a learner's [H, S] policies, which need no checks and often repeat."""

    def __init__(self, mdp: FiniteMDP) -> None:
        self.mdp = mdp
        self._policy, self._regret = b"", 0.0

    def __call__(self, actions: np.ndarray) -> float:
        if (policy := actions.tobytes()) != self._policy:
            self._policy, self._regret = policy, self.mdp._shortfall(self.mdp._evaluate_actions(actions))
        return self._regret


class MDPEnv(gym.Env[int, int]):
    """Plays a :class:`FiniteMDP`. Observations are state indices, and episodes are truncated at the horizon."""

    def __init__(self, mdp: FiniteMDP) -> None:
        self.mdp = mdp
        self.horizon = mdp.horizon
        self.observation_space: gym.Space = gym.spaces.Discrete(mdp.n_states)
        self.action_space: gym.Space = gym.spaces.Discrete(mdp.n_actions)
        self._cumulative_initial = running_sum(mdp.initial)
        self._state = 0
        self._step = 0
        self._over = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._step, self._over = draw(self._cumulative_initial, self.np_random), 0, False
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._over:
            raise gym.error.ResetNeeded("No episode is running: call reset() first.")
        if not 0 <= action < self.mdp.n_actions:
            raise UsageError(f"Actions run from 0 to {self.mdp.n_actions - 1}, not {action!r}.")
        self._state, reward, terminated = self.mdp.sample(self._step, self._state, int(action), self.np_random)
        self._step += 1
        truncated = self._step == self.horizon and not terminated
        self._over = terminated or truncated
        return self._state, reward, terminated, truncated, {}


def why_no_model(env: gym.Env) -> str | None:
    """Return the reason that ``FiniteMDP.from_env`` cannot read this environment, if there is one."""
    task = env.unwrapped
    name = type(task).__name__
    is_toy_text = isinstance(getattr(task, "P", None), Mapping) and hasattr(task, "initial_state_distrib")
    if not (isinstance(task, MDPEnv) or is_toy_text):
        return f"{name} exposes no model: it needs P and initial_state_distrib, as Gymnasium's toy-text tasks have."
    if not isinstance(task.observation_space, gym.spaces.Discrete):
        return f"The model of {name} needs Discrete observations, not {task.observation_space}."
    if getattr(task, "fickle_passenger", False):
        return "Taxi's model leaves out fickle_passenger."
    if wrapper := _changing_wrapper(env):
        return f"The {wrapper} wrapper changes the task, so the model of {name} does not describe it."
    return None


def truncation_step(env: gym.Env) -> int | None:
    """Return the step at which the environment is known to cut an episode short."""
    task = env.unwrapped
    limits = [time_limit(env), task.horizon if isinstance(task, MDPEnv) else None]
    return min(filter(None, limits), default=None)


def default_horizon(env: gym.Env) -> int:
    """Return the length of the environment's episodes: its time limit, or else its ``horizon``."""
    horizon = truncation_step(env) or getattr(env.unwrapped, "horizon", None)
    if horizon is None:
        raise UsageError(f"{type(env.unwrapped).__name__} has no time limit, so it needs a horizon.")
    return horizon


def _initial_distribution(initial: Any, n_states: int) -> np.ndarray:
    if isinstance(initial, Real):
        initial = np.arange(n_states) == check_integer("The initial state", initial, 0, n_states - 1)
    distribution = checks.as_finite_array("initial", initial)
    if distribution.shape != (n_states,):
        raise UsageError(f"initial must have shape [S] = {(n_states,)}, not {distribution.shape}.")
    checks.check_distributions("initial", distribution)
    return checks.as_finite_array("initial", distribution / distribution.sum())


def _default_range(step_rewards: np.ndarray, terminates: bool) -> tuple[float, float]:
    low, high = float(step_rewards.min()), float(step_rewards.max())
    if low >= -checks.TOLERANCE and high <= 1 + checks.TOLERANCE:
        return 0.0, 1.0
    return (min(low, 0.0), max(high, 0.0)) if terminates or low == high else (low, high)


class LinearMDP(FiniteMDP):
    """P_h(s' | s, a) = μ_h(s')·φ(s, a) and r_h(s, a) = θ_h·φ(s, a).

    Planning and evaluation go through the d features: the S×A×S model is never formed.

    :param features: φ as [S, A, d]
    :param measures: μ as [S, d] or [H, S, d]
    :param reward_weights: θ as [d] or [H, d]
    """

    def __init__(
        self,
        features: ArrayLike,
        measures: ArrayLike,
        reward_weights: ArrayLike,
        horizon: int,
        initial: ArrayLike = 0,
        *,
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        horizon = checks.check_horizon(horizon)
        self.features = checks.as_finite_array("features", features)
        if self.features.ndim != 3:
            raise UsageError(f"features must have shape [S, A, d], not {self.features.shape}.")
        n_states, n_actions, dimension = self.features.shape
        check_size("horizon × states × actions", horizon, n_states, n_actions)
        self.measures = checks.as_finite_array("measures", measures)
        checks.check_shape("measures", self.measures, "S, d", (n_states, dimension), horizon)
        self.reward_weights = checks.as_finite_array("reward_weights", reward_weights)
        checks.check_shape("reward_weights", self.reward_weights, "d", (dimension,), horizon)

        checks.check_totals("measures·features", self._combine(self.measures.sum(axis=-2)))
        rows = self.features.reshape(-1, dimension)
        kernels: list[Kernel] = []
        for step_measures in self.measures.reshape(-1, n_states, dimension):
            _check_not_negative(self.features, step_measures)
            kernels.append(LowRankKernel(rows, step_measures))
        rewards = checks.as_finite_array("rewards", self._combine(self.reward_weights))
        self._assemble(kernels, rewards, horizon, initial, reward_range)

    def weights(self, policy: ArrayLike | None = None) -> np.ndarray:
        """Return w_h = θ_h + μ_hᵀ·V_(h+1) as [H, d], so that Q_h = φ·w_h, for a policy or else the optimal one."""
        values = self.solve().values if policy is None else self.evaluate(policy)
        n_states, _, dimension = self.features.shape
        measures = self.measures.reshape(-1, n_states, dimension)[: self.horizon]
        return self.reward_weights.reshape(-1, dimension)[: self.horizon] + (values[1:, None] @ measures)[:, 0]

    def _combine(self, weights: np.ndarray) -> np.ndarray:
        return np.einsum("sad,...d->...sa", self.features, weights)


def _check_not_negative(features: np.ndarray, measures: np.ndarray) -> None:
    if features.min() >= 0 and measures.min() >= 0:
        return
    for state, state_features in enumerate(features):  # One state at a time keeps memory small.
        if (lowest := (state_features @ measures.T).min()) < -checks.TOLERANCE:
            raise UsageError(f"measures·features gives the negative probability {lowest:.9g} from state {state}.")


class Outcomes:
    """Gymnasium's toy-text table ``P[state][action]`` as arrays, with one entry for each outcome that can happen."""

    def __init__(self, table: Any, n_states: int, n_actions: int) -> None:
        entries = checks.as_finite_array("outcomes", _outcome_rows(table, n_states, n_actions))
        rows = entries[:, 0].astype(int)
        for wrong, fault in [
            (entries[:, 1] < 0, "a negative probability"),
            (~np.isin(entries[:, 2], np.arange(n_states)), f"a next state outside 0 to {n_states - 1}"),
        ]:
            if wrong.any():
                raise UsageError(f"outcomes{list(divmod(int(rows[wrong][0]), n_actions))} has {fault}.")
        totals = np.bincount(rows, entries[:, 1], minlength=n_states * n_actions)
        checks.check_totals("outcomes", totals.reshape(n_states, n_actions))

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


def _outcome_rows(table: Any, n_states: int, n_actions: int) -> list[tuple]:
    entries = []
    for state, action in np.ndindex(n_states, n_actions):
        try:
            row = state * n_actions + action
            entries += [(row, chance, to, reward, ends) for chance, to, reward, ends in table[state][action]]
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"outcomes[{state}][{action}] must be a list of {OUTCOME}.") from error
    return entries


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    """Yield each wrapper from the outside in, and last the environment itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def time_limit(env: gym.Env) -> int | None:
    """Return the step at which a ``TimeLimit`` truncates an episode."""
    return min((layer._max_episode_steps for layer in _layers(env) if isinstance(layer, TimeLimit)), default=None)


def _changing_wrapper(env: gym.Env) -> str | None:
    """Return the name of a wrapper under which the model no longer holds."""
    return next((type(layer).__name__ for layer in _layers(env) if isinstance(layer, CHANGING)), None)


def _warn_of_unknown_wrappers(env: gym.Env) -> None:
    """Say so when a wrapper has its own ``step``, which may or may not leave the task as it is."""
    for layer in _layers(env):
        name = type(layer).__name__
        if isinstance(layer, gym.Wrapper) and type(layer).step is not gym.Wrapper.step and name not in WATCHING:
            warnings.warn(
                f"Using the model beneath the {name} wrapper. If {name} changes rewards or transitions, that "
                "model's regret is not your task's. Give the agent mdp= to name the right model.",
                stacklevel=2,
            )
