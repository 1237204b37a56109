"""Everything that a run needs to go on, in one file, so that it is either all there or not there."""

import io
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.build import channels_first, device
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.folder import FORMAT_VERSION, RunFolder
from sb3_explore.experiments.learning import PROGRESS_OVERRIDE
from sb3_explore.experiments.scores import Scoreboard
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import replacing

# A new buffer has its own.
_NOT_REPLAY_DATA = ("env", "device", "observation_space", "action_space")


def save_checkpoint(folder: RunFolder, model: BaseAlgorithm, board: Scoreboard, figures: dict[str, Any]) -> None:
    """Write the checkpoint, and the agent on its own."""
    agent = io.BytesIO()
    model.save(agent, exclude=[PROGRESS_OVERRIDE])
    files = {folder.model: agent.getvalue()}
    if (normalizer := model.get_vec_normalize_env()) is not None:
        files[folder.normalizer] = pickle.dumps(normalizer)
    state = {
        "format_version": FORMAT_VERSION,
        "episodes": (board.returns, board.lengths, board.timesteps),
        "figures": figures,
        "replay": _filled_rows(getattr(model, "replay_buffer", None)),
    }
    with replacing(folder.checkpoint) as draft, zipfile.ZipFile(draft, "w") as archive:
        for path, data in files.items():
            archive.writestr(path.name, data)
        with archive.open("state.pkl", "w", force_zip64=True) as file:
            pickle.dump(state, file, protocol=5)
    for path, data in files.items():
        with replacing(path) as draft:
            draft.write_bytes(data)


def load_checkpoint(folder: RunFolder, settings: Settings, board: Scoreboard) -> tuple[BaseAlgorithm, dict[str, Any]]:
    """Return the model and the figures' state, and put the checkpoint's episodes on ``board``."""
    venv = make_envs(settings)
    with reading(folder.checkpoint), zipfile.ZipFile(folder.checkpoint) as archive:
        normalizer = archive.read(folder.normalizer.name) if settings.normalize else None
        model = load_model(settings, venv, archive.read(folder.model.name), normalizer)
        with archive.open("state.pkl") as file:
            state = pickle.load(file)
    for episode in zip(*state["episodes"], strict=True):
        board.add(*episode)
    if state["replay"] is not None:
        _refill(model.replay_buffer, state["replay"])  # type: ignore[attr-defined]
    # The first seed again would replay the run's first episodes.
    model.set_random_seed(derive_seed(settings.seed, stream=model.num_timesteps + 2))
    return model, state["figures"]


def load_model(settings: Settings, venv: VecEnv, agent: bytes, normalizer: bytes | None) -> BaseAlgorithm:
    cls: Any = algorithm_class(settings.algorithm)
    where = device(settings, venv.observation_space)
    if normalizer is not None:
        wrapper: VecNormalize = pickle.loads(normalizer)
        wrapper.set_venv(channels_first(venv))
        venv = wrapper
    return cls.load(io.BytesIO(agent), env=venv, device=where)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name ``path`` as the cause of whatever goes wrong in reading it."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        AssertionError,
        EOFError,
        KeyError,
        OSError,
        ValueError,
        RuntimeError,
    ) as error:
        cause = "it is not a zip file" if "zip" in str(error).replace(".zip", "") else str(error).partition("\n")[0]
        raise UsageError(f"{path} is damaged or missing, or does not fit config.toml: {cause}") from error


def _filled_rows(buffer: Any) -> dict[str, Any] | None:
    """Return the buffer's contents without the rows that it has yet to fill, which may be gigabytes."""
    if buffer is None:
        return None
    # One more, where optimize_memory_usage keeps the last next observation.
    rows = buffer.size() + 1

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        is_column = isinstance(value, np.ndarray) and value.shape[:2] == buffer.rewards.shape
        return {"filled_rows": value[:rows]} if is_column else value

    return cut({name: value for name, value in vars(buffer).items() if name not in _NOT_REPLAY_DATA})


def _refill(buffer: Any, contents: dict[str, Any]) -> None:
    def grow(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if list(value) != ["filled_rows"]:
            return {key: grow(item) for key, item in value.items()}
        rows = value["filled_rows"]
        column = np.zeros((buffer.buffer_size, *rows.shape[1:]), rows.dtype)
        column[: len(rows)] = rows
        return column

    vars(buffer).update(grow(contents))
    if hasattr(buffer, "truncate_last_trajectory"):
        buffer.truncate_last_trajectory()  # HER must not take goals from the episode that follows
