"""Where a run has been: how many distinct cells it has visited, and how often on a plane through its observations.

The grids are the same whatever the bonus.
"""

from dataclasses import asdict
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.core.transitions import take
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experience.recorder import Recorded, Recorder, original_space, taken_actions
from sb3_explore.experiments.settings.tables import with_none
from sb3_explore.features.cells import Cells
from sb3_explore.features.spaces import Select, Selection, categories, finite_bounds, flat_size, rows_at_once

BINS = 20
#: The count is exact up to this many cells.
MOST_KEYS = 2**16
MOST_POINTS = 1_000
CELLS = 40
_MOST_ACTIONS = 16
#: As a share of a grid's spacing, this is only rounding.
_OFF_GRID = 1e-3


def counted_parts(space: spaces.Space, select: Select) -> Selection:
    """Return what the setting ``coverage_select`` picks, or raise an error that names the setting."""
    select = with_none(select)
    try:
        # In one order, since a stored run's cells depend on it and two tables in any order are the same setting.
        return Selection(space, dict(sorted(select.items())) if isinstance(select, dict) else select)
    except (TypeError, ValueError) as error:
        cause = error if isinstance(error, UsageError) else "Give indices, keys, or a table of indices by key."
        raise UsageError(f"coverage_select = {select!r} does not fit the observation space {space}. {cause}") from error


class Coverage:
    """Counts distinct cells in bounded memory, and keeps the count's history.

    Past ``MOST_KEYS`` it remembers a fixed random half of all cells, then a quarter, and so on. A new one among those
    then counts for two, or four, which keeps the estimate unbiased.

    :param timesteps: how many steps the run had taken before counting began
    :param select: the indices or Dict keys to count on, as a bonus takes them
    """

    def __init__(self, space: spaces.Space, timesteps: int = 0, select: Select = None) -> None:
        self._selection = Selection(space) if select is None else counted_parts(space, select)
        self._grid = Cells(list(self._selection.spaces.values()), BINS)
        self.cells, self.timesteps = 0, timesteps
        self._keys = np.zeros(0, dtype=np.uint64)  # sorted
        self._origins: np.ndarray | None = None  # of the grid, so that a channel far from zero has cells too
        self._halvings = 0
        self._points, self._stride = [(timesteps, 0)], 1

    @property
    def history(self) -> list[tuple[int, int]]:
        """The steps and the cells so far, at even intervals and at the latest step."""
        return [*(point for point in self._points if point[0] < self.timesteps), (self.timesteps, self.cells)]

    def add(self, recorded: Recorded, n_envs: int = 1) -> None:
        """Count where the steps led, and where their episodes began."""
        steps = recorded.steps
        if not self.cells:
            first = self._selection(take(steps.observations, [0]))
            self._origins = self._grid.origins_at([np.nan_to_num(array) for array in first])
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
            cells = self._grid(arrays, self._origins)
        except FloatingPointError:  # whether a NaN ends the run is not for a measurement to say
            cells = self._grid([np.nan_to_num(array) for array in arrays], self._origins)
        # The grid's keys are linear in the coordinates. Mixed, they sample a regular pattern fairly too.
        keys = np.array(cells, dtype=np.int64).view(np.uint64)
        return (keys ^ (keys >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)

    def _is_sampled(self, keys: np.ndarray) -> np.ndarray:
        return keys <= np.uint64((2**64 - 1) >> self._halvings)

    def _remember(self, keys: np.ndarray) -> np.ndarray:
        """Store the sampled keys that are new, and return where each first appears."""
        keys, first = np.unique(keys, return_index=True)
        indices = self._keys.searchsorted(keys)
        is_new = (indices == self._keys.searchsorted(keys, side="right")) & self._is_sampled(keys)
        self._keys = np.insert(self._keys, indices[is_new], keys[is_new])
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
        return counted | {"points": list(self._points), "stride": self._stride, "origins": self._origins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.cells, self.timesteps = state["cells"], state["timesteps"]
        self._keys, self._halvings = state["keys"], state["halvings"]
        self._origins = state.get("origins")  # format 2 measured from zero
        self._points, self._stride = list(state["points"]), state["stride"]


class CoverageCallback(BaseCallback):
    """Counts cells a batch at a time. It listens to the bonus's recorder, and has its own only where there is none."""

    def __init__(self, select: Select = None) -> None:
        super().__init__()
        self._select = select
        self._coverage: Coverage | None = None
        self._recorder: Recorder | None = None
        self._has_own_recorder = False
        self._waiting: list[Recorded] = []
        self._waiting_rows = 0

    def _init_callback(self) -> None:
        space = original_space(self.training_env)
        self._coverage = self._coverage or Coverage(space, self.model.num_timesteps, self._select)
        self._rows_at_once = rows_at_once(space)

    def count_cells(self) -> Coverage:
        """Return the coverage up to the latest recorded step."""
        assert self._coverage is not None, "The callback has not been given to a model yet."
        if self._recorder is not None:
            self._recorder.flush()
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
        shared = Recorder.shared_on(self.training_env)
        self._recorder, self._has_own_recorder = shared or Recorder(self.training_env, self.model._last_obs), not shared
        if self._has_own_recorder:
            self._recorder.open()
        self._recorder.flush()  # any earlier steps are not this callback's
        self._recorder.listeners.append(self._listen)

    def _on_step(self) -> bool:
        if self._recorder is not None and not self._recorder.is_open:  # another callback has replaced the bonus
            CoverageCallback._on_training_start(self)
        seen, recorder = self.locals, self._recorder
        if self._has_own_recorder and recorder is not None:
            recorder.record(taken_actions(seen), seen["new_obs"], seen["dones"].tolist(), seen["infos"])
            if recorder.new_rows >= self._rows_at_once:
                recorder.take_new_steps()
        return True

    def _on_training_end(self) -> None:
        self.close()

    def _stop_recording(self) -> None:
        if self._recorder is not None:
            self.count_cells()
            self._recorder.listeners[:] = [other for other in self._recorder.listeners if other != self._listen]
            if self._has_own_recorder:
                self._recorder.close()
        self._recorder = None

    def close(self) -> None:
        """Undo what recording changed on the environment."""
        self._stop_recording()


class ShownAxis(NamedTuple):
    bins: np.ndarray
    centres: np.ndarray
    spacing: float

    @property
    def ends(self) -> tuple[float, float]:
        return self.centres[0] - self.spacing / 2, self.centres[-1] + self.spacing / 2


def _grid_through(seen: np.ndarray, low: float, width: float, bins: int) -> np.ndarray | None:
    """Return an axis's evenly spaced places, if the sorted values ``seen`` lie on some that are fewer than its bins."""
    is_whole = seen.size > 0 and (seen == seen.round()).all()
    if not is_whole and seen.size < 3:  # any two values lie on a grid
        return None
    spacing = 1 if is_whole else np.diff(seen).min()
    if spacing <= width / bins or not np.allclose(steps := (seen - seen[0]) / spacing, steps.round(), 0, _OFF_GRID):
        return None
    before, after = (max(int(room / spacing + _OFF_GRID), 0) for room in (seen[0] - low, low + width - seen[-1]))
    if not 1 < (count := before + round(steps[-1]) + after + 1) <= bins:
        return None
    places = seen[0] + spacing * (np.arange(count) - before)
    places[before + steps.round().astype(int)] = seen  # rounding must not move one into the next bin
    return places


class VisitMap:
    """Counts visits on a grid over two dimensions, and keeps each cell's latest step, to ask the bonus about.

    :param dimensions: indices into the flattened observation. If left out, they are a vector's first two, the column
        and row of a grid's largest entry, or for an image two fixed random projections.
    """

    def __init__(self, space: spaces.Space, dimensions: Any = None) -> None:
        self._space = space
        self._selection = Selection(space)
        parts = list(self._selection.spaces.values())
        size, shape = flat_size(space), space.shape or ()
        self._dimensions: list[int] | None = None
        self._projection: np.ndarray | None = None
        axes: list[Any]
        if dimensions is None and len(shape) == 2:
            self.labels = ["column", "row"]
            axes = [(-0.5, count, count) for count in reversed(shape)]
        elif dimensions is None and any(len(part.shape or ()) > 2 for part in parts):
            self._projection = np.random.default_rng(0).normal(size=(size, 2)).astype(np.float32) / size**0.5
            self.labels = ["projection 1", "projection 2"]
            axes = [(np.nan, np.nan, CELLS)] * 2
        else:
            if dimensions is not None and np.array(dimensions, dtype=object).shape != (2,):
                raise UsageError(f"The figure needs two dimensions, not {dimensions!r}.")
            chosen = range(min(size, 2)) if dimensions is None else dimensions
            self._dimensions = [check_integer("A dimension of the figure", index, 0, size - 1) for index in chosen]
            self.labels = [*(self._name_of(index) for index in self._dimensions), ""][:2]
            every_axis = np.concatenate([_map_axes(part) for part in parts])
            axes = [*every_axis[self._dimensions], (-0.5, 1, 1)][:2]
        self.low, self.width, cells = np.array(axes, dtype=np.float64).T
        self._grows = np.isnan(self.low)
        self.counts = np.zeros(cells.astype(int), dtype=np.int64)
        # Steps with their points, oldest first. Pictures are large, so they are merged only as they pile up.
        self._examples: list[tuple[Transitions, np.ndarray]] = []

    def _name_of(self, index: int) -> str:
        """Name a dimension of the flattened observation, by its key if that is a Dict."""
        for key, part in self._selection.spaces.items():
            if index < (size := flat_size(part)):
                return f"{key}[{index}]" if size > 1 else key
            index -= size
        raise IndexError(index)

    @property
    def examples(self) -> Transitions | None:
        """The latest step in each cell."""
        self._merge_examples()
        return self._examples[0][0] if self._examples else None

    def _merge_examples(self) -> None:
        if len(self._examples) > 1:
            steps, points = zip(*self._examples, strict=True)
            self._examples = [self._latest(Transitions.concatenate(steps), np.concatenate(points))]

    def _latest(self, steps: Transitions, points: np.ndarray) -> tuple[Transitions, np.ndarray]:
        rows = len(points) - 1 - np.unique(self._cells(points)[::-1], return_index=True)[1]
        return steps[rows], points[rows]

    def _points(self, observations: Observations) -> np.ndarray:
        flat = np.concatenate([array.reshape(len(array), -1) for array in self._selection(observations)], axis=1)
        if self._projection is not None:
            points = flat.astype(np.float32) @ self._projection
        elif self._dimensions is None:
            points = np.stack(np.unravel_index(flat.argmax(axis=1), self._space.shape or ())[::-1], axis=1)
        else:
            points = np.pad(flat[:, self._dimensions], ((0, 0), (0, 2 - len(self._dimensions))))
        return np.nan_to_num(points.astype(np.float64), posinf=0, neginf=0)

    def _cells(self, points: np.ndarray) -> np.ndarray:
        return self._bins(0, points[:, 0]) * self.counts.shape[1] + self._bins(1, points[:, 1])

    def _bins(self, axis: int, values: np.ndarray) -> np.ndarray:
        count = self.counts.shape[axis]
        return np.floor((values - self.low[axis]) * count / self.width[axis]).clip(0, count - 1).astype(np.intp)

    def shown(self, axis: int) -> ShownAxis:
        """Return the bins to draw. A Box that holds a small grid fills only some, and the rest would be stripes."""
        low, width, count = (
            np.nan_to_num(self.low[axis]),
            np.nan_to_num(self.width[axis], nan=1),
            self.counts.shape[axis],
        )
        seen = np.zeros(0) if self.examples is None else np.unique(self._examples[0][1][:, axis])
        if (places := _grid_through(seen, low, width, count)) is None:
            return ShownAxis(np.arange(count), low + (np.arange(count) + 0.5) * width / count, width / count)
        return ShownAxis(self._bins(axis, places), places, np.ptp(places) / (len(places) - 1))

    def add(self, steps: Transitions) -> None:
        points = self._points(steps.observations)
        for axis in np.flatnonzero(self._grows):
            self._cover(int(axis), points[:, axis].min(), points[:, axis].max())
        self.counts += np.bincount(self._cells(points), minlength=self.counts.size).reshape(self.counts.shape)
        self._examples.append(self._latest(steps, points))
        if sum(len(newer) for _, newer in self._examples[1:]) > len(self._examples[0][1]):
            self._merge_examples()

    def _cover(self, axis: int, low: float, high: float) -> None:
        """Double an unbounded axis until it holds [low, high]. Neighbouring cells merge, so counts stay exact."""
        if np.isnan(self.low[axis]):
            self.width[axis] = 1.1 * (high - low) or 1e-3
            self.low[axis] = (low + high - self.width[axis]) / 2
        while (goes_down := low < self.low[axis]) or high > self.low[axis] + self.width[axis]:
            merged = np.add.reduceat(self.counts, np.arange(0, CELLS, 2), axis=axis)
            halves = [np.zeros_like(merged), merged] if goes_down else [merged, np.zeros_like(merged)]
            self.counts = np.concatenate(halves, axis=axis)
            self.low[axis] -= self.width[axis] * goes_down
            self.width[axis] *= 2

    def can_score_everywhere(self, bonus: Bonus) -> bool:
        """Tell whether a cell says all that the bonus looks at, so that it can be scored without a visit."""
        return isinstance(self._space, spaces.Box) and self._space.shape == (2,) and hasattr(bonus, "on")

    def scores(self, bonus: Bonus) -> np.ndarray:
        """Return the bonus as it is now in each cell, or NaN where there is no step to score."""
        scores = np.full(self.counts.size, np.nan)
        if self.examples is not None and self.can_score_everywhere(bonus):
            points = np.array(list(product(self.shown(0).centres, self.shown(1).centres)))
            centres = np.zeros((len(points), 2), dtype=np.float32)
            centres[:, self._dimensions] = points
            taken = np.unique(self.examples.actions, axis=0)
            taken = (
                taken[:: -(-len(taken) // _MOST_ACTIONS)] if getattr(bonus, "on", "") == "state_action" else taken[:1]
            )
            batches = (Transitions(centres, np.repeat([action], len(points), axis=0), centres) for action in taken)
            scores[self._cells(points)] = np.mean([bonus.score(batch) for batch in batches], axis=0)
        elif self.examples is not None:
            scores[self._cells(self._examples[0][1])] = bonus.score(self.examples)
        return scores.reshape(self.counts.shape)

    def state_dict(self) -> dict[str, Any]:
        examples = None if self.examples is None else asdict(self.examples)
        return {"low": self.low, "width": self.width, "counts": self.counts, "examples": examples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.low, self.width, self.counts = state["low"], state["width"], state["counts"]
        steps = None if state["examples"] is None else Transitions(**state["examples"])
        self._examples = [] if steps is None else [(steps, self._points(steps.observations))]


def _map_axes(space: spaces.Space) -> np.ndarray:
    """Return the low end, the width and the number of cells of each dimension. Without bounds, the ends are NaN."""
    if isinstance(space, spaces.Box):
        low, width, bounded = finite_bounds(space)
        return np.stack([np.where(bounded, low, np.nan), width, np.full(len(low), CELLS)], axis=1)
    sizes, starts = categories(space)
    return np.stack([starts - 0.5, sizes, np.minimum(sizes, 10 * CELLS)], axis=1)


class VisitsCallback(CoverageCallback):
    """Keeps a :class:`VisitMap` beside the coverage. The figures draw both, and a checkpoint stores both.

    :param dimensions: those of the map
    :param select: those of the coverage
    """

    def __init__(self, dimensions: Any = None, select: Select = None) -> None:
        super().__init__(select)
        self._dimensions = dimensions
        self._visits: VisitMap | None = None

    def _init_callback(self) -> None:
        super()._init_callback()
        self._visits = self._visits or VisitMap(original_space(self.training_env), self._dimensions)

    def count_visits(self) -> VisitMap:
        """Return the visits up to the latest step."""
        self.count_cells()
        assert self._visits is not None
        return self._visits

    def _on_batch(self, recorded: Recorded) -> None:
        assert self._visits is not None
        self._visits.add(recorded.steps)

    def state_dict(self) -> dict[str, Any]:
        return self.count_visits().state_dict() | {"coverage": self.count_cells().state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from these visits and this coverage. Call it after ``init_callback``."""
        self.count_visits().load_state_dict(state)
        if "coverage" in state:  # older checkpoints have none
            self.count_cells().load_state_dict(state["coverage"])
