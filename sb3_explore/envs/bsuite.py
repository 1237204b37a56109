"""bsuite's exploration tasks as Gymnasium environments. Importing this module registers them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from bsuite.environments.deep_sea import DeepSea
from bsuite.experiments.cartpole_swingup import sweep as swing_ups
from bsuite.experiments.cartpole_swingup.cartpole_swingup import CartpoleSwingup
from bsuite.experiments.deep_sea import sweep as seas
from bsuite.experiments.deep_sea_stochastic import sweep as stochastic_seas
from gymnasium.spaces import Box, Discrete

_BAD_EPISODES = "total_bad_episodes"


class BsuiteEnv(gym.Env[Any, int]):
    """An episode's last ``info`` holds bsuite's own counts. In DeepSea, a success is an episode that is not bad.

    DeepSea's one-hot picture is given as its index. A network reads the same, but replay holds one number for it.

    :param make: takes the seed, which bsuite's tasks accept only when they are made
    """

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make, self._task = make, make()
        size, self._is_sea = self._task.reset().observation.size, isinstance(self._task, DeepSea)
        self.observation_space = Discrete(size + 1) if self._is_sea else Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space: gym.Space = Discrete(self._task.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._task = self._make(seed=int(self.np_random.integers(2**32)))
        self._bad_before = self._task.bsuite_info().get(_BAD_EPISODES)
        return self._observe(self._task.reset()), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._task.step(int(action))
        info = self._task.bsuite_info() if step.last() else {}
        if _BAD_EPISODES in info:
            info["is_success"] = info[_BAD_EPISODES] == self._bad_before
        return self._observe(step), float(step.reward), step.last(), False, info

    def _observe(self, step: Any) -> Any:
        if not self._is_sea:
            return step.observation.ravel()
        return step.observation.size if step.last() else int(step.observation.argmax())  # the last picture is blank


def _register() -> None:
    tasks = {f"DeepSea{each['size']}": partial(DeepSea, **each) for each in seas.SETTINGS}
    for each in stochastic_seas.SETTINGS:
        tasks[f"DeepSeaStochastic{each['size']}"] = partial(DeepSea, deterministic=False, **each)
    for number, each in enumerate(swing_ups.SETTINGS):
        tasks[f"CartpoleSwingup{number}"] = partial(CartpoleSwingup, **each)
    for name, make in tasks.items():
        gym.register(f"bsuite/{name}-v0", f"{__name__}:BsuiteEnv", kwargs={"make": make})


_register()
