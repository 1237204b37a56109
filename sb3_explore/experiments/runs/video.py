"""One episode as a GIF."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from sb3_explore.errors import UsageError
from sb3_explore.files import replacing

MOST_FRAMES = 500
# Browsers slow down a GIF whose frames are shorter than this.
_LEAST_MILLISECONDS = 20
_LAST_FRAME_MILLISECONDS = 1_000


class Film:
    """An episode's frames. A long episode keeps every second frame, or every fourth, and so plays faster."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() != ".gif":
            raise UsageError(f"A video is saved as a GIF, so {path} must end in .gif.")
        self.frames_a_second = 30.0
        self._frames: list[Image.Image] = []
        self._seen, self._stride = 0, 1

    def add(self, env: gym.Env, is_last: bool = False) -> None:
        if self._seen % self._stride == 0 or is_last:
            self._frames.append(Image.fromarray(_render(env)).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1
        if len(self._frames) > MOST_FRAMES and not is_last:
            self._frames, self._stride = self._frames[::2], 2 * self._stride

    def save(self) -> None:
        first, *others = self._frames
        each = max(1_000 / self.frames_a_second, _LEAST_MILLISECONDS)
        durations = [each] * len(others) + [max(each, _LAST_FRAME_MILLISECONDS)]
        with replacing(self.path) as draft:
            first.save(draft, save_all=True, append_images=others, duration=durations, loop=0)


def _render(env: gym.Env) -> np.ndarray:
    try:
        return np.asarray(env.render(), dtype=np.uint8)
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"Cannot draw the environment: {error}") from error


class Camera(gym.Wrapper):
    """Films the first episode. Beneath a run's wrappers, it sees every step of the environment's own episode."""

    def __init__(self, env: gym.Env, film: Film) -> None:
        super().__init__(env)
        self._film, self._has_stepped, self._is_over = film, False, False
        film.frames_a_second = env.metadata.get("render_fps") or film.frames_a_second

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._is_over = self._has_stepped
        if not self._is_over:
            self._film.add(self.env)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._has_stepped = True
        if not self._is_over:
            self._film.add(self.env, is_last=result[2] or result[3])
        return result
