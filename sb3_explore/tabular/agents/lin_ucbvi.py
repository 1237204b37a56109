"""Linear UCBVI: ridge regression in place of counts, and an elliptical bonus.

All that the regression needs to estimate μ_h is one sum of φ for each next state, Σ e(s')·φᵀ. :class:`ListedStates`
and :class:`SeenStates` keep those, in one table for each step or in one for them all.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, check_size
from sb3_explore.tabular.agents.episodic import Episode, EpisodicAgent, Plan, TablePlan
from sb3_explore.tabular.agents.state_index import StateIndex, is_finite
from sb3_explore.tabular.agents.ucbvi import AdaptiveBonus
from sb3_explore.tabular.problems import checks
from sb3_explore.tabular.problems.planning import best_values, greedy_policy

# A feature function is called on every state in advance, if there are at most this many or regret needs them all.
MAX_STATES_TO_LIST = 10_000
# Ridge regression pulls a rarely seen direction's value toward 0, which works against optimism. This λ barely does.
ADAPTIVE_REGULARIZATION = 1e-4

PerObservation = ArrayLike | Callable[[Any], ArrayLike]
QFunction = Callable[[int, "States"], np.ndarray]


class States(NamedTuple):
    """What planning needs of a state, or of N states along a leading axis."""

    features: np.ndarray  # φ, [A, d]
    rewards: np.ndarray | None  # [A], if they are known


class ListedStates:
    """A finite space. Every state has its row from the start, so every episode costs the same."""

    def __init__(
        self, index: StateIndex, features: np.ndarray, rewards: np.ndarray | None, horizon: int, n_tables: int
    ) -> None:
        self.encode = index
        self.features = features
        self.dimension = features.shape[-1]
        check_size("horizon × states × actions", horizon, *features.shape[:2])
        check_size("horizon × states × features", horizon, len(features), self.dimension)
        self._rewards = None if rewards is None else np.broadcast_to(rewards, (horizon, *features.shape[:2]))
        self._sums = np.zeros((n_tables, len(features), self.dimension))

    def describe(self, step: int, state: Any) -> States:
        """Return the features and known rewards of a state, or of a slice of them."""
        return States(self.features[state], None if self._rewards is None else self._rewards[step, state])

    def arrivals(self, step: int) -> tuple[States, np.ndarray]:
        """Return the states that may be met at this step, and the sum of φ that led to each, [N, d]."""
        return self.describe(step, slice(None)), self._sums[step % len(self._sums)]

    def add(self, step: int, state: int, feature: np.ndarray) -> None:
        """Note that the pair with this φ led to ``state`` at ``step``."""
        self._sums[step % len(self._sums), state] += feature

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"arrival_sums": self._sums}

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        self._sums[:] = arrays["arrival_sums"]


class SeenStates:
    """Any space. A state gets its row when it is first met, and states with the same features share one."""

    def __init__(self, read: Callable[[Any], States], shape: tuple[int, int], has_rewards: bool, n_tables: int) -> None:
        self._read, self._shape, self._has_rewards = read, shape, has_rewards
        n_actions, self.dimension = shape
        # A row is φ (A·d), the known rewards (A, if any) and the sum (d). Tables double in length as they fill.
        width = n_actions * (self.dimension + has_rewards) + self.dimension
        check_size("horizon × actions × features", n_tables, *shape)
        self._tables = [np.zeros((1, width)) for _ in range(n_tables)]
        self._slots: list[dict[bytes, int]] = [{} for _ in range(n_tables)]

    def encode(self, observation: Any) -> States:
        """Return the observation's features and known rewards, which stand for it from here on."""
        state = self._read(observation)
        if state.features.shape != self._shape:
            raise UsageError(f"features must return shape [A, d] = {self._shape}, not {state.features.shape}.")
        return state

    def describe(self, step: int, state: States) -> States:
        """Return the features and known rewards of a state."""
        return state

    def arrivals(self, step: int) -> tuple[States, np.ndarray]:
        """Return the states met at this step, and the sum of φ that led to each, [N, d]."""
        step %= len(self._tables)
        table = self._tables[step][: len(self._slots[step])]
        features, rewards, sums = np.split(table, [self._shape[0] * self.dimension, -self.dimension], axis=1)
        return States(features.reshape(-1, *self._shape), rewards if self._has_rewards else None), sums

    def add(self, step: int, state: States, feature: np.ndarray) -> None:
        """Note that the pair with this φ led to ``state`` at ``step``."""
        self._add(step % len(self._tables), _flat_state(state), feature)

    def _add(self, step: int, flat_state: np.ndarray, feature: np.ndarray) -> None:
        slot = self._slots[step].setdefault(flat_state.tobytes(), len(self._slots[step]))
        if slot == len(self._tables[step]):
            self._tables[step] = np.vstack([self._tables[step], np.zeros_like(self._tables[step])])
        self._tables[step][slot, : -self.dimension] = flat_state
        self._tables[step][slot, -self.dimension :] += feature

    def state_dict(self) -> dict[str, np.ndarray]:
        return {f"arrivals_{step}": self._tables[step][: len(slots)] for step, slots in enumerate(self._slots)}

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        for step in range(len(self._tables)):
            for row in arrays[f"arrivals_{step}"]:
                self._add(step, row[: -self.dimension], row[-self.dimension :])


def _flat_state(state: States) -> np.ndarray:
    return np.concatenate([part.ravel() for part in state if part is not None])


class _Fit(NamedTuple):
    """The regressions of one step."""

    inverse: np.ndarray  # Λ_h⁻¹
    q_weights: np.ndarray  # w_h, [d]
    moment_weights: np.ndarray  # the weights of r, r² and V_(h+1)², [3, d]
    next_values: np.ndarray  # V_(h+1) of every state that could come next


class LinUCBVI(EpisodicAgent):
    """Before each episode, solve Q_h = φ·w_h + b; then act greedily.

    Here Λ_h = λI + Σφφᵀ over the past samples, and w_h = θ̂_h + μ̂_hᵀ·V_(h+1) by ridge regression.

    :param features: φ as [S, A, d], or a function from an observation to [A, d]. Keep their norms near 1.
    :param bonus_scale: c in the fixed bonus β·√(φᵀΛ_h⁻¹φ), where β = c·d·H. By default b is the adaptive bonus,
        with φᵀΛ_h⁻¹φ in place of 1/n.
    :param rewards: known mean rewards: [S, A], [H, S, A] or a function from an observation to [A]
    :param regularization: λ. By default 0.0001 times the largest ‖φ‖², or 1 with the fixed bonus.
    :param per_step: fit each step to its own samples. By default they are pooled only if the exposed model is the same
        at every step.
    :param dimension: d; by default a feature function is asked, with a sample of the observation space.
    :param kwargs: those of :class:`EpisodicAgent`
    """

    def __init__(
        self,
        env: gym.Env | str,
        features: PerObservation,
        horizon: int | None = None,
        *,
        bonus_scale: float | None = None,
        rewards: PerObservation | None = None,
        regularization: float | None = None,
        per_step: bool | None = None,
        dimension: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, horizon, **kwargs)
        self.features: Any = features if callable(features) else checks.as_finite_array("features", features)
        self.rewards: Any = (
            rewards if rewards is None or callable(rewards) else checks.as_finite_array("rewards", rewards)
        )
        if per_step is None:
            per_step = self.mdp is None or not self.mdp.stationary
        self.per_step = check_bool("per_step", per_step)
        self._n_tables = self.horizon if self.per_step else 1
        dimension = None if dimension is None else check_integer("dimension", dimension)
        self._states: Any = self._list_states() or self._seen_states(dimension)
        self.dimension: int = self._states.dimension
        if dimension not in (None, self.dimension):
            raise UsageError(f"dimension is {dimension}, but there are {self.dimension} features.")
        check_size("horizon × features × features", self.horizon, self.dimension, self.dimension)
        self.bonus_scale = None if bonus_scale is None else check_number("bonus_scale", bonus_scale, 0)
        # λ only has meaning beside ‖φ‖². A function's norms are not known in advance, and are taken to be near 1.
        self._square_norm = 1.0
        if isinstance(self._states, ListedStates):
            self._square_norm = float(np.square(self._states.features).sum(axis=-1).max()) or 1.0
        if regularization is None:
            regularization = ADAPTIVE_REGULARIZATION * self._square_norm if bonus_scale is None else 1.0
        self.regularization = check_number("regularization", regularization, 0, above=True)

        self._outer_sums = np.zeros((self._n_tables, self.dimension, self.dimension))  # Σφφᵀ
        self._feature_sums = np.zeros((self._n_tables, self.dimension))  # Σφ
        self._reward_sums = np.zeros_like(self._feature_sums)  # Σφ·r
        self._reward_square_sums = np.zeros_like(self._feature_sums)  # Σφ·r²
        self._ending_sums = np.zeros_like(self._feature_sums)  # Σφ over the samples that terminated

    @property
    def beta(self) -> float | None:
        """β, the weight of the fixed bonus. None with the adaptive bonus."""
        return None if self.bonus_scale is None else self.bonus_scale * self.dimension * self.horizon

    @property
    def optimistic_values(self) -> np.ndarray:
        """Ṽ of the latest plan as [H + 1, S], in the environment's units. It needs a finite space."""
        return self._planned_values()

    def q_values(self, observation: Any, step: int = 0) -> np.ndarray:
        """Return the latest plan's optimistic Q_h(s, ·) as [A], in the environment's units."""
        step = check_integer("step", step, 0, self.horizon - 1)
        q_values = self._regress(self.num_episodes)[0](step, self._states.describe(step, self._encode(observation)))
        return self._from_unit(q_values, self.horizon - step)

    def _regress(self, episodes: int) -> tuple[QFunction, list[np.ndarray]]:
        """Return Q as a function of the step and some states, and its values on each step's arrivals.

        :param episodes: the adaptive bonus grows with these, so 0 leaves out its retries
        """
        inverses = np.linalg.inv(self.regularization * np.eye(self.dimension) + self._outer_sums)
        # The effective dimension tr(Λ⁻¹·Σφφᵀ) is the number of pairs tried, if the features are one-hot.
        episodes_per_pair = episodes / max(float(np.vdot(inverses, self._outer_sums)), 1.0)
        fits: dict[int, _Fit] = {}

        def q_function(step: int, states: States) -> np.ndarray:
            return self._optimistic_q(fits[step], self.horizon - step, episodes_per_pair, states)

        reward_targets = self._reward_targets()
        q_tables: list[np.ndarray] = []
        next_values, sums = np.zeros(0), np.zeros((0, self.dimension))  # V_H = 0 adds nothing to the last targets.
        for step in reversed(range(self.horizon)):
            table = step % self._n_tables
            fits[step] = self._fit(step, inverses[table], reward_targets[:, table], next_values, sums)
            states, sums = self._states.arrivals(step)
            q_tables.append(q_function(step, states))
            next_values = best_values(q_tables[-1])
        return q_function, q_tables[::-1]

    def _reward_targets(self) -> np.ndarray:
        """Return Σφ·r and Σφ·r² as [2, tables, d], for rewards mapped to [0, 1]. Known rewards are not regressed."""
        if self.rewards is not None:
            return np.zeros((2, *self._reward_sums.shape))
        low, width = self._unit_range()
        squares = self._unit_square_sums(self._feature_sums, self._reward_sums, self._reward_square_sums)
        return np.array([(self._reward_sums - low * self._feature_sums) / width, squares])

    def _fit(
        self, step: int, inverse: np.ndarray, reward_targets: np.ndarray, next_values: np.ndarray, sums: np.ndarray
    ) -> _Fit:
        """Regress one step, given V_(h+1) of the next states and the sum of φ that led to each."""
        endings = self._ending_sums[step % self._n_tables]
        value_after_end = self._to_unit(0.0) * (self.horizon - step - 1)
        q_target = endings * value_after_end + reward_targets[0] + next_values @ sums
        square_target = endings * value_after_end**2 + np.square(next_values) @ sums
        reachable = np.append(next_values, value_after_end) if self._ends_early else next_values
        return _Fit(inverse, inverse @ q_target, np.vstack([reward_targets, square_target]) @ inverse, reachable)

    def _optimistic_q(self, fit: _Fit, steps_left: int, episodes_per_pair: float, states: States) -> np.ndarray:
        features = states.features.reshape(-1, self.dimension)
        inverse_visits = np.abs(np.einsum("nd,nd->n", features @ fit.inverse, features))
        q_values = features @ fit.q_weights
        if self.beta is None:
            reward, reward_square, next_square = fit.moment_weights @ features.T
            next_mean = q_values - reward
            moments = (reward, reward_square) if self.rewards is None else None
            bonus = AdaptiveBonus(inverse_visits, episodes_per_pair, moments)
            q_values += bonus(steps_left, fit.next_values, next_mean, np.maximum(next_square - np.square(next_mean), 0))
            # This gives back what the ridge takes, which is at most λ·(H − h)/(n + λ) for one-hot features.
            q_values += self.regularization / self._square_norm * steps_left * inverse_visits
        else:
            q_values += self.beta * np.sqrt(inverse_visits)
        q_values = q_values.reshape(states.features.shape[:-1])
        if states.rewards is not None:
            q_values += self._to_unit(states.rewards)
        return q_values.clip(0, steps_left if self.beta is None else self.horizon, out=q_values)

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> Plan:
        q_function, q_tables = self._regress(self.num_episodes if explore else 0)
        if isinstance(self._states, SeenStates):
            return _FunctionPlan(q_function, rng.random((self.horizon, self.n_actions)))
        q_values = np.array(q_tables)
        return TablePlan(greedy_policy(q_values, rng), np.pad(best_values(q_values), [(0, 1), (0, 0)]))

    def _update(self, episode: Episode) -> None:
        states, actions, rewards = episode
        features = [self._states.describe(step, states[step]).features[action] for step, action in enumerate(actions)]
        for step, (feature, reward) in enumerate(zip(features, rewards, strict=True)):
            table = step % self._n_tables
            self._outer_sums[table] += feature[:, None] * feature
            self._feature_sums[table] += feature
            self._reward_sums[table] += feature * reward
            self._reward_square_sums[table] += feature * reward**2
            if self.per_step and step == self.horizon - 1:
                break  # V_H = 0, so it does not matter where the last step leads.
            if states[step + 1] is None:
                self._ending_sums[table] += feature
            else:
                self._states.add(step + 1, states[step + 1], feature)

    def _encode(self, observation: Any) -> Any:
        return self._states.encode(observation)

    def _list_states(self) -> ListedStates | None:
        """Return the features of every state, unless there are too many states to list."""
        is_table = not callable(self.features) or isinstance(self.rewards, np.ndarray)
        if not is_finite(self.observation_space):
            if is_table:
                raise UsageError(f"For {self.observation_space}, features and rewards must be functions, not arrays.")
            return None
        index = StateIndex(self.observation_space)
        if not (is_table or self.mdp or index.n_states <= MAX_STATES_TO_LIST):
            return None
        check_size("horizon × states × actions", self.horizon, index.n_states, self.n_actions)
        features, rewards = (
            [given(index.observation(state)) for state in range(index.n_states)] if callable(given) else given
            for given in (self.features, self.rewards)
        )
        table = checks.as_finite_array("features", features)
        if table.shape[:-1] != (index.n_states, self.n_actions):
            raise UsageError(
                f"features must have shape [S, A, d] = ({index.n_states}, {self.n_actions}, d), not {table.shape}."
            )
        return ListedStates(index, table, self._known_rewards(rewards, index.n_states), self.horizon, self._n_tables)

    def _seen_states(self, dimension: int | None) -> SeenStates:
        if dimension is None:
            space = copy.deepcopy(self.observation_space)  # Sampling from the original would move its generator.
            dimension = self._read_state(space.sample()).features.shape[1]
        return SeenStates(self._read_state, (self.n_actions, dimension), self.rewards is not None, self._n_tables)

    def _read_state(self, observation: Any) -> States:
        features = checks.as_finite_array("features", self.features(observation))
        if features.shape[:-1] != (self.n_actions,):
            raise UsageError(f"features must return shape [A, d] = ({self.n_actions}, d), not {features.shape}.")
        if self.rewards is None:
            return States(features, None)
        rewards = checks.as_finite_array("rewards", self.rewards(observation))
        if rewards.shape != (self.n_actions,):
            raise UsageError(f"rewards must return shape [A] = ({self.n_actions},), not {rewards.shape}.")
        checks.check_rewards(rewards, self.reward_range)
        return States(features, rewards)

    def _settings(self) -> dict[str, Any]:
        names = ("features", "rewards", "bonus_scale", "regularization", "per_step", "dimension")
        return {name: getattr(self, name) for name in names}

    def _sums(self) -> dict[str, np.ndarray]:
        names = ("outer", "feature", "reward", "reward_square", "ending")
        return {f"{name}_sums": getattr(self, f"_{name}_sums") for name in names}

    def _state_dict(self) -> dict[str, np.ndarray]:
        return {**self._sums(), **self._states.state_dict()}

    def _load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        if isinstance(self._states, ListedStates) != ("arrival_sums" in arrays):
            raise UsageError("Load this agent as it was made: with the same kind of features, and env= or mdp=.")
        for name, sums in self._sums().items():
            sums[:] = arrays[name]
        self._states.load_state_dict(arrays)


@dataclass(frozen=True)
class _FunctionPlan:
    """A plan that works Q out for each state as it comes."""

    q_function: QFunction
    tie_breakers: np.ndarray  # [H, A]

    def act(self, step: int, state: States) -> int:
        q_values = self.q_function(step, state)
        return int(np.where(q_values == q_values.max(), self.tie_breakers[step], -1.0).argmax())
