"""Drawing rows from replay, for ``BonusDQN``, ``BonusSAC`` and ``BonusCallback``, with any buffer."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore.core import Observations
from sb3_explore.errors import UsageError
from sb3_explore.experience import patches
from sb3_explore.experience.hindsight import can_relabel, choose_relabelled, final_reward, relabel
from sb3_explore.experience.masks import keeps_masks, next_masks
from sb3_explore.experience.replay import gather_observations, is_stock_buffer, next_observations
from sb3_explore.experience.windows import Windows, longest_window, where_drawn, windows_from
from sb3_explore.features.spaces import batches_at_once
from sb3_explore.formulas.returns import outlier_limit

Batch = TypeVar("Batch")

_MOST_ROWS_AHEAD = 256
# In a small buffer each new row matters. So none waits until there are this many, and then a 32nd of them at most.
_LEAST_STORED_ROWS = 1024
_STORED_OVER_WAITING = 32
# Replay's rewards are looked at anew when replay has gained this share of rows.
_SHARE_BETWEEN_LOOKS = 1 / 16


class Sample(NamedTuple):
    """Sampled rows. With n-step returns, a row stands for its whole window.

    :param discounts: γⁿ after n steps, and 0 where the last observation is terminal
    :param windows: None if they were not asked for, and the buffer's own method drew the rows
    :param next_masks: those of ``next_observations``, if replay has masks. One that is not known allows nothing.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    discounts: np.ndarray
    windows: Windows | None
    next_masks: np.ndarray | None = None


class Sampler:
    """Draws from one buffer, and can keep batches that were prepared ahead.

    On 32 rows NumPy's overhead is three times the arithmetic, so the batches of many gradient steps are drawn and
    scored together. The price is that a new row waits up to 256 steps of its environment before it can be drawn.

    :param is_distinct: draw each pair of a state and an action equally often
    """

    def __init__(self, buffer: ReplayBuffer, is_distinct: bool = False) -> None:
        self.buffer, self.is_distinct = buffer, is_distinct
        self._pairs = DistinctPairs(buffer) if is_distinct else None
        #: For each learner, the conditions that its batches were prepared under, and those batches.
        self._ahead: dict[Hashable, tuple[Any, list[Any]]] = {}
        self._limit, self._final_reward, self._limit_row = math.inf, math.inf, 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_ahead": {}}  # which hold views of the original's networks

    def draw(
        self,
        size: int,
        gamma: float,
        normalizer: VecNormalize | None,
        needs_windows: bool = True,
        for_agent: bool = False,
    ) -> Sample:
        """Return rows as the buffer's own ``sample`` does. From any but a plain one, observations are tensors.

        :param for_agent: end each n-step window at the explorer's first step, since the agent would not go on that way
        """
        buffer, is_masked = self.buffer, keeps_masks(self.buffer)
        if not (is_stock_buffer(buffer) or can_relabel(buffer)):
            (own,), windows = self.draw_own(size, 1, normalizer, needs_windows or is_masked)
            actions, rewards = own.actions.numpy(force=True), own.rewards.numpy(force=True).ravel()
            masks = next_masks(buffer, windows.ends()[0]) if is_masked and windows is not None else None
            following = own.next_observations
            return Sample(own.observations, actions, rewards, following, discounts_of(own, gamma), windows, masks)
        first = self._uniform_indices(size) if self._pairs is None else self._pairs.draw(size)
        has_her = isinstance(buffer, HerReplayBuffer)
        is_relabelled = choose_relabelled(buffer, first, self._uniform_indices) if has_her else None
        first, gamma = where_drawn(buffer, first), getattr(buffer, "gamma", gamma)
        windows = windows_from(buffer, first, gamma, for_agent, is_masked)
        last, lengths = windows.ends()
        observations = gather_observations(buffer.observations, first, buffer.observation_space)
        following, rewards = next_observations(buffer, last), buffer.rewards.take(windows.indices)
        goes_on = buffer.dones.take(last) <= buffer.timeouts.take(last)
        if is_relabelled is not None:
            self._look_at_rewards()
            goes_on &= ~relabel(buffer, is_relabelled, windows, observations, following, rewards, self._final_reward)
        if normalizer is not None:
            observations, following = normalizer.normalize_obs(observations), normalizer.normalize_obs(following)
            rewards = normalizer.normalize_reward(rewards)
        discounts = goes_on * gamma**lengths
        actions = buffer.actions.reshape(buffer.rewards.size, -1).take(first, axis=0)
        masks = next_masks(buffer, last) if is_masked else None
        return Sample(observations, actions, windows.sums(rewards), following, discounts, windows, masks)

    def draw_own(
        self, batch_size: int, count: int, normalizer: VecNormalize | None, needs_windows: bool = True
    ) -> tuple[list[Any], Windows | None]:
        """Return ``count`` samples by the buffer's own method, and the steps in them."""
        buffer = self.buffer
        if not needs_windows:
            return [buffer.sample(batch_size, env=normalizer) for _ in range(count)], None
        with patches.noting_sampled_rows(buffer) as reads:
            samples = [buffer.sample(batch_size, env=normalizer) for _ in range(count)]
        indices = [i[0] * buffer.n_envs + i[1] for i in reads if isinstance(i, tuple) and np.ndim(i[1]) == 1]
        if sum(map(len, indices)) != sum(sample.rewards.shape[0] for sample in samples):
            name = type(buffer).__name__
            raise UsageError(
                f"Cannot tell which rows {name} sampled: it must read self.actions[rows, envs] once a row."
            )
        first = np.concatenate(indices)
        has_windows = getattr(buffer, "n_steps", 1) > 1 and not isinstance(buffer, DictReplayBuffer)
        return samples, windows_from(buffer, first, buffer.gamma) if has_windows else Windows(first)  # type: ignore[attr-defined]

    def _uniform_indices(self, size: int) -> np.ndarray:
        """Draw the rows that a plain buffer's own ``sample`` would draw."""
        buffer = self.buffer
        if buffer.full and buffer.optimize_memory_usage:
            rows = (np.random.randint(1, buffer.buffer_size, size) + buffer.pos) % buffer.buffer_size
        else:
            rows = np.random.randint(0, buffer.size(), size)
        return rows if buffer.n_envs == 1 else rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)

    def centring_discounts(self, discounts: np.ndarray) -> np.ndarray:
        """Return the discounts that tell what a constant value would predict of these rows' rewards.

        Where HER's rows end depends on the goals that they were given, and says nothing of how much they are worth.
        """
        return np.ones(len(discounts)) if isinstance(self.buffer, HerReplayBuffer) else discounts

    def reward_limit(self, normalizer: VecNormalize | None) -> float:
        """Return the size beyond which a sampled reward is an outlier among those that replay holds."""
        if isinstance(self.buffer, HerReplayBuffer) or (normalizer is not None and normalizer.norm_reward):
            return math.inf  # the sampled rewards are not the stored ones
        self._look_at_rewards()
        return self._limit

    def _look_at_rewards(self) -> None:
        buffer, rows = self.buffer, self.buffer.size()
        if (buffer.pos - self._limit_row) % buffer.buffer_size >= _SHARE_BETWEEN_LOOKS * rows:
            terminated = buffer.dones[:rows] > buffer.timeouts[:rows]
            self._limit = outlier_limit(buffer.rewards[:rows], terminated, longest_window(buffer))
            self._final_reward = final_reward(buffer.rewards[:rows], terminated)
            self._limit_row = buffer.pos

    def most_batches(self, batch_size: int) -> int:
        """Return how many batches may be drawn in one call of :meth:`draw`."""
        buffer = self.buffer
        # With several environments, one large draw would use the random numbers in another order than SB3 does.
        is_early = 1 < buffer.n_envs < _LEAST_STORED_ROWS / max(buffer.size(), 1)
        if is_early or not (is_stock_buffer(buffer) or can_relabel(buffer)):
            return 1
        return batches_at_once(buffer.observation_space, batch_size)

    def most_rows_ahead(self) -> int:
        """Return how many rows the buffer may gain while prepared batches are still in use."""
        if (rows := self.buffer.size()) * self.buffer.n_envs < _LEAST_STORED_ROWS or self.buffer.optimize_memory_usage:
            return 0
        return min(_MOST_ROWS_AHEAD, rows // _STORED_OVER_WAITING)

    def next_batch(
        self, conditions: Any, prepare: Callable[..., list[Batch]], *args: Any, learner: Hashable = None
    ) -> Batch:
        """Return the next prepared batch. If there is none, or its ``conditions`` have changed, ``prepare`` more.

        :param learner: tells apart those that draw from this buffer, if there are several
        """
        prepared_under, ahead = self._ahead.get(learner, (None, []))
        if not ahead or conditions != prepared_under:
            self._ahead[learner] = conditions, (ahead := prepare(*args)[::-1])
        return ahead.pop()

    def drop_batches(self) -> None:
        self._ahead = {}


def cut_rows(column: Any, count: int) -> Sequence[Any]:
    """Return ``count`` equal runs of the rows of an array, a tensor or a dict of them."""
    if count == 1:
        return [column]
    if isinstance(column, dict):
        parts = zip(*(cut_rows(part, count) for part in column.values()), strict=True)
        return [dict(zip(column, own, strict=True)) for own in parts]
    return column.reshape(count, -1, *column.shape[1:])


def discounts_of(samples: Any, gamma: float) -> np.ndarray:
    """Return γⁿ for each row of what a buffer's own ``sample`` gave, and 0 where it terminates."""
    discounts = gamma if getattr(samples, "discounts", None) is None else samples.discounts.numpy(force=True).ravel()
    return (1 - samples.dones.numpy(force=True).ravel().astype(np.float64)) * discounts


class DistinctPairs:
    """Draws each pair (s, a) in a buffer equally often, by its latest step, however often the agent has tried it."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._start()

    def _start(self) -> None:
        # The first len(self._slots) entries of both arrays are in use.
        self._indices, self._keys = np.zeros((2, self.buffer.rewards.size), np.int64)
        self._slots: dict[int, int] = {}
        self._key_at: dict[int, int] = {}
        self._size = self._pos = 0

    def draw(self, count: int) -> np.ndarray:
        if self.buffer.size() < self._size:  # it was reset
            self._start()
        buffer = self.buffer
        new_rows = (buffer.pos - self._pos) % buffer.buffer_size if self._size else buffer.size()
        for row in range(buffer.pos - new_rows, buffer.pos):
            for env in range(buffer.n_envs):
                self._add(row % buffer.buffer_size, env)
        self._size, self._pos = buffer.size(), buffer.pos
        return self._indices.take(np.random.randint(0, len(self._slots), count))

    def _add(self, row: int, env: int) -> None:
        stored, index = self.buffer.observations, row * self.buffer.n_envs + env
        arrays = *(stored.values() if isinstance(stored, dict) else [stored]), self.buffer.actions
        key = hash(b"".join([array[row, env].tobytes() for array in arrays]))
        if index in self._key_at:
            self._forget(self._key_at.pop(index))
        if key in self._slots:
            del self._key_at[self._indices.item(self._slots[key])]
        slot = self._slots.setdefault(key, len(self._slots))
        self._indices[slot], self._keys[slot], self._key_at[index] = index, key, key

    def _forget(self, key: int) -> None:
        """Drop a pair whose latest row was overwritten. The last pair takes its slot."""
        slot, last = self._slots.pop(key), len(self._slots)
        if slot != last:
            self._indices[slot], self._keys[slot] = self._indices[last], self._keys[last]
            self._slots[self._keys.item(slot)] = slot
