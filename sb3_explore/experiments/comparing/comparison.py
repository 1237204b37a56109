"""What ``compare`` returns, and how its figures are laid out in tables."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from sb3_explore.experiments.comparing.aggregates import Aggregate
from sb3_explore.experiments.comparing.markup import Bold, Sheet, as_latex, as_markdown, as_text
from sb3_explore.experiments.comparing.normalizing import Scale
from sb3_explore.experiments.comparing.results import RunResult, Score
from sb3_explore.experiments.comparing.statistics import Estimate
from sb3_explore.experiments.comparing.suites import short_names
from sb3_explore.experiments.runs.folder import write_rows


@dataclass
class Comparison:
    """What ``compare`` returns. Printed, it is the table."""

    #: The rows of results.csv.
    runs: list[RunResult]
    #: The rows of each task's table.
    scores: list[Score]
    #: How many fresh episodes each run's best agent played.
    evaluation_episodes: int
    #: The rows of the table across tasks, by their names. With one task, there are none.
    across_tasks: dict[str, Aggregate] = field(default_factory=dict)
    #: What counts as 0 and as 1 on each task.
    scales: dict[str, Scale] = field(default_factory=dict)
    #: The sentences beneath the tables.
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[RunResult]:
        """The runs that failed."""
        return [run for run in self.runs if run.error is not None]

    def write_csv(self, path: Path) -> None:
        write_rows(path, (column.name for column in fields(RunResult)), map(astuple, self.runs))

    def __str__(self) -> str:
        sheets = [self._of_task(env, env) for env in self._tasks]
        if self.across_tasks:
            sheets.append(self._across(f"Across {len(self._shared_tasks)} tasks, with 95% intervals"))
        return as_text(sheets, self._notes)

    def to_markdown(self) -> str:
        """Return the text of table.md."""
        return as_markdown([sheet for _, sheet in self._for_a_paper()], self._notes)

    def to_latex(self) -> str:
        """Return the text of table.tex."""
        return as_latex(dict(self._for_a_paper()), self._notes)

    @property
    def _tasks(self) -> dict[str, str]:
        return short_names([score.env for score in self.scores])

    @property
    def _shared_tasks(self) -> list[str]:
        return list(next(iter(self.across_tasks.values())).scores)

    @property
    def _notes(self) -> list[str]:
        return [f"Each run's best agent played {self.evaluation_episodes} fresh episode(s).", *self.notes]

    @property
    def _has_variants(self) -> bool:
        return any(score.variant not in _plain_names(score) for score in self.scores)

    def _of_task(self, env: str, caption: str) -> Sheet:
        scores = [score for score in self.scores if score.env == env]
        rows = [_cells(score, self._has_variants, _any_reached(scores)) for score in scores]
        return Sheet.of(caption, rows, names=2 + self._has_variants)

    def _across(self, caption: str) -> Sheet:
        rows = [
            {
                "variant": name,
                "normalised score (IQM)": _estimate(row, row.score),
                "P(beats control)": _estimate(row, row.beats.get(row.control or "")),
                "reached the target": _reached(row),
                "share of budget to it (IQM)": _estimate(row, row.budget_to_target),
            }
            for name, row in self.across_tasks.items()
        ]
        return Sheet.of(caption, rows)

    def _for_a_paper(self) -> Iterator[tuple[str, Sheet]]:
        """Yield each table with its label."""
        counts = sorted({score.finished for score in self.scores})
        seeds = f"{counts[0]} seed(s)" if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
        if len(self._tasks) == 1:
            ((env, name),) = self._tasks.items()
            yield "returns", self._of_task(env, f"Results on {name}. IQM is the interquartile mean over {seeds}.")
            return
        caption = f"Final return: the interquartile mean (IQM) over {seeds}, with its 95% bootstrap interval."
        yield "returns", self._by_task(caption, attrgetter("final_return"), _return_and_interval)
        if any(score.success_rate is not None for score in self.scores):
            caption = "Final success rate: the IQM over the seeds."
            yield "success", self._by_task(caption, attrgetter("success_rate"), lambda x: _share(x.success_rate))
        if _any_reached(self.scores):
            caption = "Steps until the running average in training reaches the target: the median over the seeds."
            yield (
                "steps",
                self._by_task(caption, attrgetter("steps_to_target"), lambda x: _steps(x.steps_to_target), min),
            )
        if rows := self.across_tasks:
            caption = f"Across {len(self._shared_tasks)} tasks, with 95% stratified bootstrap intervals."
            yield "across-tasks", self._across(caption)
        if len(rows) > 2:
            caption = "The probability that the row improves on the column, across tasks."
            cells = [[name, *(_estimate(row, row.beats.get(x)) or "-" for x in rows)] for name, row in rows.items()]
            yield "improvement", Sheet(caption, ["", *rows], cells)

    def _by_task(
        self, caption: str, merit: Callable[[Score], Any], spell: Callable[[Score], str], pick: Callable = max
    ) -> Sheet:
        """Lay out one figure by task and method, with the longer of the two lists down the page."""
        methods, rows = list(dict.fromkeys(score.variant for score in self.scores)), []
        for env, name in self._tasks.items():
            scores = [score for score in self.scores if score.env == env and merit(score) is not None]
            merits = set(map(merit, scores))
            best = pick(merits) if len(merits) > 1 else None
            cells = {score.variant: (Bold if merit(score) == best else str)(spell(score)) for score in scores}
            rows += [[name, *(cells.get(method, "-") for method in methods)]] if cells else []
        sheet = Sheet(f"{caption} Each task's best is bold.", ["task", *methods], rows)
        return sheet.transposed("variant") if len(methods) > len(self._tasks) else sheet


def _any_reached(scores: Sequence[Score]) -> bool:
    return any(math.isfinite(score.steps_to_target or math.inf) for score in scores)


def _return_and_interval(score: Score) -> str:
    return _number(score.final_return) + _bracketed(score.interval, _number)


def _plain_names(score: Score) -> tuple[str, str]:
    return score.exploration, f"{score.algorithm}, {score.exploration}"


def _cells(score: Score, has_variants: bool, was_reached: bool) -> dict[str, str]:
    beats = "" if score.beats_control is None else f"{score.beats_control:.2f}"
    return {
        "variant": score.variant if has_variants else "",
        "algorithm": score.algorithm,
        "exploration": score.exploration,
        "seeds": str(score.finished),
        "return (IQM)": _number(score.final_return),
        "95% interval": " to ".join(map(_number, score.interval or ())),
        "length (IQM)": _number(score.final_length),
        "success (IQM)": _share(score.success_rate),
        "solved": "" if score.solved is None else f"{score.solved} of {score.finished}",
        "steps to target": _steps(score.steps_to_target) if was_reached else "",
        "P(beats control)" if has_variants else "P(beats none)": beats,
        "coverage (IQM)": "" if score.coverage is None else f"{score.coverage:,.0f}",
        "failed": str(score.failed or ""),
    }


def _reached(row: Aggregate) -> str:
    shares = [share for task in row.spent.values() for share in task]
    return f"{sum(map(math.isfinite, shares))} of {len(shares)}" if shares else ""


def _estimate(row: Aggregate, estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    return _decimals(estimate.value) + _bracketed(estimate[1:] if row.has_intervals else None, _decimals)


def _bracketed(ends: Sequence[float] | None, spell: Callable[[float], str]) -> str:
    return f" [{', '.join(map(spell, ends))}]" if ends else ""


def _decimals(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def _steps(count: float | None) -> str:
    return "" if count is None else "never" if math.isinf(count) else f"{count:,.0f}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"
