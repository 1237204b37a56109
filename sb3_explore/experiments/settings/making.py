"""Making one environment and its wrappers from their names."""

import re
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from sb3_explore.envs.adapters import check_spaces
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.experiments.settings.held import is_instance, is_vector
from sb3_explore.experiments.settings.naming import registered_id, registering_module, source_of, spec_of
from sb3_explore.experiments.settings.tables import Table, to_python, with_none, without
from sb3_explore.experiments.settings.user_code import describe_failure
from sb3_explore.lookup import import_object, named_keywords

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


def same_in_envpool(env: str) -> tuple[str, ...] | None:
    """Return Gymnasium's keywords that mean the same under envpool, or None if the task itself may not be the same."""
    for ids, keywords in _SAME_IN_ENVPOOL.items():
        if re.fullmatch(ids, registered_id(env)):
            return ("max_episode_steps", *keywords)
    return None


def make_bare_env(env: str, env_kwargs: Table) -> gym.Env:
    """Make the task, and report its failure as bad input."""
    try:
        return gym.make(env, **with_none(env_kwargs)) if spec_of(env) else _make_own(env, with_none(env_kwargs))
    except UsageError:
        raise
    except Exception as error:
        given = f" with env_kwargs {env_kwargs}" if env_kwargs else ""
        raise UsageError(f"Cannot make {env}{given}: {describe_failure(error)}") from error


def _make_own(env: str, kwargs: Table) -> gym.Env:
    """Make a task that is not registered. Like ``gym.make``, this takes ``max_episode_steps`` for any task."""
    if (source := source_of(env)) is None:
        raise UsageError(f"The run's task, {env}, was an object that it could not keep. Give it again, as env.")
    limit = None if "max_episode_steps" in named_keywords(source) else kwargs.pop("max_episode_steps", None)
    if is_instance(source):
        if kwargs:
            raise UsageError(f"{env} is made already, so it takes no env_kwargs.{next(iter(kwargs))}. Give its class.")
        made: gym.Env = _Borrowed(source)
    elif not isinstance(made := source(**kwargs), gym.Env) or is_vector(made):
        raise UsageError(f"{env} must give one gymnasium.Env, not a {type(made).__module__}.{type(made).__name__}.")
    else:
        made = gym.wrappers.PassiveEnvChecker(made)
    if limit in (None, -1):
        return made
    return gym.wrappers.TimeLimit(made, check_integer("env_kwargs.max_episode_steps", limit))


class _Borrowed(gym.Wrapper):
    def close(self) -> None:
        """Whoever made the environment closes it."""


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
        raise UsageError(f"Cannot apply the wrapper {cls}: {describe_failure(error)}") from error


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
