"""CPU seconds of training until the greedy policy averages −110 over 100 episodes. Evaluating is not counted."""

import time
from importlib import resources
from statistics import median
from typing import Any

ENV = "MountainCar-v0"

SEEDS = (200, 201, 202)
TARGET, EPISODES, STEPS_BETWEEN_EVALUATIONS = -110, 100, 1000


def zoo_dqn(seed: int) -> tuple[Any, int]:
    import yaml
    from stable_baselines3 import DQN

    settings = yaml.safe_load(resources.files("rl_zoo3").joinpath("hyperparams/dqn.yml").read_text())[ENV]
    settings["policy_kwargs"] = eval(settings["policy_kwargs"])  # the Zoo writes these as Python
    steps = int(settings.pop("n_timesteps"))
    return DQN(env=ENV, seed=seed, device="cpu", **settings), steps


def reaches_target(model: Any) -> bool:
    import gymnasium as gym
    import numpy as np

    envs = gym.make_vec(ENV, EPISODES)
    observations, _ = envs.reset(seed=0)
    running, total = np.ones(EPISODES, dtype=bool), 0.0
    while running.any() and total >= TARGET * EPISODES:  # every step costs, so a total below the target stays below
        observations, rewards, terminated, truncated, _ = envs.step(model.predict(observations, deterministic=True)[0])
        total += rewards[running].sum()
        running &= ~(terminated | truncated)
    return total >= TARGET * EPISODES


def seconds_to_policy(model: Any, steps: int) -> tuple[float, bool]:
    evaluating, is_reached = 0.0, False

    def go_on(*_: Any) -> bool:
        nonlocal evaluating, is_reached
        if model.num_timesteps % STEPS_BETWEEN_EVALUATIONS == 0:
            started = time.process_time()
            is_reached = reaches_target(model)
            evaluating += time.process_time() - started
        return not is_reached

    started = time.process_time()
    model.learn(steps, callback=go_on)
    return time.process_time() - started - evaluating, is_reached


def table() -> list[list[str]]:
    from sb3_explore import from_preset

    results: dict[str, list[tuple[float, bool]]] = {"RL Zoo's DQN": [], "ours, counts": [], "ours, RND": []}
    for seed in SEEDS:
        model, steps = zoo_dqn(seed)
        models = model, from_preset("DQN", "tabular", seed=seed), from_preset("DQN", "rnd", seed=seed)
        for own, model in zip(results.values(), models, strict=True):
            own.append(seconds_to_policy(model, steps))
    rows = [["to a −110 policy", "CPU seconds, by seed", "median", "Zoo's over this"]]
    medians = [median(seconds for seconds, _ in own) for own in results.values()]
    for (name, own), middle in zip(results.items(), medians, strict=True):
        by_seed = ", ".join(f"{seconds:.1f}{'' if is_reached else ' (not reached)'}" for seconds, is_reached in own)
        rows.append([name, by_seed, f"{middle:.1f}", f"{medians[0] / middle:.0f}"])
    return rows
