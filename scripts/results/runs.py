"""A plan's runs as they are stored."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from sb3_explore.experiments.scores import Scoreboard, make_board

ROOT = Path(__file__).parents[2]


class Run(NamedTuple):
    stored: dict[str, Any]
    board: Scoreboard


def read_runs(study: str, name: str) -> list[Run]:
    runs = []
    for path in sorted((ROOT / "studies" / study / "results" / name).glob("*.json")):
        stored = json.loads(path.read_text())
        board = make_board(stored["settings"], stored.get("goal"))
        timesteps = stored.get("timesteps", [0] * len(stored["returns"]))
        for episode in zip(stored["returns"], stored["lengths"], timesteps, strict=True):
            board.add(*episode)
        runs.append(Run(stored, board))
    return runs
