"""Small tasks that need exploration. Importing the package registers them with Gymnasium."""

import gymnasium as gym

gym.register(
    "sb3_explore/SparseMountainCar-v0",
    entry_point="sb3_explore.envs.sparse_mountain_car:SparseMountainCar",
    max_episode_steps=200,
)
gym.register("sb3_explore/RiverSwim-v0", entry_point="sb3_explore.envs.river_swim:RiverSwim", max_episode_steps=20)
gym.register("sb3_explore/DeepSea-v0", entry_point="sb3_explore.envs.deep_sea:DeepSea")
