"""Everything that a run needs to go on, and when to write it. The last rename makes a checkpoint, all at once.

While a run goes on, each checkpoint adds a part with only the rows of replay that are new.
"""

import pickle
import time
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.core.bonus import derive_seed
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.agents import AgentSnapshot, reading
from sb3_explore.experiments.runs.folder import FORMAT_VERSION, RunFolder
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
# A new buffer has its own. An exception in training can leave a bonus's stand-in as ``sample``.
_NOT_DATA = ("env", "device", "observation_space", "action_space", "sample")
# A row of these is written once. Anything else, such as HER's episode lengths, may change anywhere.
_APPENDED = (
    "observations",
    "next_observations",
    "next_forbidden",
    "exploring",
    "repeats",
    "actions",
    "rewards",
    "dones",
    "timeouts",
    "episodic_factors",
    "infos",
)
_PART = "checkpoint-replay-{}.pkl"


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


def save_checkpoint(folder: RunFolder, agent: AgentSnapshot, board: Scoreboard, state: dict[str, Any]) -> None:
    """Write the checkpoint, and delete the parts of replay that it does not need.

    :param state: ``figures``, and for an off-policy run ``replay`` and any ``replay_parts``
    """
    # As plain columns, so that the file names no class of ours.
    state = state | {"format_version": FORMAT_VERSION, "episodes": tuple(zip(*board.episodes, strict=True))}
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
    """Return the model and the state of its visits, and put the checkpoint's episodes on ``board``."""
    with reading(folder.checkpoint), zipfile.ZipFile(folder.checkpoint) as archive:
        normalizer = archive.read(folder.last.normalizer.name) if settings.normalize else None
        agent = AgentSnapshot(archive.read(folder.last.model.name), normalizer)
        with archive.open(_STATE) as file:
            state = pickle.load(file)
    check_format_version(folder.checkpoint, state["format_version"], FORMAT_VERSION)
    venv = make_envs(settings, is_stored=True)
    with reading(folder.checkpoint):
        model: Any = agent.load(settings, venv)
        if state.get("replay") is not None:
            refill(model.replay_buffer, state["replay"], [folder.path / name for name in state.get("replay_parts", ())])
    for episode in zip(*state["episodes"], strict=True):  # with no player before format 3
        board.add(*episode)
    # The first seed again would replay the run's first episodes.
    model.set_random_seed(derive_seed(settings.seed, stream=model.num_timesteps + 2))
    return model, state["figures"]


def _map_columns(buffer: Any, value: Any, function: Callable[[np.ndarray], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_columns(buffer, item, function) for key, item in value.items()}
    is_column = isinstance(value, np.ndarray) and value.shape[:2] == buffer.rewards.shape
    return function(value) if is_column else value


def buffer_state(buffer: Any, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """Return the buffer's contents without the rows that it has yet to fill, which may be gigabytes."""
    # One more, where optimize_memory_usage keeps the last next observation.
    rows = buffer.size() + 1
    contents = {name: value for name, value in vars(buffer).items() if name not in (*_NOT_DATA, *leave_out)}
    return _map_columns(buffer, contents, lambda column: {"filled_rows": column[:rows]})


def refill(buffer: Any, contents: dict[str, Any], parts: Sequence[Path]) -> None:
    """Put back what :func:`buffer_state` returned, and then the rows in ``parts``, the oldest first."""
    _put(buffer, vars(buffer), contents, start=0)
    for path in parts:
        with path.open("rb") as file:
            for start, columns in pickle.load(file):
                _put(buffer, vars(buffer), columns, start)
    if hasattr(buffer, "truncate_last_trajectory"):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")
            buffer.truncate_last_trajectory()  # HER must not take goals from the episode that follows


def _put(buffer: Any, target: dict[Any, Any], contents: dict[Any, Any], start: int) -> None:
    for name, value in contents.items():
        if isinstance(value, dict) and list(value) == ["filled_rows"]:
            rows = value["filled_rows"]
            if not isinstance(target.get(name), np.ndarray):  # the buffer makes it on first use
                target[name] = np.zeros((buffer.buffer_size, *rows.shape[1:]), rows.dtype)
            target[name][start : start + len(rows)] = rows
        elif type(value) is dict:
            target[name] = target.get(name) or {}
            _put(buffer, target[name], value, start)
        else:
            target[name] = value


class _Part(NamedTuple):
    name: str
    #: How many rows the buffer had gained since the part before.
    new_rows: int


class ReplayParts:
    """Writes a buffer's new rows, and knows which of the parts so far still hold rows of it."""

    def __init__(self, folder: Path, buffer: Any) -> None:
        self._folder, self._buffer = folder, buffer
        self._parts: list[_Part] = []
        self._position = self._timesteps = 0
        # Past those of a stopped run, whose checkpoint needs them until it is replaced.
        self._number = max((int(path.stem.rpartition("-")[2]) for path in part_files(folder)), default=0)

    def write(self, timesteps: int) -> dict[str, Any]:
        """Write a part, and return what the checkpoint must hold beside the parts."""
        buffer = self._buffer
        new_rows = self._count_new_rows(timesteps)
        # One row before, which a resumed run marks as an episode's end, and the one that buffer_state adds.
        start = (buffer.pos - new_rows - 1) % buffer.buffer_size
        stop = start + min(new_rows + 2, buffer.buffer_size)
        appended = {name: value for name, value in vars(buffer).items() if name in _APPENDED}

        def rows(first: int, last: int) -> tuple[int, Any]:
            return first, _map_columns(buffer, appended, lambda column: {"filled_rows": column[first:last]})

        self._number += 1
        part = _Part(_PART.format(self._number), new_rows)
        with replacing(self._folder / part.name) as draft, draft.open("wb") as file:
            pickle.dump([rows(start, stop), rows(0, max(stop - buffer.buffer_size, 0))], file, protocol=5)
        self._parts.append(part)
        self._position, self._timesteps = buffer.pos, timesteps
        while len(self._parts) > 1 and sum(part.new_rows for part in self._parts[1:]) >= buffer.size():
            del self._parts[0]
        return {"replay": buffer_state(buffer, _APPENDED), "replay_parts": [part.name for part in self._parts]}

    def _count_new_rows(self, timesteps: int) -> int:
        buffer = self._buffer
        steps = (timesteps - self._timesteps) // buffer.n_envs
        moved = (buffer.pos - self._position) % buffer.buffer_size
        # In the middle of a step, its row is yet to come. Otherwise the buffer has wrapped, or fills in its own way.
        return moved if self._parts and abs(steps - moved) <= 1 and steps < buffer.buffer_size - 1 else buffer.size()


def part_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_PART.format("*")) if path.stem.rpartition("-")[2].isdigit()]
