"""Tables that are named after a task, an algorithm or a bonus, and hold settings for that one alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym

from sb3_explore.bonuses.names import BONUSES
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import ALGORITHMS
from sb3_explore.experiments.settings.naming import registering_module
from sb3_explore.experiments.settings.tables import NONE, Table, fold_key, fold_keys, merge
from sb3_explore.lookup import is_import_path


class Scopes:
    """:param named: the tasks and bonuses of a plan, as they were typed"""

    def __init__(self, named: Iterable[str]) -> None:
        named = list(named)
        unversioned = (name.rpartition("-v")[0] for name in gym.registry)
        self._known = set(map(fold_key, [*ALGORITHMS, *BONUSES, NONE, *named, *gym.registry, *unversioned]))
        self._paths = {_dotted(name) for name in named if is_import_path(name)}

    def common(self, layers: Sequence[Mapping[str, Any]]) -> list[Table]:
        """Return the layers without such tables."""
        return [{key: value for key, value in self._joined(x).items() if not self._is_scope(key)} for x in layers]

    def tables(self, layers: Sequence[Mapping[str, Any]], names: Sequence[str]) -> list[Table]:
        """Return the tables that have these names, in the order of the names."""
        items = [item for layer in layers for item in self._joined(layer).items()]
        found = [(key, x) for name in dict.fromkeys(map(_dotted, names)) for key, x in items if _dotted(key) == name]
        for key, table in found:
            if not isinstance(table, Mapping):
                raise UsageError(f"{key} must be a table of settings, not {table!r}.")
        return [fold_keys(table) for _, table in found]

    def _is_scope(self, key: str) -> bool:
        # The tasks of a module are registered only once one of them is asked for.
        return key in self._known or _dotted(key) in self._paths or ":" in key or bool(registering_module(key))

    def _joined(self, layer: Mapping[str, Any]) -> Table:
        return merge(*({key: value} for key, value in self._join(layer, "")))

    def _join(self, table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        """TOML and ``--set`` read the dots of an import path as nested tables. Make one key of those again."""
        for key, value in table.items():
            name = fold_key(prefix + key)
            if isinstance(value, Mapping) and any(path.startswith(f"{_dotted(name)}.") for path in self._paths):
                yield from self._join(value, f"{name}.")
            else:
                yield name, value


def _dotted(name: str) -> str:
    return fold_key(name).replace(":", ".")
