"""An agent as it is stored, and starting a new run from one: the setting ``init``."""

import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from sb3_explore.attach.saving import goes_on_from, saved_state
from sb3_explore.core.snapshots import restore
from sb3_explore.errors import UsageError
from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.runs.build import channels_first, device
from sb3_explore.experiments.runs.folder import AgentFiles, RunFolder, run_to_start_from
from sb3_explore.experiments.settings import Settings, with_defaults
from sb3_explore.experiments.settings.tables import NONE, Table, differences, without
from sb3_explore.files import replacing

_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, AssertionError, EOFError, KeyError, OSError, ValueError)
_OF_THE_BONUS = ("bonus_state", "bonus_critic_state", "explorer_state")
_NAMES = ("algorithm", "exploration", "env")
_OF_THE_NETWORK = ("policy", "policy_kwargs", "normalize", "use_sde", "deep_exploration", "prior_scale")
_OF_THE_OBSERVATIONS = ("wrappers", "vec_wrappers", "frame_stack")
_OF_THE_TASK = ("env_kwargs", "n_envs", "vec_env")


class AgentSnapshot(NamedTuple):
    """The model's zip, and the pickle of the normaliser that its inputs went through."""

    model: bytes
    normalizer: bytes | None

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "AgentSnapshot":
        file, normalizer = io.BytesIO(), model.get_vec_normalize_env()
        model.save(file)
        return cls(file.getvalue(), None if normalizer is None else pickle.dumps(normalizer))

    @classmethod
    def read(cls, files: AgentFiles, settings: Settings) -> "AgentSnapshot":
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

    def load(self, settings: Settings, venv: VecEnv, with_bonus: bool = True) -> BaseAlgorithm:
        """Return the model, in ``venv`` beneath its own normaliser.

        :param with_bonus: false if only the agent will play. The bonus, its critic and the explorer are most of a file.
        """
        if not zipfile.is_zipfile(io.BytesIO(self.model)):
            raise zipfile.BadZipFile("File is not a zip file")
        where = device(settings, venv.observation_space)
        if self.normalizer is not None:
            wrapper: VecNormalize = pickle.loads(self.normalizer)
            wrapper.set_venv(channels_first(venv))
            venv = wrapper
        cls, left_out = algorithm_class(settings.algorithm), None if with_bonus else dict.fromkeys(_OF_THE_BONUS)
        return cls.load(io.BytesIO(self.model), env=venv, device=where, custom_objects=left_out)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name ``path`` as the cause of whatever goes wrong in reading it."""
    try:
        yield
    except (*_DAMAGE, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{path} is damaged or missing, or does not fit config.toml: {cause}") from error


def inherited_settings(given: Mapping[str, Any]) -> Table:
    """Return what to lay beneath ``given``: the preset, with all that the run ``given["init"]``'s agent depends on.

    How that run learned is left out. One that only explored would otherwise pass on its ``reward_coef`` of 0.
    """
    source = Settings.resolve(run_to_start_from(str(given["init"]), given.get("seed", 0)).read_config())
    names = {key: given.get(key, getattr(source, key)) for key in _NAMES}
    task = {key: getattr(source, key) for key in ("wrappers", *(_OF_THE_TASK if names["env"] == source.env else ()))}
    if source.n_envs == 1:  # its simulator may allow no more, whatever the task
        task["n_envs"] = 1
    new = Settings.resolve(task, {key: given[key] for key in (*task, *_OF_THE_TASK, "preset") if key in given}, names)
    keys = list(_OF_THE_OBSERVATIONS)
    if new.algorithm == source.algorithm:
        keys += [*_OF_THE_NETWORK, "normalize_reward", "sde_sample_freq", "bptt_steps"]
    if new.exploration == source.exploration:
        keys += ["bonus_coef", "bonus_kwargs"]
    if new.env == source.env:
        keys.append("env_kwargs")
    # Whole tables are replaced, since a preset's layer_norm, say, would not fit weights that were trained without it.
    return without(new.to_table(), keys) | {key: value for key, value in source.to_table().items() if key in keys}


def start_from(model: BaseAlgorithm, settings: Settings) -> None:
    """Give a new model the last agent of the run ``settings.init``, and its bonus if that is of the same kind."""
    folder = run_to_start_from(str(settings.init), settings.seed)
    stored = Settings.resolve(folder.read_config())
    if stored.algorithm != settings.algorithm:
        raise _mismatch(folder, f"algorithm was {stored.algorithm}, and is now {settings.algorithm}")
    with reading(folder.model):
        agent, data = AgentSnapshot.read(folder.last, stored), load_from_zip_file(folder.model, device="cpu")[0] or {}
        spaces = {kind: data[f"{kind}_space"] for kind in ("observation", "action")}
    for kind, old in spaces.items():
        if old != (new := getattr(model, f"{kind}_space")):
            raise _mismatch(folder, f"its {kind} space is {old}, and this run's is {new}")
    # Another activation or input scale would take the weights without complaint, and compute something else.
    if changes := differences(_network(stored), _network(settings)):
        raise _mismatch(folder, "; ".join(changes[:3]))
    fresh, venv = model.get_vec_normalize_env(), model.get_env()
    assert venv is not None
    with reading(folder.model):
        source = agent.load(stored, venv if fresh is None else fresh.venv)
    try:
        model.policy.load_state_dict(source.policy.state_dict())
    except RuntimeError as error:
        raise _mismatch(folder, f"its network is another: {str(error).splitlines()[-1].strip().rstrip('.')}") from error
    if getattr(source, "normalize_reward", False) and getattr(model, "normalize_reward", False):
        # The critics' units. With no rows behind them, they give way to the new task's at once.
        vars(model)["reward_moments"] = replace(vars(source)["reward_moments"], rows=0)
    if (trained := source.get_vec_normalize_env()) and fresh:
        sync_envs_normalization(trained, fresh)
    if stored.exploration == settings.exploration != NONE and not _copy_bonus(source, model):
        changes = differences({"bonus_kwargs": stored.bonus_kwargs}, {"bonus_kwargs": settings.bonus_kwargs})
        raise _mismatch(folder, "; ".join(changes[:3]) or "its bonus has other settings")
    model.set_random_seed(model.seed)  # loading seeded the libraries as the other run did


def _network(settings: Settings) -> Table:
    table = with_defaults(settings.to_table())
    layers = without(table.get("policy_kwargs", {}), ("optimizer_class", "optimizer_kwargs"))
    keys = _OF_THE_NETWORK if table.get("deep_exploration") else set(_OF_THE_NETWORK) - {"prior_scale"}
    return {key: table.get(key, NONE) for key in sorted(keys)} | {"policy_kwargs": layers}


def _copy_bonus(source: Any, model: Any) -> bool:
    """Copy the bonus with its critic, or return False if the two bonuses differ in their settings."""
    state, reward = saved_state(source), model.bonus_state.reward
    if state is None or not goes_on_from(state, reward.bonus):
        return False
    restore(reward.bonus, state["bonus"])
    if (critic := getattr(source, "bonus_critic", None)) is not None:
        # One from format 1 may have an extractor of its own, which a new one lacks.
        model.bonus_critic.load_state_dict(critic.state_dict(), strict=False)
    return True


def _mismatch(folder: RunFolder, cause: str) -> UsageError:
    return UsageError(f"Cannot start from the run in {folder.path}: {cause}.")
