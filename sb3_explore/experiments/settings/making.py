"""Environment ids, written as ``[MODULE:]ID``, and making one environment and its wrappers from their names."""

import re
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.registration import parse_env_id

from sb3_explore.envs.adapters import check_spaces
from sb3_explore.errors import UsageError, choose
from sb3_explore.experiments.settings.tables import Table, to_python, with_none, without
from sb3_explore.lookup import import_object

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

_BAD_KEYWORDS = (TypeError, ValueError, AssertionError, LookupError, MemoryError, OverflowError)
ATARI_FRAMES_A_STEP = 4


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


def make_bare_env(env: str, env_kwargs: Table) -> gym.Env:
    """Call ``gym.make``, and report its failure as bad input."""
    try:
        return gym.make(env, **with_none(env_kwargs))
    except (gym.error.Error, ImportError, *_BAD_KEYWORDS) as error:
        cause = str(error).partition(" was raised from")[0]  # Gymnasium goes on to repeat the keywords
        raise UsageError(f"Cannot make {env} with env_kwargs {env_kwargs}: {cause}") from error


def _wrap(env: Any, wrapper: Any) -> Any:
    """:param wrapper: an import path, or a table with ``class`` and keywords"""
    kwargs = dict(wrapper) if isinstance(wrapper, dict) else {"class": wrapper}
    cls = kwargs.pop("class")
    if "bonus_kwargs" in kwargs:  # a bonus wrapper's are written as the run's own are
        kwargs |= to_python({"bonus_kwargs": kwargs["bonus_kwargs"]})
    if isinstance(kwargs.get("shape"), list):  # Gymnasium's wrappers demand a tuple, which a file cannot hold
        kwargs["shape"] = tuple(kwargs["shape"])
    try:
        return (cls if callable(cls) else import_object(str(cls)))(env, **with_none(kwargs))
    except UsageError:
        raise
    except _BAD_KEYWORDS as error:
        raise UsageError(f"Cannot apply the wrapper {cls}: {error}") from error


def wrap_all(env: Any, wrappers: list[Any]) -> Any:
    """Apply the wrappers in turn. If one fails, close the environment."""
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        for wrapper in wrappers:
            env = _wrap(env, wrapper)
        on_failure.pop_all()
    return env


def readable(env: gym.Env) -> gym.Env:
    """Flatten observations that SB3's policies do not take as they are, and refuse those that stay so."""
    if not _is_readable(env.observation_space):
        with suppress(NotImplementedError, ValueError, TypeError):
            if env.observation_space.is_np_flattenable:
                env = gym.wrappers.FlattenObservation(env)
    check_spaces(env)
    return env


def _is_readable(space: spaces.Space, is_nested: bool = False) -> bool:
    if isinstance(space, spaces.Dict):
        return not is_nested and all(_is_readable(part, is_nested=True) for part in space.values())
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return not space.start.any() and len(space.shape or ()) <= 1
    return isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape != ()


def make_wrapped_env(env: str, env_kwargs: Table, wrappers: list[Any]) -> gym.Env:
    """Return Gymnasium's task, to look at its spaces. So keywords that are meant for envpool are left out."""
    if same_in_envpool(env) is not None:
        env_kwargs = without(env_kwargs, ONLY_OF_ENVPOOL)
    return wrap_all(make_bare_env(env, env_kwargs), wrappers)


def for_atari_kwargs(env: str, preset: Table, env_kwargs: Any) -> Table:
    """Return a preset. Atari's gets the wrappers that suit the ``obs_type`` and the ``frameskip`` asked for."""
    is_atari = registering_module(registered_id(env)) == "ale_py"
    if not (is_atari and "wrappers" in preset and isinstance(env_kwargs, dict)):
        return preset
    skip, *picture, clip = preset["wrappers"]
    if env_kwargs.get("obs_type") == "ram":  # the maximum of two frames would be no state of the memory
        skip, picture = {"class": "sb3_explore.ActionRepeat", "repeats": ATARI_FRAMES_A_STEP}, []
    elif env_kwargs.get("obs_type") == "grayscale":
        picture = [
            {"class": "gymnasium.wrappers.ResizeObservation", "shape": [84, 84]},
            {"class": "gymnasium.wrappers.ReshapeObservation", "shape": [84, 84, 1]},
        ]
    skips_itself = env_kwargs.get("frameskip", 1) != 1
    return preset | {"wrappers": [*picture, clip] if skips_itself else [skip, *picture, clip]}
