"""Show that memory stays flat over a million steps once replay is full. Exits 1 if it grows. Linux and macOS."""

import argparse
import gc
import resource
import sys

import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from sb3_explore import RND, BonusCallback, BonusDQN, CountBonus, EpisodicCount

REPLAY_SIZE = 20_000
WARM_UP_STEPS = 100_000
READINGS = 5
# Leaking one number a step would cost 8 MB, and one object a rollout some 4,000 blocks.
MOST_MEGABYTES = 2.0
MOST_BLOCKS = 2_000


class Readings(BaseCallback):
    """Prints the peak resident memory and Python's live allocations, at even intervals after the warm-up."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.due = [WARM_UP_STEPS + steps * reading // READINGS for reading in range(READINGS + 1)]
        self.taken: list[tuple[float, int]] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self.due and self.num_timesteps >= self.due[0]:
            del self.due[0]
            gc.collect()
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
            self.taken.append((megabytes, sys.getallocatedblocks()))
            print(f"{self.num_timesteps:>12,} steps {megabytes:8.1f} MB {self.taken[-1][1]:>12,} blocks", flush=True)


def stays_flat(algorithm: type[DQN], steps: int) -> bool:
    """Train with everything that keeps notes: counts, RND, an episode memory, n-step replay and ``VecNormalize``."""
    # VecMonitor, because SB3's Monitor keeps the return and time of every episode for ever.
    env = VecNormalize(VecMonitor(DummyVecEnv([lambda: gym.make("MountainCar-v0", disable_env_checker=True)] * 32)))
    bonus = CountBonus() * RND(batch_size=256) * EpisodicCount()
    readings = Readings(steps)
    settings = {"buffer_size": REPLAY_SIZE, "n_steps": 3, "train_freq": 8, "seed": 0, "device": "cpu"}
    if algorithm is BonusDQN:
        BonusDQN("MlpPolicy", env, bonus=bonus, **settings).learn(WARM_UP_STEPS + steps, readings)
    else:
        algorithm("MlpPolicy", env, **settings).learn(WARM_UP_STEPS + steps, [BonusCallback(bonus), readings])
    megabytes, blocks = (last - first for first, last in zip(readings.taken[0], readings.taken[-1], strict=True))
    print(f"Grew by {megabytes:.1f} MB and {blocks:,} blocks.")
    return megabytes <= MOST_MEGABYTES and blocks <= MOST_BLOCKS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="steps to watch, after the warm-up")
    steps = parser.parse_args().steps
    th.set_num_threads(1)
    results = []
    for name, algorithm in (("BonusDQN", BonusDQN), ("DQN with BonusCallback", DQN)):
        print(name)
        results.append(stays_flat(algorithm, steps))
    print("Memory is flat." if all(results) else "Memory grew.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
