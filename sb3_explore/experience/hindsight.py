"""Hindsight experience replay (Andrychowicz et al., 2017), on the arrays of SB3's ``HerReplayBuffer``.

That buffer's own ``sample`` searches all of replay for each batch, knows no windows, and waits for an episode to end.
"""

import math
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.her import GoalSelectionStrategy

from sb3_explore.experience.columns import gather
from sb3_explore.experience.windows import Windows


def can_relabel(buffer: Any) -> bool:
    """Tell whether :func:`relabel` does what this buffer's settings ask for."""
    return (
        vars(type(buffer)).get("relabels_as_stock", type(buffer) is HerReplayBuffer)
        and buffer.goal_selection_strategy is GoalSelectionStrategy.FUTURE
        and not buffer.copy_info_dict
        and vars(buffer).keys().isdisjoint(("add", "sample", "_sample_goals"))
    )


def final_reward(rewards: np.ndarray, terminated: np.ndarray) -> float:
    """Return the highest of replay's rewards if it has always ended its episode, as reaching a goal may. Else ∞."""
    is_highest = rewards == rewards.max()
    return float(rewards.max()) if terminated[is_highest].all() and not is_highest.all() else math.inf


def relabel(
    buffer: Any, windows: Windows, observations: Any, following: Any, rewards: np.ndarray, final: float
) -> np.ndarray:
    """Give the share ``her_ratio`` of the rows a goal that their episode went on to achieve. This works in place.

    Return the rows whose episodes would have ended at their new goals.

    :param rewards: one for each step of the windows
    :param final: a reward of this or more ends an episode
    """
    last, lengths = windows.ends()
    is_relabelled = np.random.random_sample(len(last)) < buffer.her_ratio
    if not len(last := last[is_relabelled]):
        return is_relabelled
    achieved, shape = buffer.next_observations["achieved_goal"], following["achieved_goal"].shape[1:]
    future = last + np.random.randint(_steps_left(buffer, last)) * buffer.n_envs
    goals = gather(achieved, future % buffer.rewards.size, shape)
    observations["desired_goal"][is_relabelled] = following["desired_goal"][is_relabelled] = goals
    steps = is_relabelled.repeat(lengths)
    goals = following["desired_goal"].repeat(lengths, axis=0)[steps]
    reached = gather(achieved, windows.indices[steps], shape)
    rewards[steps] = np.ravel(buffer.env.env_method("compute_reward", reached, goals, [{}] * len(goals), indices=[0]))
    ends, lengths = steps & (rewards >= final), np.broadcast_to(lengths, is_relabelled.shape)
    starts = lengths.cumsum() - lengths
    ends_before = ends.cumsum() - ends
    rewards[ends_before > ends_before[starts].repeat(lengths)] = 0
    return np.logical_or.reduceat(ends, starts)


def _steps_left(buffer: Any, indices: np.ndarray) -> np.ndarray:
    """Return how many steps each episode has from these on. Of one that is partly overwritten, that is not known."""
    rows, envs = np.divmod(indices, buffer.n_envs)
    starts, lengths = buffer.ep_start.take(indices), buffer.ep_length.take(indices)
    running_start = buffer._current_ep_start[envs]
    is_running = (rows - running_start) % buffer.buffer_size < (buffer.pos - running_start) % buffer.buffer_size
    last_rows = np.where(lengths, starts + lengths - 1, np.where(is_running, buffer.pos - 1, rows))
    return (last_rows - rows) % buffer.buffer_size + 1
