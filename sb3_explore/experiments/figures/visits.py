"""Where an agent has been, on a plane through its observations."""

from dataclasses import asdict
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.features.spaces import Selection, categories, finite_bounds, flat_size

CELLS = 40
_MOST_ACTIONS = 16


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
            self.labels = [f"observation[{index}]" for index in chosen] if size > 1 else ["observation", ""]
            every_axis = np.concatenate([_axes(part) for part in parts])
            axes = [*every_axis[self._dimensions], (-0.5, 1, 1)][:2]
        self.low, self.width, cells = np.array(axes, dtype=np.float64).T
        self._grows = np.isnan(self.low)
        self.counts = np.zeros(cells.astype(int), dtype=np.int64)
        # Steps with their points, oldest first. Pictures are large, so they are merged only as they pile up.
        self._examples: list[tuple[Transitions, np.ndarray]] = []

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
        shape = np.array(self.counts.shape)
        cells = np.floor((points - self.low) * shape / self.width).clip(0, shape - 1).astype(np.intp)
        return cells[:, 0] * shape[1] + cells[:, 1]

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
            cells = np.indices(self.counts.shape).reshape(2, -1).T
            centres = np.zeros((len(cells), 2), dtype=np.float32)
            centres[:, self._dimensions] = self.low + (cells + 0.5) * self.width / self.counts.shape
            taken = np.unique(self.examples.actions, axis=0)
            taken = (
                taken[:: -(-len(taken) // _MOST_ACTIONS)] if getattr(bonus, "on", "") == "state_action" else taken[:1]
            )
            batches = (Transitions(centres, np.repeat([action], len(cells), axis=0), centres) for action in taken)
            scores = np.mean([bonus.score(batch) for batch in batches], axis=0)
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


def _axes(space: spaces.Space) -> np.ndarray:
    """Return the low end, the width and the number of cells of each dimension. Without bounds, the ends are NaN."""
    if isinstance(space, spaces.Box):
        low, width, bounded = finite_bounds(space)
        return np.stack([np.where(bounded, low, np.nan), width, np.full(len(low), CELLS)], axis=1)
    sizes, starts = categories(space)
    return np.stack([starts - 0.5, sizes, np.minimum(sizes, 10 * CELLS)], axis=1)
