"""Scoring replay rows when they are sampled. The buffer stays SB3's own, and never holds a bonus or refers to one."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore.core import Observations, Transitions
from sb3_explore.core.transitions import put, take
from sb3_explore.errors import UsageError
from sb3_explore.returns import n_step_weights


def note_step(buffer: ReplayBuffer, step: Transitions, dones: np.ndarray, keep_finals: bool) -> None:
    """Keep, beside the row that the buffer is about to write, what the row itself will not hold.

    The notes are plain arrays on the buffer, so ``save_replay_buffer`` carries them.

    :param keep_finals: the buffer's own final observations are clipped or overwritten
    """
    notes = vars(buffer)
    if step.episodic_factors is not None:
        if "episodic_factors" not in notes:
            notes["episodic_factors"] = np.zeros_like(buffer.rewards)
        notes["episodic_factors"][buffer.pos] = step.episodic_factors
    if keep_finals:
        finals = notes.setdefault("final_observations", {})
        for env, done in enumerate(dones):
            if done:
                finals[buffer.pos, env] = take(step.next_observations, [env])
            else:
                finals.pop((buffer.pos, env), None)


def end_windows(buffer: ReplayBuffer, observations: Observations, was_reset: bool) -> None:
    """Mark the last row as a time limit wherever the environment has not gone on from it.

    Otherwise an n-step window would run from the episode that the last ``learn`` left open into a new one.
    """
    if getattr(buffer, "n_steps", 1) > 1 and buffer.size():
        last = buffer.pos - 1
        moved = (buffer.next_observations[last].reshape(observations.shape) != observations).reshape(buffer.n_envs, -1)
        cut = (was_reset | moved.any(axis=1)) & (buffer.dones[last] == 0)
        buffer.dones[last, cut] = 1
        # A buffer that ignores time limits never rewrites this mark, which would outlive its row.
        buffer.timeouts[last, cut] = buffer.handle_timeout_termination


def keep_last_observations(buffer: ReplayBuffer) -> None:
    """Note where the last row led, before a reset overwrites that under ``optimize_memory_usage``."""
    if buffer.optimize_memory_usage and buffer.size():
        finals = vars(buffer).setdefault("final_observations", {})
        for env, observation in enumerate(buffer.observations[buffer.pos]):
            row = observation.reshape(1, *(buffer.observation_space.shape or ())).copy()
            finals.setdefault(((buffer.pos - 1) % buffer.buffer_size, env), row)


class _RowSpy:
    """Stands in for ``buffer.actions`` during one ``sample``, to learn which rows were drawn.

    Each of SB3's buffers draws them in a different private place, but all of them read the actions, in batch order.
    """

    def __init__(self, actions: np.ndarray) -> None:
        self.actions = actions
        self.reads: list[Any] = []

    def __getitem__(self, index: Any) -> np.ndarray:
        self.reads.append(index)
        return self.actions[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.actions, name)


def draws_uniformly(buffer: ReplayBuffer | None) -> bool:
    """Tell whether the draws ignore what is learned from them, so that samples can be made early."""
    return type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)


def sample_with_rows(
    buffer: ReplayBuffer, batch_size: int, env: VecNormalize | None, count: int
) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """Return ``count`` of the buffer's own samples, and the row and environment of each step in them."""
    buffer.actions = spy = _RowSpy(buffer.actions)  # type: ignore[assignment]
    try:
        samples = [buffer.sample(batch_size, env=env) for _ in range(count)]
    finally:
        buffer.actions = spy.actions
    reads = [index[:2] for index in spy.reads if isinstance(index, tuple) and np.ndim(index[1]) == 1]
    if sum(len(rows) for rows, _ in reads) != sum(sample.rewards.shape[0] for sample in samples):
        raise UsageError(
            f"Cannot tell which rows {type(buffer).__name__} sampled: it must read self.actions[rows, envs] once a row."
        )
    rows, envs = reads[0] if len(reads) == 1 else map(np.concatenate, zip(*reads, strict=True))
    return samples, rows, envs


def bonus_sums(
    buffer: ReplayBuffer, rows: np.ndarray, envs: np.ndarray, pay: Callable[[Transitions], np.ndarray]
) -> np.ndarray:
    """Return each row's bonus, summed over its n steps as its reward is."""
    n_steps = getattr(buffer, "n_steps", 1)
    if n_steps == 1:
        return pay(stored_steps(buffer, rows, envs))

    rows = (rows[:, None] + np.arange(n_steps)) % buffer.buffer_size
    envs = np.broadcast_to(envs[:, None], rows.shape)
    newest = (buffer.pos - 1) % buffer.buffer_size
    ends = (buffer.dones[rows, envs] + buffer.timeouts[rows, envs] > 0) | (rows == newest)
    terms = n_step_weights(ends, buffer.gamma)  # type: ignore[attr-defined]
    counted = terms > 0
    terms[counted] *= pay(stored_steps(buffer, rows[counted], envs[counted]))
    return terms.sum(axis=1)


def stored_steps(buffer: ReplayBuffer, rows: np.ndarray, envs: np.ndarray) -> Transitions:
    """Return these rows as they were collected: HER's new goals play no part."""
    places = rows * buffer.n_envs + envs
    observations = _gather(buffer.observations, places, buffer.observation_space)
    if buffer.optimize_memory_usage:
        following = (places + buffer.n_envs) % buffer.rewards.size
        next_observations = _gather(buffer.observations, following, buffer.observation_space)
    else:
        next_observations = _gather(buffer.next_observations, places, buffer.observation_space)
    if finals := getattr(buffer, "final_observations", None):
        for index in buffer.dones[rows, envs].nonzero()[0]:
            if (final := finals.get((rows[index], envs[index]))) is not None:
                put(next_observations, index, take(final, 0))
    actions = _gather(buffer.actions, places, buffer.action_space)
    if isinstance(space := buffer.action_space, spaces.Box):
        actions = space.low + 0.5 * (actions + 1.0) * (space.high - space.low)  # they are stored in [−1, 1]
    factors = getattr(buffer, "episodic_factors", None)
    return Transitions(observations, actions, next_observations, None if factors is None else factors.take(places))


def _gather(stored: Any, places: np.ndarray, space: Any) -> Observations:
    if isinstance(stored, dict):
        return {key: _gather(part, places, space[key]) for key, part in stored.items()}
    return stored.reshape(-1, *space.shape).take(places, axis=0)
