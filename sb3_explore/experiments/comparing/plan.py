"""From lists of tasks, algorithms, bonuses and variants to the runs of a comparison."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from sb3_explore.errors import UsageError, check_number
from sb3_explore.experience.recorder import original_space
from sb3_explore.experiments.comparing.pairing import paired_experiment
from sb3_explore.experiments.comparing.scopes import Scopes
from sb3_explore.experiments.comparing.suites import Suite, short_name
from sb3_explore.experiments.comparing.variants import OF_THE_TASK, Variant, read_variants
from sb3_explore.experiments.runs.callbacks import pickled
from sb3_explore.experiments.runs.coverage import VisitMap
from sb3_explore.experiments.runs.folder import RunFolder, run_to_start_from
from sb3_explore.experiments.runs.learning import Learner
from sb3_explore.experiments.runs.monitoring import check_evaluation
from sb3_explore.experiments.runs.training import check_same_run, check_target
from sb3_explore.experiments.settings import (
    BUDGETS,
    NAMES,
    NOT_OF_LEARNING,
    Settings,
    lay_over,
    names_in,
    resolve_stored,
    with_defaults,
)
from sb3_explore.experiments.settings.held import Held
from sb3_explore.experiments.settings.naming import DEFAULT_ENV, env_id, env_in, registered_id
from sb3_explore.experiments.settings.tables import NONE, Table, fold_keys, merge, without

# The stopping rule decides which agent a run ends with, so unlike a resumed run a comparison may not change it.
_FREE_TO_CHANGE = {*NOT_OF_LEARNING, "seed"} - {"stop_when_solved"}
OF_THE_BONUS = ("exploration", "bonus_kwargs")
# These stand among an experiment's settings in a plan, but no run reads them.
_NOT_OF_A_RUN = ("score_range", "search")


class Job(NamedTuple):
    """One run, as it travels to a worker.

    :param evaluate: how many episodes its best agent plays afterwards
    :param earlier_budgets: it trains to each of these first, as the runs that it is compared with did
    :param callbacks: pickled, beside those that ``config`` names
    """

    config: Table
    path: Path
    evaluate: int = 0
    earlier_budgets: Sequence[Table] = ()
    callbacks: bytes = pickled(None)


@dataclass
class Experiment:
    """One task, algorithm and bonus, or one variant on a task. Its runs differ only in seed.

    :param layers: what the plan gave it, without the presets
    :param has_default_bonus: the preset chose its bonus
    """

    settings: Settings
    path: Path
    seeds: range
    variant: str = ""
    layers: list[Table] = field(default_factory=list, compare=False)
    has_default_bonus: bool = field(default=False, compare=False)
    #: The returns that count as 0 and as 1 across tasks, if the plan gives them.
    score_range: tuple[float, float] | None = field(init=False, compare=False)

    def __post_init__(self) -> None:
        ends = merge(*self.layers).get("score_range")
        self.score_range = None if ends is None else _check_range(ends)

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def stored_runs(self) -> list[RunFolder]:
        """Return every run that has begun in the experiment's folder, of any seed."""
        return [RunFolder(file.parent) for file in sorted(self.path.glob("seed-*/config.toml"))]

    def check_runnable(self) -> None:
        """Raise now what a run would raise."""
        check_target(self.settings)
        for seed in self.seeds if self.settings.init else ():
            run_to_start_from(str(self.settings.init), seed)
        with Learner(self.settings) as learner:
            check_evaluation(self.settings)
            VisitMap(original_space(learner.env), self.settings.figure_dimensions)


def check_goes_on(run: RunFolder, settings: Settings) -> None:
    """Raise unless a stored run has these settings. Its budget may be smaller."""
    larger = [unit for unit in BUDGETS if 0 < run.read_config().get(unit, 0) < (getattr(settings, unit) or 0)]
    check_same_run(run, with_defaults(settings.to_table()), {*_FREE_TO_CHANGE, *larger})


def for_a_run(layers: Sequence[Mapping[str, Any]]) -> list[Table]:
    return [without(layer, _NOT_OF_A_RUN) for layer in layers]


def suite_in(layers: Sequence[Mapping[str, Any]]) -> Suite | None:
    name = merge(*map(fold_keys, layers)).get("suite")
    return None if name is None else Suite.named(name)


def plan(layers: Sequence[Mapping[str, Any]], seeds: int, out: Path) -> list[Experiment]:
    """Return an experiment for each combination. With no bonus or variant named: the control and the preset's bonus.

    Wherever ``layers`` name no setting, those of the runs in ``out`` hold.
    """
    layers, suite = [fold_keys(layer) for layer in layers], suite_in(layers)
    given = merge(*layers)
    variants = read_variants(given.get("variants", {}))
    tasks, rows = _tasks(given, suite, variants), _rows(given, variants)
    bonuses = [names.get("exploration") for _, names in rows]
    bonuses += [layer.get("exploration") for variant in variants for layer in variant.layers]
    scopes = Scopes(map(str, [*tasks, *filter(None, bonuses), *map(short_name, suite.tasks if suite else ())]))
    layers = [without(layer, ("variants", "suite")) for layer in layers]
    stored = {variant.name: _read_stored(out / variant.folder) for variant in (Variant(), *variants)}
    experiments: dict[Path, Experiment] = {}
    for typed in tasks:
        task = _Task(typed, suite.settings(typed) if suite else {}, layers, scopes, variants, stored)
        for variant, names in rows:
            for settings, own in task.resolve(variant, names):
                replace(settings, seed=settings.seed + seeds - 1)  # the last seed must be valid too
                path, numbers = out / variant.folder / settings.name, range(settings.seed, settings.seed + seeds)
                is_default = not variant.name and "exploration" not in names
                experiment = Experiment(settings, path, numbers, variant.name, own, is_default)
                if experiments.setdefault(path, experiment) != experiment:
                    raise UsageError(f"Two experiments would share the folder {path}. Rename one of them.")
    return list(experiments.values())


def _tasks(given: Table, suite: Suite | None, variants: Sequence[Variant]) -> list[Any]:
    """Return the tasks that are named, or else the suite's, or else those that the variants' files were made for."""
    usual = list(suite.tasks) if suite else [env_in(each.task) for each in variants if "env" in each.task]
    tasks = _choices("env", given.get("env", list(dict.fromkeys(usual)) or DEFAULT_ENV))
    if suite:
        suite.check_installed(tasks := list(map(suite.spelling, tasks)))
    _check_tasks(tasks, given.get("env_dir"))
    return tasks


def _rows(given: Table, variants: Sequence[Variant]) -> list[tuple[Variant, Table]]:
    """Return what is run on each task: a variant, with the algorithm and the bonus that it is given from outside."""
    algorithms, bonuses = (
        [{key: name} for name in _choices(key, given[key])] if key in given else [] for key in NAMES[1:]
    )
    heirs = [variant for variant in variants if not variant.names("exploration")]
    if heirs and len(bonuses) > 1:
        raise UsageError(f"The variant {heirs[0].name!r} must name its exploration, since the plan names several.")
    plain = [] if heirs else bonuses if bonuses or variants else [{"exploration": NONE}, {}]
    for name in {str(bonus.get("exploration")) for bonus in plain} & {variant.name for variant in variants}:
        raise UsageError(f"The bonus {name} and a variant would be rows of one name. Rename the variant.")
    pairs = [*((Variant(), bonus) for bonus in plain), *((variant, merge(*bonuses[:1])) for variant in variants)]
    return [(variant, algorithm | bonus) for algorithm in algorithms or [{}] for variant, bonus in pairs]


def _check_range(ends: Any) -> tuple[float, float]:
    if not (isinstance(ends, list | tuple) and len(ends) == 2):
        raise UsageError(f"score_range must be the returns that count as 0 and 1, as in [0, 500], not {ends!r}.")
    low = check_number("The low end of score_range", ends[0])
    return low, check_number("The high end of score_range", ends[1], low, above=True)


def _choices(key: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise UsageError(f"{key} is an empty list. Name at least one.")
    return values


def _check_tasks(tasks: Sequence[Any], folder: Any) -> None:
    """Refuse two objects with one name, such as two lambdas, which would pass for one task."""
    by_name: dict[str, Any] = {}
    for task in tasks:
        if isinstance(name := env_id(task, folder), Held) and by_name.setdefault(name, name.task) is not name.task:
            raise UsageError(f"Two of the tasks are called {name}. Give each as a function with a name of its own.")


def _read_stored(out: Path) -> dict[Path, Table]:
    """Return the settings of each experiment in a folder, with the largest budget among its runs."""
    found: dict[Path, list[Table]] = {}
    for file in sorted(out.glob("*/seed-*/config.toml")):
        with suppress(UsageError):  # a damaged run is refused only if the comparison needs it
            config = without(RunFolder(file.parent).read_config(), ["seed"])
            found.setdefault(file.parents[1], []).append(config)
    return {path: max(runs, key=lambda run: [run.get(unit, 0) for unit in BUDGETS]) for path, runs in found.items()}


class _Task:
    """The settings that one task's experiments get.

    From the bottom up, those are the suite's, the common ones, the tables of the task, the algorithm and the bonus,
    and then the same of the variant.

    :param stored: the experiments that have begun, by their variant's name
    """

    def __init__(
        self,
        typed: Any,
        of_the_suite: Table,
        layers: Sequence[Mapping[str, Any]],
        scopes: Scopes,
        variants: Sequence[Variant],
        stored: Mapping[str, dict[Path, Table]],
    ) -> None:
        self._env = env = env_id(typed)
        self._spellings = [registered_id(env).rpartition("-v")[0], registered_id(env), env, str(typed)]
        self._spellings += [short_name(env)] if of_the_suite else []
        self._of_the_suite, self._scopes = of_the_suite, scopes
        self._layers = [without(layer, NAMES) for layer in layers]
        self._stored = [
            (variant, path, config)
            for variant in (Variant(), *variants)
            for path, config in stored[variant.name].items()
            if config["env"] == env
        ]

    def resolve(self, variant: Variant, names: Table) -> Iterator[tuple[Settings, list[Table]]]:
        """Yield a row's settings and their layers. If it leaves a name out, that may stand for several stored ones."""
        common, own = (self._scoped(layers, []) for layers in (self._layers, variant.layers))
        names = names_in(merge(*common, names, *own, {"env": self._env}))
        if missing := next((key for key in NAMES if key not in names), None):
            for name in self._defaults(missing, variant, names):
                yield from self.resolve(variant, names | {missing: name})
            return
        layers = self._layers_of(variant, names)
        yield self._settings(variant, names, for_a_run(layers)), layers

    def _settings(self, variant: Variant, names: Table, layers: list[Table]) -> Settings:
        for owner, path, config in self._stored:
            if owner == variant and names.items() <= config.items():
                settings = resolve_stored(path, config, *layers)
                if settings.init and Path(config.get("init", "")).is_relative_to(settings.init):
                    return replace(settings, init=config["init"])  # its pair may have gone since
                break
        else:
            settings = Settings.resolve(*layers)
            if self._stored:
                settings = lay_over(self._like_the_stored(settings.to_table()), *layers)
        return replace(settings, init=paired_experiment(settings, variant.folder))

    def _scoped(self, layers: Sequence[Mapping[str, Any]], names: list[str]) -> list[Table]:
        return [*self._scopes.common(layers), *self._scopes.tables(layers, [*self._spellings, *names])]

    def _layers_of(self, variant: Variant, names: Table) -> list[Table]:
        scopes = [names[key] for key in NAMES[1:] if key in names]
        common, last = [self._of_the_suite, *self._scoped(self._layers, scopes)], [names, {"live": False}]
        beneath = variant.task
        if beneath.get("env", self._env) != self._env:
            # The file's budget and target are another task's, and a best.toml switches off the preset that has these.
            usual = Settings.resolve(*for_a_run(common), *last).to_table()
            beneath = {key: value for key, value in usual.items() if key in OF_THE_TASK}
        return [beneath, *common, *self._scoped(variant.layers, scopes), *last]

    def _defaults(self, key: str, variant: Variant, names: Table) -> list[str]:
        """Return the preset's algorithm or bonus, unless the folder holds only others."""
        fixed = without(names, ["exploration"]).items()
        own = [config for owner, _, config in self._stored if owner == variant]
        stored = [config[key] for config in own if fixed <= config.items() and config[key] != NONE]
        try:
            layers = self._layers_of(variant, {"env": self._env})
            usual = getattr(Settings.resolve(*for_a_run(layers), names), key)
            if usual in stored or not stored:
                return [usual]
        except UsageError:  # the settings that were given for an earlier default need not suit today's
            if not stored:
                raise
        return list(dict.fromkeys(stored))

    def _like_the_stored(self, new: Table) -> Table:
        """Give a new experiment a stored one's settings wherever the two would be alike if both were new.

        A bonus that is added later then has the same learner as its control, and an algorithm has the same task.
        """
        nearest_first = sorted(
            self._stored, key=lambda old: (old[2]["algorithm"] != new["algorithm"], old[2]["exploration"] != NONE)
        )
        for variant, _, old in nearest_first:
            with suppress(UsageError):
                today = Settings.resolve(*for_a_run(self._layers_of(variant, names_in(old)))).to_table()
                keys = without(old | new, OF_THE_BONUS) if old["algorithm"] == new["algorithm"] else OF_THE_TASK
                alike = [key for key in keys if today.get(key) == new.get(key)]
                return without(new, alike) | {key: old[key] for key in alike if key in old}
        return new
