"""Recorded steps that read their observations from an on-policy learner's buffer, so that no rollout is held twice."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_explore.core import Observations, Transitions
from sb3_explore.core.transitions import map_arrays, put, rows_differ, take


class RolloutSteps(NamedTuple):
    """:param views: the steps, but where an episode ends, s′ is the next episode's first observation"""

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


def whole(part: Transitions | RolloutSteps) -> Transitions:
    return part.whole() if isinstance(part, RolloutSteps) else part
