"""From lists of tasks, algorithms and bonuses to the runs of a comparison."""

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from sb3_explore.attach.normalization import original_space
from sb3_explore.bonuses.names import BONUSES
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import ALGORITHMS
from sb3_explore.experiments.runs.coverage import VisitMap
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.learning import Learner
from sb3_explore.experiments.runs.training import check_same_run, check_target
from sb3_explore.experiments.settings import NOT_OF_LEARNING, Settings, with_defaults
from sb3_explore.experiments.settings.env_ids import DEFAULT_ENV, env_id, registered_id, registering_module
from sb3_explore.experiments.settings.tables import NONE, Table, fold_keys, merge, without

_AXES = ("env", "algorithm", "exploration")
# The budget and the stopping rule decide the final return, so unlike a resumed run a comparison may not change them.
_FREE_TO_CHANGE = {*NOT_OF_LEARNING, "seed"} - {"stop_when_solved"}


class Job(NamedTuple):
    """One run, as it travels to a worker.

    :param evaluate: how many episodes its best agent plays afterwards
    """

    config: Table
    path: Path
    evaluate: int = 0


@dataclass
class Experiment:
    """One task, algorithm and bonus. Its runs differ only in seed."""

    settings: Settings
    path: Path
    seeds: range
    evaluate: int = 0

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.path / f"seed-{seed}")

    def job(self, seed: int) -> Job:
        return Job(self.settings.to_table() | {"seed": seed}, self.folder(seed).path.absolute(), self.evaluate)

    def check_stored(self) -> None:
        """Raise if any seed that the folder holds was run with other settings."""
        config = with_defaults(self.settings.to_table())
        for file in sorted(self.path.glob("seed-*/config.toml")):
            check_same_run(RunFolder(file.parent), config, _FREE_TO_CHANGE)

    def check_runnable(self) -> None:
        """Raise now what every seed would raise."""
        check_target(self.settings)
        with Learner(self.settings) as learner:
            VisitMap(original_space(learner.env), self.settings.figure_dimensions)


def plan(layers: Sequence[Mapping[str, Any]], seeds: int, out: Path, evaluate: int = 0) -> list[Experiment]:
    """Return an experiment for each combination. With no bonus named, those are the control and the preset's."""
    given = merge(*layers)
    axes: list[list[Table]] = [_choices(key, given[key]) if key in given else [{}] for key in _AXES]
    if "exploration" not in given:
        axes[-1].insert(0, {"exploration": NONE})
    experiments: dict[str, Experiment] = {}
    combinations, layers = [merge(*names) for names in itertools.product(*axes)], [fold_keys(x) for x in layers]
    named = [str(names[key]) for names in combinations for key in ("env", "exploration") if key in names]
    unversioned = (name.rpartition("-v")[0] for name in gym.registry)
    # The tasks of a module are registered only once one of them is asked for.
    named += [key for layer in layers for key in layer if ":" in key or registering_module(key)]
    scopes = fold_keys(dict.fromkeys([*ALGORITHMS, *BONUSES, NONE, *named, *gym.registry, *unversioned]))
    for names in combinations:
        settings = _resolve(layers, names, scopes)
        replace(settings, seed=settings.seed + seeds - 1)  # the last seed must be valid too
        experiment = Experiment(settings, out / settings.name, range(settings.seed, settings.seed + seeds), evaluate)
        if experiments.setdefault(settings.name, experiment) != experiment:
            raise UsageError(f"Two experiments would share the folder {experiment.path}. Rename one of them.")
    return list(experiments.values())


def _choices(key: str, value: Any) -> list[Table]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise UsageError(f"{key} is an empty list. Name at least one.")
    return [{key: item} for item in values]


def _resolve(layers: Sequence[Mapping[str, Any]], names: Table, scopes: Container[str]) -> Settings:
    """Return a combination's settings. Tables named after its task, algorithm and bonus lie over the common ones.

    :param scopes: the names that such tables may have
    """
    common = [without(layer, [*_AXES, *filter(scopes.__contains__, layer)]) for layer in layers]
    env = env_id(typed := names.get("env", DEFAULT_ENV))
    common += _tables_named(layers, [registered_id(env).rpartition("-v")[0], registered_id(env), env, str(typed)])
    chosen = Settings.resolve(*common, names)
    names = {key: getattr(chosen, key) for key in _AXES}
    return Settings.resolve(*common, *_tables_named(layers, [chosen.algorithm, chosen.exploration]), names, live=False)


def _tables_named(layers: Sequence[Mapping[str, Any]], names: list[str]) -> list[Table]:
    tables = [(key, layer[key]) for key in fold_keys(dict.fromkeys(names)) for layer in layers if key in layer]
    for key, table in tables:
        if not isinstance(table, Mapping):
            raise UsageError(f"{key} must be a table of settings, not {table!r}.")
    return [table for _, table in tables]
