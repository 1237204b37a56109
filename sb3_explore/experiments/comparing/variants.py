"""A plan's variants: named sets of settings, each of which is a row of the table."""

import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings import BUDGETS, TARGETS
from sb3_explore.experiments.settings.tables import Table, fold_keys, read_table, without

OF_THE_TASK = (*BUDGETS, *TARGETS, "target_window", "target_share", "env_kwargs")
_OF_ALL_VARIANTS = ("env", "env_dir", "suite", "seed", "seeds", "evaluate", "workers", "tune", "score_range")
_LONGEST_FOLDER_NAME = 50


class Variant(NamedTuple):
    """With no name, it stands for the rows of a plan that are no variant.

    :param layers: its file's settings, and then its own
    :param task: what its file says of the task that it was made for
    """

    name: str = ""
    layers: tuple[Table, ...] = ()
    task: Table = {}  # noqa: RUF012 (it is never changed)

    @property
    def folder(self) -> Path:
        """Its place inside the comparison's folder."""
        safe = re.sub(r"[^\w-]", "_", self.name)[:_LONGEST_FOLDER_NAME]
        checksum = "" if safe == self.name else f"-{zlib.crc32(self.name.encode()):08x}"
        return Path(f"variant-{safe}{checksum}" if self.name else "")

    def names(self, key: str) -> bool:
        return any(key in layer for layer in self.layers)


def read_variants(tables: Any) -> list[Variant]:
    if not isinstance(tables, Mapping):
        raise UsageError(f"variants must hold a table for each variant, as in [variants.NAME], not {tables!r}.")
    variants: dict[str, Variant] = {}
    for name, table in tables.items():
        variant = _read_variant(" ".join(str(name).split()), table)
        if (other := variants.setdefault(variant.name.casefold(), variant)) is not variant:
            raise UsageError(f"The variants {other.name!r} and {name!r} differ only in case or spaces. Rename one.")
    return list(variants.values())


def _read_variant(name: str, table: Any) -> Variant:
    if not (name and name.isprintable()):
        raise UsageError(f"A variant needs a name that can be printed, not {name!r}.")
    own = _as_table(table)
    if own is None:
        raise UsageError(f"variants.{name} must be a table of settings or the path of a TOML file, not {table!r}.")
    for key in own.keys() & {*_OF_ALL_VARIANTS, "variants"}:
        raise UsageError(f"The variant {name!r} sets {key}, which all variants share. Set it above the variants.")
    if not isinstance(path := own.pop("config", ""), str | os.PathLike):
        raise UsageError(f"variants.{name}.config must be the path of a TOML file, not {path!r}.")
    file = read_table(Path(path).expanduser()) if path else {}
    task = {key: value for key, value in file.items() if key in ("env", "env_dir", *OF_THE_TASK)}
    layers = without(file, {*task, *_OF_ALL_VARIANTS, "stop_when_solved", "search"}), own
    for layer in layers:
        for key in ("algorithm", "exploration"):
            if isinstance(layer.get(key), list | tuple):
                raise UsageError(f"The variant {name!r} takes one {key}, not a list. Make a variant of each.")
    return Variant(name, layers, task)


def _as_table(variant: Any) -> Table | None:
    if isinstance(variant, str | os.PathLike) and str(variant).strip().lower().endswith(".toml"):
        return {"config": str(variant).strip()}
    return fold_keys(variant) if isinstance(variant, Mapping) else None


def with_files_beside(plan: Table, folder: Path) -> Table:
    """Return a plan from a file in ``folder``, in which a variant's file is looked for there first."""

    def located(variant: Any) -> Any:
        table = _as_table(variant)
        if table and isinstance(path := table.get("config"), str) and (folder / path).exists():
            return table | {"config": str(folder / path)}
        return variant if table is None else table

    if not isinstance(variants := plan.get("variants"), Mapping):
        return plan
    return plan | {"variants": {name: located(variant) for name, variant in variants.items()}}
