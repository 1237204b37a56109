"""SB3's logger and progress bar. They are imported on first use, since importing them loads torch."""

import os
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stable_baselines3.common.logger import Logger

STATS_WINDOW = 100  # episodes in a logged mean, as in SB3


def make_logger(verbose: int, folder: str | os.PathLike[str] | None, name: str, is_new_run: bool) -> "Logger":
    """Return a logger that prints if ``verbose``, and writes TensorBoard's files to ``folder`` if there is one."""
    from stable_baselines3.common.utils import configure_logger

    return configure_logger(verbose, None if folder is None else str(folder), name, reset_num_timesteps=is_new_run)


def record_episodes(logger: "Logger", returns: list[float], lengths: list[int], regret: list[float] | None) -> None:
    """Record the means of the latest episodes, and the regret if it is measured."""
    logger.record("rollout/ep_rew_mean", float(np.mean(returns[-STATS_WINDOW:])))
    logger.record("rollout/ep_len_mean", float(np.mean(lengths[-STATS_WINDOW:])))
    logger.record("time/episodes", len(returns), exclude="tensorboard")
    if regret is not None:
        logger.record("regret/ep_mean", float(np.nanmean(regret[-STATS_WINDOW:])))
        logger.record("regret/cumulative", float(np.nansum(regret)))


def record_speed(logger: "Logger", timesteps: int, seconds: float) -> None:
    """Record how long this call of ``learn`` has taken for its ``timesteps``."""
    # A coarse clock can show no time passing. SB3 guards its division in the same way.
    logger.record("time/fps", int(timesteps / max(seconds, sys.float_info.epsilon)))
    logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")


def progress_bar(total_episodes: int) -> Any:
    """Return SB3's own bar, counting episodes."""
    from stable_baselines3.common.callbacks import tqdm

    return tqdm(total=total_episodes, unit="episode")
