"""Everything that a run needs to go on, and when to write it. The last rename makes a checkpoint, all at once."""

import pickle
import time
import zipfile
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.core.bonus import derive_seed
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.agents import SavedAgent, reading
from sb3_explore.experiments.runs.folder import FORMAT_VERSION, RunFolder
from sb3_explore.experiments.runs.replay_parts import part_files, refill
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import check_format_version, replacing

CHECKPOINT_EPISODES = 100
CHECKPOINT_STEPS = 2_000
CHECKPOINT_SECONDS = 30
#: A rollout that is still running by then is not waited for.
OVERDUE_SECONDS = 40
#: Checkpoints by episodes or steps also wait until the run has grown by this factor, so that a fast run writes few.
GROWTH = 1.5
_STATE = "state.pkl"


class CheckpointSchedule:
    def __init__(self, episodes: int, timesteps: int) -> None:
        self.restart(episodes, timesteps)

    def restart(self, episodes: int, timesteps: int) -> None:
        self._episodes, self._timesteps, self._time = episodes, timesteps, time.monotonic()

    def is_due(self, episodes: int, timesteps: int) -> bool:
        has_moved = episodes >= self._episodes + CHECKPOINT_EPISODES or timesteps >= self._timesteps + CHECKPOINT_STEPS
        has_waited = time.monotonic() >= self._time + CHECKPOINT_SECONDS
        return has_waited or (has_moved and timesteps >= GROWTH * self._timesteps)

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._time + OVERDUE_SECONDS


def save_checkpoint(folder: RunFolder, agent: SavedAgent, board: Scoreboard, state: dict[str, Any]) -> None:
    """Write the checkpoint, and delete the parts of replay that it does not need.

    :param state: ``figures``, and for an off-policy run ``replay`` and any ``replay_parts``
    """
    state = state | {"format_version": FORMAT_VERSION, "episodes": (board.returns, board.lengths, board.timesteps)}
    with replacing(folder.checkpoint) as draft, zipfile.ZipFile(draft, "w") as archive:
        for path, data in zip(folder.last, agent, strict=True):
            if data is not None:
                archive.writestr(path.name, data)
        with archive.open(_STATE, "w", force_zip64=True) as file:
            pickle.dump(state, file, protocol=5)
    for path in part_files(folder.path):
        if path.name not in state.get("replay_parts", ()):
            path.unlink()


def load_checkpoint(folder: RunFolder, settings: Settings, board: Scoreboard) -> tuple[BaseAlgorithm, dict[str, Any]]:
    """Return the model and the figures' state, and put the checkpoint's episodes on ``board``."""
    with reading(folder.checkpoint), zipfile.ZipFile(folder.checkpoint) as archive:
        normalizer = archive.read(folder.last.normalizer.name) if settings.normalize else None
        agent = SavedAgent(archive.read(folder.last.model.name), normalizer)
        with archive.open(_STATE) as file:
            state = pickle.load(file)
    check_format_version(folder.checkpoint, state["format_version"], FORMAT_VERSION)
    venv = make_envs(settings)
    with reading(folder.checkpoint):
        model: Any = agent.load(settings, venv)
        if state.get("replay") is not None:
            refill(model.replay_buffer, state["replay"], [folder.path / name for name in state.get("replay_parts", ())])
    for episode in zip(*state["episodes"], strict=True):
        board.add(*episode)
    # The first seed again would replay the run's first episodes.
    model.set_random_seed(derive_seed(settings.seed, stream=model.num_timesteps + 2))
    return model, state["figures"]
