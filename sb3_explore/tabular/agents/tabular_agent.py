"""Agents over numbered states, and those among them that plan on the empirical model."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_bool, check_size
from sb3_explore.tabular.agents.base import EpisodicAgent, as_env
from sb3_explore.tabular.agents.counts import EmpiricalModel
from sb3_explore.tabular.agents.plans import Episode
from sb3_explore.tabular.agents.spaces import StateIndex, is_finite
from sb3_explore.tabular.problems.kernels import Kernel
from sb3_explore.tabular.problems.planning import backward_induction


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
