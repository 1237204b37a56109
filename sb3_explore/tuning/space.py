"""Search spaces: for each setting, a list of choices or a table of ``low``, ``high``, ``log`` and ``step``."""

import json
import math
from collections.abc import Iterator, Mapping
from importlib import resources
from inspect import Parameter
from typing import Any

import optuna
import tomli
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_explore.bonuses.names import BONUSES
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, unknown
from sb3_explore.experiments.algorithms import ALGORITHMS
from sb3_explore.experiments.settings.rules import REAL_VALUED, Parameters, declared_types, types
from sb3_explore.experiments.settings.tables import NONE, Table, merge, without
from sb3_explore.lookup import import_object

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
    family = tables["on_policy" if ALGORITHMS[algorithm].on_policy else "off_policy"]
    return dict(entries(merge(family, tables.get(algorithm, {}), bonus))) | _declared_space(exploration)


def _declared_space(exploration: str) -> Table:
    """Return what a bonus's class gives as its ``search_space``, by the settings' names."""
    if exploration == NONE or "*" in exploration:
        return {}
    declared = getattr(BONUSES.get(exploration) or import_object(exploration), "search_space", {})
    if not isinstance(declared, Mapping):
        raise UsageError(f"{exploration}.search_space must be a dict of ranges and choices, not {declared!r}.")
    return {
        name if name == "bonus_coef" else f"bonus_kwargs.{name}": list(entry) if isinstance(entry, tuple) else entry
        for name, entry in entries(declared)
    }


class SearchSpace:
    """:param parameters: say which settings are whole numbers, and which are real"""

    def __init__(self, space: Table, parameters: Parameters) -> None:
        if not space:
            raise UsageError("There is nothing to search: every setting is fixed. Add one under search.")
        self.table = space
        self._distributions = {name: _distribution(name, entry, parameters.get(name)) for name, entry in space.items()}

    def suggest(self, trial: optuna.Trial) -> Table:
        """Return the trial's settings, by dotted name."""
        params: Table = {}
        # Version 0.1 searched whole numbers between whole ends, and Optuna lets no study change that.
        earlier = {
            name: among
            for other in trial.study.get_trials(deepcopy=False)
            for name, among in other.distributions.items()
        }
        for name, own in self._distributions.items():
            among = earlier.get(name, own)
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


def _distribution(name: str, entry: Any, parameter: Parameter | None) -> BaseDistribution:
    if isinstance(entry, list) and entry:
        return CategoricalDistribution([_label(choice) for choice in entry])
    if not isinstance(entry, dict):
        raise UsageError(f"search.{name} must be a list of choices, or a table with low and high, not {entry!r}.")
    for key in entry.keys() - set(_RANGE_KEYS):
        raise unknown(f"part of search.{name}", key, _RANGE_KEYS)
    numbers: Table = {"low": None, "high": None} | without(entry, ["log"])
    is_log = check_bool(f"search.{name}.log", entry.get("log", False))
    is_whole = _takes_whole_numbers(name, numbers, parameter)
    check: Any = check_integer if is_whole else check_number
    numbers = {key: check(f"search.{name}.{key}", value, -math.inf) for key, value in numbers.items()}
    try:
        return (IntDistribution if is_whole else FloatDistribution)(**numbers, log=is_log)
    except ValueError as error:
        raise UsageError(f"search.{name} is not a range that can be searched: {error}") from error


def _takes_whole_numbers(name: str, numbers: Table, parameter: Parameter | None) -> bool:
    """Go by the setting's type. Where that is unknown, go by how the range is written."""
    if float in types(parameter) or name.partition(".")[0] in REAL_VALUED:
        return False
    if int in declared_types(parameter):
        return True
    is_whole = all(isinstance(value, int) for value in numbers.values())
    if is_whole and numbers["high"] - numbers["low"] == 1:
        low, high = numbers["low"], numbers["high"]
        raise UsageError(
            f"search.{name} does not declare its type, so its range is ambiguous. For real numbers write "
            f"low = {low}.0 and high = {high}.0. For just these two values write [{low}, {high}]."
        )
    return is_whole
