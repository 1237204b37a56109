"""Drawing each state and action in replay equally often, however many times the agent has tried it."""

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer


class DistinctPairs:
    """Follows a buffer, and knows the latest place of each pair (s, a) in it. It is built anew and never stored."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer = buffer
        self._start()

    def _start(self) -> None:
        # The first len(self._slots) entries of both arrays are in use.
        self._places, self._keys = np.zeros((2, self.buffer.rewards.size), np.int64)
        self._slots: dict[int, int] = {}
        self._key_at: dict[int, int] = {}
        self._size = self._pos = 0

    def draw(self, count: int) -> np.ndarray:
        """Return places, as ``attach.replay`` numbers them."""
        if self.buffer.size() < self._size:  # it was reset
            self._start()
        buffer = self.buffer
        new_rows = (buffer.pos - self._pos) % buffer.buffer_size if self._size else buffer.size()
        for row in range(buffer.pos - new_rows, buffer.pos):
            for env in range(buffer.n_envs):
                self._add(row % buffer.buffer_size, env)
        self._size, self._pos = buffer.size(), buffer.pos
        return self._places.take(np.random.randint(0, len(self._slots), count))

    def _add(self, row: int, env: int) -> None:
        stored, place = self.buffer.observations, row * self.buffer.n_envs + env
        arrays = *(stored.values() if isinstance(stored, dict) else [stored]), self.buffer.actions
        key = hash(b"".join([array[row, env].tobytes() for array in arrays]))
        if place in self._key_at:
            self._forget(self._key_at.pop(place))
        if key in self._slots:
            del self._key_at[self._places.item(self._slots[key])]
        slot = self._slots.setdefault(key, len(self._slots))
        self._places[slot], self._keys[slot], self._key_at[place] = place, key, key

    def _forget(self, key: int) -> None:
        """Drop a pair whose latest row was overwritten. The last pair takes its slot."""
        slot, last = self._slots.pop(key), len(self._slots)
        if slot != last:
            self._places[slot], self._keys[slot] = self._places[last], self._keys[last]
            self._slots[self._keys.item(slot)] = slot
