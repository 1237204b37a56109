"""Putting the final results of different tasks on one scale."""

from collections.abc import Sequence
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sb3_explore.experience.masks import MaskLayout, MaskReader
from sb3_explore.experiments.comparing.plan import Experiment
from sb3_explore.experiments.comparing.results import Entry
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.evaluation import evaluation_envs
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.experiments.settings import Settings

_RANDOM_EPISODES = 20
# No further episode begins after this many steps.
_RANDOM_STEPS = 20_000


class Scale(NamedTuple):
    """The values of a run's ``figure`` that count as 0 and as 1, and in words where those come from."""

    figure: str
    low: float
    high: float
    source: str


def normalize(experiment: Experiment, entries: Sequence[Entry]) -> Scale:
    """Give each run of a task its normalised score.

    :param experiment: any of that task's
    """
    scale = _scale(experiment, [value for entry in entries for value in entry.known("final_return")])
    for run in (run for entry in entries for run in entry.runs if run.final_return is not None):
        run.normalized_score = ((getattr(run, scale.figure) or 0) - scale.low) / (scale.high - scale.low)
    return scale


def _scale(experiment: Experiment, returns: Sequence[float]) -> Scale:
    settings = experiment.settings
    if ends := experiment.score_range:
        return Scale("final_return", *ends, "score_range")
    if settings.target_success is not None:
        return Scale("success_rate", 0, settings.target_success, "no success to the target")
    low, start = min(returns), "the worst run"
    with warning_on_failure(f"Playing {settings.env} at random"):
        low, start = _random_return(settings), "random play"
    for high, end in (settings.target_return, "the target"), (max(returns), "the best run"):
        if high is not None and high > low:
            return Scale("final_return", low, high, f"{start} to {end}")
    return Scale("final_return", low, low + (abs(low) or 1), f"no run beats {start}")


def _random_return(settings: Settings) -> float:
    returns: list[float] = []
    with closing(evaluation_envs(settings, 1)) as venv:
        venv.seed(0)
        venv.action_space.seed(0)
        venv.reset()
        steps, reader, space = 0, MaskReader(venv), venv.action_space
        while len(returns) < _RANDOM_EPISODES and steps < _RANDOM_STEPS:
            raise_if_stop_requested()
            masks = reader.read()
            action = space.sample() if masks is None else MaskLayout(space).draw(masks[0], space.np_random)
            *_, (info,) = venv.step(np.array([action]))
            if "episode" in info:
                returns.append(info["episode"]["r"])
                steps += info["episode"]["l"]
    return fmean(returns)
