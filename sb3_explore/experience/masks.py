"""Reading a task's ``action_masks()``, in sb3-contrib's layout, and keeping them beside the rows of replay."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_explore.errors import UsageError
from sb3_explore.experience.columns import read_columns, write_columns

_METHOD = "action_masks"
#: A named column of replay, which stored files pin: the actions that s′ forbids, or all if that is not known.
#: It is this way round so that a row which was stored without masks forbids nothing.
NEXT_FORBIDDEN = "next_forbidden"


class MaskLayout:
    """A mask lists the choices of each entry of an action, side by side. A bit's choices are 0 and 1."""

    def __init__(self, space: spaces.Space) -> None:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.intp)
        elif isinstance(space, spaces.MultiBinary):
            sizes = np.full(spaces.flatdim(space), 2)
        else:
            raise UsageError(f"action_masks need Discrete, MultiDiscrete or MultiBinary actions, not {space}.")
        self._space, self._starts, self._width = space, sizes.cumsum() - sizes, int(sizes.sum())

    def checked(self, given: Any, rows: int) -> np.ndarray:
        """Return a copy of the masks for so many observations, as [rows, choices]."""
        try:
            masks = np.asarray(given).astype(bool)
        except ValueError:
            raise self._wrong_shape(rows, "parts of different lengths") from None
        if masks.size != rows * self._width or (rows > 1 and masks.ndim > 1 and len(masks) != rows):
            raise self._wrong_shape(rows, str(masks.shape))
        masks = masks.reshape(rows, -1)
        has_choice = np.logical_or.reduceat(masks, self._starts, axis=1)
        if np.count_nonzero(has_choice) < has_choice.size:
            row, entry = np.argwhere(~has_choice)[0]
            what = "no action" if len(self._starts) == 1 else f"no choice for entry {entry} of the action"
            raise UsageError(
                f"action_masks allows {what} in environment {row}. True means allowed. "
                "Where nothing can be done, end the episode, or allow an action that does nothing."
            )
        return masks

    def draw(self, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one of the actions that a mask allows, each with the same chance."""
        choices = [rng.choice(np.flatnonzero(entry)) for entry in np.split(mask, self._starts[1:])]
        return np.reshape(choices, self._space.shape or ()) + getattr(self._space, "start", 0)

    def _wrong_shape(self, rows: int, found: str) -> UsageError:
        return UsageError(
            f"action_masks must have {self._width} entries for {self._space} in each environment, "
            f"which makes the shape {(rows, self._width)}, not {found}."
        )


class MaskReader:
    """Asks an environment for its masks, if it has any. Use it only once that has been reset."""

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv

    @cached_property
    def has_masks(self) -> bool:
        venv = self.venv
        if not isinstance(venv.action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            return False
        if isinstance(venv.unwrapped, DummyVecEnv | SubprocVecEnv):
            return venv.has_attr(_METHOD)
        # A user's own VecEnv often has stubs for these methods, and then seems to have every attribute.
        try:
            answers = venv.env_method(_METHOD) if venv.has_attr(_METHOD) else None
        except NotImplementedError:
            return False
        return answers is not None and any(answer is not None for answer in answers)

    @cached_property
    def _layout(self) -> MaskLayout:
        return MaskLayout(self.venv.action_space)

    def read(self) -> np.ndarray | None:
        """Return the masks of the states that the environments are in now."""
        return self._layout.checked(self.venv.env_method(_METHOD), self.venv.num_envs) if self.has_masks else None


def keeps_masks(buffer: ReplayBuffer) -> bool:
    return hasattr(buffer, NEXT_FORBIDDEN)


def store_next_masks(buffer: ReplayBuffer, masks: np.ndarray | None, dones: np.ndarray) -> None:
    """Note the masks after the step that the buffer is about to store. After a reset, they are not those of s′."""
    if masks is None:
        getattr(buffer, NEXT_FORBIDDEN)[buffer.pos] = False  # the row may have held a step of another task
    else:
        write_columns(buffer, buffer.pos, {NEXT_FORBIDDEN: np.logical_or(~masks, dones[:, None])})


def next_masks(buffer: ReplayBuffer, indices: np.ndarray) -> np.ndarray:
    """Return the masks of these steps' s′. One that is not known allows nothing."""
    return ~read_columns(buffer, indices, [NEXT_FORBIDDEN])[NEXT_FORBIDDEN]
