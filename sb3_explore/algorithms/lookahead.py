"""Preparing the batches of several calls of DQN's ``train`` at once.

At SB3's defaults each call samples 32 rows, and NumPy's overhead on so few is three times the arithmetic. But the
target network and a learned bonus stand still for many calls, so the targets of those calls can be worked out together.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

# In a smaller buffer, most batches would hold a row that is not there yet.
_LEAST_ROWS = 1024
_MOST_CALLS = 32


class Batch(NamedTuple):
    """The rows of one or more gradient steps."""

    inputs: Any
    actions: np.ndarray
    targets: np.ndarray


class Lookahead:
    """Draws each call's rows uniformly from the buffer as it will be at that call.

    A batch that holds a row still to be written is prepared when its turn comes. All the others are prepared at once.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, Batch | np.ndarray]] = deque()
        self._conditions: Any = None

    def clear(self) -> None:
        self._queue.clear()

    def next(self, buffer: ReplayBuffer, conditions: Any, prepare: Callable[[np.ndarray], Batch]) -> Batch | None:
        """Return this call's batch, if it was drawn ahead and nothing in ``conditions`` has changed since."""
        if self._queue:
            position, batch = self._queue.popleft()
            if position == buffer.pos and conditions == self._conditions:
                return batch if isinstance(batch, Batch) else prepare(batch)
            self.clear()
        return None

    def draw(
        self,
        buffer: ReplayBuffer,
        size: int,
        calls: int,
        rows_a_call: int,
        conditions: Any,
        prepare: Callable[[np.ndarray], Batch],
    ) -> None:
        """Draw ``size`` places for this call and for up to ``calls`` − 1 more, if that is worth it.

        :param rows_a_call: how many rows the buffer gains between two calls
        """
        n_envs, stored = buffer.n_envs, buffer.size()
        calls = min(calls, _MOST_CALLS, stored // (2 * size * rows_a_call))
        if calls < 2 or stored * n_envs < _LEAST_ROWS:
            return
        added = np.arange(0, calls * rows_a_call, rows_a_call)
        ends = np.minimum(stored + added, buffer.buffer_size) * n_envs
        places = (np.random.rand(calls, size) * ends[:, None]).astype(np.intp)
        # An n-step window that begins just before the newest row grows as rows are added.
        reach = getattr(buffer, "n_steps", 1) - 1
        nearest = ((places // n_envs - (buffer.pos - reach)) % buffer.buffer_size).min(axis=1)
        is_ready = (nearest >= added + reach) | (added == 0)
        ready, start = prepare(places[is_ready].ravel()), 0
        for position, own, is_prepared in zip((buffer.pos + added).tolist(), places, is_ready.tolist(), strict=True):
            if is_prepared:
                rows, start = slice(start, start + size), start + size
                own = Batch(ready.inputs[rows], ready.actions[rows], ready.targets[rows])
            self._queue.append((position % buffer.buffer_size, own))
        self._conditions = conditions
