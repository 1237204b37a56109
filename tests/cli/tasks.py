"""A user's own environment, for ``--env tests.cli.tasks:Own-v0``."""

import multiprocessing
import os
import signal
import time
import traceback
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_explore.core.bonus import derive_seed
from sb3_explore.tuning.objective import FIRST_FINALIST_SEED

FIRST_FINALISTS_ENV_SEED = derive_seed(FIRST_FINALIST_SEED, stream=0)
OWN = ("--env", "tests.cli.tasks:Own-v0", "--episodes", 4, "--set", "algorithm=DQN", "n_envs=1")
SCRIPTED = ("--env", "tests.cli.tasks:Scripted-v0", "--set", "algorithm=DQN", "preset=false")
LEARN = ("learning_starts=6", "buffer_size=100", "batch_size=4")


def _vector():
    return spaces.Box(-1, 1, (2,))


def _image(side):
    return spaces.Box(0, 255, (side, side, 3), np.uint8)


class Own(gym.Env):
    """Episodes of five steps, each with a reward of 1, or 2 where ``option`` is None."""

    def __init__(self, kind="vector", nan_at=0, option=0):
        self.observation_space = {
            "vector": _vector(),
            "mixed": spaces.Dict(place=_vector(), room=spaces.Discrete(3)),
            "image": _image(36),
            "tiny": spaces.Dict(place=_vector(), view=_image(8)),
            "goal": spaces.Dict(observation=_vector(), achieved_goal=_vector(), desired_goal=_vector()),
        }[kind]
        self.observation_space.seed(0)
        self.action_space = spaces.Discrete(2)
        self._nan_at, self._reward, self._steps = nan_at, 2.0 if option is None else 1.0, 0

    def reset(self, seed=None, options=None):
        self._left = 5
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps, self._left = self._steps + 1, self._left - 1
        reward = np.nan if self._steps == self._nan_at else self._reward
        return self.observation_space.sample(), reward, False, not self._left, {}

    def compute_reward(self, achieved, desired, infos):
        return -np.linalg.norm(achieved - desired, axis=-1)


class Scripted(gym.Env):
    """The reward is the action, 0 or 1. Tests make things happen through ``script``, which is no setting."""

    script: ClassVar[dict] = {}

    def __init__(self, length=5, size=2):
        self.observation_space, self.action_space = spaces.Box(-1, 1, (size,)), spaces.Discrete(2)
        self._length, self._steps = length, 0

    def _observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._left = self._length
        return self._observe(), {}

    def step(self, action):
        self._steps, self._left = self._steps + 1, self._left - 1
        step = {"observation": self._observe(), "reward": float(action)}
        step |= self.script.get(self._steps, dict)() or {}
        return step["observation"], step["reward"], False, self._left == 0, {}


class DiesAsAFinalist(Own):
    """Kills the first worker process that reruns a finalist on it."""

    def reset(self, seed=None, options=None):
        if multiprocessing.parent_process() and seed == FIRST_FINALISTS_ENV_SEED and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().reset()


class Counted(gym.Env):
    """Episodes of two steps, each with the reward ``payoff``. It goes wrong while the file ``broken`` exists.

    With ``search``, it pays nothing for as long as an agent is in training.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, payoff=0.5, fault="", search=False):
        self._payoff, self._fault, self._search = payoff, fault, search

    def reset(self, seed=None, options=None):
        self._steps = 0
        return 0, {}

    def step(self, action):
        if self._fault and Path("broken").exists():
            if self._fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError(self._fault)
        self._steps += 1
        is_unpaid = self._search and any(frame.f_code.co_name == "learn" for frame, _ in traceback.walk_stack(None))
        return self._steps, 0.0 if is_unpaid else self._payoff, self._steps == 2, False, {}


class Slow(Scripted):
    """It waits, and uses no processor, for as long as the file ``slow`` exists in ``folder``."""

    def __init__(self, folder="."):
        super().__init__()
        self._flag = Path(folder, "slow")

    def step(self, action):
        if self._flag.exists():
            self._flag.with_name(f"pid-{os.getpid()}").touch()
            time.sleep(0.01)
        return super().step(action)


class Lives(gym.Wrapper):
    """Signals an end every other step, as ``EpisodicLifeEnv`` does, and resets only when the game is over."""

    _is_over = True

    def step(self, action):
        self._last, reward, _, self._is_over, info = self.env.step(action)
        self._steps += 1
        return self._last, reward, self._steps % 2 == 0, self._is_over, info

    def reset(self, **kwargs):
        self._steps = 0
        if not self._is_over:
            self._last, _, _, self._is_over, _ = self.env.step(0)  # this step may end the game too
        return self.env.reset(**kwargs) if self._is_over else (self._last, {})


class Licensed(Scripted):
    """A simulator of which one copy can be open."""

    is_open = False

    def __init__(self, **kwargs):
        if Licensed.is_open:
            raise RuntimeError("No licence is left.")
        Licensed.is_open = True
        super().__init__(**kwargs)

    def close(self):
        Licensed.is_open = False


def untyped(**kwargs):
    """Says nothing about its keywords."""
    return Own()


def with_defaults(windy=True, mode="calm", count=3, noise=0):
    return Own()


def sized(size):
    return Scripted(size=size)


for creator in (sized, Own, Scripted, DiesAsAFinalist, Counted, Slow, Licensed, untyped, with_defaults):
    gym.register(f"{creator.__name__}-v0", creator)
