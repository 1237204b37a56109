"""An agent as it is stored: the model's zip, and the normaliser that its inputs went through."""

import io
import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_explore.attach.patches import PROGRESS_OVERRIDE
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.runs.build import channels_first, device
from sb3_explore.experiments.runs.folder import AgentFiles
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import replacing

_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, AssertionError, EOFError, KeyError, OSError, ValueError)


class SavedAgent(NamedTuple):
    model: bytes
    normalizer: bytes | None

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "SavedAgent":
        file, normalizer = io.BytesIO(), model.get_vec_normalize_env()
        model.save(file, exclude=[PROGRESS_OVERRIDE])
        return cls(file.getvalue(), None if normalizer is None else pickle.dumps(normalizer))

    @classmethod
    def read(cls, files: AgentFiles, settings: Settings) -> "SavedAgent":
        return cls(files.model.read_bytes(), files.normalizer.read_bytes() if settings.normalize else None)

    @property
    def timesteps(self) -> int:
        """How many steps it was trained for."""
        with zipfile.ZipFile(io.BytesIO(self.model)) as archive:
            return json.loads(archive.read("data"))["num_timesteps"]

    def write(self, files: AgentFiles) -> None:
        """Replace both files or neither: a model is of no use with another's normaliser."""
        with ExitStack() as drafts:
            for path, data in zip(files, self, strict=True):
                if data is not None:
                    drafts.enter_context(replacing(path)).write_bytes(data)

    def load(self, settings: Settings, venv: VecEnv) -> BaseAlgorithm:
        """Return the model, in ``venv`` beneath its own normaliser."""
        if not zipfile.is_zipfile(io.BytesIO(self.model)):
            raise zipfile.BadZipFile("File is not a zip file")
        where = device(settings, venv.observation_space)
        if self.normalizer is not None:
            wrapper: VecNormalize = pickle.loads(self.normalizer)
            wrapper.set_venv(channels_first(venv))
            venv = wrapper
        return algorithm_class(settings.algorithm).load(io.BytesIO(self.model), env=venv, device=where)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name ``path`` as the cause of whatever goes wrong in reading it."""
    try:
        yield
    except (*_DAMAGE, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{path} is damaged or missing, or does not fit config.toml: {cause}") from error
