"""The tasks and settings that are timed."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np


class Pictures(gym.Env):
    """A bright square that moves over a fixed background. It costs next to nothing, so the learner is what is timed."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gym.spaces.Discrete(4)
        self._background = np.random.default_rng(0).integers(128, size=shape, dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._steps = np.array([24, 24]), 0
        return self._picture(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._place[action // 2] = (self._place[action // 2] + (4 if action % 2 else -4)) % 56
        self._steps += 1
        return self._picture(), float(not self._place.any()), False, self._steps == 200, {}

    def _picture(self) -> np.ndarray:
        picture, (row, column) = self._background.copy(), self._place
        picture[:, row : row + 8, column : column + 8] = 255
        return picture


class Square(gym.Env):
    """An open square, whose masks forbid a step over its edge."""

    observation_space, action_space = gym.spaces.Box(0, 15, (2,)), gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = [0, 0]
        return np.float32(self._place), {}

    def action_masks(self) -> list[bool]:
        row, column = self._place
        return [row > 0, row < 15, column > 0, column < 15]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._place[action // 2] += 1 if action % 2 else -1
        is_there = self._place == [15, 15]
        return np.float32(self._place), float(is_there), is_there, False, {}


@dataclass(frozen=True)
class Task:
    """An environment, and how the settings differ from SB3's defaults.

    :param steps: about how many make a turn
    :param algorithms: those that it suits
    """

    env: str
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 1
    policy: str = "MlpPolicy"
    net_arch: list[int] | None = None
    dqn: dict[str, Any] = field(default_factory=dict)
    ppo: dict[str, Any] = field(default_factory=dict)
    bonus: str = "noveld"
    steps: int = 2048
    algorithms: tuple[str, ...] = ("DQN", "PPO")


gym.register("Pictures-v0", Pictures)
gym.register("Square-v0", Square, max_episode_steps=200)
gym.register("BitFlipping-v0", "stable_baselines3.common.envs:BitFlippingEnv", disable_env_checker=True)
_TAXI = max(name for name in gym.registry if name.startswith("Taxi"))

SHAPES = {
    "MountainCar": Task("MountainCar-v0"),
    "CartPole": Task("CartPole-v1"),
    "Acrobot": Task("Acrobot-v1"),
    "continuous actions (Pendulum)": Task("Pendulum-v1", algorithms=("PPO",)),
    "64 one-hot states (FrozenLake)": Task("FrozenLake8x8-v1"),
    "500 one-hot states (Taxi)": Task(_TAXI),
    "Dict observations (bit flipping)": Task("BitFlipping-v0", {"n_bits": 10}, policy="MultiInputPolicy"),
    "3-step returns": Task("CartPole-v1", dqn={"n_steps": 3}, algorithms=("DQN",)),
    "three layers": Task("CartPole-v1", net_arch=[64, 64, 64]),
    "4 environments": Task("CartPole-v1", n_envs=4, steps=8192),
    "4 environments, 4 gradient steps": Task("CartPole-v1", n_envs=4, dqn={"gradient_steps": 4}, algorithms=("DQN",)),
    "256×256 layers": Task("CartPole-v1", net_arch=[256, 256]),
    "a custom policy, with counts": Task("CartPole-v1", policy="custom", bonus="tabular"),
    "a CNN on 4×84×84, with counts": Task(
        "Pictures-v0",
        {"shape": (4, 84, 84)},
        policy="CnnPolicy",
        dqn={"buffer_size": 2000},
        ppo={"n_steps": 256},
        bonus="tabular",
        steps=256,
    ),
}
#: The small and the large input on which each bonus is timed.
INPUTS = {
    "MountainCar": Task("MountainCar-v0", ppo={"n_steps": 512}, steps=512),
    "3×64×64 pictures": Task(
        "Pictures-v0",
        {"shape": (3, 64, 64)},
        policy="CnnPolicy",
        dqn={"buffer_size": 1000, "learning_starts": 0},
        ppo={"n_steps": 64},
        steps=64,
    ),
}
FOR_SAC = {
    "Pendulum, 256×256": Task("Pendulum-v1", net_arch=[256, 256], steps=128),
    "Pendulum, 64×64": Task("Pendulum-v1", steps=256),
}
#: RND's own PPO, on a quarter of its environments.
ATARI = Task(
    "MontezumaRevengeNoFrameskip-v4",
    n_envs=8,
    policy="CnnPolicy",
    ppo={"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 1e-4},
    steps=1024,
)
MASKED = Task("Square-v0")
MINIGRID = Task("MiniGrid-KeyCorridorS3R3-v0", steps=40_960)
