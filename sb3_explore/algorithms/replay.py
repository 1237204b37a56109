"""Writing to and sampling from a replay buffer, in NumPy. Any buffer but SB3's plain ones uses its own methods."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore.attach import replay
from sb3_explore.core import Observations
from sb3_explore.core.transitions import put, put_step


class ReplaySample(NamedTuple):
    """Sampled rows. With n-step returns, a row stands for its whole window.

    :param discounts: γⁿ after n steps, and 0 where the last observation is terminal
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Observations
    discounts: np.ndarray


def is_stock_buffer(buffer: ReplayBuffer) -> bool:
    """Tell whether this is one of SB3's uniform buffers, with none of its methods replaced."""
    own = vars(buffer)
    return replay.draws_uniformly(buffer) and not ("add" in own or "sample" in own or "_get_samples" in own)


def store_step(
    buffer: ReplayBuffer,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    new_obs: Observations,
    dones: np.ndarray,
    infos: list[dict[str, Any]],
) -> None:
    """Do what SB3's ``_store_transition`` and ``add`` do for a plain buffer, without their copies."""
    row, following = buffer.pos, buffer.next_observations
    put_step(buffer.observations, row, observations)
    put_step(following, row, new_obs)
    buffer.actions[row], buffer.rewards[row], buffer.dones[row] = actions.reshape(len(dones), -1), rewards, dones
    buffer.timeouts[row] = 0
    if True in dones.tolist():
        for env in dones.nonzero()[0].tolist():
            if (final := infos[env].get("terminal_observation")) is not None:
                put(following, (row, env), final)
            buffer.timeouts[row, env] = buffer.handle_timeout_termination and infos[env].get("TimeLimit.truncated", 0)
    buffer.pos = (row + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0


def draw_places(buffer: ReplayBuffer, size: int) -> np.ndarray:
    """Draw the rows that a plain buffer's own ``sample`` would draw."""
    if buffer.full and buffer.optimize_memory_usage:
        rows = (np.random.randint(1, buffer.buffer_size, size) + buffer.pos) % buffer.buffer_size
    else:
        rows = np.random.randint(0, buffer.size(), size)
    return rows if buffer.n_envs == 1 else rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)


def sample_plain(
    buffer: ReplayBuffer, places: np.ndarray, gamma: float, normalizer: VecNormalize | None
) -> tuple[ReplaySample, replay.Windows]:
    """Return what a plain buffer's own ``sample`` would give for these places, and the steps in it."""
    windows, last, discounts = replay.windows_from(buffer, places), places, gamma
    if windows.weights is not None:
        lengths = np.count_nonzero(windows.weights, axis=1)
        last, discounts = windows.places.take(lengths.cumsum() - 1), buffer.gamma**lengths  # type: ignore[attr-defined]
    observations = replay.gather(buffer.observations, places, buffer.observation_space)
    following, rewards = replay.next_observations(buffer, last), buffer.rewards.take(windows.places)
    if normalizer is not None:
        observations, following = normalizer.normalize_obs(observations), normalizer.normalize_obs(following)
        rewards = normalizer.normalize_reward(rewards)
    goes_on = buffer.dones.take(last) <= buffer.timeouts.take(last)
    actions = buffer.actions.reshape(buffer.rewards.size, -1).take(places, axis=0)
    sample = ReplaySample(observations, actions, replay.window_sums(windows, rewards), following, goes_on * discounts)
    return sample, windows


def from_sb3(samples: Any, gamma: float) -> ReplaySample:
    """Convert what a buffer's own ``sample`` gave. The observations stay tensors, on their device."""
    actions, rewards = samples.actions.numpy(force=True), samples.rewards.numpy(force=True).ravel()
    discounts = replay.discounts_of(samples, gamma)
    return ReplaySample(samples.observations, actions, rewards, samples.next_observations, discounts)
