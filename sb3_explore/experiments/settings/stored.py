"""Going on with stored settings, whatever the presets have become since."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sb3_explore.bonuses.names import canonical_name
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import algorithm_name
from sb3_explore.experiments.settings.making import env_id
from sb3_explore.experiments.settings.settings import BUDGETS, NOT_OF_LEARNING, Settings, with_defaults
from sb3_explore.experiments.settings.tables import NONE, Table, differences, is_none, merge, without

#: The settings that name an experiment.
NAMES = ("env", "algorithm", "exploration")


def names_in(table: Mapping[str, Any]) -> Table:
    """Return the task, the algorithm and the bonus, spelled as they are stored, as far as ``table`` names them."""
    spellings = env_id, algorithm_name, lambda name: NONE if is_none(name) else canonical_name(str(name))
    return {key: spell(table[key]) for key, spell in zip(NAMES, spellings, strict=True) if key in table}


def resolve_stored(source: object, stored: Table, *layers: Mapping[str, Any]) -> Settings:
    """Lay the user's tables over stored settings, which take the preset's place.

    Another task, algorithm, bonus or preset is refused here. The caller decides which other changes it allows.

    :param source: what holds ``stored``, for messages
    """
    given, names = merge(*layers), names_in(stored)
    if changes := differences(names, names | names_in(given)):
        raise UsageError(f"{source} has other settings: {'; '.join(changes)}.")
    if "preset" in given and _had_another_preset(stored, [names, *layers], given["preset"]):
        raise UsageError(f"{source} has other settings: it was not made with preset = {str(given['preset']).lower()}.")
    return lay_over(stored, *layers)


def lay_over(stored: Table, *layers: Mapping[str, Any]) -> Settings:
    """Lay tables over a run's settings. What a preset once added to a named setting stays, as a schedule's fraction."""
    given = merge(*layers)
    tables = {key: value for key, value in merge(stored, given).items() if isinstance(given.get(key), dict)}
    settings = Settings.resolve(stored, *layers, tables, preset=False)
    named, kept = settings.to_table()["wrappers"], stored.get("wrappers", [])
    if named != kept and named == kept[: len(named)]:
        preset_adds_some = len(Settings.resolve(names_in(stored), *layers).wrappers) > len(named)
        return replace(settings, wrappers=kept) if preset_adds_some else settings
    return settings


def _had_another_preset(stored: Table, layers: list[Mapping[str, Any]], preset: Any) -> bool:
    """Tell from the settings, since the preset's name is not stored."""

    def distance(kind: Any) -> int:
        tables = stored, Settings.resolve(*layers, preset=kind).to_table()
        return len(differences(*(without(with_defaults(t), (*NOT_OF_LEARNING, *BUDGETS, "seed")) for t in tables)))

    # A preset may have changed beyond recognition, so only an exact match with another speaks against it.
    limit = distance(preset) if preset is False else min(distance(preset), 1)
    return limit > 0 and any(distance(other) < limit for other in (True, "general", False))
