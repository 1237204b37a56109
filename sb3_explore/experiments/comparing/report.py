"""From a comparison's finished runs to its tables, figures and CSV files."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sb3_explore.experiments.comparing.aggregates import aggregate
from sb3_explore.experiments.comparing.comparison import Comparison
from sb3_explore.experiments.comparing.normalizing import normalize
from sb3_explore.experiments.comparing.notes import describe_differences
from sb3_explore.experiments.comparing.plan import Experiment
from sb3_explore.experiments.comparing.profiles import save_across_tasks
from sb3_explore.experiments.comparing.results import Entry, RunResult, control_of, score
from sb3_explore.experiments.comparing.suites import short_names
from sb3_explore.experiments.figures.bands import Curves, save_curves
from sb3_explore.experiments.figures.paper import save_grid
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.folder import write_rows
from sb3_explore.experiments.settings.tables import read_text
from sb3_explore.files import refuse_taken, replacing

RESULTS, CURVES = "results.csv", "curves.png"
_ACROSS_TASKS = _AGGREGATES, _SCALES, _PROFILES = "across_tasks.csv", "scales.csv", "across_tasks.pdf"
_FOR_A_PAPER = _LATEX, _MARKDOWN, _GRID = "table.tex", "table.md", "curves.pdf"
FILES = (RESULTS, CURVES, *_FOR_A_PAPER, *_ACROSS_TASKS)
_FIRST_COLUMNS = "env,algorithm,exploration,seed,final_return,"


def check_folder(folder: Path) -> None:
    """Raise if the comparison would overwrite files that are not its own."""
    if not _header(folder).startswith(_FIRST_COLUMNS):
        refuse_taken(folder, FILES)


def _header(folder: Path) -> str:
    return read_text(folder / RESULTS).partition("\n")[0] if (folder / RESULTS).exists() else ""


def read_entries(experiments: Sequence[Experiment], errors: Mapping[Path, str], folder: Path) -> list[Entry]:
    """:param errors: why each failed run failed, by its absolute path"""
    entries = []
    for experiment, method in zip(experiments, _methods(experiments), strict=True):
        settings = experiment.settings
        names = settings.env, settings.algorithm, settings.exploration
        label = method if experiment.variant else f"{settings.algorithm}, {settings.exploration}"
        runs, curves = [], Curves(settings.env, label, [], [], by_steps=not settings.episodes)
        for seed in experiment.seeds:
            run = experiment.folder(seed)
            path, error = run.path.relative_to(folder).as_posix(), errors.get(run.path.absolute())
            runs.append(RunResult(*names, seed, folder=path, error=error, variant=method))
            if error is None:
                curves.boards.append(run.read_episodes())
                curves.coverage.append(run.read_coverage())
                runs[-1].read(run, curves.boards[-1])
        entries.append(Entry(method, settings.to_table(), runs, curves, is_variant=bool(experiment.variant)))
    return entries


def _methods(experiments: Sequence[Experiment]) -> list[str]:
    """Name each experiment's row so that it is the same on every task, where presets may choose differently."""
    defaults = [each.settings for each in experiments if each.has_default_bonus]
    bonuses = {each.exploration for each in defaults}
    varies = len(bonuses) > 1 and len({(each.env, each.algorithm) for each in defaults}) == len(defaults)
    names = [
        each.variant or ("default" if each.has_default_bonus and varies else each.settings.exploration)
        for each in experiments
    ]
    counts = Counter((each.settings.env, name) for each, name in zip(experiments, names, strict=True))
    shared = {name for (_, name), count in counts.items() if count > 1}
    return [
        f"{each.settings.algorithm}, {name}" if name in shared else name
        for each, name in zip(experiments, names, strict=True)
    ]


def judge(
    experiments: Sequence[Experiment], entries: Sequence[Entry], evaluate: int, notes: Sequence[str]
) -> Comparison:
    """:param notes: go beneath the tables, before those that the entries call for"""
    tasks = {each.settings.env: each for each in reversed(experiments)}
    by_task = {env: [entry for entry in entries if entry.env == env] for env in dict.fromkeys(x.env for x in entries)}
    judged = {env: own for env, own in by_task.items() if any(entry.known("final_return") for entry in own)}
    scales = {env: normalize(tasks[env], own) for env, own in judged.items()} if len(judged) > 1 else {}
    entries = [entry for own in by_task.values() for entry in own]
    comparison = Comparison(
        runs=[run for entry in entries for run in entry.runs],
        scores=[score(entry, control_of(entry, entries)) for entry in entries],
        evaluation_episodes=evaluate,
        across_tasks={row.variant: row for row in aggregate(entries)},
        scales=scales,
    )
    comparison.notes = [*notes, *_explanations(comparison, entries), *describe_differences(entries)]
    return comparison


def _explanations(comparison: Comparison, entries: Sequence[Entry]) -> Iterator[str]:
    controls = dict.fromkeys(control.method for entry in entries if (control := control_of(entry, entries)))
    if controls and any(entry.is_variant or entry.is_published for entry in entries):
        yield f"Control: {' or '.join(controls)}."
    if not comparison.across_tasks:
        return
    shared = next(iter(comparison.across_tasks.values())).scores
    sources = Counter(comparison.scales[env].source for env in shared)
    listed = "; ".join(f"{source}, on {count} task(s)" for source, count in sources.items())
    yield f"Normalised scores run from 0 to 1 over these ranges: {listed}."
    if others := [entry.env for entry in entries if entry.env not in shared]:
        names = ", ".join(short_names(others).values())
        yield f"The figures across tasks leave out {names}, where a row has no result."


def write_tables(comparison: Comparison, folder: Path) -> None:
    if "variant" not in _header(folder).split(","):  # an earlier release wrote none of these, so they are the user's
        for path in filter(Path.exists, (folder / name for name in (*_FOR_A_PAPER, *_ACROSS_TASKS))):
            warnings.warn(f"{path} is now {path.rename(path.with_stem(f'{path.stem}-yours'))}.", stacklevel=2)
    comparison.write_csv(folder / RESULTS)
    for name, text in (_LATEX, comparison.to_latex()), (_MARKDOWN, comparison.to_markdown()):
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")
    for name in _ACROSS_TASKS:  # they may be about an earlier command's tasks
        (folder / name).unlink(missing_ok=True)
    if comparison.across_tasks:
        header = "variant", "statistic", "against", "value", "low", "high"
        write_rows(folder / _AGGREGATES, header, _aggregate_rows(comparison))
        scales = ((env, *scale) for env, scale in comparison.scales.items())
        write_rows(folder / _SCALES, ("env", "figure", "low", "high", "source"), scales)


def _aggregate_rows(comparison: Comparison) -> Iterator[tuple[Any, ...]]:
    for name, row in comparison.across_tasks.items():
        found = [("normalized_iqm", "", row.score), ("budget_to_target_iqm", "", row.budget_to_target)]
        found += [("probability_of_improvement", other, estimate) for other, estimate in row.beats.items()]
        for statistic, other, estimate in found:
            if estimate is not None:
                yield name, statistic, other, estimate.value, *(estimate[1:] if row.has_intervals else (None, None))


def save_figures(comparison: Comparison, entries: Sequence[Entry], folder: Path) -> None:
    with warning_on_failure(f"Saving {folder / CURVES}"):
        save_curves([entry.curves for entry in entries], folder / CURVES)
    titles, methods = short_names([entry.env for entry in entries]), list(dict.fromkeys(x.method for x in entries))
    with warning_on_failure(f"Saving {folder / _GRID}"):
        save_grid([each.curves._replace(task=titles[each.env], label=each.method) for each in entries], folder / _GRID)
    if comparison.across_tasks:
        with warning_on_failure(f"Saving {folder / _PROFILES}"):
            rows = {methods.index(name): row for name, row in comparison.across_tasks.items()}
            save_across_tasks(rows, folder / _PROFILES)
