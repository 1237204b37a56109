"""Small tasks that need exploration. Importing the package registers them with Gymnasium."""

from typing import Any

import gymnasium as gym


def _register(
    name: str, entry_point: str, steps: int | None = None, threshold: float | None = None, **kwargs: Any
) -> None:
    entry_point = f"{__name__}.{entry_point}"
    gym.register(f"sb3_explore/{name}-v0", entry_point, threshold, max_episode_steps=steps, kwargs=kwargs)


_register("SparseMountainCar", "classic:SparseMountainCar", 200)
_register("RiverSwim", "classic:RiverSwim", 20)
_register("DeepSea", "classic:DeepSea")
_register("Rooms", "classic:Rooms", 200, 0.9)
_register("RoomsContinuous", "classic:Rooms", 200, 0.9, continuous=True)
_register("RoomsLure", "classic:Rooms", 200, 0.9, lure=0.1)
_register("RoomsSlope", "classic:Rooms", 200, 0.7, slope=0.005)
gym.register("sb3_explore/BitFlipping-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 6})

_register("CombinationLock", "held_out:CombinationLock", 50, 0.0009)
_register("Vault", "held_out:Vault", 150, 850)
_register("LavaBridge", "held_out:LavaBridge", 100, 0.9)
_register("ShiftingWalls", "held_out:ShiftingWalls", 100, 0.9)
_register("NoisySwing", "held_out:NoisySwing", 200, 8.5)
_register("Reach", "held_out:Reach", 100, -35)
_register("Heaters", "held_out:Heaters", 50, -5000)
