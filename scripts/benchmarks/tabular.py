"""Time UCBVI beside rlberry's, and measure its memory and LinUCBVI's cost an episode.

    python scripts/benchmarks/tabular.py --rlberry-python PATH

rlberry needs Gymnasium 0.29, so it runs in its own environment: PATH is a Python with rlberry-scool installed.
All times are process CPU times. Set OMP_NUM_THREADS=1.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from sb3_explore.tabular import UCBVI, FiniteMDP, LinUCBVI, random_linear_mdp

# fit() plans once more after its last episode, which would count against rlberry. Its episodes are timed alone.
RLBERRY = """
import sys, time
import numpy as np
from rlberry.envs import FiniteMDP
from rlberry_scool.agents import UCBVIAgent

problem = np.load(sys.argv[1])
agent = UCBVIAgent(FiniteMDP(problem["rewards"], problem["transitions"]), horizon=int(sys.argv[2]))
start = time.process_time()
for _ in range(int(sys.argv[3])):
    agent._run_episode()
print((time.process_time() - start) / int(sys.argv[3]))
"""


def seconds_each(learn: Callable[[int], object], episodes: int) -> float:
    start = time.process_time()
    learn(episodes)
    return (time.process_time() - start) / episodes


def beside_rlberry(python: str, shape: tuple[int, int, int], ours: int, theirs: int, rounds: int) -> None:
    n_states, n_actions, horizon = shape
    rng = np.random.default_rng(0)
    # Multiples of 2^-30 sum to 1 exactly, as rlberry demands.
    transitions = rng.multinomial(2**30, rng.dirichlet(np.ones(n_states), (n_states, n_actions))) / 2**30
    mdp = FiniteMDP(transitions, rng.random((n_states, n_actions)), horizon)
    times = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(problem := Path(folder) / "problem.npz", transitions=transitions, rewards=mdp.rewards)
        for seed in range(rounds):  # They take turns, so that both meet the same load.
            peer = subprocess.check_output([python, "-c", RLBERRY, problem, str(horizon), str(theirs)], text=True)
            agents = [UCBVI(mdp.make_env(), seed=seed, track_regret=track) for track in (True, False)]
            times.append([float(peer.split()[-1]), *(seconds_each(agent.learn, ours) for agent in agents)])
    peer_time, with_regret, without = map(median, zip(*times, strict=True))
    print(
        f"S, A, H = {shape}, ms an episode: rlberry {peer_time * 1e3:,.1f}, "
        f"UCBVI {with_regret * 1e3:.2f} ({peer_time / with_regret:,.0f} times faster), "
        f"without regret {without * 1e3:.2f} ({peer_time / without:,.0f} times)"
    )


def memory() -> None:
    for per_step in (False, True):
        lake = gym.make("FrozenLake-v1", desc=generate_random_map(100, p=0.98, seed=0))
        seconds = seconds_each(UCBVI(lake, horizon=100, per_step=per_step, seed=0).learn, 50)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"S, A, H = (10000, 4, 100), {per_step=}: peak {peak:.0f} MiB, {seconds * 1e3:.0f} ms an episode")


def linear_cost() -> None:
    mdp = random_linear_mdp(2000, 4, 4, 5, seed=0)
    old, new = (LinUCBVI(mdp.make_env(), mdp.features, seed=0).learn(episodes) for episodes in (1900, 0))
    late, early = np.mean([[seconds_each(agent.learn, 10) for agent in (old, new)] for _ in range(10)], axis=0)
    print(f"LinUCBVI, S = 2000, ms an episode: 1 to 100 {early * 1e3:.2f}, 1,901 to 2,000 {late * 1e3:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rlberry-python", required=True, metavar="PATH")
    rlberry_python = parser.parse_args().rlberry_python
    memory()  # This goes first, since the peak is the whole process's.
    linear_cost()
    beside_rlberry(rlberry_python, (50, 4, 20), ours=500, theirs=10, rounds=5)
    beside_rlberry(rlberry_python, (500, 6, 50), ours=2000, theirs=1, rounds=1)
