"""A study's results as they are stored."""

from pathlib import Path

from sb3_explore.experiments.comparing.packing import SETTINGS, PackedRun, unpack
from sb3_explore.experiments.settings.tables import read_table

ROOT = Path(__file__).parents[2]


def read_runs(study: str, comparison: str, **settings: str) -> list[PackedRun]:
    """Return the runs of the one experiment that has these settings, or none."""
    files = sorted((ROOT / "studies" / study / "results" / comparison).glob(f"*/{SETTINGS}"))
    found = [file.parent for file in files if all(read_table(file)[k] == v for k, v in settings.items())]
    assert len(found) < 2, found
    return unpack(found[0]) if found else []
