"""DeepSea: one rewarding path among 2^N, after the task of that name in bsuite."""

import warnings
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.envs.drawing import draw_grid
from sb3_explore.errors import UsageError, check_bool, check_integer, choose

MAX_SIZE = 1_000
PATH_COST = 0.01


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
