"""The ``on`` keyword: which part of a step is new or familiar."""

import numpy as np

from sb3_explore.core import Observations, Transitions
from sb3_explore.errors import choose


def check_on(on: str) -> str:
    return choose("value of on", on, ("state", "next_state", "state_action"))


def states(batch: Transitions, on: str) -> Observations:
    return batch.next_observations if on == "next_state" else batch.observations


def subject(batch: Transitions, on: str) -> tuple[Observations, np.ndarray | None]:
    """Return the states that are judged, and the actions if they are judged too."""
    return states(batch, on), batch.actions if on == "state_action" else None
