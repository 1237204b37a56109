"""Seeing an environment's spaces through SB3's ``VecNormalize`` and ``VecFrameStack``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecFrameStack,
    VecNormalize,
    unwrap_vec_normalize,
    unwrap_vec_wrapper,
)


def observation_normalizer(venv: VecEnv | None) -> VecNormalize | None:
    """Return the ``VecNormalize`` that changes this environment's observations, if there is one."""
    normalizer = unwrap_vec_normalize(venv) if venv is not None else None
    return normalizer if normalizer is not None and normalizer.norm_obs else None


def original_space(venv: VecEnv) -> spaces.Space:
    """Return the space of the observations before ``VecNormalize``, with bounds in the order of the data."""
    normalizer = observation_normalizer(venv)
    if normalizer is not None:
        venv = normalizer.venv
    space = venv.observation_space
    stack = unwrap_vec_wrapper(venv, VecFrameStack)
    if stack is not None and stack.observation_space == space:
        space = _stacked_space(stack.stacked_obs)
    if normalizer is not None and isinstance(space, spaces.Dict):
        space = spaces.Dict({key: _image_before(normalizer, key, part) for key, part in space.items()})
    return space


def _stacked_space(stack: Any) -> spaces.Space:
    # VecFrameStack repeats each bound (x x y y) but appends whole frames (x y x y).
    frame = stack.observation_space
    if isinstance(frame, spaces.Dict):
        return spaces.Dict({key: _stacked_space(part) for key, part in stack.sub_stacked_observations.items()})
    low, high = (np.concatenate([bound] * stack.n_stack, axis=stack.repeat_axis) for bound in (frame.low, frame.high))
    return spaces.Box(low, high, dtype=frame.dtype)


def _image_before(normalizer: VecNormalize, key: str, part: spaces.Space) -> spaces.Space:
    # VecNormalize overwrites an image's entry in the Dict that it shares with the environment beneath it.
    shape = part.shape or ()
    if len(shape) == 3 and key in (normalizer.norm_obs_keys or ()):
        overwritten = spaces.Box(-normalizer.clip_obs, normalizer.clip_obs, shape, np.float32)
        return spaces.Box(0, 255, shape, np.uint8) if part == overwritten else part
    return part
