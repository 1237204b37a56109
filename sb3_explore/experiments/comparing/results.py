"""What a comparison found: a row for each run, and for each experiment statistics that are sound on few seeds."""

import csv
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.experiments.comparing.plan import Experiment
from sb3_explore.experiments.output import as_cell
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.experiments.settings.tables import NONE
from sb3_explore.files import replacing

_RESAMPLES = 10_000
_RESAMPLES_AT_ONCE = 100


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
    #: Inside the comparison's folder.
    folder: str = ""
    error: str | None = None
    #: Whether its best agent reached the target in those fresh episodes, or None if there is no target.
    solved: bool | None = None
    #: The share of those episodes that succeeded, if the task says.
    success_rate: float | None = None

    @classmethod
    def of(cls, experiment: Experiment, seed: int, outcome: Scoreboard | str) -> "RunResult":
        """:param outcome: the run's episodes, or why it failed"""
        settings, folder = experiment.settings, experiment.folder(seed)
        name = folder.path.relative_to(experiment.path.parent).as_posix()
        result = cls(settings.env, settings.algorithm, settings.exploration, seed, folder=name)
        if isinstance(outcome, str):
            result.error = outcome
            return result
        summary = folder.read_summary()
        result.coverage, result.timesteps = summary.get("coverage"), summary["timesteps"]
        result.solved_at_episode, result.episodes = outcome.solved_at, len(outcome)
        returns, lengths, *successes = zip(*folder.read_evaluation(), strict=True)
        result.final_return, result.final_length = fmean(returns), fmean(lengths)
        if successes or outcome.has_success:
            result.success_rate = fmean(*successes) if successes else 0.0
        if (target := outcome.target_score) is not None:
            scores, share = np.array(outcome.scores(returns, lengths, *successes)), settings.target_share
            result.solved = bool(fmean(scores) >= target if share is None else np.mean(scores >= target) > share)
        return result


@dataclass
class Score:
    """A row of the table. Its figures are interquartile means over the seeds, or None where there is nothing to say."""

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


def score(experiment: Experiment, runs: Sequence[RunResult]) -> Score:
    """Score an experiment by its own among ``runs``, against the control of the same task and algorithm."""
    settings = experiment.settings
    rivals = [run for run in runs if (run.env, run.algorithm) == (settings.env, settings.algorithm)]
    own = [run for run in rivals if run.exploration == settings.exploration]
    returns = _known(own, "final_return")
    control = _known([run for run in rivals if run.exploration == NONE != settings.exploration], "final_return")
    failed = sum(run.error is not None for run in own)
    return Score(
        settings.env,
        settings.algorithm,
        settings.exploration,
        finished=len(own) - failed,
        failed=failed,
        final_return=_middle(returns),
        interval=bootstrap_interval(returns) if len(returns) > 1 else None,
        final_length=None if settings.target_length is None else _middle(_known(own, "final_length")),
        solved=sum(bool(run.solved) for run in own) if settings.has_target and failed < len(own) else None,
        beats_control=probability_of_improvement(returns, control) if returns and control else None,
        coverage=_middle(_known(own, "coverage")),
        success_rate=_middle(_known(own, "success_rate")),
    )


def _known(runs: Sequence[RunResult], name: str) -> list[float]:
    return [value for run in runs if (value := getattr(run, name)) is not None]


def _middle(values: Sequence[float]) -> float | None:
    return float(interquartile_mean(values)) if values else None


@dataclass
class Comparison:
    """What ``compare`` returns. Printed, it is the table."""

    runs: list[RunResult]
    scores: list[Score]
    #: How many fresh episodes each run's best agent played.
    evaluation_episodes: int

    @property
    def failed(self) -> list[RunResult]:
        return [run for run in self.runs if run.error is not None]

    def write_csv(self, path: Path) -> None:
        with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(field.name for field in fields(RunResult))
            writer.writerows(map(as_cell, astuple(run)) for run in self.runs)

    def __str__(self) -> str:
        tables = []
        for env in dict.fromkeys(score.env for score in self.scores):
            rows = [_cells(score) for score in self.scores if score.env == env]
            columns = [[name, *(row[name] or "-" for row in rows)] for name in rows[0] if any(r[name] for r in rows)]
            aligned = [
                [(cell.ljust if index < 2 else cell.rjust)(max(map(len, column))) for cell in column]
                for index, column in enumerate(columns)
            ]
            tables.append("\n".join([env, *("  ".join(line) for line in zip(*aligned, strict=True))]))
        return "\n\n".join([*tables, f"Each run's best agent played {self.evaluation_episodes} fresh episode(s)."])


def _cells(score: Score) -> dict[str, str]:
    return {
        "algorithm": score.algorithm,
        "exploration": score.exploration,
        "seeds": str(score.finished),
        "return (IQM)": _number(score.final_return),
        "95% interval": " to ".join(map(_number, score.interval or ())),
        "length (IQM)": _number(score.final_length),
        "success (IQM)": "" if score.success_rate is None else f"{score.success_rate:.0%}",
        "solved": "" if score.solved is None else f"{score.solved} of {score.finished}",
        "P(beats none)": "" if score.beats_control is None else f"{score.beats_control:.2f}",
        "coverage (IQM)": "" if score.coverage is None else f"{score.coverage:,.0f}",
        "failed": str(score.failed or ""),
    }


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"


def interquartile_mean(values: ArrayLike) -> np.ndarray:
    """Return the mean along the last axis, without the lowest and the highest quarter, rounded down."""
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% percentile interval of the interquartile mean. The same values give the same interval."""
    rng, ordered = np.random.default_rng(0), np.sort(values)
    shape = (_RESAMPLES_AT_ONCE, len(values))
    means = [interquartile_mean(rng.choice(ordered, shape)) for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)]
    low, high = np.percentile(means, (2.5, 97.5))
    return float(low), float(high)


def probability_of_improvement(values: Sequence[float], control: Sequence[float]) -> float:
    """Return the share of all pairs of runs in which the first beats the control's. A tie counts as half."""
    return float(np.sign(np.subtract.outer(values, control)).mean() + 1) / 2
