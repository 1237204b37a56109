"""How many distinct cells of its observation space a run has visited. The grid is the same whatever the bonus."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.attach.normalization import original_space
from sb3_explore.attach.recorder import Recorded, Recorder, taken_actions
from sb3_explore.attach.reward import IntrinsicReward
from sb3_explore.core import Observations
from sb3_explore.core.transitions import take
from sb3_explore.features.cells import Cells
from sb3_explore.features.spaces import Selection, rows_at_once

BINS = 20
#: The count is exact up to this many cells.
MOST_KEYS = 2**16
MOST_POINTS = 1_000


class Coverage:
    """Counts distinct cells in bounded memory, and keeps the count's history.

    Past ``MOST_KEYS`` it remembers a fixed random half of all cells, then a quarter, and so on. A new one among those
    then counts for two, or four, which keeps the estimate unbiased.

    :param timesteps: how many steps the run had taken before counting began
    """

    def __init__(self, space: spaces.Space, timesteps: int = 0) -> None:
        self._selection = Selection(space)
        self._grid = Cells(list(self._selection.spaces.values()), BINS)
        self.cells, self.timesteps = 0, timesteps
        self._keys = np.zeros(0, dtype=np.uint64)  # sorted
        self._halvings = 0
        self._points, self._stride = [(timesteps, 0)], 1

    @property
    def history(self) -> list[tuple[int, int]]:
        """The steps and the cells so far, at even intervals and at the latest step."""
        return [*(point for point in self._points if point[0] < self.timesteps), (self.timesteps, self.cells)]

    def add(self, recorded: Recorded, n_envs: int = 1) -> None:
        """Count where the steps led, and where their episodes began."""
        steps = recorded.steps
        # Any other step starts where the one before it led.
        starts = np.array([*range(n_envs), *(row + n_envs for row in recorded.ends if row + n_envs < len(steps))])
        keys = self._keys_of(steps.next_observations)
        keys = np.insert(keys, starts, self._keys_of(take(steps.observations, starts)))
        rows = np.insert(np.arange(len(steps)), starts, starts)
        new_rows = rows[self._remember(keys)]
        counts = self.cells + (np.bincount(new_rows, minlength=len(steps)).cumsum() << self._halvings)
        self._extend_history(counts)
        while len(self._keys) > MOST_KEYS:
            self._halvings += 1
            self._keys = self._keys[self._is_sampled(self._keys)]

    def _keys_of(self, observations: Observations) -> np.ndarray:
        arrays = self._selection(observations)
        try:
            cells = self._grid(arrays)
        except FloatingPointError:  # whether a NaN ends the run is not for a measurement to say
            cells = self._grid([np.nan_to_num(array) for array in arrays])
        # The grid's keys are linear in the coordinates. Mixed, they sample a regular pattern fairly too.
        keys = np.array(cells, dtype=np.int64).view(np.uint64)
        return (keys ^ (keys >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)

    def _is_sampled(self, keys: np.ndarray) -> np.ndarray:
        return keys <= np.uint64((2**64 - 1) >> self._halvings)

    def _remember(self, keys: np.ndarray) -> np.ndarray:
        """Store the sampled keys that are new, and return where each first appears."""
        keys, first = np.unique(keys, return_index=True)
        places = self._keys.searchsorted(keys)
        is_new = (places == self._keys.searchsorted(keys, side="right")) & self._is_sampled(keys)
        self._keys = np.insert(self._keys, places[is_new], keys[is_new])
        return first[is_new]

    def _extend_history(self, counts: np.ndarray) -> None:
        """:param counts: the cells after each new step"""
        before = self.timesteps
        self.cells, self.timesteps = int(counts[-1]), before + len(counts)
        while self.timesteps - self._points[0][0] > MOST_POINTS * self._stride:
            self._points, self._stride = self._points[::2], 2 * self._stride
        due = range(self._points[-1][0] + self._stride, self.timesteps + 1, self._stride)
        self._points += [(step, int(counts[step - before - 1])) for step in due]

    def state_dict(self) -> dict[str, Any]:
        counted = {"cells": self.cells, "timesteps": self.timesteps, "keys": self._keys, "halvings": self._halvings}
        return counted | {"points": list(self._points), "stride": self._stride}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cells, self.timesteps = state["cells"], state["timesteps"]
        self._keys, self._halvings = state["keys"], state["halvings"]
        self._points, self._stride = list(state["points"]), state["stride"]


class CoverageCallback(BaseCallback):
    """Counts cells a batch at a time. It listens to the bonus's recorder, and has its own only where there is none."""

    def __init__(self) -> None:
        super().__init__()
        self._coverage: Coverage | None = None
        self._recorder: Recorder | None = None
        #: Whose recorder that is; None for this callback's own.
        self._reward: IntrinsicReward | None = None
        self._waiting: list[Recorded] = []
        self._waiting_rows = 0

    def _init_callback(self) -> None:
        space = original_space(self.training_env)
        self._coverage = self._coverage or Coverage(space, self.model.num_timesteps)
        self._rows_at_once = rows_at_once(space)

    def count_cells(self) -> Coverage:
        """Return the coverage up to the latest recorded step."""
        assert self._coverage is not None, "The callback has not been given to a model yet."
        if self._reward is not None:
            self._reward.flush()
        elif self._recorder is not None and len(self._recorder):
            self._recorder.take()
        self._count_waiting()
        return self._coverage

    def _listen(self, recorded: Recorded) -> None:
        self._waiting.append(recorded)
        self._waiting_rows += len(recorded.steps)
        if self._waiting_rows >= self._rows_at_once:
            self._count_waiting()

    def _count_waiting(self) -> None:
        if self._waiting and self._coverage is not None:
            recorded, self._waiting, self._waiting_rows = Recorded.concatenate(self._waiting), [], 0
            self._coverage.add(recorded, self.model.n_envs)
            self._on_batch(recorded)

    def _on_batch(self, recorded: Recorded) -> None:
        """For a subclass that looks at the steps too."""

    def _on_training_start(self) -> None:
        self._stop_recording()
        reward = getattr(getattr(self.model, "bonus_state", None), "reward", None)
        # Only while it records is a recorder open. A bonus may be left over from an earlier call of learn.
        if reward is not None and reward.recorder is not None and reward.recorder.is_open:
            reward.flush()
            self._reward, self._recorder = reward, reward.recorder
        else:
            self._recorder = Recorder(self.training_env, self.model._last_obs)
            self._recorder.open()
        self._recorder.listeners.append(self._listen)

    def _on_step(self) -> bool:
        if self._recorder is not None and not self._recorder.is_open:  # another callback has replaced the bonus
            CoverageCallback._on_training_start(self)
        seen, recorder = self.locals, self._recorder
        if self._reward is None and recorder is not None:
            waiting = recorder.record(taken_actions(seen), seen["new_obs"], seen["dones"].tolist(), seen["infos"])
            if waiting * recorder.n_envs >= self._rows_at_once:
                recorder.take()
        return True

    def _on_training_end(self) -> None:
        self.close()

    def _stop_recording(self) -> None:
        if self._recorder is not None:
            self.count_cells()
            self._recorder.listeners[:] = [other for other in self._recorder.listeners if other != self._listen]
            if self._reward is None:
                self._recorder.close()
        self._reward = self._recorder = None

    def close(self) -> None:
        """Undo what recording changed on the environment."""
        self._stop_recording()
