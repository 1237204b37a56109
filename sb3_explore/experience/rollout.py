"""An on-policy learner's rollout: PPO's buffer with the bonus's columns, and steps that read from such a buffer."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_explore.core import Observations, Transitions
from sb3_explore.core.transitions import map_arrays, put, put_step, rows_differ, take
from sb3_explore.experience.columns import drop_columns, read_columns
from sb3_explore.formulas.returns import gae


class DualRolloutBuffer(RolloutBuffer):
    """A mixin that goes before any rollout buffer. ``advantages`` holds the sum of the task's and the bonus's."""

    # Named columns, which are None in a rollout that lacks them.
    bonus_rewards: np.ndarray | None = None
    bonus_values: np.ndarray | None = None
    bonus_advantages: np.ndarray | None = None
    bonus_returns: np.ndarray | None = None
    #: A GRU policy's memory before each step.
    states: np.ndarray | None = None
    #: What the task's ``action_masks()`` gave before each step.
    masks: np.ndarray | None = None
    #: If two policies played: where the explorer acted, the task's own rewards, and γ or 0 at a terminal step.
    exploring: np.ndarray | None = None
    task_rewards: np.ndarray | None = None
    discounts: np.ndarray | None = None

    #: The λ of both critics' targets, if it is not that of the advantages.
    value_gae_lambda: float | None = None
    stock_class: type[RolloutBuffer]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_buffer, (self.stock_class,), vars(self)

    def is_stock(self, method: str) -> bool:
        own = getattr(self.stock_class, method)
        return method not in vars(self) and own in (getattr(RolloutBuffer, method), getattr(DictRolloutBuffer, method))

    def reset(self) -> None:
        drop_columns(self)
        super().reset()
        if self.is_stock("reset"):  # SB3 2.7.0 stores every observation as float32
            space: Any = self.observation_space
            types = {key: space[key].dtype for key in space} if isinstance(self.observations, dict) else space.dtype
            self.observations = map_arrays(lambda x, dtype: x.astype(dtype, copy=False), self.observations, types)

    def store(self, observations: Observations, actions: np.ndarray, rewards: np.ndarray, starts: np.ndarray) -> None:
        """Do what the stock ``add`` does, without its copies, and leave the values and log-probabilities out."""
        put_step(self.observations, row := self.pos, observations)
        self.actions[row] = actions.reshape(self.n_envs, -1)
        self.rewards[row], self.episode_starts[row] = rewards, starts
        self.pos = row + 1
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
        advantages, returns = self.estimate(self.rewards, self.values, following, ends, self.gamma)
        if self.is_stock("compute_returns_and_advantage"):
            self.advantages[:], self.returns = advantages, returns
        else:
            super().compute_returns_and_advantage(last_values, dones)
            self.returns = self.returns if self.value_gae_lambda is None else returns
        if self.bonus_advantages is not None:
            self.advantages += self.bonus_advantages

    def estimate(
        self, rewards: np.ndarray, values: np.ndarray, next_values: np.ndarray, ends: np.ndarray, gamma: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return one stream's advantages, and its critic's targets."""
        advantages = gains = gae(rewards, values, next_values, ends, gamma, self.gae_lambda)
        if self.value_gae_lambda is not None:
            gains = gae(rewards, values, next_values, ends, gamma, self.value_gae_lambda)
        return advantages, (values + gains).astype(np.float32)

    def _get_samples(self, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        self._sampled = batch_inds
        return super()._get_samples(batch_inds, *args, **kwargs)

    @property
    def sampled_indices(self) -> np.ndarray:
        """Of the rows that ``get`` gave last: environment·buffer_size + step."""
        return self._sampled

    def sampled_columns(self, *names: str) -> dict[str, np.ndarray]:
        """Return these named columns, if the rollout has them, for the rows that ``get`` gave last."""
        if vars(self).keys().isdisjoint(names):
            return {}
        envs, steps = np.divmod(self._sampled, self.buffer_size)  # SB3 lists one environment after another
        return read_columns(self, steps * self.n_envs + envs, names)


@cache
def dual_buffer_class(buffer_class: type[RolloutBuffer]) -> type[DualRolloutBuffer]:
    """Return this class with ours mixed in. A model's zip names only the class that it was given."""
    return type(buffer_class.__name__, (DualRolloutBuffer, buffer_class), {"stock_class": buffer_class})


def _new_buffer(buffer_class: type[RolloutBuffer]) -> DualRolloutBuffer:
    return object.__new__(dual_buffer_class(buffer_class))


class RolloutSteps(NamedTuple):
    """Recorded steps that read their observations from the learner's buffer, so that no rollout is held twice.

    :param views: the steps, but where an episode ends, s′ is the next episode's first observation
    """

    views: Transitions
    ended: np.ndarray
    finals: Observations

    def whole(self) -> Transitions:
        if not len(self.ended):
            return self.views
        steps = replace(self.views, next_observations=map_arrays(np.copy, self.views.next_observations))
        put(steps.next_observations, self.ended, self.finals)
        return steps


def in_rollout(steps: Transitions, buffer: RolloutBuffer, first: int) -> RolloutSteps | None:
    """Return the steps as views of the buffer from its step ``first`` on, or None if it holds something else there."""
    count, own = len(steps) // buffer.n_envs, steps.observations

    def stored_from(start: int) -> Observations:
        return map_arrays(
            lambda rows, stored: stored[start : start + count].reshape(rows.shape), own, buffer.observations
        )

    try:
        views = replace(steps, observations=stored_from(first), next_observations=stored_from(first + 1))
    except ValueError:  # VecNormalize lies beneath a stack of frames
        return None
    has_own_type = map_arrays(lambda rows, view: rows.dtype == view.dtype, own, views.observations)
    if not all(has_own_type.values() if isinstance(own, dict) else [has_own_type]):
        return None
    if rows_differ(own, views.observations).any():
        return None
    ended = rows_differ(steps.next_observations, views.next_observations).nonzero()[0]
    return RolloutSteps(views, ended, take(steps.next_observations, ended))
