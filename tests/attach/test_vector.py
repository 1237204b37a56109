import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_explore.envs.vector import DirectVecEnv


class ReusesItsInfo(gym.Wrapper):
    """Changes in place, at each step, the info that it gave out at the last."""

    def __init__(self, with_list):
        super().__init__(gym.make("MountainCar-v0", max_episode_steps=3))
        self.info = {"steps": 0} | ({"actions": []} if with_list else {})

    def step(self, action):
        *step, _ = self.env.step(action)
        self.info["steps"] += 1
        self.info.get("actions", []).append(int(action))
        return *step, self.info


def test_steps_are_those_of_dummy_vec_env_and_later_steps_leave_them_alone():
    histories = []
    for cls in (DummyVecEnv, DirectVecEnv):
        venv = cls([lambda: ReusesItsInfo(False), lambda: ReusesItsInfo(True)])
        venv.seed(0)
        histories.append([venv.reset(), *(venv.step(np.array([0, action % 3])) for action in range(5))])
    np.testing.assert_equal(*histories)
