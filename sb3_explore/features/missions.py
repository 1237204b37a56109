"""MiniGrid's observations beyond the plain view: a mission as flags, and an extractor for codes in any layout.

Stored models and settings name these classes.
"""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any
from zlib import crc32

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, choose
from sb3_explore.features.channels import Channels, as_inputs
from sb3_explore.features.spaces import flat_size, parts

_WORD_FLAGS = 256
_MOST_PHRASES = 4
_ANY = -1
# The codes below this are of tiles that are unseen or empty, whose colour means nothing.
_FIRST_OBJECT = 2


def has_mission_text(space: spaces.Space) -> bool:
    """Tell whether this is in MiniGrid's form: an image, beside a mission that is still text."""
    is_minigrid = isinstance(space, spaces.Dict) and {"image", "mission"} <= set(space)
    return is_minigrid and np.issubdtype(space["mission"].dtype, np.str_)  # type: ignore[index]


def _words(mission: str) -> list[str]:
    return re.findall(r"\w+|\S", mission.lower())


@lru_cache(maxsize=4096)
def _word_flags(mission: str) -> np.ndarray:
    """Raise a flag for each word and each pair of neighbours. A hash picks it, so no vocabulary is needed."""
    words, flags = _words(mission), np.zeros(_WORD_FLAGS, np.uint8)
    flags[[crc32(term.encode()) % _WORD_FLAGS for term in [*words, *map(" ".join, pairwise(words))]]] = 1
    return flags


@lru_cache(maxsize=4096)
def named_things(mission: str) -> tuple[tuple[int, int], ...]:
    """Return the codes of the object and the colour in each phrase such as "red door", "a key" or "the blue one"."""
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX

    things = []
    for before, word in pairwise(["", *_words(mission), ""]):
        thing = OBJECT_TO_IDX.get(word, _ANY), COLOR_TO_IDX.get(before, _ANY)
        if thing != (_ANY, _ANY):
            things.append(thing)
    return tuple(things)


def matches(tiles: np.ndarray, thing: tuple[int, int]) -> np.ndarray:
    """Tell which of these tiles, whose last axis has the object and the colour, hold one of :func:`named_things`."""
    kind, colour = thing
    found = tiles[..., 0] >= _FIRST_OBJECT if kind == _ANY else tiles[..., 0] == kind
    return found if colour == _ANY else found & (tiles[..., 1] == colour)


class MissionWrapper(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turns the mission of a MiniGrid or BabyAI task into flags, which a policy can read.

    ``"mission"`` has a flag for each word and each pair of neighbouring words, in any language. ``"named"`` marks the
    tiles in view that hold what the mission names, such as "the red door", apart for each of its first four such
    phrases. ``"direction"`` is dropped, as ``ImgObsWrapper`` drops it, and any other key is kept.

    :param mark_tiles: add ``"named"``. The image must then hold MiniGrid's three codes for each tile.
    """

    def __init__(self, env: gym.Env, mark_tiles: bool = True) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, mark_tiles=mark_tiles)
        super().__init__(env)
        space: Any = env.observation_space
        if not has_mission_text(space):
            raise UsageError(f"MissionWrapper needs MiniGrid's image and mission, not {space}.")
        self._kept = [key for key in space if key not in ("direction", "mission")]
        sizes = {"mission": _WORD_FLAGS}
        self._marks_tiles = check_bool("mark_tiles", mark_tiles)
        if mark_tiles:
            sizes["named"] = _MOST_PHRASES * flat_size(space["image"]) // space["image"].shape[-1]
        flags = {key: spaces.Box(0, 1, (size,), np.uint8) for key, size in sizes.items()}
        self.observation_space = spaces.Dict({key: space[key] for key in self._kept} | flags)

    def observation(self, observation: dict[str, Any]) -> dict[str, Any]:
        mission, image = observation["mission"], observation["image"]
        read = {key: observation[key] for key in self._kept} | {"mission": _word_flags(mission).copy()}
        if self._marks_tiles:
            marks = np.zeros((_MOST_PHRASES, *image.shape[:2]), np.uint8)
            for plane, thing in zip(marks, named_things(mission), strict=False):
                plane[:] = matches(image, thing)
            read["named"] = marks.ravel()
        return read


class CodeExtractor(BaseFeaturesExtractor):
    """Makes each byte of an image one-hot, whatever its layout, and flattens the other parts of a Dict beside it.

    It reads what ``GridExtractor`` cannot: stacked frames, a view with a mission, and tiles of your own.

    :param n_codes: the images hold codes from 0 to one less than this
    :param gains: a factor for some of a Dict's keys. A few flags are learned from sooner if they are larger.
    """

    codes: th.Tensor
    gain: th.Tensor

    def __init__(
        self, observation_space: spaces.Space, n_codes: int = 11, gains: dict[str, float] | None = None
    ) -> None:
        self._keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        self._parts = parts(observation_space)
        self._holds_codes = [is_image_space(part) for part in self._parts]
        if not any(self._holds_codes):
            raise UsageError(f"CodeExtractor needs an image of bytes, not {observation_space}.")
        n_codes = check_integer("n_codes", n_codes, 2, 255)
        widths = [spaces.flatdim(part) * (n_codes if is_image_space(part) else 1) for part in self._parts]
        super().__init__(observation_space, sum(widths))
        factors = np.ones(len(widths), np.float32)
        for key, gain in (gains or {}).items():
            factors[self._keys.index(choose("key in gains", key, self._keys))] = check_number(f"gains.{key}", gain)
        self._codes, self._gain = np.arange(n_codes, dtype=np.uint8)[:, None], factors.repeat(widths)
        self._centre = np.zeros_like(self._gain)
        self._coders = [np.asarray if part.dtype == np.uint8 else Channels(part) for part in self._parts]
        self.register_buffer("codes", th.tensor(self._codes).float(), persistent=False)
        self.register_buffer("gain", th.tensor(self._gain), persistent=False)

    def _arrays(self, observations: Any) -> list[Any]:
        return [observations[key] for key in self._keys] or [observations]

    def forward(self, observations: th.Tensor | dict[str, th.Tensor]) -> th.Tensor:
        columns = []
        for part, holds_codes in zip(self._arrays(observations), self._holds_codes, strict=True):
            rows = part.flatten(1)
            if holds_codes:  # which SB3 has divided by 255, unless the policy has normalize_images=False
                rows = (th.where(rows < 1, (rows * 255).round(), rows)[:, None] == self.codes).flatten(1)
            columns.append(rows.float())
        return th.cat(columns, dim=1) * self.gain

    def encode(self, observations: Any) -> np.ndarray:
        """Do the same in NumPy, for observations that SB3 has not preprocessed. Unused columns may be left out."""
        columns = []
        for part, coder, holds_codes in zip(self._arrays(observations), self._coders, self._holds_codes, strict=True):
            rows = coder(part).reshape(len(part), -1)
            columns.append((rows[:, None] == self._codes).reshape(len(rows), -1) if holds_codes else rows)
        return as_inputs(np.concatenate(columns, axis=1), self._centre, self._gain)
