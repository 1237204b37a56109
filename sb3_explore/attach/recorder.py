"""Seeing a vectorised environment's steps as a bonus should: unnormalised, and with true final observations."""

from copy import deepcopy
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

from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.core.transitions import put, take

_ORIGINAL_FINAL = "original_terminal_observation"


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


class _KeepFinalObservations:
    """Stands in for ``step_wait`` beneath ``VecNormalize``, which clips final observations beyond recovery.

    A wrapper would do, but ``EvalCallback`` demands that the evaluation environment has the same wrappers.
    """

    def __init__(self, venv: VecEnv) -> None:
        self._step_wait = venv.step_wait

    def __call__(self) -> Any:
        step = self._step_wait()
        for info in step[3]:
            if "terminal_observation" in info:
                info[_ORIGINAL_FINAL] = deepcopy(info["terminal_observation"])
        return step


class Recorder:
    """Turns each step of ``venv`` into :class:`Transitions`, and holds the bonus's episode memory."""

    def __init__(self, venv: VecEnv, bonus: Bonus | None, observations: Observations) -> None:
        self.venv = venv
        self.normalizer = observation_normalizer(venv)
        if self.normalizer is not None and not isinstance(self.normalizer.venv.step_wait, _KeepFinalObservations):
            self.normalizer.venv.step_wait = _KeepFinalObservations(self.normalizer.venv)  # type: ignore[method-assign]
        self._action_shape = (venv.num_envs, *(venv.action_space.shape or ()))
        self.observations = self.original(observations)
        self._memory = None if bonus is None else bonus.make_memory(venv.num_envs)
        if self._memory is not None:
            self._memory.begin(np.arange(venv.num_envs), self.observations)

    def original(self, observations: Observations) -> Observations:
        """Return a copy of the latest observations as they were before ``VecNormalize``."""
        if self.normalizer is not None:
            return self.normalizer.get_original_obs()
        if isinstance(observations, dict):
            # SB3's Dict replay buffer gives Discrete entries an extra axis, in place.
            space: Any = self.venv.observation_space
            return {key: np.array(part).reshape(len(part), *space[key].shape) for key, part in observations.items()}
        return observations.copy()

    def record_locals(self, seen: dict[str, Any]) -> Transitions:
        """:meth:`record` the step in a callback's ``locals``."""
        actions = seen["clipped_actions"] if "clipped_actions" in seen else seen["actions"]
        return self.record(actions, seen["new_obs"], seen["dones"], seen["infos"])

    def record(self, actions: np.ndarray, new_obs: Observations, dones: np.ndarray, infos: Any) -> Transitions:
        """Return the step that ``venv`` has just taken, one row an environment."""
        current = self.original(new_obs)
        step = Transitions(self.observations, np.array(actions).reshape(self._action_shape), current)
        ended = dones.nonzero()[0]
        if len(ended):
            step.next_observations = deepcopy(current)
            final = "terminal_observation" if self.normalizer is None else _ORIGINAL_FINAL
            for env in ended.tolist():
                put(step.next_observations, env, infos[env][final])
        if self._memory is not None:
            step.episodic_factors = self._memory.visit(step)
            if len(ended):
                self._memory.begin(ended, take(current, ended))
        self.observations = current
        return step
