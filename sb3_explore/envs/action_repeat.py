"""Holding each action for several steps, as is usual in dm_control's tasks."""

from typing import Any

import gymnasium as gym

from sb3_explore.errors import check_integer


class ActionRepeat(gym.Wrapper):
    """Takes each action ``repeats`` times, or until the episode ends, and returns the sum of the rewards."""

    def __init__(self, env: gym.Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = check_integer("repeats", repeats)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
