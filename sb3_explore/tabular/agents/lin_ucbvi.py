"""Linear UCBVI: ridge regression in place of counts, and an elliptical bonus."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_integer, check_number, check_size
from sb3_explore.tabular.agents.base import EpisodicAgent
from sb3_explore.tabular.agents.next_states import ListedStates, SeenStates, States
from sb3_explore.tabular.agents.plans import Episode, Plan, TablePlan
from sb3_explore.tabular.agents.spaces import StateIndex, is_finite
from sb3_explore.tabular.problems import checks
from sb3_explore.tabular.problems.planning import best_values, greedy_policy

# A feature function is called on every state in advance, if there are at most this many or regret needs them all.
MAX_STATES_TO_LIST = 10_000

PerObservation = ArrayLike | Callable[[Any], ArrayLike]


class LinUCBVI(EpisodicAgent):
    """Before each episode, solve Q_h = φ·w_h + β·√(φᵀΛ_h⁻¹φ), clipped to [0, H]; then act greedily.

    Here Λ_h = λI + Σφφᵀ over the step's past samples, and w_h = θ̂_h + μ̂_hᵀ·V_(h+1) by ridge regression.

    :param features: φ as [S, A, d], or a function from an observation to [A, d]. Keep their norms near 1 or below.
    :param bonus_scale: c in β = c·d·H. The default makes β = √H.
    :param rewards: known mean rewards: [S, A], [H, S, A] or a function from an observation to [A]
    :param regularization: λ
    :param dimension: d. By default a feature function is asked, with a sample of the observation space.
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
        regularization: float = 1.0,
        dimension: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, horizon, **kwargs)
        self.features: Any = features if callable(features) else checks.as_finite_array("features", features)
        self.rewards: Any = (
            rewards if rewards is None or callable(rewards) else checks.as_finite_array("rewards", rewards)
        )
        self._states: Any = self._list_states() or self._seen_states(dimension)
        self.dimension: int = self._states.dimension
        if dimension not in (None, self.dimension):
            raise UsageError(f"dimension is {dimension}, but there are {self.dimension} features.")
        check_size("horizon × features × features", self.horizon, self.dimension, self.dimension)
        default_scale = math.sqrt(self.horizon) / (self.dimension * self.horizon)
        self.bonus_scale = check_number("bonus_scale", default_scale if bonus_scale is None else bonus_scale, 0)
        self.regularization = check_number("regularization", regularization, 0, above=True)

        self._outer_sums = np.zeros((self.horizon, self.dimension, self.dimension))  # Σφφᵀ
        self._feature_sums = np.zeros((self.horizon, self.dimension))  # Σφ
        self._reward_sums = np.zeros_like(self._feature_sums)  # Σφ·r
        self._ending_sums = np.zeros_like(self._feature_sums)  # Σφ over the samples that terminated

    @property
    def beta(self) -> float:
        """β, the weight of the bonus."""
        return self.bonus_scale * self.dimension * self.horizon

    @property
    def optimistic_values(self) -> np.ndarray:
        """Ṽ of the latest plan as [H + 1, S], in the environment's units. It needs a finite space."""
        return self._planned_values()

    def q_values(self, observation: Any, step: int = 0) -> np.ndarray:
        """Return the latest plan's optimistic Q_h(s, ·) as [A], in the environment's units."""
        step = check_integer("step", step, 0, self.horizon - 1)
        q_values = self._regress()[0](step, self._states.describe(step, self._encode(observation)))
        return self._from_unit(q_values, self.horizon - step)

    def _regress(self) -> tuple[Callable[[int, States], np.ndarray], list[np.ndarray]]:
        """Return Q as a function of the step and some states, and its values on each step's arrivals."""
        inverses = np.linalg.inv(self.regularization * np.eye(self.dimension) + self._outer_sums)
        weights = np.zeros((self.horizon, self.dimension))

        def q_function(step: int, states: States) -> np.ndarray:
            features = states.features.reshape(-1, self.dimension)
            widths = np.sqrt(np.abs(np.einsum("nd,nd->n", features @ inverses[step], features)))
            q_values = (features @ weights[step] + self.beta * widths).reshape(states.features.shape[:-1])
            if states.rewards is not None:
                q_values += self._to_unit(states.rewards)
            return q_values.clip(0, self.horizon, out=q_values)

        # targets[h] = Σφ·(r + V_(h+1)(s')), built up from its three parts: termination, reward and next states.
        targets = self._ending_sums * self._to_unit(0.0) * np.arange(self.horizon - 1, -1, -1)[:, None]
        if self.rewards is None:
            low, width = self._unit_range()
            targets += (self._reward_sums - low * self._feature_sums) / width
        q_tables = []
        for step in reversed(range(self.horizon)):
            weights[step] = inverses[step] @ targets[step]
            states, sums = self._states.arrivals(step)
            q_tables.append(q_function(step, states))
            if step > 0:
                targets[step - 1] += best_values(q_tables[-1]) @ sums
        return q_function, q_tables[::-1]

    def _make_plan(self, rng: np.random.Generator, explore: bool) -> Plan:
        q_function, q_tables = self._regress()
        if isinstance(self._states, SeenStates):
            return _FunctionPlan(q_function, rng.random((self.horizon, self.n_actions)))
        q_values = np.array(q_tables)
        return TablePlan(greedy_policy(q_values, rng), np.pad(best_values(q_values), [(0, 1), (0, 0)]))

    def _update(self, episode: Episode) -> None:
        states, actions, rewards = episode
        steps = len(actions)
        features = np.array([self._states.describe(h, states[h]).features[actions[h]] for h in range(steps)])
        self._outer_sums[:steps] += features[:, :, None] * features[:, None, :]
        self._feature_sums[:steps] += features
        self._reward_sums[:steps] += features * np.array(rewards)[:, None]
        for step in range(min(steps, self.horizon - 1)):  # V_H = 0, wherever the last step leads
            if states[step + 1] is None:
                self._ending_sums[step] += features[step]
            else:
                self._states.add(step + 1, states[step + 1], features[step])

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
        return ListedStates(index, table, self._known_rewards(rewards, index.n_states), self.horizon)

    def _seen_states(self, dimension: int | None) -> SeenStates:
        if dimension is None:
            space = copy.deepcopy(self.observation_space)  # sampling from the original would move its generator
            dimension = self._read_state(space.sample()).features.shape[1]
        shape = (self.n_actions, check_integer("dimension", dimension))
        return SeenStates(self._read_state, shape, self.rewards is not None, self.horizon)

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
        names = ("features", "rewards", "bonus_scale", "regularization", "dimension")
        return {name: getattr(self, name) for name in names}

    def _sums(self) -> dict[str, np.ndarray]:
        return {f"{name}_sums": getattr(self, f"_{name}_sums") for name in ("outer", "feature", "reward", "ending")}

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

    q_function: Callable[[int, States], np.ndarray]
    tie_breakers: np.ndarray  # [H, A]

    def act(self, step: int, state: States) -> int:
        q_values = self.q_function(step, state)
        return int(np.where(q_values == q_values.max(), self.tie_breakers[step], -1.0).argmax())
