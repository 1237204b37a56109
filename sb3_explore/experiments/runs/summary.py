"""What a run's summary.json says."""

import shutil
import subprocess
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sb3_explore import __version__
from sb3_explore.experiments.runs.scores import Scoreboard, mountain_car_score
from sb3_explore.experiments.settings import BUDGETS, Settings
from sb3_explore.experiments.settings.env_ids import registered_id
from sb3_explore.experiments.settings.tables import Table

_LIBRARIES = ("stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy")


def summarise(
    settings: Settings, board: Scoreboard, timesteps: int, coverage: int, earlier_budgets: list[Table]
) -> dict[str, Any]:
    score = None
    if registered_id(settings.env) == "MountainCar-v0" and not settings.env_kwargs:
        score = mountain_car_score(board.best_return, len(board), 6000 if settings.traits.on_policy else 3000)
    return {
        "episodes": len(board),
        "timesteps": timesteps,
        "best_running_average": board.best_return,
        "best_running_length": board.best_length,
        "solved_at_episode": board.solved_at,
        "score": score,
        "coverage": coverage or None,  # a run from before it was logged has counted nothing
        "earlier_budgets": earlier_budgets,
        "versions": versions(),
    }


@cache
def versions() -> dict[str, str]:
    """Return the libraries' versions, and the commit if this package runs from a clone of its repository."""
    found = {"sb3-explore": __version__} | {name: version(name) for name in _LIBRARIES}
    if ((root := Path(__file__).parents[3]) / ".git").exists() and shutil.which("git"):
        commit, changes = (
            subprocess.run(["git", *command], cwd=root, capture_output=True, text=True).stdout.strip()
            for command in (["rev-parse", "--short", "HEAD"], ["status", "--porcelain", "sb3_explore"])
        )
        found |= {"commit": f"{commit}-dirty" if changes else commit} if commit else {}
    return found


def note_budget(earlier_budgets: list[Table], old: Table, new: Table, timesteps: int) -> None:
    """Add the budget that a resumed run has had so far, if it changes now. Its schedules have followed that one."""
    before, after = ({key: config[key] for key in BUDGETS if key in config} for config in (old, new))
    if before != after and timesteps:
        earlier_budgets.append(before)
