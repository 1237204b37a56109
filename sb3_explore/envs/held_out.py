"""Small tasks, each of another kind, on which no default was tuned. The first four have discrete moves."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

_MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
_Step = tuple[Any, float, bool, bool, dict[str, Any]]


class CombinationLock(gym.Env[Any, Any]):
    """Twelve dials of three positions. A wrong one starts the lock again, and opening it gives 0.001."""

    DIALS = 12

    def __init__(self) -> None:
        self.code = np.random.default_rng(0).integers(3, size=self.DIALS).tolist()
        self.observation_space, self.action_space = gym.spaces.Discrete(self.DIALS + 1), gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._dial = 0
        return 0, {}

    def step(self, action: int) -> _Step:
        self._dial = self._dial + 1 if action == self.code[self._dial] else 0
        is_open = self._dial == self.DIALS
        return self._dial, 0.001 * is_open, is_open, False, {}


class _Walk(gym.Env[Any, Any]):
    """A walk over a map of characters, from S. Each # is a wall."""

    rows: tuple[str, ...]

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(len(_MOVES))

    def _observe(self) -> Any:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._begin()
        self.place = divmod("".join(self.rows).index("S"), len(self.rows[0]))
        return self._observe(), {}

    def _begin(self) -> None:
        """Set up whatever changes from one episode to the next."""

    def _move(self, action: int, walls: str = "#") -> str:
        """Take the step unless one of ``walls`` is there, and return the tile that the agent is then on."""
        row, column = self.place[0] + _MOVES[action][0], self.place[1] + _MOVES[action][1]
        if self.rows[row][column] not in walls:
            self.place = row, column
        return self.rows[self.place[0]][self.place[1]]


class Vault(_Walk):
    """Fetch the key K, pass the door D and reach G, for 1,000. Each step costs 1. The observation is a Dict."""

    rows = (
        "#################",
        "#K..#.....#.....#",
        "#...#.....#..#..#",
        "#...#..S..D..#..#",
        "#...#.....#..#..#",
        "#...#.....#..#..#",
        "#.###.###.#..#..#",
        "#.....#...#..#.G#",
        "#################",
    )

    def __init__(self) -> None:
        super().__init__()
        place = gym.spaces.MultiDiscrete([len(self.rows), len(self.rows[0])])
        self.observation_space = gym.spaces.Dict({"place": place, "has_key": gym.spaces.Discrete(2)})

    def _begin(self) -> None:
        self._has_key = False

    def _observe(self) -> dict[str, Any]:
        return {"place": np.array(self.place), "has_key": int(self._has_key)}

    def step(self, action: int) -> _Step:
        tile = self._move(action, "#" if self._has_key else "#D")
        self._has_key |= tile == "K"
        return self._observe(), 1000.0 if tile == "G" else -1.0, tile == "G", False, {}


class LavaBridge(_Walk):
    """A winding bridge to G, which gives 1. Lava ends the episode with −1, so staying ashore is the easy way out."""

    rows = (
        "##################",
        "#...~~~~~~~~~~~~~#",
        "#...~~~......~~~~#",
        "#S..~~~......~~~~#",
        "#........~~.....G#",
        "#........~~......#",
        "#...~~~~~~~~~~~~~#",
        "##################",
    )

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def _observe(self) -> np.ndarray:
        return np.array(self.place, np.float32) * 100

    def step(self, action: int) -> _Step:
        reward = {"G": 1.0, "~": -1.0}.get(self._move(action), 0.0)
        return self._observe(), reward, reward != 0, False, {}


class ShiftingWalls(_Walk):
    """Four walls, each with one gap that moves in each episode. The agent sees its place, and each gap's row."""

    HEIGHT, WALLS = 7, 4

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = gym.spaces.Box(0, 2 * self.WALLS + self.HEIGHT, (2 + self.WALLS,), np.float32)

    def _begin(self) -> None:
        self.gaps = self.np_random.integers(1, self.HEIGHT + 1, self.WALLS).tolist()
        inner = [
            f"#{'S' if row == 1 else '.'}{''.join('..' if gap == row else '#.' for gap in self.gaps)}#"
            for row in range(1, self.HEIGHT + 1)
        ]
        self.rows = ("#" * len(inner[0]), *inner, "#" * len(inner[0]))

    def _observe(self) -> np.ndarray:
        return np.array([*self.place, *self.gaps], np.float32)

    def step(self, action: int) -> _Step:
        self._move(action)
        is_goal = self.place == (self.HEIGHT, 2 * self.WALLS + 1)
        return self._observe(), float(is_goal), is_goal, False, {}


def _unbounded(size: int) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)


class NoisySwing(gym.Env[np.ndarray, np.ndarray]):
    """A weak motor must pump a hanging pendulum to the top, which gives 10. Effort costs, and 16 channels are noise."""

    NOISE_CHANNELS = 16

    def __init__(self) -> None:
        self.observation_space = _unbounded(2 + self.NOISE_CHANNELS)
        self.action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def _observe(self) -> np.ndarray:
        noise = self.np_random.standard_normal(self.NOISE_CHANNELS)
        return np.concatenate([[self._angle, self._speed], noise], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._angle, self._speed = self.np_random.uniform(-0.1, 0.1), 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> _Step:
        torque = min(max(float(action[0]), -1), 1)
        self._speed += 0.05 * (2 * torque - 10 * math.sin(self._angle) - 0.05 * self._speed)
        self._angle += 0.05 * self._speed
        is_up = abs(self._angle) > 2.9
        return self._observe(), 10 * is_up - 0.005 * torque**2, is_up, False, {}


class Reach(gym.Env[Any, np.ndarray]):
    """A two-joint arm must touch a goal behind it, which moves in each episode. Each step until then costs 1."""

    def __init__(self) -> None:
        sizes = {"observation": 2, "achieved_goal": 2, "desired_goal": 2}
        self.observation_space = gym.spaces.Dict({key: _unbounded(size) for key, size in sizes.items()})
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    @staticmethod
    def _hand(joints: np.ndarray) -> np.ndarray:
        upper, lower = joints[0], joints[0] + joints[1]
        return np.array([math.cos(upper) + math.cos(lower), math.sin(upper) + math.sin(lower)], np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        joints = self._joints.astype(np.float32)
        return {"observation": joints, "achieved_goal": self._hand(joints), "desired_goal": self._goal.copy()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._joints = np.zeros(2)
        self.goal_joints = self.np_random.uniform([1.5, 0.3], [2.5, 1.5])
        self._goal = self._hand(self.goal_joints)
        return self._observe(), {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        """As ``HerReplayBuffer`` asks."""
        return (np.square(achieved_goal - desired_goal).sum(axis=-1) < 0.25**2).astype(np.float32) - 1

    def step(self, action: np.ndarray) -> _Step:
        self._joints += 0.1 * np.minimum(np.maximum(action, -1), 1)
        observation = self._observe()
        reward = float(self.compute_reward(observation["achieved_goal"], self._goal, None))
        return observation, reward, reward == 0, False, {"is_success": reward == 0}


class Heaters(gym.Env[np.ndarray, np.ndarray]):
    """Four heaters must hold a rod of 32 cells at 300 kelvin. Each step costs the sum of the squared errors."""

    CELLS, TARGET = 32, 300.0

    def __init__(self) -> None:
        self.observation_space, self.action_space = _unbounded(self.CELLS), gym.spaces.Box(-1, 1, (4,), np.float32)
        self._zones = np.eye(4).repeat(self.CELLS // 4, axis=0)
        neighbours = np.eye(self.CELLS, k=1) + np.eye(self.CELLS, k=-1)
        self._conduction = np.eye(self.CELLS) + 0.1 * (neighbours - np.diag(neighbours.sum(axis=0)))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._errors = self._zones.dot(self.np_random.uniform(-10, 10, 4))
        return (self.TARGET + self._errors).astype(np.float32), {}

    def step(self, action: np.ndarray) -> _Step:
        self._errors = self._conduction.dot(self._errors) + self._zones.dot(np.minimum(np.maximum(action, -1), 1))
        return (self.TARGET + self._errors).astype(np.float32), -float(self._errors.dot(self._errors)), False, False, {}
