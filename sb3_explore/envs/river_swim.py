"""RiverSwim: a small reward at hand, and a large one far upstream."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_explore.envs.drawing import draw_grid
from sb3_explore.errors import UsageError, check_integer

LEFT, RIGHT = 0, 1
MAX_STATES = 100_000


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
