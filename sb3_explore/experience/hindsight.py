"""Hindsight experience replay (Andrychowicz et al., 2017), on the arrays of SB3's ``HerReplayBuffer``.

That buffer's own ``sample`` searches all of replay for each batch, knows no windows, and waits for an episode to end.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.her import GoalSelectionStrategy

from sb3_explore.experience.columns import gather
from sb3_explore.experience.windows import Windows

#: Of the relabelled rows, this share should have something left to achieve.
_SHARE_WITH_PROGRESS = 0.85
_MOST_CANDIDATES_A_ROW = 8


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


def choose_relabelled(buffer: Any, indices: np.ndarray, draw: Callable[[int], np.ndarray]) -> np.ndarray:
    """Return which rows get a new goal. Where too few of those have anything left to achieve, replace some in place.

    While an arm seldom touches its block, nearly every new goal is where the block already lies, which teaches nothing.

    :param draw: gives so many more indices
    """
    is_relabelled = np.random.random_sample(len(indices)) < buffer.her_ratio
    if not len(rows := is_relabelled.nonzero()[0]):
        return is_relabelled
    idle = rows[~_has_progress(buffer, indices[rows])]
    if (wanted := len(idle) - math.ceil((1 - _SHARE_WITH_PROGRESS) * len(rows))) > 0:
        draws_for_one = len(rows) / max(len(rows) - len(idle), len(rows) / _MOST_CANDIDATES_A_ROW)
        candidates = draw(math.ceil(wanted * draws_for_one))
        found = candidates[_has_progress(buffer, candidates)][:wanted]
        indices[np.random.permutation(idle)[: len(found)]] = found
    return is_relabelled


def _has_progress(buffer: Any, indices: np.ndarray) -> np.ndarray:
    """Tell of each step whether its episode ends on a goal that is not achieved where the step starts."""
    shape = buffer.observation_space["achieved_goal"].shape
    last = (indices + (_steps_left(buffer, indices) - 1) * buffer.n_envs) % buffer.rewards.size
    goals = gather(buffer.next_observations["achieved_goal"], last, shape)
    starts = gather(buffer.observations["achieved_goal"], indices, shape)
    # One more row gives the reward of being at a goal.
    rewards = _rewards(buffer, np.concatenate([starts, goals[:1]]), np.concatenate([goals, goals[:1]]))
    return rewards[:-1] != rewards[-1]


def _rewards(buffer: Any, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
    return np.ravel(buffer.env.env_method("compute_reward", achieved, goals, [{}] * len(goals), indices=[0]))


def relabel(
    buffer: Any,
    is_relabelled: np.ndarray,
    windows: Windows,
    observations: Any,
    following: Any,
    rewards: np.ndarray,
    final: float,
) -> np.ndarray:
    """Give some rows a goal that their episode went on to achieve. This works in place.

    Return the rows whose episodes would have ended at their new goals.

    :param rewards: one for each step of the windows
    :param final: a reward of this or more ends an episode
    """
    last, lengths = windows.ends()
    if not len(last := last[is_relabelled]):
        return is_relabelled
    achieved, shape = buffer.next_observations["achieved_goal"], following["achieved_goal"].shape[1:]
    future = last + np.random.randint(_steps_left(buffer, last)) * buffer.n_envs
    goals = gather(achieved, future % buffer.rewards.size, shape)
    observations["desired_goal"][is_relabelled] = following["desired_goal"][is_relabelled] = goals
    steps = is_relabelled.repeat(lengths)
    goals = following["desired_goal"].repeat(lengths, axis=0)[steps]
    rewards[steps] = _rewards(buffer, gather(achieved, windows.indices[steps], shape), goals)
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
