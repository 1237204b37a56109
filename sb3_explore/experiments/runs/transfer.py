"""Starting a new run from the weights and the bonus of another: the setting ``init``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import sync_envs_normalization

from sb3_explore.attach.saving import goes_on_from, saved_state
from sb3_explore.core.snapshots import restore
from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.agents import SavedAgent, reading
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings import Settings, with_defaults
from sb3_explore.experiments.settings.tables import NONE, Table, differences, without

_NAMES = ("algorithm", "exploration", "env")
_OF_THE_NETWORK = ("policy", "policy_kwargs", "normalize", "use_sde", "deep_exploration", "prior_scale")
_OF_THE_OBSERVATIONS = ("wrappers", "vec_wrappers", "frame_stack")
_OF_THE_TASK = ("env_kwargs", "n_envs", "vec_env")


def inherited_settings(given: Mapping[str, Any]) -> Table:
    """Return what to lay beneath ``given``: the preset, with all that the run ``given["init"]``'s agent depends on.

    How that run learned is left out. One that only explored would otherwise pass on its ``reward_coef`` of 0.
    """
    source = Settings.resolve(RunFolder(str(given["init"])).read_config())
    names = {key: given.get(key, getattr(source, key)) for key in _NAMES}
    # The preset follows these. A simulator may allow no more copies than that run made.
    of_the_task = ("wrappers", *(_OF_THE_TASK if names["env"] == source.env else ()))
    task = {key: getattr(source, key) for key in of_the_task}
    new = Settings.resolve(task, {key: given[key] for key in (*task, *_OF_THE_TASK, "preset") if key in given}, names)
    keys = list(_OF_THE_OBSERVATIONS)
    if new.algorithm == source.algorithm:
        keys += [*_OF_THE_NETWORK, "normalize_reward", "sde_sample_freq"]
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
