"""An experiment's runs without their agents, in three small files that suit a repository.

``settings.toml`` holds the settings and the versions, ``seeds.csv`` a row for each run, and ``episodes.csv.gz`` a row
for each episode.
"""

import csv
import gzip
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.folder import SUCCESSES, RunFolder, as_csv
from sb3_explore.experiments.runs.scores import AGENT, Scoreboard, make_board
from sb3_explore.experiments.settings.tables import Table, read_table, read_text, without, write_table
from sb3_explore.files import replacing

SETTINGS, SEEDS, EPISODES = "settings.toml", "seeds.csv", "episodes.csv.gz"
_OF_A_SEED = (
    "seed",
    "episodes",
    "timesteps",
    "solved_at_episode",
    "coverage",
    "seconds",
    "evaluated_return",
    "evaluated_length",
    "evaluated_success",
)
_OF_AN_EPISODE = ("seed", "return", "length", "steps_since_last", "player")


@dataclass
class PackedRun:
    """It reads as a run folder does, but has no history of its coverage."""

    config: Table
    versions: Table
    #: Its row of seeds.csv, without the empty cells.
    figures: dict[str, float]
    board: Scoreboard

    @classmethod
    def of(cls, run: RunFolder) -> "PackedRun":
        config, summary = run.read_config(), run.read_summary()
        figures = {name: value for name in _OF_A_SEED if (value := (config | summary).get(name)) is not None}
        if played := run.read_evaluation():
            figures |= zip(_OF_A_SEED[-3:], map(fmean, zip(*played, strict=True)), strict=False)
        return cls(config, summary["versions"], figures, run.read_episodes())

    def read_config(self) -> Table:
        return self.config

    def read_episodes(self) -> Scoreboard:
        return self.board

    def read_coverage(self) -> list[tuple[int, int]]:
        return []

    def read_earlier_budgets(self) -> list[Table]:
        return []


def pack(runs: Sequence[PackedRun], folder: Path) -> None:
    """Write runs that differ only in their seed."""
    if any(run.versions != runs[0].versions for run in runs):
        raise UsageError(f"The runs for {folder} were made by different versions.")
    has_success = any(run.board.has_success for run in runs)
    episodes = [
        (run.config["seed"], value, length, step - before, player, *[int(bool(success))] * has_success)
        for run in runs
        for (value, length, step, player, success, _), before in zip(
            run.board.episodes, [0, *(episode.timesteps for episode in run.board.episodes)], strict=False
        )
    ]
    with replacing(folder / EPISODES) as draft:
        header = [*_OF_AN_EPISODE, *["success"] * has_success]
        draft.write_bytes(gzip.compress(as_csv([header, *_rounded(episodes)]), mtime=0))
    with replacing(folder / SEEDS) as draft:
        figures = ([run.figures.get(name) for name in _OF_A_SEED] for run in runs)
        draft.write_bytes(as_csv([_OF_A_SEED, *_rounded(figures)]))
    write_table(folder / SETTINGS, without(runs[0].config, ["seed"]) | {"versions": runs[0].versions})


def _rounded(rows: Iterable[Sequence[Any]]) -> list[list[Any]]:
    return [[f"{value:.10g}" if isinstance(value, float) else value for value in row] for row in rows]


def unpack(folder: Path) -> list[PackedRun]:
    config = read_table(folder / SETTINGS)
    versions, boards = config.pop("versions", {}), defaultdict[int, Scoreboard](lambda: make_board(config))
    try:
        with gzip.open(folder / EPISODES, "rt", encoding="utf-8") as file:
            for episode in csv.DictReader(file, restval=""):
                board = boards[int(episode["seed"])]
                timesteps = int(episode["steps_since_last"]) + (board.episodes[-1].timesteps if len(board) else 0)
                player, success = episode.get("player", AGENT), SUCCESSES[episode.get("success", "")]
                board.add(float(episode["return"]), int(episode["length"]), timesteps, player, success)
        seeds = csv.DictReader(io.StringIO(read_text(folder / SEEDS)))
        rows = [{name: float(cell) for name, cell in row.items() if cell} for row in seeds]
        return [PackedRun(config | {"seed": int(row["seed"])}, versions, row, boards[int(row["seed"])]) for row in rows]
    except (OSError, EOFError, ValueError, KeyError) as error:
        raise UsageError(f"The results in {folder} are damaged: {error}") from error
