"""Starting a new run from the weights and the bonus of another: the setting ``init``."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_explore.attach.saving import goes_on_from, saved_state
from sb3_explore.core.snapshots import restore
from sb3_explore.errors import UsageError
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.agents import SavedAgent, reading
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.tables import NONE, Table, differences, without

_NAMES = ("algorithm", "exploration", "env")
_OF_THE_NETWORK = ("policy", "policy_kwargs", "normalize", "deep_exploration")
_OF_THE_OBSERVATIONS = ("wrappers", "frame_stack")


def inherited_settings(given: Mapping[str, Any]) -> Table:
    """Return what to lay beneath ``given``: the preset, with all that the run ``given["init"]``'s agent depends on.

    How that run learned is left out. One that only explored would otherwise pass on its ``reward_coef`` of 0.
    """
    source = Settings.resolve(RunFolder(str(given["init"])).read_config())
    names = {key: given.get(key, getattr(source, key)) for key in _NAMES}
    # The general preset makes the environment, to see its spaces.
    task = {"wrappers": source.wrappers} | ({"env_kwargs": source.env_kwargs} if names["env"] == source.env else {})
    new = Settings.resolve(task, {key: given[key] for key in (*task, "env_kwargs", "preset") if key in given}, names)
    keys = list(_OF_THE_OBSERVATIONS)
    if new.algorithm == source.algorithm:
        keys += [*_OF_THE_NETWORK, "normalize_reward", "prior_scale"]
    if new.exploration == source.exploration:
        keys += ["bonus_coef", "bonus_kwargs"]
    if new.env == source.env:
        keys.append("env_kwargs")
    # Whole tables are replaced, since a preset's layer_norm, say, would not fit weights that were trained without it.
    return without(new.to_table(), keys) | {key: value for key, value in source.to_table().items() if key in keys}


def start_from(model: BaseAlgorithm, settings: Settings) -> None:
    """Give a new model the last agent of the run ``settings.init``, and its bonus if that is of the same kind."""
    folder = RunFolder(str(settings.init))
    stored = Settings.resolve(folder.read_config())
    if stored.algorithm != settings.algorithm:
        raise _mismatch(folder, f"algorithm was {stored.algorithm}, and is now {settings.algorithm}")
    with reading(folder.model):
        agent, data = SavedAgent.read(folder.last, stored), load_from_zip_file(folder.model, device="cpu")[0] or {}
        spaces = {kind: data[f"{kind}_space"] for kind in ("observation", "action")}
    for kind, old in spaces.items():
        if old != (new := getattr(model, f"{kind}_space")):
            raise _mismatch(folder, f"its {kind} space is {old}, and this run's is {new}")
    # Another activation or input scale would take the weights without complaint, and compute something else.
    if changes := differences(_network(stored), _network(settings)):
        raise _mismatch(folder, "; ".join(changes[:3]))
    with closing(make_envs(settings, n_envs=1)) as venv, reading(folder.model):
        source = agent.load(stored, venv)
        model.policy.load_state_dict(source.policy.state_dict())
    if getattr(source, "normalize_reward", False) and getattr(model, "normalize_reward", False):
        # The critics' units. With no rows behind them, they give way to the new task's at once.
        vars(model)["reward_moments"] = replace(vars(source)["reward_moments"], rows=0)
    if (trained := source.get_vec_normalize_env()) and (fresh := model.get_vec_normalize_env()):
        sync_envs_normalization(trained, fresh)
    if stored.exploration == settings.exploration != NONE and not _copy_bonus(source, model):
        changes = differences({"bonus_kwargs": stored.bonus_kwargs}, {"bonus_kwargs": settings.bonus_kwargs})
        raise _mismatch(folder, "; ".join(changes[:3]) or "its bonus has other settings")
    model.set_random_seed(model.seed)  # loading seeded the libraries as the other run did


def _network(settings: Settings) -> Table:
    table = settings.to_table()
    layers = without(table.get("policy_kwargs", {}), ("optimizer_class", "optimizer_kwargs"))
    return {key: table.get(key) or NONE for key in _OF_THE_NETWORK} | {"policy_kwargs": layers}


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
