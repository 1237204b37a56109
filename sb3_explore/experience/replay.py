"""Storing steps in an SB3 replay buffer, and reading its rows back as steps.

The buffer stays SB3's own, and never holds a bonus or refers to one. An *index* is row·n_envs + environment.
"""

from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_explore.core import Bonus, EpisodeMemory, Observations, Transitions
from sb3_explore.core.snapshots import describe, recipe
from sb3_explore.core.transitions import put, put_step, rows_differ, take
from sb3_explore.experience.columns import gather, write_columns
from sb3_explore.features.spaces import rows_at_once

_UNIFORM_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_PARTS_AT_ONCE = 16


def draws_uniformly(buffer: ReplayBuffer | None) -> bool:
    """Tell whether this is one of SB3's plain buffers, whose draws ignore what is learned from them."""
    return type(buffer) in _UNIFORM_BUFFERS


def is_stock_buffer(buffer: ReplayBuffer) -> bool:
    """Tell whether this is one of SB3's uniform buffers, with none of its methods replaced."""
    own = vars(buffer)
    return type(buffer) in _UNIFORM_BUFFERS and not ("add" in own or "sample" in own or "_get_samples" in own)


def takes_plain_steps(buffer: ReplayBuffer) -> bool:
    """Tell whether :func:`store_step` does what this buffer's own ``add`` does."""
    return type(buffer) in _UNIFORM_BUFFERS and not buffer.optimize_memory_usage and "add" not in buffer.__dict__


def store_step(
    buffer: ReplayBuffer,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    new_obs: Observations,
    dones: np.ndarray,
    infos: list[dict[str, Any]],
) -> None:
    """Do what SB3's ``_store_transition`` and ``add`` do for a plain buffer, without their copies."""
    row, following = buffer.pos, buffer.next_observations
    put_step(buffer.observations, row, observations)
    put_step(following, row, new_obs)
    buffer.actions[row] = actions if len(actions) == 1 == actions.ndim else actions.reshape(len(dones), -1)
    buffer.rewards[row] = rewards
    buffer.dones[row] = buffer.timeouts[row] = dones
    if True in dones.tolist():
        for env in dones.nonzero()[0].tolist():
            if (final := infos[env].get("terminal_observation")) is not None:
                put(following, (row, env), final)
            buffer.timeouts[row, env] = buffer.handle_timeout_termination and infos[env].get("TimeLimit.truncated", 0)
    buffer.pos = (row + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0


def gather_observations(stored: Any, indices: np.ndarray, space: Any) -> Observations:
    """Return the entries of one of the buffer's arrays, or of a dict of them, in the shape of their space."""
    if isinstance(stored, dict):
        return {key: gather(part, indices, space[key].shape) for key, part in stored.items()}
    return gather(stored, indices, space.shape)


def latest_observations(buffer: ReplayBuffer, count: int) -> Observations:
    """Return those of the last ``count`` rows in their order, or of fewer rows if that would take much memory."""
    count = max(min(count, buffer.size(), _PARTS_AT_ONCE * rows_at_once(buffer.observation_space) // buffer.n_envs), 1)
    indices = np.arange((buffer.pos - count) * buffer.n_envs, buffer.pos * buffer.n_envs) % buffer.rewards.size
    return gather_observations(buffer.observations, indices, buffer.observation_space)


def next_observations(buffer: ReplayBuffer, indices: np.ndarray) -> Observations:
    """Return s′ as the buffer itself holds it."""
    if buffer.optimize_memory_usage:
        return gather_observations(
            buffer.observations, (indices + buffer.n_envs) % buffer.rewards.size, buffer.observation_space
        )
    return gather_observations(buffer.next_observations, indices, buffer.observation_space)


def stored_steps(buffer: ReplayBuffer, indices: np.ndarray) -> Transitions:
    """Return these rows as they were collected, with what is noted beside them. HER's new goals play no part."""
    following = next_observations(buffer, indices)
    if finals := getattr(buffer, "final_observations", None):
        for index in buffer.dones.take(indices).nonzero()[0].tolist():
            if (final := finals.get(divmod(indices.item(index), buffer.n_envs))) is not None:
                put(following, index, take(final, 0))
    actions = gather(buffer.actions, indices, (space := buffer.action_space).shape)
    if type(space) is not spaces.Discrete and isinstance(space, spaces.Box):  # the first test is the quicker
        actions = space.low + 0.5 * (actions + 1.0) * (space.high - space.low)  # they are stored in [−1, 1]
    factors = buffer.episodic_factors.take(indices) if hasattr(buffer, "episodic_factors") else None
    observations = gather_observations(buffer.observations, indices, buffer.observation_space)
    return Transitions(observations, actions, following, factors)


class ReplayNotes:
    """What a bonus needs of a replay row that the row does not hold. Stored files pin these attributes of the buffer:

    - ``episodic_factors``: a named column.
    - ``episodic_source``: the settings of the bonus that gave those factors, and the row after the last one.
    - ``final_observations``: by (row, environment), where the buffer's own is clipped, overwritten or missing.

    On being made, it works out whatever the rows already there lack.
    """

    def __init__(self, buffer: ReplayBuffer, bonus: Bonus, is_normalized: bool) -> None:
        self.buffer, self._notes = buffer, vars(buffer)
        #: Those that hold steps which the recorder has not passed on yet.
        self.rows: list[int] = []
        self._keeps_every_final = is_normalized or buffer.optimize_memory_usage
        self._keep_last_observations()
        if (memory := bonus.make_memory(buffer.n_envs)) is not None:
            self._settings = describe(recipe(bonus))
            factors = self._notes["episodic_factors"] if self._has_factors() else _stored_factors(buffer, memory)
            write_columns(buffer, slice(buffer.size()), {"episodic_factors": factors[: buffer.size()]})
            self._notes["episodic_source"] = (self._settings, buffer.pos)

    def _keep_last_observations(self) -> None:
        """Note where the last row led, before a reset overwrites that under ``optimize_memory_usage``."""
        buffer = self.buffer
        if buffer.optimize_memory_usage and buffer.size():
            finals = self._notes.setdefault("final_observations", {})
            for env, observation in enumerate(buffer.observations[buffer.pos]):
                row = observation.reshape(1, *(buffer.observation_space.shape or ())).copy()
                finals.setdefault(((buffer.pos - 1) % buffer.buffer_size, env), row)

    def _has_factors(self) -> bool:
        """Tell whether this bonus gave the factors, and no row has been added without one."""
        settings, end = self._notes.get("episodic_source", (self._settings, self.buffer.pos))
        # A step is noted just before it is stored, and training may have stopped in between. A buffer with an add of
        # its own may store more than it is given.
        is_up_to_date = (end - self.buffer.pos) % self.buffer.buffer_size <= 1 or _has_own_add(self.buffer)
        return "episodic_factors" in self._notes and settings == self._settings and is_up_to_date

    def lacks(self, indices: np.ndarray) -> bool:
        """Tell whether any of these steps still waits in the recorder."""
        if not (rows := self.rows):
            return False
        buffer = self.buffer
        span = max((rows[-1] - rows[0]) % buffer.buffer_size + 1, len(rows))
        ages = (indices - rows[0] * buffer.n_envs) % buffer.rewards.size
        return bool(ages[ages.argmin()] < span * buffer.n_envs)

    def add(self, steps: Transitions, ends: dict[int, bool]) -> None:
        """Note the steps that the buffer holds, or is about to hold, in ``rows``."""
        rows, n_envs, self.rows = self.rows, self.buffer.n_envs, []
        if (factors := steps.episodic_factors) is not None:
            self._notes["episodic_factors"][rows[0] if len(rows) == 1 else rows] = factors.reshape(-1, n_envs)
            self._notes["episodic_source"] = (self._settings, (rows[-1] + 1) % self.buffer.buffer_size)
        if finals := self._notes.get("final_observations"):
            for row_and_env in product(rows, range(n_envs)):
                finals.pop(row_and_env, None)
        for index, is_known in ends.items():
            if self._keeps_every_final or not is_known:
                finals = self._notes.setdefault("final_observations", {})
                finals[rows[index // n_envs], index % n_envs] = take(steps.next_observations, [index])


def _stored_factors(buffer: ReplayBuffer, memory: EpisodeMemory) -> np.ndarray:
    """Play the stored episodes through ``memory``, oldest first. The oldest begins with its first row that is left."""
    factors, n_envs, space = np.zeros_like(buffer.rewards), buffer.n_envs, buffer.observation_space
    # Under optimize_memory_usage, the oldest row of a full buffer has lost its observation.
    count = buffer.size() - (buffer.full and buffer.optimize_memory_usage)
    if not count:
        return factors
    indices = np.arange((buffer.pos - count) * n_envs, buffer.pos * n_envs) % factors.size
    memory.begin(np.arange(n_envs), gather_observations(buffer.observations, indices[:n_envs], space))
    size = max(rows_at_once(space) // n_envs, 1) * n_envs
    for part in np.split(indices, range(size, len(indices), size)):
        steps, starts = (
            stored_steps(buffer, part),
            gather_observations(buffer.observations, (part + n_envs) % factors.size, space),
        )
        # A new learn resets the environment, and leaves no mark on the episode that it cuts short.
        dones = (buffer.dones.take(part) > 0) | rows_differ(steps.next_observations, starts)
        factors.put(part, memory.visit_all(steps, dones.reshape(-1, n_envs), starts))
    return factors


def _has_own_add(buffer: ReplayBuffer) -> bool:
    return not type(buffer).add.__module__.startswith("stable_baselines3.")
