"""What a bonus needs of a replay row that the row itself does not hold.

The notes are plain attributes of the buffer, so that ``save_replay_buffer`` carries them. Stored files pin their names.

- ``episodic_factors``: as [rows, environments].
- ``episodic_source``: the settings of the bonus that gave those factors, and the row after the last one.
- ``final_observations``: by (row, environment), where the buffer's own is clipped, overwritten or missing.
"""

from itertools import product

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_explore.attach.recorder import Recorded
from sb3_explore.attach.replay import gather, stored_steps
from sb3_explore.core import Bonus, EpisodeMemory
from sb3_explore.core.snapshots import describe, recipe
from sb3_explore.core.transitions import rows_differ, take
from sb3_explore.features.spaces import rows_at_once


class ReplayNotes:
    """Keeps the notes of one buffer. On being made, it works out whatever the rows already there lack."""

    def __init__(self, buffer: ReplayBuffer, bonus: Bonus, is_normalized: bool) -> None:
        self.buffer, self._notes = buffer, vars(buffer)
        self._keeps_every_final = is_normalized or buffer.optimize_memory_usage
        self._keep_last_observations()
        if (memory := bonus.make_memory(buffer.n_envs)) is not None:
            self._settings = describe(recipe(bonus))
            if not self._has_factors():
                self._notes["episodic_factors"] = _factors_of_stored_rows(buffer, memory)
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

    def add(self, rows: list[int], recorded: Recorded) -> None:
        """Note steps that the buffer holds, or is about to hold, in these rows."""
        steps, n_envs = recorded.steps, self.buffer.n_envs
        if steps.episodic_factors is not None:
            self._notes["episodic_factors"][rows[0] if len(rows) == 1 else rows] = steps.episodic_factors.reshape(
                -1, n_envs
            )
            self._notes["episodic_source"] = (self._settings, (rows[-1] + 1) % self.buffer.buffer_size)
        if finals := self._notes.get("final_observations"):
            for place in product(rows, range(n_envs)):
                finals.pop(place, None)
        for index, is_known in recorded.ends.items():
            if self._keeps_every_final or not is_known:
                finals = self._notes.setdefault("final_observations", {})
                finals[rows[index // n_envs], index % n_envs] = take(steps.next_observations, [index])


def _factors_of_stored_rows(buffer: ReplayBuffer, memory: EpisodeMemory) -> np.ndarray:
    """Play the stored episodes through ``memory``, oldest first. The oldest begins with its first row that is left."""
    factors, n_envs, space = np.zeros_like(buffer.rewards), buffer.n_envs, buffer.observation_space
    # Under optimize_memory_usage, the oldest row of a full buffer has lost its observation.
    count = buffer.size() - (buffer.full and buffer.optimize_memory_usage)
    if not count:
        return factors
    places = np.arange((buffer.pos - count) * n_envs, buffer.pos * n_envs) % factors.size
    memory.begin(np.arange(n_envs), gather(buffer.observations, places[:n_envs], space))
    size = max(rows_at_once(space) // n_envs, 1) * n_envs
    for part in np.split(places, range(size, len(places), size)):
        steps, starts = stored_steps(buffer, part), gather(buffer.observations, (part + n_envs) % factors.size, space)
        # A new learn resets the environment, and leaves no mark on the episode that it cuts short.
        dones = (buffer.dones.take(part) > 0) | rows_differ(steps.next_observations, starts)
        factors.put(part, memory.visit_all(steps, dones.reshape(-1, n_envs), starts))
    return factors


def _has_own_add(buffer: ReplayBuffer) -> bool:
    return not type(buffer).add.__module__.startswith("stable_baselines3.")
