"""The plan that an agent follows for an episode, and the record of that episode."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


class Episode(NamedTuple):
    """One episode of n steps."""

    states: list[Any]  # n + 1 of them, the last being None after termination
    actions: list[int]  # counted from 0
    rewards: list[float]


class Plan(Protocol):
    """A deterministic policy for one episode."""

    def act(self, step: int, state: Any) -> int: ...


@dataclass(frozen=True)
class TablePlan:
    """A plan over all the states of a finite space."""

    policy: np.ndarray  # [H, S]
    values: np.ndarray | None = None  # [H + 1, S], with rewards mapped to [0, 1]

    def act(self, step: int, state: int) -> int:
        return self.policy.item(step, state)
