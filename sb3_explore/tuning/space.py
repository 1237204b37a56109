"""Search spaces: for each setting, a list of choices or a table of ``low``, ``high``, ``log`` and ``step``."""

import json
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

import optuna
import tomli
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_explore.errors import UsageError, check_number, unknown
from sb3_explore.experiments.algorithms import ON_POLICY
from sb3_explore.experiments.keywords import check_keyword
from sb3_explore.experiments.tables import NONE, Table, merge

_RANGE_KEYS = ("low", "high", "log", "step")


def entries(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting's dotted name with its range or choices."""
    for key, entry in space.items():
        if isinstance(entry, Mapping) and not entry.keys() & set(_RANGE_KEYS):
            yield from entries(entry, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", entry


def default_space(algorithm: str, exploration: str) -> Table:
    """Return the space that is searched unless the user changes it."""
    tables = tomli.loads(resources.files(__package__).joinpath("spaces.toml").read_text("utf-8"))
    bonus = {} if exploration == NONE else tables.get(exploration, tables["other_bonus"])
    family = tables["on_policy" if algorithm in ON_POLICY else "off_policy"]
    return dict(entries(merge(family, tables.get(algorithm, {}), bonus)))


class SearchSpace:
    def __init__(self, space: Table) -> None:
        if not space:
            raise UsageError("There is nothing to search: every setting is fixed. Add one under search.")
        self.table = space
        self._distributions = {name: _distribution(name, entry) for name, entry in space.items()}

    def suggest(self, trial: optuna.trial.BaseTrial) -> Table:
        """Return the trial's settings, by dotted name."""
        params: Table = {}
        for name, among in self._distributions.items():
            if isinstance(among, CategoricalDistribution):
                params[name] = trial.suggest_categorical(name, among.choices)
            elif isinstance(among, IntDistribution):
                params[name] = trial.suggest_int(name, among.low, among.high, step=among.step, log=among.log)
            elif isinstance(among, FloatDistribution):
                params[name] = trial.suggest_float(name, among.low, among.high, step=among.step, log=among.log)
        return self.settings(params)

    def settings(self, params: Mapping[str, Any]) -> Table:
        """Turn Optuna's parameters into settings."""
        return {
            name: next(choice for choice in entry if _label(choice) == params[name])
            if isinstance(entry, list)
            else params[name]
            for name, entry in self.table.items()
        }

    def params(self, settings: Mapping[str, Any]) -> Table:
        """Return Optuna's parameters for those of the settings that lie in the space."""
        params: Table = {}
        for name, entry in self.table.items():
            value = settings.get(name)
            if isinstance(entry, list):
                params |= {name: _label(value)} if value in entry else {}
            elif isinstance(value, int | float) and entry["low"] <= value <= entry["high"]:
                params[name] = value
        return params

    def extremes(self) -> Iterator[Table]:
        """Yield a few trials' settings, which between them hold every choice and every end of a range."""
        ends = {name: e if isinstance(e, list) else (e["low"], e["high"]) for name, e in self.table.items()}
        for index in range(max(map(len, ends.values()))):
            yield {name: values[min(index, len(values) - 1)] for name, values in ends.items()}


def _label(choice: Any) -> Any:
    """Optuna stores only numbers and text, so a choice such as [64, 64] goes by its JSON."""
    return json.dumps(choice) if isinstance(choice, list | dict) else choice


def _distribution(name: str, entry: Any) -> BaseDistribution:
    if isinstance(entry, list) and entry:
        return CategoricalDistribution([_label(choice) for choice in entry])
    if not isinstance(entry, dict):
        raise UsageError(f"search.{name} must be a list of choices, or a table with low and high, not {entry!r}.")
    for key in entry.keys() - set(_RANGE_KEYS):
        raise unknown(f"part of search.{name}", key, _RANGE_KEYS)
    for key in ("low", "high"):
        check_number(f"search.{name}.{key}", entry.get(key))
    check_keyword(f"search.{name}.log", entry.get("log", False), default=False)
    is_whole = all(isinstance(entry.get(key, 1), int) for key in ("low", "high", "step"))
    try:
        return IntDistribution(**entry) if is_whole else FloatDistribution(**entry)
    except (TypeError, ValueError) as error:
        raise UsageError(f"search.{name} is not a range that can be searched: {error}") from error
