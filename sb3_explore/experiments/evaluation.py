"""How a trained agent does with no exploration."""

import os
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, sync_envs_normalization

from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import check_integer
from sb3_explore.experiments.build import normalized, torch_threads
from sb3_explore.experiments.checkpoint import load_model, reading
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.folder import RunFolder
from sb3_explore.experiments.settings import Settings

#: Where the environment has no time limit, a greedy policy could walk in circles for ever.
STEP_LIMIT = 10_000
_PARALLEL_EPISODES = 10


def evaluate(
    run: str | os.PathLike[str], episodes: int = 100, seed: int = 0, deterministic: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Play the agent in a run folder, and return the environment's own return and the length of each episode."""
    check_integer("episodes", episodes)
    check_integer("seed", seed, 0)
    folder = RunFolder(run)
    settings = Settings.resolve(folder.read_config())
    venv = make_envs(settings, n_envs=1)
    with reading(folder.model):
        normalizer = folder.normalizer.read_bytes() if settings.normalize else None
        model = load_model(settings, venv, folder.model.read_bytes(), normalizer)
    venv.close()
    return play(model, settings, episodes, seed, deterministic)


def play(
    model: BaseAlgorithm, settings: Settings, episodes: int = 100, seed: int = 0, deterministic: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Like :func:`evaluate`, for a model in memory. The episodes start from seeds that no training run uses."""
    venv: VecEnv = make_envs(settings, STEP_LIMIT, n_envs=min(episodes, _PARALLEL_EPISODES))
    if (trained := model.get_vec_normalize_env()) is not None:
        venv = normalized(venv, training=False)
        sync_envs_normalization(trained, venv)
    venv.seed(derive_seed(seed, stream=1))
    play_episodes: Any = evaluate_policy
    if settings.algorithm == "MaskablePPO" and venv.has_attr("action_masks"):
        from sb3_contrib.common.maskable.evaluation import evaluate_policy as play_episodes
    with torch_threads(settings, venv):
        returns, lengths = play_episodes(model, venv, episodes, deterministic, return_episode_rewards=True)
    venv.close()
    return np.array(returns), np.array(lengths)
