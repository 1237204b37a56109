"""Environment ids, written as ``[MODULE:]ID``."""

import re
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import parse_env_id

from sb3_explore.errors import UsageError, choose

DEFAULT_ENV = "MountainCar-v0"

# The packages that register well-known tasks, and need not be named.
_MODULES = {
    "minigrid-*": "minigrid",
    "babyai-*": "minigrid",
    "ale/*": "ale_py",
    "*noframeskip*": "ale_py",
    "dm_control/*": "shimmy",
}

# envpool rewrites its tasks in C++, and some come out different. These are the ids, with the keywords, for which
# tests/experiments/test_envpool.py finds Gymnasium's task. No others are accepted.
_SAME_IN_ENVPOOL = {
    r"CartPole-v[01]|MountainCar(Continuous)?-v0|Acrobot-v1|InvertedPendulum-v[45]": (),
    r"FrozenLake(8x8)?-v1|CliffWalking(Slippery)?-v1": (),
    r"(HalfCheetah|Hopper|Swimmer|Walker2d)-v[45]": (
        "ctrl_cost_weight",
        "exclude_current_positions_from_observation",
        "forward_reward_weight",
        "reset_noise_scale",
    ),
    r"MiniGrid-(Empty|DoorKey|DistShift|LavaGap|(Lava|Simple)Crossing|FourRooms|KeyCorridor|Memory|RedBlueDoors"
    r"|Unlock|BlockedUnlockPickup).*-v0": ("max_steps",),
    r"ALE/\w+-v5|\w+NoFrameskip-v4": (
        "difficulty",
        "frameskip",
        "full_action_space",
        "max_num_frames_per_episode",
        "mode",
        "repeat_action_probability",
    ),
}
#: Gymnasium knows nothing of these keywords of envpool's. The last three are for Atari.
ONLY_OF_ENVPOOL = ("num_threads", "thread_affinity_offset", "episodic_life", "noop_max", "use_fire_reset")


def registering_module(name: str) -> str | None:
    """Return the package to import for this id, in any letter case and with - or _, if it is a well-known one."""
    folded = name.lower().replace("_", "-")
    return next((module for ids, module in _MODULES.items() if fnmatchcase(folded, ids.replace("_", "-"))), None)


def env_id(name: Any) -> str:
    """Return ``[MODULE:]ID`` with the id spelled as it is registered, importing the module that registers it."""
    module, _, name = str(name).strip().rpartition(":")
    if needed := module or registering_module(name):
        try:
            import_module(needed)
        except (ImportError, TypeError) as error:
            raise UsageError(f"Cannot import {needed!r}, for the environment {name}: {error}.") from error
    if name not in gym.registry:
        versions = [known for known in gym.registry if known.rpartition("-v")[0].casefold() == name.casefold()]
        latest = max(versions, key=lambda known: parse_env_id(known)[2] or 0, default=None)
        name = latest or choose("environment", name, gym.registry)
    return f"{module}:{name}" if module else name


def registered_id(env: str) -> str:
    """Return the id in ``[MODULE:]ID``."""
    return env.rpartition(":")[2]


def reward_threshold(env: str) -> float | None:
    return gym.spec(registered_id(env)).reward_threshold


def same_in_envpool(env: str) -> tuple[str, ...] | None:
    """Return Gymnasium's keywords that mean the same under envpool, or None if the task itself may not be the same."""
    for ids, keywords in _SAME_IN_ENVPOOL.items():
        if re.fullmatch(ids, registered_id(env)):
            return ("max_episode_steps", *keywords)
    return None
