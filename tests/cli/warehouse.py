"""A user's file with one unregistered class. Tests copy it into a folder of their own."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])


class Warehouse(gym.Env):
    """Fetch the parcel from the far corner, and bring it back. Only that is rewarded."""

    def __init__(self, size: int = 3, limit: int = 16):
        self.corner, self.limit = np.full(2, size - 1), limit
        self.observation_space = spaces.Dict(at=spaces.Box(0, size - 1, (2,)), loaded=spaces.Discrete(2))
        self.action_space = spaces.Discrete(4)

    def _observe(self):
        return {"at": self.at.astype(np.float32), "loaded": int(self.loaded)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.loaded, self.steps = np.zeros(2, int), False, 0
        return self._observe(), {}

    def action_masks(self):
        return ((self.at + MOVES >= 0) & (self.at + MOVES <= self.corner)).all(axis=1)

    def step(self, action):
        assert self.action_masks()[action]
        self.at = self.at + MOVES[action]
        self.steps += 1
        self.loaded |= bool((self.at == self.corner).all())
        done = self.loaded and not self.at.any()
        return self._observe(), float(done), done, self.steps == self.limit, {"is_success": done}
