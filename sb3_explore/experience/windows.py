"""The runs of replay's steps that a sampled row sums over: those of ``n_steps`` draws of an action or its noise."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_explore.core import Observations
from sb3_explore.core.transitions import map_arrays, rows_differ
from sb3_explore.experience.columns import write_columns
from sb3_explore.experience.masks import next_masks
from sb3_explore.experience.replay import next_observations
from sb3_explore.formulas.returns import n_step_weights


class Windows(NamedTuple):
    """The steps whose rewards a sample sums: one a row, or for n-step returns up to n.

    :param indices: of every step that counts, row by row. They are also where its named columns are read.
    :param weights: None for one step a row; else [rows, n], with γᵏ for each step that counts and 0 for the others
    """

    indices: np.ndarray
    weights: np.ndarray | None = None

    def sums(self, rewards: np.ndarray) -> np.ndarray:
        """Return each row's discounted sum of these rewards, which are one a step."""
        if self.weights is None:
            return rewards
        terms = np.zeros(self.weights.shape)
        terms[self.weights > 0] = rewards
        return np.einsum("ij,ij->i", terms, self.weights)

    def ends(self) -> tuple[np.ndarray, Any]:
        """Return the index of each row's last step, and how many steps the row has."""
        if self.weights is None:
            return self.indices, 1
        lengths = np.count_nonzero(self.weights, axis=1)
        return self.indices.take(lengths.cumsum() - 1), lengths


def longest_draw(buffer: ReplayBuffer) -> int:
    """Return the most steps for which an action or its noise has been kept."""
    return getattr(buffer, "noise_repeat", 1)


def longest_window(buffer: ReplayBuffer) -> int:
    return getattr(buffer, "n_steps", 1) * longest_draw(buffer)


def store_repeats(buffer: ReplayBuffer, repeats: np.ndarray, repeat: int) -> None:
    """Note, for the step that the buffer is about to store, how many steps before it have had the same draw.

    Stored files pin the column ``repeats`` and the attribute ``noise_repeat``.
    """
    if (longest := max(repeat, longest_draw(buffer))) > 1:
        vars(buffer)["noise_repeat"] = longest
        write_columns(buffer, buffer.pos, {"repeats": repeats})


def where_drawn(buffer: ReplayBuffer, indices: np.ndarray) -> np.ndarray:
    """Return the steps at which these steps' draws were made, or the oldest that is left of them."""
    if (repeats := getattr(buffer, "repeats", None)) is None:
        return indices
    oldest = buffer.full * (buffer.pos + buffer.optimize_memory_usage)
    rows_back = np.minimum(repeats.take(indices), (indices // buffer.n_envs - oldest) % buffer.buffer_size)
    return (indices - rows_back * buffer.n_envs) % buffer.rewards.size


def windows_from(
    buffer: ReplayBuffer, indices: np.ndarray, gamma: float, for_agent: bool = False, is_masked: bool = False
) -> Windows:
    """Return the windows of ``n_steps`` draws that begin here. They stop at an episode's end or the newest row.

    :param for_agent: stop after the explorer's first draw, since the agent would not go on that way
    :param is_masked: stop one step before a time limit, at the last state whose mask is known
    """
    if (length := longest_window(buffer)) == 1:
        return Windows(indices)
    indices = (indices[:, None] + np.arange(0, length * buffer.n_envs, buffer.n_envs)) % buffer.rewards.size
    ends = np.logical_or(buffer.dones.take(indices), buffer.timeouts.take(indices))
    ends |= indices // buffer.n_envs == (buffer.pos - 1) % buffer.buffer_size
    ends_draw: Any = True
    if (repeats := getattr(buffer, "repeats", None)) is not None:
        ends_draw = repeats.take(indices + buffer.n_envs, mode="wrap") == 0
        ends |= ends_draw.cumsum(axis=1) >= getattr(buffer, "n_steps", 1)
    if for_agent and (exploring := getattr(buffer, "exploring", None)) is not None:
        ends |= exploring.take(indices) & ends_draw
    if is_masked:
        is_unknown = ~next_masks(buffer, indices[:, 1:]).any(axis=2)
        ends[:, :-1] |= np.logical_and(is_unknown, buffer.timeouts.take(indices[:, 1:]))
    weights = n_step_weights(ends, gamma)
    return Windows(indices[weights > 0], weights)


def end_windows(buffer: ReplayBuffer, observations: Observations, was_reset: bool) -> None:
    """Mark the last row as a time limit wherever the environment has not gone on from it.

    Otherwise a window would run from the episode that the last ``learn`` left open into a new one.
    """
    if longest_window(buffer) > 1 and buffer.size():
        last = (buffer.pos - 1) % buffer.buffer_size
        reached = next_observations(buffer, last * buffer.n_envs + np.arange(buffer.n_envs))
        moved = rows_differ(reached, map_arrays(lambda own, now: now.reshape(own.shape), reached, observations))
        cut = (was_reset | moved) & (buffer.dones[last] == 0)
        buffer.dones[last, cut] = 1
        # A buffer that ignores time limits never rewrites this mark, which would outlive its row.
        buffer.timeouts[last, cut] = buffer.handle_timeout_termination
