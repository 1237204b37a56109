"""Small tasks that need exploration. Importing the package registers them with Gymnasium."""

import gymnasium as gym

gym.register(
    "sb3_explore/SparseMountainCar-v0",
    entry_point="sb3_explore.envs.sparse_mountain_car:SparseMountainCar",
    max_episode_steps=200,
)
