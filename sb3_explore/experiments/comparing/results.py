"""What a comparison found on each task: a row for each run, and each method's statistics over its seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np

from sb3_explore.experiments.comparing.statistics import (
    bootstrap_interval,
    interquartile_mean,
    probability_of_improvement,
)
from sb3_explore.experiments.figures.bands import Curves
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard, make_board
from sb3_explore.experiments.settings.tables import NONE, Table


@dataclass
class RunResult:
    """A row of results.csv. A failed run has its ``error`` and no figures."""

    env: str
    algorithm: str
    exploration: str
    seed: int
    #: Means over the fresh episodes that its best agent played.
    final_return: float | None = None
    final_length: float | None = None
    coverage: int | None = None
    #: When its agent's running average first reached the target. This and the next two count the explorer's too.
    solved_at_episode: int | None = None
    episodes: int | None = None
    timesteps: int | None = None
    #: Inside the comparison's folder. A published run has none.
    folder: str = ""
    error: str | None = None
    #: Whether its best agent reached the target in those fresh episodes, or None if there is no target.
    solved: bool | None = None
    #: The share of those episodes that succeeded, if the task says.
    success_rate: float | None = None
    #: Its row in the tables: the variant's name, or else the bonus's.
    variant: str = ""
    solved_at_step: int | None = None
    #: Only in a comparison on several tasks.
    normalized_score: float | None = None

    def read(self, folder: RunFolder, board: Scoreboard) -> None:
        """Take the figures of a finished run with these episodes."""
        summary = folder.read_summary()
        self.coverage, self.timesteps, self.episodes = summary.get("coverage"), summary["timesteps"], len(board)
        self.solved_at_episode, self.solved_at_step = board.solved_at, board.solved_at_step
        returns, lengths, *successes = zip(*folder.read_evaluation(), strict=True)
        self.final_return, self.final_length = fmean(returns), fmean(lengths)
        if successes or board.has_success:
            self.success_rate = fmean(*successes) if successes else 0.0
        if (target := board.target_score) is not None:
            scores, share = np.array(board.scores(returns, lengths, *successes)), board.target_share
            self.solved = bool(fmean(scores) >= target if share is None else np.mean(scores >= target) > share)


@dataclass
class Entry:
    """One method's runs on one task. A method is a variant, or a bonus under an algorithm, or published results."""

    method: str
    config: Table
    runs: list[RunResult]
    curves: Curves
    is_variant: bool = False
    is_published: bool = False

    @property
    def env(self) -> str:
        return self.config["env"]

    @property
    def finished(self) -> list[RunResult]:
        return [run for run in self.runs if run.error is None]

    @property
    def has_target(self) -> bool:
        return make_board(self.config).target_score is not None

    def known(self, figure: str) -> list[float]:
        return [value for run in self.runs if (value := getattr(run, figure)) is not None]


def control_of(entry: Entry, entries: Sequence[Entry]) -> Entry | None:
    """Return the task's first entry with no bonus under the same algorithm.

    Failing that, a variant takes another algorithm's, and any entry takes a published one.
    """
    controls = [each for each in entries if each.env == entry.env and each.config["exploration"] == NONE]
    alike = [each for each in controls if each.config["algorithm"] == entry.config["algorithm"]]
    others = [each for each in controls if entry.is_variant or each.is_published]
    control = next(iter(alike or others), None)
    return None if control is entry else control


@dataclass
class Score:
    """A row of a task's table. Its figures are interquartile means over the seeds, or None if there is none."""

    env: str
    algorithm: str
    exploration: str
    finished: int
    failed: int
    final_return: float | None
    interval: tuple[float, float] | None
    #: Only for a task whose target is a length.
    final_length: float | None
    solved: int | None
    beats_control: float | None
    coverage: float | None
    success_rate: float | None = None
    variant: str = ""
    #: The median, which is infinite unless more than half of the seeds got there.
    steps_to_target: float | None = None


def score(entry: Entry, control: Entry | None) -> Score:
    returns, rivals = entry.known("final_return"), control.known("final_return") if control else []
    verdicts, steps = entry.known("solved"), [run.solved_at_step or math.inf for run in entry.finished]
    return Score(
        entry.env,
        entry.config["algorithm"],
        entry.config["exploration"],
        finished=len(entry.finished),
        failed=len(entry.runs) - len(entry.finished),
        final_return=_middle(returns),
        interval=bootstrap_interval(returns) if len(returns) > 1 else None,
        final_length=_middle(entry.known("final_length")) if "target_length" in entry.config else None,
        solved=int(sum(verdicts)) if verdicts else None,
        beats_control=float(probability_of_improvement(returns, rivals)) if returns and rivals else None,
        coverage=_middle(entry.known("coverage")),
        success_rate=_middle(entry.known("success_rate")),
        variant=entry.method,
        steps_to_target=median(steps) if steps and entry.has_target else None,
    )


def _middle(values: Sequence[float]) -> float | None:
    return float(interquartile_mean(values)) if values else None
