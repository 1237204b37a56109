"""What earlier releases stored, in today's names and layouts."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from sb3_explore.core.transitions import Transitions


class _Unused:
    """Stands in for an object that is no longer needed."""

    def __init__(self, *args: Any) -> None:
        pass


# A user's bonus with no state_dict was pickled together with any built-in bonus that it was multiplied by.
_MOVED_CLASSES: dict[tuple[str, str], Any] = {
    ("sb3_explore.bonuses.network", "Encoder"): nn.Module,
    ("sb3_explore.bonuses.distillation", "Distillation"): nn.Module,
    ("sb3_explore.features.networks", "DirectSequential"): nn.Sequential,
    ("sb3_explore.features.numpy_view", "NumpyView"): _Unused,
    ("sb3_explore.features.inputs", "_OneHot"): _Unused,
}


#: Keywords that a built-in bonus has gained, with the value under which a stored one that lacks them acts as it did.
ADDED_KEYWORDS: dict[str, dict[str, Any]] = {
    "sb3_explore.bonuses.e3b": {"max_score": None},
    "sb3_explore.bonuses.ride": {"first_visit_only": False},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MOVED_CLASSES.get((module, name)) or super().find_class(module, name)


def unpickle(data: bytes) -> Any:
    """Load a pickle. Built-in bonuses that it holds with an earlier release's internals are built again."""
    unpickler = _Unpickler(io.BytesIO(data))
    value = unpickler.load()
    parts = unpickler.memo.copy().values()
    for part in parts:
        if isinstance(part, Transitions) and not hasattr(part, "envs"):
            part.envs = None
    for part in parts:
        is_built_in = any(cls.__module__.startswith("sb3_explore.bonuses.") for cls in type(part).__mro__)
        if is_built_in:
            for name, before in ADDED_KEYWORDS.get(type(part).__module__, {}).items():
                vars(part).setdefault(name, before)
        # In format 1's pickles, and in no later ones, a bonus with networks or counts has a "_chunk".
        if is_built_in and "_chunk" in vars(part):
            _rebuild(part)
    return value


def _rebuild(bonus: Any) -> None:
    attributes = vars(bonus)
    if "networks" in attributes:
        bonus.optimizers = [attributes.pop("optimizer")] if "optimizer" in attributes else []
        attributes.setdefault("_waiting", [])
    state = bonus.state_dict()
    for name in (
        "_chunk",
        "_view",
        "_views",
        "_action_inputs",
        "_recent_loss",
        "encoder",
        "inverse_model",
        "forward_model",
    ):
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
