"""Each method's results across the tasks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from sb3_explore.experiments.comparing.results import Entry, control_of
from sb3_explore.experiments.comparing.statistics import Estimate, estimate_improvement, estimate_mean


@dataclass
class Aggregate:
    """A row of the table across tasks."""

    variant: str
    #: The normalised scores of each task's runs.
    scores: dict[str, np.ndarray] = field(repr=False)
    #: The share of its budget that each run took to the target, or infinity. Only tasks with a target are here.
    spent: dict[str, np.ndarray] = field(repr=False)
    #: The interquartile mean of the scores.
    score: Estimate
    #: The same of the shares, in which a run that never got there counts as its whole budget.
    budget_to_target: Estimate | None
    control: str | None
    #: The probability of improvement over each other row.
    beats: dict[str, Estimate] = field(default_factory=dict)

    @property
    def has_intervals(self) -> bool:
        """With one seed a task, every resample is the same."""
        return any(len(runs) > 1 for runs in self.scores.values())


def aggregate(entries: Sequence[Entry]) -> list[Aggregate]:
    """Return a row for each method, over the tasks on which all have a result. It takes two such tasks.

    Published results that lack one of those tasks get no row.
    """
    by_method: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        if entry.known("normalized_score"):
            by_method[entry.method][entry.env] = entry
    own = {entry.method for entry in entries if not entry.is_published} & by_method.keys()
    tasks = [env for env in dict.fromkeys(each.env for each in entries) if all(env in by_method[name] for name in own)]
    if len(tasks) < 2:
        return []
    rows = [_row([found[env] for env in tasks], entries) for found in by_method.values() if found.keys() >= set(tasks)]
    for first, second in combinations(rows, 2):
        value, low, high = found = estimate_improvement(list(first.scores.values()), list(second.scores.values()))
        first.beats[second.variant], second.beats[first.variant] = found, Estimate(1 - value, 1 - high, 1 - low)
    return rows


def _row(own: Sequence[Entry], entries: Sequence[Entry]) -> Aggregate:
    scores = {entry.env: np.array(entry.known("normalized_score")) for entry in own}
    spent = {entry.env: _shares_spent(entry) for entry in own if entry.has_target}
    to_target = estimate_mean([shares.clip(max=1) for shares in spent.values()]) if spent else None
    control = control_of(own[0], entries)
    score = estimate_mean(list(scores.values()))
    return Aggregate(own[0].method, scores, spent, score, to_target, control.method if control else None)


def _shares_spent(entry: Entry) -> np.ndarray:
    unit, figure = ("episodes", "solved_at_episode") if "episodes" in entry.config else ("timesteps", "solved_at_step")
    spent = [getattr(run, figure) for run in entry.finished]
    # The last rollout may end past the budget.
    return np.array([math.inf if count is None else min(count / entry.config[unit], 1) for count in spent])
