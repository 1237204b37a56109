"""PPO's rollout buffer, with columns for the bonus."""

from functools import cache
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_explore.core import Observations
from sb3_explore.core.transitions import map_arrays, put_step
from sb3_explore.formulas.returns import gae


class BonusColumns(RolloutBuffer):
    """A mixin that goes before any rollout buffer. ``advantages`` holds the sum of the task's and the bonus's.

    The bonus's own arrays are [steps, environments], and None in a rollout without a bonus.
    """

    bonus_rewards: np.ndarray | None = None
    bonus_values: np.ndarray | None = None
    bonus_advantages: np.ndarray | None = None
    bonus_returns: np.ndarray | None = None
    #: A GRU policy's memory before each step, as [steps, environments, units]. None for any other policy.
    states: np.ndarray | None = None
    #: The λ of both critics' targets, if it is not that of the advantages.
    value_gae_lambda: float | None = None
    #: Which rows of the flattened rollout the latest sample holds.
    sampled_rows: np.ndarray
    stock_class: type[RolloutBuffer]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new, (self.stock_class,), vars(self)

    def _is_stock(self, method: str) -> bool:
        own = getattr(self.stock_class, method)
        return method not in vars(self) and own in (getattr(RolloutBuffer, method), getattr(DictRolloutBuffer, method))

    @property
    def has_stock_add(self) -> bool:
        return self._is_stock("add")

    def reset(self) -> None:
        self.bonus_rewards = self.bonus_values = self.bonus_advantages = self.bonus_returns = None
        super().reset()

    def store(self, observations: Observations, actions: np.ndarray, rewards: np.ndarray, starts: np.ndarray) -> None:
        """Do what the stock ``add`` does, without its copies, and leave the values and log-probabilities out."""
        put_step(self.observations, row := self.pos, observations)
        self.actions[row], self.rewards[row], self.episode_starts[row] = (
            actions.reshape(self.n_envs, -1),
            rewards,
            starts,
        )
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def in_order(self, stored: Any) -> Any:
        """Return one of the [steps, environments, ...] arrays, or a dict of them, as one row a step."""
        return map_arrays(lambda array: array.reshape(-1, *array.shape[2:]), stored)

    def episode_ends(self, last_dones: np.ndarray) -> np.ndarray:
        return np.vstack([self.episode_starts[1:], last_dones]) > 0

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """Run GAE on the task's rewards, and add the bonus's advantages. A callback may call it again."""
        ends = self.episode_ends(dones)
        # The rewards hold the bootstrap at a time limit, so nothing follows any episode's end.
        following = np.vstack([self.values[1:], last_values.numpy(force=True).ravel()]) * ~ends
        advantages, returns = self._estimate(self.rewards, self.values, following, ends, self.gamma)
        if self._is_stock("compute_returns_and_advantage"):
            self.advantages[:], self.returns = advantages, returns
        else:
            super().compute_returns_and_advantage(last_values, dones)
            self.returns = self.returns if self.value_gae_lambda is None else returns
        if self.bonus_advantages is not None:
            self.advantages += self.bonus_advantages

    def compute_bonus_returns(
        self, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float
    ) -> np.ndarray:
        """Run GAE on the intrinsic rewards, and return their advantages for :meth:`add_bonus_advantages`."""
        self.bonus_rewards, self.bonus_values = rewards, values
        advantages, self.bonus_returns = self._estimate(rewards, values, next_values, ends, gamma)
        return advantages

    def add_bonus_advantages(self, advantages: np.ndarray) -> None:
        self.bonus_advantages = advantages
        self.advantages += advantages

    def _estimate(
        self, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray]:
        advantages = gains = gae(rewards, values, next_values, ends, gamma, self.gae_lambda)
        if self.value_gae_lambda is not None:
            gains = gae(rewards, values, next_values, ends, gamma, self.value_gae_lambda)
        return advantages, (values + gains).astype(np.float32)

    def sampled_states(self) -> np.ndarray | None:
        if self.states is None:
            return None
        envs, steps = np.divmod(self.sampled_rows, self.buffer_size)
        return self.states[steps, envs]

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        self.sampled_rows = batch_inds
        return super()._get_samples(batch_inds, *args, **kwargs)


@cache
def with_bonus_columns(buffer_class: type[RolloutBuffer]) -> type[BonusColumns]:
    """Return this class with :class:`BonusColumns` mixed in. A model's zip names only the class that it was given."""
    return type(buffer_class.__name__, (BonusColumns, buffer_class), {"stock_class": buffer_class})


def _new(buffer_class: type[RolloutBuffer]) -> BonusColumns:
    return object.__new__(with_bonus_columns(buffer_class))
