"""Which stored results are installed with each suite."""

from results.public import FAMILIES
from results.runs import ROOT
from sb3_explore.experiments.comparing.packing import SETTINGS, unpack
from sb3_explore.experiments.comparing.published import summarize, write_published
from sb3_explore.experiments.comparing.suites import Suite
from sb3_explore.experiments.settings.tables import Table

_MINIGRID = ("door_key_8", "door_key_16", "multi_room", "key_corridor_4", "key_corridor_6")
#: Each suite's study, and the tables of its plan that hold the control and the default. They need not exist yet.
SOURCES = {
    "first-try": ("first_try", ["suite"]),
    "public": ("public", [f"{family}{control}" for family in FAMILIES for control in ("_none", "")]),
    "minigrid": ("hard_tasks", [f"{name}{control}" for name in _MINIGRID for control in ("_none", "")]),
    "bsuite": ("bsuite", ["suite"]),
}


def experiments(suite: str) -> list[Table]:
    study, tables = SOURCES[suite]
    folders = (ROOT / "studies" / study / "results" / table for table in tables)
    return [summarize(unpack(file.parent)) for folder in folders for file in sorted(folder.glob(f"*/{SETTINGS}"))]


def write() -> None:
    for suite in SOURCES:
        write_published(Suite(suite), experiments(suite))
