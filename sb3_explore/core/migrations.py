"""What earlier releases stored, in today's names and layouts."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_explore.core.transitions import Transitions


class _Unused:
    """Stands in for an object that is no longer needed."""

    def __init__(self, *args: Any) -> None:
        pass


# A user's bonus with no state_dict is pickled whole. So is a subclass of a built-in bonus that it is multiplied by,
# and in format 1 any built-in bonus.
_MOVED_CLASSES: dict[tuple[str, str], Any] = {
    ("sb3_explore.bonuses.network", "Encoder"): nn.Module,
    ("sb3_explore.bonuses.distillation", "Distillation"): nn.Module,
    ("sb3_explore.features.networks", "DirectSequential"): nn.Sequential,
    ("sb3_explore.features.numpy_view", "NumpyView"): _Unused,
    ("sb3_explore.features.inputs", "_OneHot"): _Unused,
}
_MERGED_MODULES = {
    "sb3_explore.bonuses.counting": "sb3_explore.bonuses.count",
    "sb3_explore.bonuses.dynamics": "sb3_explore.bonuses.models",
    "sb3_explore.bonuses.flip_replay": "sb3_explore.bonuses.coin_flip",
    "sb3_explore.bonuses.squashed": "sb3_explore.features.spaces",
    "sb3_explore.bonuses.trajectories": "sb3_explore.bonuses.etd",
    "sb3_explore.features.pictures": "sb3_explore.features.inputs",
    "sb3_explore.features.tiles": "sb3_explore.bonuses.tile_count",
}

# What each of our classes has gained, with the value under which a stored one that lacks it acts as it did.
_FIRST_CODING = {"reads_codes": False, "reads_frames": False, "reads_residues": False}
_ADDED_KEYWORDS: dict[str, dict[str, Any]] = {"E3B": {"max_score": None}, "RIDE": {"first_visit_only": False}}
_ADDED_STATE: dict[str, dict[str, Any]] = {
    "CountBonus": {"reads_codes": False, "origins": None},
    "Hyperplanes": _FIRST_CODING | {"origins": {}},
    "LearnedBonus": _FIRST_CODING | {"optimizer": {}, "waiting": []},
    "RE3": {"origins": {}},
    "Tiles": {"reads_residues": False, "origins": {}, "pending": [], "usual": None, "outliers": 0, "rest": np.nan},
}
# Only as many as state_dict needs, since a bonus that lacked any is built again from that.
_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Cells": {"reads_codes": False},
    "CountBonus": {"_origins": None},
    "Selection": {"origins": {}},
    "Tiles": {f"_{name}": before for name, before in _ADDED_STATE["Tiles"].items()},
}


def upgraded(owner: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored state of our class named ``owner``, with whatever has been added to it since."""
    return {**_ADDED_STATE[owner], **state}


def upgraded_arguments(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored arguments of a bonus, with whatever keywords a built-in one has gained since."""
    return {**(_ADDED_KEYWORDS.get(cls.__name__, {}) if _is_ours(cls) else {}), **arguments}


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("sb3_explore.")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MOVED_CLASSES.get((module, name)) or super().find_class(_MERGED_MODULES.get(module, module), name)


def load_pickle(data: bytes) -> Any:
    """Load a pickle. Built-in bonuses that it holds with an earlier release's internals are built again."""
    unpickler = _Unpickler(io.BytesIO(data))
    value = unpickler.load()
    parts: list[tuple[Any, set[str]]] = [(part, _our_names(type(part))) for part in unpickler.memo.copy().values()]
    is_old = False
    for part, names in parts:
        if isinstance(part, Transitions):
            part.envs = getattr(part, "envs", None)
        elif names:
            is_old |= _add_attributes(vars(part), names)
    for part, names in parts:
        if is_old and names & {"LearnedBonus", "CountingBonus", "TileCount"} and part.is_set_up:
            _rebuild(part)
    return value


def _our_names(cls: type) -> set[str]:
    """Name the classes of ours that this one is or derives from."""
    return {ancestor.__name__ for ancestor in cls.__mro__ if _is_ours(ancestor)}


def _add_attributes(attributes: dict[str, Any], names: set[str]) -> bool:
    """Fill in the attributes that an object of these classes lacks, and tell whether there were any."""
    count = len(attributes)
    if "Inputs" in names:
        attributes.setdefault("coding", {name: attributes.get(name, before) for name, before in _FIRST_CODING.items()})
    for owner in names:
        for name, before in (_ADDED_KEYWORDS.get(owner, {}) | _ADDED_ATTRIBUTES.get(owner, {})).items():
            attributes.setdefault(name, before)
    return len(attributes) > count


def _rebuild(bonus: Any) -> None:
    attributes = vars(bonus)
    if "networks" in attributes:
        attributes.setdefault("optimizers", [attributes.pop("optimizer")] if "optimizer" in attributes else [])
        attributes.setdefault("_waiting", [])
    state = bonus.state_dict()
    if attributes.pop("_chunk", None):  # only format 1 has this, and kept its models on the bonus
        for name in "_view", "_views", "_action_inputs", "_recent_loss", "encoder", "inverse_model", "forward_model":
            attributes.pop(name, None)
    bonus.build()
    bonus.load_state_dict(state)


def split_ppo_optimizer(
    state: Mapping[str, Any], indices_by_network: Mapping[str, Sequence[int]]
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the state of the policy's optimiser as stock PPO has it, and that of the bonus critic's.

    ``DualCriticPPO`` once kept both in one optimiser, with a group of parameters for each network.

    :param indices_by_network: where each network's parameters stand in the policy's optimiser now
    """
    left = {name: iter(indices) for name, indices in indices_by_network.items()}
    policy: dict[int, Any] = {}
    bonus_critic = None
    for group in state["param_groups"]:
        settings = {key: value for key, value in group.items() if key != "network"}
        moments = [state["state"].get(index) for index in group["params"]]
        if group["network"] == "bonus_value":
            bonus_critic = _optimizer_state(settings, dict(enumerate(moments)))
        else:
            policy |= {next(left[group["network"]]): of_parameter for of_parameter in moments}
            policy_settings = settings
    return _optimizer_state(policy_settings, policy), bonus_critic


def _optimizer_state(settings: dict[str, Any], moments: dict[int, Any]) -> dict[str, Any]:
    state = {index: of_parameter for index, of_parameter in moments.items() if of_parameter}
    return {"state": state, "param_groups": [settings | {"params": sorted(moments)}]}


def upgrade_standardizer(state: dict[str, Any], prefix: str) -> None:
    """Convert a ``StandardizedExtractor`` of format 2, which had running statistics and clipped at ten deviations."""
    if state.pop(f"{prefix}statistics", None) is not None:
        centre = state[f"{prefix}centre"]
        zeros = th.zeros_like(centre)
        added = {"centre": th.stack([centre, zeros]), "far_centre": th.stack([zeros, zeros]), "far_gain": zeros}
        added |= {"is_fitted": th.tensor(True), "is_constant": zeros.bool(), "tail": th.tensor([10.0, 0.0])}
        state.update({prefix + name: tensor for name, tensor in added.items()})


def upgrade_scales(state: dict[str, Any], num_timesteps: int) -> dict[str, Any]:
    """Fill in what is stored beside a model's bonus.

    Format 1 had another rule's findings, and counted no steps. Format 2 also held the end of an annealing period.
    """
    stored = state["scale"] if "task" in state["scale"] else {}
    scale = {name: stored[name] for name in ("task", "scores", "weight", "start") if name in stored}
    no_returns = {"count": 0, "mean": 0.0, "variance": 1.0, "sums": 0.0}
    return {"return_scale": no_returns} | state | {"scale": scale | {"steps": stored.get("steps") or num_timesteps}}


def drop_fallback(attributes: dict[str, Any]) -> None:
    """A PPO model of format 2 could hold an earlier policy, to go back to at the end of its annealing period."""
    attributes.pop("fallback_state", None)
