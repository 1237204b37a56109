"""The usual small tests of exploration: DeepSea, RiverSwim, three rooms, and MountainCar with a sparse reward."""

import math
import warnings
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import MountainCarEnv

from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, choose

# DeepSea
MAX_SIZE = 1_000
PATH_COST = 0.01
# RiverSwim
LEFT, RIGHT = 0, 1
MAX_STATES = 100_000
# Rooms
_STRIDE = 0.05
_MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))
#: Each wall's x, and the lowest and highest y of its gap.
_WALLS = ((0.33, 0.75, 1.0), (0.66, 0.0, 0.25))
_GOAL_FROM, _GOAL_CENTRE = 0.85, 0.92
_PIXELS = 60
# Pictures, which SB3 asks of every environment that it makes
WATER, AGENT = (20, 70, 130), (255, 255, 255)
WIDTH = 300  # pixels, or one a cell if there are more cells


class DeepSea(gym.Env[Any, int]):
    """An N×N grid, entered at the top left. Each step drops a row and moves left or right, for N steps.

    Right costs 0.01/N, and right in the last column has a reward of 1, so the best return is 0.99 and the easiest is 0.
    The last step's ``info["is_success"]`` says whether the treasure was found. ``P`` and ``initial_state_distrib`` are
    the model, as in Gymnasium's toy-text tasks.

    :param size: N
    :param mapping_seed: decides which action means "right" in each cell. It is part of the task: ``reset`` leaves it.
    :param observation: "grid" is one-hot [N, N], and zeros at the end. "index" is row·N + column, and N² at the end.
    :param randomize_actions: False makes action 1 "right" everywhere, for debugging
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium declares it per instance)

    def __init__(
        self,
        size: int = 10,
        mapping_seed: int = 0,
        observation: str = "grid",
        randomize_actions: bool = True,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        self.size = self.horizon = size = check_integer("size", size, 1, MAX_SIZE)
        self._end = size * size
        self._as_index = choose("observation", observation, ["grid", "index"]) == "index"
        rng = np.random.default_rng(check_integer("mapping_seed", mapping_seed, 0))
        self.right_actions = rng.integers(2, size=(size, size))
        if not check_bool("randomize_actions", randomize_actions):
            warnings.warn("With randomize_actions=False, a constant policy solves DeepSea.", stacklevel=2)
            self.right_actions[:] = 1
        self.action_space: gym.Space = gym.spaces.Discrete(2)
        self.observation_space: gym.Space = (
            gym.spaces.Discrete(self._end + 1) if self._as_index else gym.spaces.Box(0, 1, (size, size), np.float32)
        )
        self.initial_state_distrib = np.eye(1, self._end + 1)[0]
        self._state = self._end

    @cached_property
    def P(self) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
        """``P[state][action]`` holds the one outcome: (1, next state, reward, terminated)."""
        return {
            state: {action: [(1.0, *self._move(state, action))] for action in (0, 1)} for state in range(self._end + 1)
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state == self._end:
            raise gym.error.ResetNeeded("No episode is running: call reset() first.")
        if action not in (0, 1):
            raise UsageError(f"DeepSea's actions are 0 and 1, not {action!r}.")
        self._state, reward, terminated = self._move(self._state, int(action))
        return self._observe(), reward, terminated, False, {"is_success": reward > 0} if terminated else {}

    def render(self) -> Any:
        return draw_grid(self._grid()) if self.render_mode else None

    def _move(self, state: int, action: int) -> tuple[int, float, bool]:
        if state == self._end:
            return state, 0.0, True
        row, column = divmod(state, self.size)
        last = self.size - 1
        if action == self.right_actions.item(row, column):
            reward, column = (column == last) - PATH_COST / self.size, min(column + 1, last)
        else:
            reward, column = 0.0, max(column - 1, 0)
        return (self._end, reward, True) if row == last else ((row + 1) * self.size + column, reward, False)

    def _observe(self) -> Any:
        return self._state if self._as_index else self._grid()

    def _grid(self) -> np.ndarray:
        grid = np.zeros((self.size, self.size), np.float32)
        if self._state != self._end:
            grid.flat[self._state] = 1
        return grid


class RiverSwim(gym.Env[int, int]):
    """A chain of states, entered at the left. Left always works, with a reward of 0.005 at its end. Right fights the
    current, with a reward of 1 at its end.

    Episodes never terminate. The registered environment truncates them after 20 steps (``max_episode_steps``).
    ``P`` and ``initial_state_distrib`` are the model, as in Gymnasium's toy-text tasks.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium declares it per instance)

    def __init__(self, n_states: int = 6, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        n_states = check_integer("n_states", n_states, 2, MAX_STATES)
        last = n_states - 1
        self.observation_space: gym.Space = gym.spaces.Discrete(n_states)
        self.action_space: gym.Space = gym.spaces.Discrete(2)
        self.initial_state_distrib = np.eye(1, n_states)[0]
        self.P = {
            state: {
                LEFT: [(1.0, state - 1, 0.0, False)],
                RIGHT: [(0.35, state + 1, 0.0, False), (0.6, state, 0.0, False), (0.05, state - 1, 0.0, False)],
            }
            for state in range(n_states)
        }
        self.P[0] = {LEFT: [(1.0, 0, 0.005, False)], RIGHT: [(0.6, 1, 0.0, False), (0.4, 0, 0.0, False)]}
        self.P[last][RIGHT] = [(0.6, last, 1.0, False), (0.4, last - 1, 1.0, False)]
        self._state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if action not in (LEFT, RIGHT):
            raise UsageError(f"RiverSwim's actions are 0 (left) and 1 (right), not {action!r}.")
        chance = self.np_random.random()
        for outcome in self.P[self._state][int(action)]:
            chance -= outcome[0]
            if chance < 0:
                break
        _, self._state, reward, _ = outcome
        return self._state, reward, False, False, {}

    def render(self) -> Any:
        return draw_grid(np.eye(1, len(self.P), self._state)) if self.render_mode else None


class Rooms(gym.Env[np.ndarray, Any]):
    """The agent sees its position. It must go up to the first wall's gap, down to the second's, and up to the goal.

    :param continuous: the action is a direction in [−1, 1]², in place of one of four moves
    :param lure: the reward in a patch near the start, which ends the episode; with 0 there is no patch
    :param slope: each step costs this much for each unit of straight distance to the goal
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012 (Gymnasium declares it per instance)

    def __init__(
        self, continuous: bool = False, lure: float = 0.0, slope: float = 0.0, render_mode: str | None = None
    ) -> None:
        self.continuous, self.render_mode = check_bool("continuous", continuous), render_mode
        self.lure, self.slope = check_number("lure", lure, 0), check_number("slope", slope, 0)
        self.observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32) if continuous else gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(0.05, 0.09, 2).tolist()
        return np.array(self._position, np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        right, up = (min(max(a, -1), 1) for a in np.ravel(action).tolist()) if self.continuous else _MOVES[action]
        last_x, last_y = self._position
        x, y = min(max(last_x + _STRIDE * right, 0), 1), min(max(last_y + _STRIDE * up, 0), 1)
        for wall, low, high in _WALLS:
            if (last_x < wall) != (x < wall) and not low <= y <= high:
                x = last_x
        self._position = [x, y]
        is_goal = x > _GOAL_FROM and y > _GOAL_FROM
        is_lured = self.lure > 0 and 0.2 < x < 0.33 and y < 0.06
        reward = is_goal + self.lure * is_lured - self.slope * math.hypot(x - _GOAL_CENTRE, y - _GOAL_CENTRE)
        return np.array(self._position, np.float32), reward, is_goal or is_lured, False, {}

    def render(self) -> Any:
        if not self.render_mode:
            return None
        grid = np.zeros((_PIXELS + 1, _PIXELS + 1))
        for wall, low, high in _WALLS:
            grid[:, round(wall * _PIXELS)] = [not low <= row / _PIXELS <= high for row in range(len(grid))]
        grid[round(self._position[1] * _PIXELS), round(self._position[0] * _PIXELS)] = 1
        return draw_grid(grid[::-1])


class SparseMountainCar(MountainCarEnv):
    """The reward is 0 a step and 1 at the goal.

    MountainCar's own −1 a step makes untried actions look good to a fresh network. This task gives no such help.
    """

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(terminated), terminated, truncated, info


def draw_grid(one_hot: np.ndarray) -> np.ndarray:
    """Return an RGB image of a [rows, columns] grid, with the agent where it is 1."""
    cell = max(WIDTH // one_hot.shape[1], 1)
    return np.array([WATER, AGENT], np.uint8)[one_hot.astype(int)].repeat(cell, axis=0).repeat(cell, axis=1)
