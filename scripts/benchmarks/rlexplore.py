"""RLeXplore's RND under SB3, in its cheapest use: one call for each rollout, at its default settings."""

from typing import Any

import numpy as np
import torch as th
from rllte.xplore.reward import RND
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

FIELDS = ("observations", "actions", "rewards", "terminateds", "truncateds", "next_observations")


class RLeXploreRND(BaseCallback):
    def __init__(self, spare_env: VecEnv) -> None:
        super().__init__()
        self.rnd = RND(spare_env)
        self.steps: list[tuple[Any, ...]] = []

    def _on_step(self) -> bool:
        seen = self.locals
        dones = seen["dones"]
        self.steps.append((self.model._last_obs, seen["actions"], seen["rewards"], dones, dones, seen["new_obs"]))
        return True

    def _on_rollout_end(self) -> None:
        columns = (th.as_tensor(np.array(column)).float() for column in zip(*self.steps, strict=True))
        bonuses = self.rnd.compute(dict(zip(FIELDS, columns, strict=True))).numpy()
        self.steps = []
        if (replay := self.locals.get("replay_buffer")) is not None:
            replay.rewards[np.arange(replay.pos - len(bonuses), replay.pos)] += bonuses
        else:
            self.locals["rollout_buffer"].advantages += bonuses
            self.locals["rollout_buffer"].returns += bonuses
