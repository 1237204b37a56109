"""From settings to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage

from sb3_explore.attach import BonusCallback
from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError, check_size
from sb3_explore.experiments.algorithms import algorithm_class, policy_class
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.stock import EarlyHerReplayBuffer, with_scaled_actions
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.presets.observations import needs_cnn
from sb3_explore.experiments.settings.rules import MAX_WEIGHTS, plain_defaults
from sb3_explore.experiments.settings.tables import NONE, Table, flatten, to_python
from sb3_explore.features.spaces import is_code_grid, is_picture, parts
from sb3_explore.lookup import check_keywords, import_object

_WIDEST_SMALL_LAYER = 256

#: The numbers in one minibatch of observations, or of one layer's outputs.
MAX_BATCH_ENTRIES = 1_000_000_000


def from_preset(
    algorithm: str | None = None, exploration: str | None = None, env: Any = "MountainCar-v0", **settings: Any
) -> Any:
    """Return a new ``BonusDQN``, ``DualCriticPPO`` or ``BonusSAC``, set up as ``sb3-explore train`` would set it up.

    :param algorithm: chosen from the task and from ``timesteps`` if left out
    :param exploration: a bonus's name, or ``"none"``; the preset's choice if left out
    :param env: a Gymnasium id, a class or a factory, or the name of one as on the command line; or an environment
        or a vector environment, which decides ``n_envs``
    :param settings: any other settings, such as ``timesteps``, ``seed`` or ``learning_rate``
    """
    chosen = {key: name for key, name in {"algorithm": algorithm, "exploration": exploration}.items() if name}
    resolved = Settings.resolve(chosen, env=env, **settings)
    if not resolved.traits.takes_bonus:
        raise UsageError(
            f"from_preset makes DQN, PPO or SAC. For {resolved.algorithm}, use sb3_explore.experiments.train."
        )
    if resolved.init is not None:
        raise UsageError("from_preset makes a new model. For init, use sb3_explore.experiments.train.")
    return make_model(resolved)


def make_model(settings: Settings) -> BaseAlgorithm:
    """Return a new model, with its environments."""
    venv = make_envs(settings)
    if getattr(venv.action_space, "start", np.zeros(1)).any():
        raise UsageError(f"SB3 numbers actions from 0, so it cannot act in {venv.action_space}. Add a wrapper.")
    actions: Any = venv.action_space
    is_locked = isinstance(actions, spaces.Box) and (actions.low == actions.high).any()
    if is_locked and not (settings.traits.takes_bonus or settings.traits.on_policy):
        raise UsageError(f"{settings.algorithm} divides by the width of {actions}, which has equal bounds. Use SAC.")
    cls, kwargs = algorithm_class(settings.algorithm), to_python(settings.algorithm_kwargs)
    space = venv.observation_space
    inputs = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if needs_cnn(space) else "Mlp"
    policy = policy_class(settings.algorithm, settings.policy, inputs)
    check_arrays(settings, space)
    if is_code_grid(space):
        kwargs["policy_kwargs"] = {"normalize_images": False} | (kwargs.get("policy_kwargs") or {})
    check_keywords(policy, kwargs.get("policy_kwargs") or {})
    if not (settings.policy or settings.normalize) and "features_extractor_class" not in (
        kwargs.get("policy_kwargs") or {}
    ):
        _check_image_sizes(space)
    if kwargs.get("action_noise") is not None:
        shape = venv.action_space.shape or ()
        kwargs["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, kwargs["action_noise"]))
    if settings.traits.takes_bonus:
        kwargs |= bonus_keywords(settings)
    elif settings.traits.on_policy and not (kwargs.get("policy_kwargs") or {}).get("squash_output"):
        policy = with_scaled_actions(policy, venv.action_space)
    if kwargs.get("replay_buffer_class") is HerReplayBuffer:
        kwargs["replay_buffer_class"] = EarlyHerReplayBuffer
    kwargs |= logging_keywords(settings)
    kwargs["device"] = device(settings, space)
    with refusing_bad_settings(settings):
        if settings.normalize:
            venv = normalized(venv, gamma=kwargs.get("gamma", 0.99))
        with torch_threads(settings, venv):  # orthogonal weights round differently on other thread counts
            # SB3 seeds environment i with seed + i, so runs with neighbouring seeds would share streams.
            return cls(policy, venv, seed=derive_seed(settings.seed, stream=0), **kwargs)


def logging_keywords(settings: Settings) -> Table:
    own = to_python({key: settings.algorithm_kwargs.get(key) for key in ("tensorboard_log", "verbose")})
    if own["tensorboard_log"]:
        import_object("tensorboard")
    return own | {"verbose": own["verbose"] or 0}


@contextmanager
def refusing_bad_settings(settings: Settings) -> Iterator[None]:
    """Report whatever a constructor raises as bad input."""
    try:
        yield
    except UsageError:
        raise
    except (AssertionError, TypeError, ValueError, RuntimeError, MemoryError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{settings.algorithm} cannot run on {settings.env} with these settings: {cause}") from error


def normalized(venv: VecEnv, **kwargs: Any) -> VecNormalize:
    """Normalise rewards, and observations other than categories and what a CNN reads, which SB3 scales itself."""

    def suits(space: spaces.Space) -> bool:
        return isinstance(space, spaces.Box) and not needs_cnn(space)

    space = venv.observation_space
    keys = [key for key, part in space.items() if suits(part)] if isinstance(space, spaces.Dict) else None
    venv = VecNormalize(channels_first(venv), norm_obs=any(map(suits, parts(space))), norm_obs_keys=keys, **kwargs)
    if isinstance(seen := venv.observation_space, spaces.Dict):
        reals = {key: _as_reals(seen[key], venv) for key in keys or ()}
        venv.observation_space = spaces.Dict(list((seen.spaces | reals).items()))
    elif suits(space):
        venv.observation_space = _as_reals(seen, venv)
    return venv


def _as_reals(space: Any, venv: VecNormalize) -> spaces.Box:
    """A rollout is stored in its space's type, which would cut normalised values down to whole numbers."""
    return space if space.dtype.kind == "f" else spaces.Box(-venv.clip_obs, venv.clip_obs, space.shape, np.float32)


def channels_first(venv: VecEnv) -> VecEnv:
    """Transpose images beneath ``VecNormalize``. SB3 would do it above, and then store them untransposed in replay."""
    images: list[Any] = list(filter(needs_cnn, parts(venv.observation_space)))
    return venv if all(map(is_image_space_channels_first, images)) else VecTransposeImage(venv)


def make_bonus_callback(settings: Settings) -> BonusCallback | None:
    """Return the callback that gives a stock algorithm its bonus, if the run needs one."""
    if settings.traits.takes_bonus:
        return None
    if settings.exploration != NONE:
        return BonusCallback(**bonus_keywords(settings))
    if settings.reward_coef != 1:
        raise UsageError(f"With no bonus, {settings.algorithm} is plain SB3, which has no reward_coef.")
    return None


def bonus_keywords(settings: Settings) -> Table:
    """Return the keywords that our algorithms, ``BonusCallback`` and the wrappers share."""
    if settings.exploration == NONE:
        return {"reward_coef": settings.reward_coef}
    table = {
        "bonus_coef": settings.bonus_coef,
        "reward_coef": settings.reward_coef,
        "bonus_kwargs": settings.bonus_kwargs,
    }
    return {"bonus": settings.exploration} | to_python(table)


def _check_image_sizes(space: spaces.Space) -> None:
    for key, part in space.items() if isinstance(space, spaces.Dict) else ():
        if is_image_space(part) and not needs_cnn(part):
            raise UsageError(
                f"The image {key!r}, of shape {part.shape}, is too small for SB3's CNN. Add the wrapper "
                "gymnasium.wrappers.FlattenObservation, or set policy_kwargs.features_extractor_class."
            )


def _is_small(settings: Settings, space: spaces.Space) -> bool:
    return not any(map(is_picture, parts(space))) and max(layer_widths(settings), default=0) <= _WIDEST_SMALL_LAYER


def device(settings: Settings, space: spaces.Space) -> str:
    """Small networks run faster on the CPU than their inputs travel to a GPU."""
    return settings.algorithm_kwargs.get("device", "cpu" if _is_small(settings, space) else "auto")


@contextmanager
def torch_threads(settings: Settings, venv: VecEnv) -> Iterator[None]:
    """Use one thread for small networks, where more would only wait for each other."""
    before = th.get_num_threads()
    th.set_num_threads(settings.threads or (1 if _is_small(settings, venv.observation_space) else before))
    try:
        yield
    finally:
        th.set_num_threads(before)


def layer_widths(settings: Settings) -> list[int]:
    """Return the width of each hidden layer that the settings name."""
    networks = (value for name, value in flatten(settings.algorithm_kwargs) if "net_arch" in name)
    return [width for widths in networks if isinstance(widths, list) for width in widths if isinstance(width, int)]


def check_arrays(settings: Settings, space: spaces.Space) -> None:
    """Refuse a rollout, a minibatch or a first layer that no machine could train on."""
    values = plain_defaults(settings.parameters()) | dict(flatten(settings.algorithm_kwargs))
    inputs, widest = spaces.flatdim(space), max(layer_widths(settings), default=64)
    if settings.traits.on_policy:
        check_size("n_steps × n_envs", values["n_steps"], settings.n_envs)
        rollout = values["n_steps"] * settings.n_envs
        name, rows = "batch_size" if "batch_size" in values else "n_steps × n_envs", values.get("batch_size", rollout)
        rows = min(rows, rollout)
    else:
        name, rows = "batch_size × n_steps", values["batch_size"] * values["n_steps"]
    check_size(f"A minibatch ({name}) × the observation", rows, inputs, limit=MAX_BATCH_ENTRIES)
    check_size(f"A minibatch ({name}) × the widest layer of net_arch", rows, widest, limit=MAX_BATCH_ENTRIES)
    if quantiles := values.get("policy_kwargs.n_quantiles"):
        check_size("batch_size × n_quantiles²", values["batch_size"], quantiles, quantiles, limit=MAX_BATCH_ENTRIES)
    # An image goes through a CNN first.
    if len(space.shape or ()) < 3 and not isinstance(space, spaces.Dict):
        check_size("The observation × the widest layer of net_arch", inputs, widest, limit=MAX_WEIGHTS)
