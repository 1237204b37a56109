"""What ``BonusDQN`` and ``BonusSAC`` share: collecting into replay, and scoring the bonus when rows are sampled."""

import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.algorithms.base import BonusAlgorithm, does_nothing, open_safely
from sb3_explore.algorithms.lookahead import most_calls
from sb3_explore.algorithms.replay import ReplaySample, draw_places, from_sb3, is_stock_buffer, sample_plain, store_step
from sb3_explore.attach.normalization import observation_normalizer
from sb3_explore.attach.replay import discounts_to_centre_by, end_windows, sample_with_windows
from sb3_explore.attach.reward import IntrinsicReward, Progress
from sb3_explore.core.transitions import join, map_arrays

# An extractor that standardises sees this many steps at once.
_OBSERVATIONS_AT_ONCE = 256


class BonusOffPolicy(BonusAlgorithm, OffPolicyAlgorithm):
    """A mixin that goes before one of SB3's off-policy algorithms."""

    replay_buffer: ReplayBuffer
    actor: Any

    def _setup_bonus(self) -> None:
        has_n_steps = self.replay_buffer_kwargs.get("n_steps") == self.n_steps > 1
        if self.replay_buffer_class is NStepReplayBuffer and has_n_steps:
            self.replay_buffer_class = None  # as before saving: SB3 warns that a named class switches n_steps off
        super()._setup_bonus()

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        self._unfollowed: list[Any] = []
        observations = self._last_original_obs if observation_normalizer(self.env) else self._last_obs
        end_windows(self.replay_buffer, observations, was_reset)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_unfollowed"]

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """SB3's loop, with each step recorded for the bonus. Callbacks read these local names, so they are SB3's."""
        counts_steps = train_freq.unit is TrainFrequencyUnit.STEP
        assert train_freq.frequency > 0, "train_freq must be at least one step or episode."
        assert counts_steps or env.num_envs == 1, "A train_freq in episodes needs a single environment."
        has_callback = not does_nothing(callback)
        if self._is_watched:  # the user's own train may not have done so
            self._update_bonus()
        if self.use_sde:
            self.actor.reset_noise(env.num_envs)
        if has_callback:
            callback.on_rollout_start()
        if (reward := self._recording_reward()) is not None:
            reward.follow(replay_buffer)
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        while (num_collected_steps if counts_steps else num_collected_episodes) < train_freq.frequency:
            if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                self.actor.reset_noise(env.num_envs)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
                continue_training = bool(callback.on_step())
            if reward is not None:
                reward.record(actions, new_obs, rewards, dones, infos)
            if not continue_training:
                self._update_bonus(at_once=True)
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            self._update_info_buffer(infos, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            if self._standardizers:
                self._follow_in_batches(new_obs)
            for index in dones.nonzero()[0].tolist() if True in dones.tolist() else ():
                if action_noise is not None:
                    action_noise.reset(**{"indices": [index]} if env.num_envs > 1 else {})
                self._end_episode(index)
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if has_callback:
            callback.on_rollout_end()
        if self.num_timesteps <= learning_starts or not self.gradient_steps:  # no training follows
            self._update_bonus()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)

    def _end_episode(self, env: int) -> None:
        """For an algorithm that explores in one way for a whole episode."""

    def _follow_in_batches(self, observations: Any) -> None:
        self._unfollowed.append(map_arrays(np.copy, observations))
        if len(self._unfollowed) * self.n_envs >= min(_OBSERVATIONS_AT_ONCE, self.num_timesteps // 4):
            self._follow_observations(join(self._unfollowed))
            self._unfollowed = []

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if (
            self._vec_normalize_env is not None
            or replay_buffer.optimize_memory_usage
            or not is_stock_buffer(replay_buffer)
        ):
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
            return
        store_step(replay_buffer, self._last_obs, buffer_action, reward, new_obs, dones, infos)
        self._last_original_obs, self._last_obs = self._last_obs, new_obs

    def _draw_places(self, size: int) -> np.ndarray:
        return draw_places(self.replay_buffer, size)

    def _sample_replay(self, size: int) -> tuple[ReplaySample, IntrinsicReward | None]:
        """Return rows of replay with the task's stream as their rewards, and the reward that holds their bonus."""
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        reward = self._sync_reward() if self._is_watched else self.intrinsic_reward
        if is_stock_buffer(buffer):
            sample, windows = sample_plain(buffer, self._draw_places(size), self.gamma, normalizer)
        elif reward is None:
            sample = from_sb3(buffer.sample(size, env=normalizer), self.gamma)
        else:
            (samples,), windows = sample_with_windows(buffer, size, normalizer)
            sample = from_sb3(samples, self.gamma)
        observations, actions, rewards, next_observations, discounts = sample
        if self.normalize_reward:
            rewards = self.reward_moments.standardize(rewards, discounts_to_centre_by(buffer, discounts), self.gamma)
        if reward is None:
            rewards = self.reward_coef * rewards
        else:
            rewards = reward.compute_replay(buffer, windows, rewards, discounts, Progress.of(self)).extrinsic
        return ReplaySample(observations, actions, rewards, next_observations, discounts), reward

    def _calls_with_fixed_rewards(self) -> int:
        """Return how many calls of ``train``, from this one on, can have their rows drawn and scored now."""
        frequency, unit = self.train_freq  # type: ignore[misc]
        has_moving_parts = self._vec_normalize_env or callable(self.bonus_coef) or self.optimize_memory_usage
        if has_moving_parts or unit is not TrainFrequencyUnit.STEP:
            return 1
        calls = most_calls(self.replay_buffer, frequency)
        if self.intrinsic_reward is None:
            return calls
        return min(calls, 1 + max(math.ceil(self.intrinsic_reward.steps_until_update / (frequency * self.n_envs)), 0))

    def _size_of_sum(self, reward: IntrinsicReward) -> float:
        """Return what the sum of the two streams is divided by, so that it keeps its size as the weight falls."""
        return math.hypot(1, reward.weight) if self.normalize_reward and self.bonus_coef is None else 1.0

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Save replay. If that fails, a file already at ``path`` stays whole."""
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.flush()
        with open_safely(path, ".pkl") as file:
            super().save_replay_buffer(file)
