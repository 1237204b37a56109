"""Measure the results in docs/regret.md: python studies/regret/regret_study.py [STUDY ...]"""

import csv
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_explore import tabular
from sb3_explore.errors import choose
from sb3_explore.experiments.regret import compare, parse_agent
from sb3_explore.experiments.regret_figure import save_regret_figure
from sb3_explore.files import replacing

ROOT = Path(__file__).parents[2]
FIRST_SEED = 1000  # The defaults were chosen on lower seeds.
MakeEnv = Callable[[int], gym.Env]
Regrets = dict[str, np.ndarray]
Panels = dict[str, Regrets]


def run(task: MakeEnv | str, agents: list[str], episodes: int, n_seeds: int, horizon: int | None = None) -> Regrets:
    make_env = (lambda _: gym.make(task)) if isinstance(task, str) else task
    seeds = range(FIRST_SEED, FIRST_SEED + n_seeds)
    return compare(make_env, {text: parse_agent(text) for text in agents}, episodes, seeds, horizon, progress_bar=True)


def generated(generator: Callable[..., tabular.FiniteMDP], *args: int, **kwargs: float) -> MakeEnv:
    """Give each seed its own MDP."""
    return lambda seed: generator(*args, **kwargs, seed=seed).make_env()


def riverswim() -> Panels:
    river = "sb3_explore/RiverSwim-v0"
    default = run(river, ["ucbvi"], 2000, 32)
    forms = [
        "bonus_scale=0.05",
        "bonus_scale=1",
        "confidence=l1",
        "confidence=l1,bonus_scale=0.01",
        "confidence=hoeffding",
    ]
    others = ["posterior-sampling", "epsilon-greedy", "lin-ucbvi", "lin-ucbvi:per_step=true"]
    return {
        "RiverSwim: confidence forms": default | run(river, [f"ucbvi:{form}" for form in forms], 2000, 8),
        "RiverSwim: other agents": default | run(river, others, 2000, 8),
    }


def tasks() -> Panels:
    def deep_sea(seed: int) -> gym.Env:
        return gym.make("sb3_explore/DeepSea-v0", size=20, mapping_seed=seed, observation="index")

    taxi = next(env_id for env_id in gym.registry if env_id.startswith("Taxi"))  # Its version follows Gymnasium's.
    agents = ["ucbvi", "epsilon-greedy"]
    return {
        "DeepSea 20": run(deep_sea, agents, 1000, 8),
        "FrozenLake, H=100": run("FrozenLake-v1", agents, 2000, 5),
        "Taxi, H=25": run(taxi, ["ucbvi"], 10_000, 3, horizon=25),
        "Combination lock, H=20, A=4": run(generated(tabular.combination_lock, 20, 4), agents, 1000, 8),
        "Random, S=20, A=4, H=10": run(generated(tabular.random_mdp, 20, 4, 10, concentration=0.1), agents, 2000, 16),
        "Random, S=10, A=3, H=3": run(
            generated(tabular.random_mdp, 10, 3, 3, concentration=0.2), [*agents, "ucbvi:bonus_scale=0.05"], 2000, 16
        ),
    }


def noise() -> Panels:
    def coin_rewards(shape: tuple[int, int, int], seed: int) -> gym.Env:
        """A random MDP whose steps give a reward of 0 or 1, with its rewards as the means."""
        # With the run's own seed, the coins would reuse the draws of their means.
        mdp = tabular.random_mdp(*shape, seed=seed + 10**6)
        outcomes = [[[] for _ in range(mdp.n_actions)] for _ in range(mdp.n_states)]
        for (state, action, to), chance in np.ndenumerate(mdp.transitions):
            mean = mdp.rewards[state, action]
            outcomes[state][action] += [(chance * mean, to, 1, False), (chance * (1 - mean), to, 0, False)]
        return tabular.FiniteMDP.from_outcomes(outcomes, mdp.horizon, mdp.initial).make_env()

    def fork(_: int) -> gym.Env:
        """Two actions reach the one rewarding state with probabilities 0.45 and 0.55."""
        transitions = [[[0, 0.45, 0.55], [0, 0.55, 0.45]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2]
        return tabular.FiniteMDP(transitions, [[0, 0], [1, 1], [0, 0]], 2).make_env()

    agents = ["ucbvi", "ucbvi:bonus_scale=0.05"]
    return {
        "Fork, 0.45 against 0.55": run(fork, [*agents, "lin-ucbvi"], 4000, 32),
        "Bandit, A=5": run(partial(coin_rewards, (1, 5, 1)), [*agents, "ucbvi:confidence=bandit"], 2000, 16),
        "Random, S=5, A=3, H=10": run(partial(coin_rewards, (5, 3, 10)), agents, 2000, 8),
    }


def policies() -> Panels:
    def two_states(horizon: int, _: int) -> gym.Env:
        return tabular.FiniteMDP(np.full((2, 2, 2), 0.5), [[0, 1], [0, 1]], horizon, [0.5, 0.5]).make_env()

    return {
        f"H={horizon}: {4**horizon:,} policies": run(partial(two_states, horizon), ["ucbvi", "policy-ucb"], 2000, 5)
        for horizon in (2, 4, 6)
    }


def linear() -> Panels:
    agents = ["lin-ucbvi", "ucbvi", "lin-ucbvi:bonus_scale=0"]
    sizes = (20, 200, 2000)
    randoms = {f"Random, d=4, S={n:,}": generated(tabular.random_linear_mdp, n, 4, 4, 5) for n in sizes}
    locks = {f"Lock, d=3, S={n:,}": generated(tabular.linear_lock, n, 4, 5) for n in sizes}
    return {
        title: run(make_env, agents[:1], 2000, 8) | run(make_env, agents[1:], 2000, 3)
        for title, make_env in (randoms | locks).items()
    }


def export(name: str, panels: Panels) -> None:
    """Write each run's regret by quarter, and the figure."""
    with replacing(ROOT / "studies" / "regret" / f"{name}.csv") as draft, draft.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["task", "agent", "seed", "episodes", "regret", *(f"quarter_{n}" for n in range(1, 5))])
        for title, regrets in panels.items():
            for label, runs in regrets.items():
                sums = np.column_stack([runs.sum(axis=1), runs.reshape(len(runs), 4, -1).sum(axis=2)])
                for seed, row in enumerate(sums.round(3), start=FIRST_SEED):
                    writer.writerow([title, label, seed, runs.shape[1], *row])
                median, worst = np.median(sums, axis=0).round(2), sums.max(axis=0).round(2)
                print(f"{title} | {label} | total and quarters: median {median.tolist()}, worst {worst.tolist()}")
    save_regret_figure(ROOT / "docs" / "figures" / f"regret-{name}.png", panels, log=name in ("riverswim", "policies"))


if __name__ == "__main__":
    studies = {study.__name__: study for study in (riverswim, tasks, noise, policies, linear)}
    for name in [choose("study", name, studies) for name in sys.argv[1:]] or studies:
        export(name, studies[name]())
