"""From lists of tasks, algorithms and bonuses to the runs of a comparison."""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_explore.bonuses.names import BONUSES
from sb3_explore.errors import UsageError
from sb3_explore.experience.recorder import original_space
from sb3_explore.experiments.algorithms import ALGORITHMS
from sb3_explore.experiments.runs.callbacks import pickled
from sb3_explore.experiments.runs.coverage import VisitMap
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.learning import Learner
from sb3_explore.experiments.runs.monitoring import check_evaluation
from sb3_explore.experiments.runs.training import check_same_run, check_target
from sb3_explore.experiments.settings import (
    BUDGETS,
    NAMES,
    NOT_OF_LEARNING,
    TARGETS,
    Settings,
    lay_over,
    names_in,
    resolve_stored,
    with_defaults,
)
from sb3_explore.experiments.settings.held import Held
from sb3_explore.experiments.settings.naming import DEFAULT_ENV, env_id, registered_id, registering_module
from sb3_explore.experiments.settings.tables import NONE, Table, fold_keys, merge, without

# The stopping rule decides which agent a run ends with, so unlike a resumed run a comparison may not change it.
_FREE_TO_CHANGE = {*NOT_OF_LEARNING, "seed"} - {"stop_when_solved"}
_OF_THE_BONUS = ("exploration", "bonus_kwargs")
_OF_THE_TASK = (*BUDGETS, *TARGETS, "target_window", "target_share", "env_kwargs")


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
    """One task, algorithm and bonus. Its runs differ only in seed."""

    settings: Settings
    path: Path
    seeds: range

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def stored_runs(self) -> list[RunFolder]:
        """Return every run that has begun in the experiment's folder, of any seed."""
        return [RunFolder(file.parent) for file in sorted(self.path.glob("seed-*/config.toml"))]

    def check_runnable(self) -> None:
        """Raise now what every seed would raise."""
        check_target(self.settings)
        with Learner(self.settings) as learner:
            check_evaluation(self.settings)
            VisitMap(original_space(learner.env), self.settings.figure_dimensions)


def check_goes_on(run: RunFolder, settings: Settings) -> None:
    """Raise unless a stored run has these settings. Its budget may be smaller."""
    larger = [unit for unit in BUDGETS if 0 < run.read_config().get(unit, 0) < (getattr(settings, unit) or 0)]
    check_same_run(run, with_defaults(settings.to_table()), {*_FREE_TO_CHANGE, *larger})


def plan(layers: Sequence[Mapping[str, Any]], seeds: int, out: Path) -> list[Experiment]:
    """Return an experiment for each combination. With no bonus named, those are the control and the preset's.

    Wherever ``layers`` name no setting, those of the runs in ``out`` hold.
    """
    given = merge(*layers)
    axes: list[list[Table]] = [_choices(key, given[key]) if key in given else [{}] for key in NAMES]
    _check_tasks([names["env"] for names in axes[0] if names], given.get("env_dir"))
    if "exploration" not in given:
        axes[-1].insert(0, {"exploration": NONE})
    experiments: dict[str, Experiment] = {}
    combinations, layers = [merge(*names) for names in itertools.product(*axes)], [fold_keys(x) for x in layers]
    named = [str(names[key]) for names in combinations for key in ("env", "exploration") if key in names]
    unversioned = (name.rpartition("-v")[0] for name in gym.registry)
    # The tasks of a module are registered only once one of them is asked for.
    named += [key for layer in layers for key in layer if ":" in key or registering_module(key)]
    scopes = fold_keys(dict.fromkeys([*ALGORITHMS, *BONUSES, NONE, *named, *gym.registry, *unversioned]))
    stored = _read_stored(out)
    for names in combinations:
        for settings in _Task(names.get("env", DEFAULT_ENV), layers, scopes, stored).resolve(names):
            replace(settings, seed=settings.seed + seeds - 1)  # the last seed must be valid too
            experiment = Experiment(settings, out / settings.name, range(settings.seed, settings.seed + seeds))
            if experiments.setdefault(settings.name, experiment) != experiment:
                raise UsageError(f"Two experiments would share the folder {experiment.path}. Rename one of them.")
    return list(experiments.values())


def _choices(key: str, value: Any) -> list[Table]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise UsageError(f"{key} is an empty list. Name at least one.")
    return [{key: item} for item in values]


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
    """The settings that one task's experiments get. Tables named after a task, algorithm or bonus lie over the rest.

    :param scopes: the names that such tables may have
    """

    def __init__(
        self, typed: Any, layers: Sequence[Mapping[str, Any]], scopes: Container[str], stored: dict[Path, Table]
    ) -> None:
        env = env_id(typed)
        spellings = [registered_id(env).rpartition("-v")[0], registered_id(env), env, str(typed)]
        self._layers = layers
        self._common = [without(layer, [*NAMES, *filter(scopes.__contains__, layer)]) for layer in layers]
        self._common += [*_tables_named(layers, spellings), {"env": env}]
        self._stored = {path: config for path, config in stored.items() if config["env"] == env}

    def resolve(self, names: Table) -> Iterator[Settings]:
        """Yield the settings of a combination. If it leaves a name out, that may stand for several stored ones."""
        names = names_in(merge(*self._common, names))
        if missing := next((key for key in NAMES if key not in names), None):
            for name in self._defaults(missing, names):
                yield from self.resolve(names | {missing: name})
            return
        layers = self._layers_of(names)
        for path, config in self._stored.items():
            if names.items() <= config.items():
                yield resolve_stored(path, config, *layers)
                return
        new = Settings.resolve(*layers)
        yield lay_over(self._like_the_stored(new.to_table()), *layers) if self._stored else new

    def _layers_of(self, names: Table) -> list[Table]:
        own = _tables_named(self._layers, [names["algorithm"], names["exploration"]])
        return [*self._common, *own, names, {"live": False}]

    def _defaults(self, key: str, names: Table) -> list[str]:
        """Return the preset's algorithm or bonus, unless the folder holds only others."""
        fixed = without(names, ["exploration"]).items()
        stored = [config[key] for config in self._stored.values() if fixed <= config.items() and config[key] != NONE]
        try:
            usual = getattr(Settings.resolve(*self._common, names), key)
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
            self._stored.values(), key=lambda old: (old["algorithm"] != new["algorithm"], old["exploration"] != NONE)
        )
        for old in nearest_first:
            with suppress(UsageError):
                today = Settings.resolve(*self._layers_of(names_in(old))).to_table()
                keys = without(old | new, _OF_THE_BONUS) if old["algorithm"] == new["algorithm"] else _OF_THE_TASK
                alike = [key for key in keys if today.get(key) == new.get(key)]
                return without(new, alike) | {key: old[key] for key in alike if key in old}
        return new


def _tables_named(layers: Sequence[Mapping[str, Any]], names: list[str]) -> list[Table]:
    tables = [(key, layer[key]) for key in fold_keys(dict.fromkeys(names)) for layer in layers if key in layer]
    for key, table in tables:
        if not isinstance(table, Mapping):
            raise UsageError(f"{key} must be a table of settings, not {table!r}.")
    return [table for _, table in tables]
