"""What ``BonusDQN`` and ``BonusSAC`` share: collecting into replay, and scoring the bonus when rows are sampled."""

import io
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.algorithms.base import does_nothing, open_safely
from sb3_explore.algorithms.explorer import WithExplorer
from sb3_explore.algorithms.repeating import Draws, automatic_repeat
from sb3_explore.attach.reward import Rewards, Weighting
from sb3_explore.attach.scale import clipped, standard_deviation
from sb3_explore.experience.columns import write_columns
from sb3_explore.experience.masks import keeps_masks, store_next_masks
from sb3_explore.experience.recorder import observation_normalizer
from sb3_explore.experience.replay import latest_observations, store_step, takes_plain_steps
from sb3_explore.experience.sampler import Sample, Sampler
from sb3_explore.experience.windows import end_windows, store_repeats

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="BonusOffPolicy")

# The inputs are measured, and the bonus's figures are logged, about once in so many steps.
_STEPS_BETWEEN_LOOKS = 256


class ScoredSample(NamedTuple):
    """Rows of replay, with both streams of rewards.

    :param size_of_sum: what the sum of the streams is divided by, so that it has the size of the task's rewards
    :param error_limits: bounds the TD error of each row whose reward is an outlier; None if there is no such row
    """

    rows: Sample
    rewards: Rewards
    size_of_sum: float
    error_limits: np.ndarray | None


class BonusOffPolicy(WithExplorer, OffPolicyAlgorithm):
    """A mixin that goes before one of SB3's off-policy algorithms."""

    replay_buffer: ReplayBuffer
    actor: Any
    distinct_replay = False
    #: What a repeat of ``"auto"`` has come to, once there have been enough steps to tell.
    measured_repeat: int | None = None
    _longest_repeat: int
    _draws: Any = None
    _sampler: Sampler | None = None
    #: The task's masks for ``_last_obs``.
    _last_masks: np.ndarray | None = None
    # The steps at which the inputs were last measured, and the bonus was last logged.
    _measured_at = _logged_at = -_STEPS_BETWEEN_LOOKS

    def _setup_model(self) -> None:
        super()._setup_model()
        #: The agent, or the explorer, trains when its entry reaches 1. So both do in the first call.
        self._training_due = [0.999, 0.999]

    def _setup_bonus(self) -> None:
        has_n_steps = self.replay_buffer_kwargs.get("n_steps") == self.n_steps > 1
        if self.replay_buffer_class is NStepReplayBuffer and has_n_steps:
            self.replay_buffer_class = None  # as before saving: SB3 warns that a named class switches n_steps off
        super()._setup_bonus()

    def _setup_networks(self) -> None:
        n_steps = self.n_steps
        if isinstance(self.observation_space, spaces.Dict) and self.replay_buffer_class in (None, DictReplayBuffer):
            self.n_steps = 1  # SB3 has no n-step buffer for a Dict, but our sampler needs none
        super()._setup_networks()
        self.n_steps = n_steps

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        if type(self.replay_buffer) is DictReplayBuffer:
            vars(self.replay_buffer).update(n_steps=self.n_steps, gamma=self.gamma)
        self._measured_at = self._logged_at = -_STEPS_BETWEEN_LOOKS
        self.sampler.drop_batches()
        if was_reset or self._draws is None:
            self._draws = self._new_draws()
        observations = self._last_original_obs if observation_normalizer(self.env) else self._last_obs
        end_windows(self.replay_buffer, observations, was_reset)

    def _excluded_save_params(self) -> list[str]:
        own = ["_draws", "_sampler", "_last_masks", "_measured_at", "_logged_at", "_training_due"]
        return [*super()._excluded_save_params(), *own]

    def learn(self: SelfOffPolicy, total_timesteps: int, *args: Any, **kwargs: Any) -> SelfOffPolicy:
        """Train for ``total_timesteps``. The other arguments are those of the stock algorithm's ``learn``."""
        with self._learning():
            return super().learn(total_timesteps, *args, **kwargs)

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
        if (reward := self.intrinsic_reward) is not None:
            reward.update_bonus()  # with the last rollout's steps, which have been scored by now
            if self.num_timesteps - self._logged_at >= _STEPS_BETWEEN_LOOKS:
                self._log_bonus()
        if self.use_sde:
            self._reset_noise()
        callback.on_rollout_start()
        if (reward := self._recording_reward()) is not None:
            reward.use_replay(replay_buffer)
        self._update_players()
        if (turns := self._turns) is not None:
            turns.end_long_turns()
        self._last_masks = (mask_reader := self._mask_reader(env)).read()
        stores_masks = mask_reader.has_masks or keeps_masks(replay_buffer)
        exploring, num_collected_steps, num_collected_episodes = np.zeros(env.num_envs, bool), 0, 0
        has_callback, continue_training = not does_nothing(callback), True
        while (num_collected_steps if counts_steps else num_collected_episodes) < train_freq.frequency:
            if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                self._reset_noise()
            if turns is not None:
                exploring = turns.exploring
                if self.n_steps > 1:
                    write_columns(replay_buffer, replay_buffer.pos, {"exploring": turns.acting})
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            if has_callback:
                callback.update_locals(locals())
                continue_training = callback.on_step()
            if reward is not None:
                reward.record(actions, new_obs, rewards, dones, infos)
            if continue_training or turns is not None:
                self._note_step(rewards, dones, infos)
            if not continue_training:
                self._finish_with_steps()
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
            if stores_masks:
                self._last_masks = mask_reader.read()
                store_next_masks(replay_buffer, self._last_masks, dones)
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for index in dones.nonzero()[0].tolist() if True in dones.tolist() else ():
                if action_noise is not None:
                    action_noise.reset(**{"indices": [index]} if env.num_envs > 1 else {})
                self._end_episode(index)
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)

    def _reset_noise(self) -> None:
        for explores in (False,) if self._turns is None else (False, True):
            self._owner(explores).actor.reset_noise(self.n_envs)

    def _by_player(self, act: Callable[[bool], np.ndarray]) -> np.ndarray:
        """Return each environment's action by its player. ``act`` takes whether that is the explorer."""
        if (turns := self._turns) is None:
            return act(False)
        actions = act(turns.players[0])
        if len(turns.players) > 1:
            actions[turns.acting] = act(True)[turns.acting]
        return actions

    def _owner(self, explores: bool) -> Any:
        """Return what has a player's networks under SB3's names, such as ``q_net`` or ``actor``."""
        return self.explorer if explores else self

    def _new_draws(self) -> Draws:
        return Draws(self.n_envs)

    def _advance_draws(self, repeat: int | str) -> None:
        """Note in replay how old this step's draws are. Each lasts ``repeat`` steps, which may be ``"auto"``."""
        if isinstance(repeat, str):
            self.measured_repeat = self.measured_repeat or automatic_repeat(self.replay_buffer, self._longest_repeat)
            repeat = self.measured_repeat or 1
        store_repeats(self.replay_buffer, self._draws.repeats, repeat)
        self._draws.advance(repeat)

    def _end_episode(self, env: int) -> None:
        self._draws.repeats[env] = 0

    def _update_learning_rate(self, optimizers: Any) -> None:
        """Do what SB3 does, with one look at the schedule."""
        self._logger.record("train/learning_rate", rate := self.lr_schedule(self._current_progress_remaining))
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = rate

    def _log_bonus(self) -> dict[str, float]:
        self._logged_at = self.num_timesteps
        return {} if self.intrinsic_reward is None else self.intrinsic_reward.log(self._logger)

    def dump_logs(self) -> None:
        figures = self._log_bonus()
        super().dump_logs()
        for name, value in figures.items():  # a dump clears them, and a callback may look before they are due again
            self._logger.record(name, value)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._vec_normalize_env is None and takes_plain_steps(replay_buffer):
            store_step(replay_buffer, self._last_obs, buffer_action, reward, new_obs, dones, infos)
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    @property
    def sampler(self) -> Sampler:
        """Draws from the replay buffer that the model has now."""
        sampler = self._sampler
        if sampler is None or sampler.buffer is not self.replay_buffer or sampler.is_distinct != self.distinct_replay:
            sampler = self._sampler = Sampler(self.replay_buffer, self.distinct_replay)
        return sampler

    def sample_replay(self, size: int, updates_statistics: bool = False, with_bonus: bool = True) -> ScoredSample:
        """Draw rows from replay, and score them with the bonus as it is now.

        :param updates_statistics: first take these rows into the rewards' moments and the automatic scale, as
            training does. Otherwise nothing changes.
        :param with_bonus: false for the task's rewards alone, as the agent of two policies gets them
        """
        sampler, reward, normalizer = self.sampler, self._sync_reward(), self._vec_normalize_env
        reward = reward if with_bonus else None
        rows = sampler.draw(size, self.gamma, normalizer, needs_windows=reward is not None, for_agent=not with_bonus)
        discounts, task, error_limits = sampler.centring_discounts(rows.discounts), rows.rewards, None
        is_scaled = self.normalize_reward or (reward is not None and self.bonus_coef is None)
        ordinary = clipped(task, sampler.reward_limit(normalizer)) if is_scaled else task
        if self.normalize_reward:
            if updates_statistics:
                self.reward_moments.update(ordinary, 1 - discounts)
            task = self.reward_moments.standardize(task, discounts, self.gamma)
            if ordinary is rows.rewards:
                ordinary = task
            else:
                error_limits = self._error_limits(rows.rewards, ordinary)
                ordinary = self.reward_moments.standardize(ordinary, discounts, self.gamma)
        if self.reward_coef != 1:
            task, ordinary = self.reward_coef * task, self.reward_coef * ordinary
        if reward is None or rows.windows is None:
            return ScoredSample(rows, Rewards(task, np.zeros(len(task)), 0.0, 0.0), 1.0, error_limits)
        scores = reward.score_replay(sampler.buffer, rows.windows)
        weighting = Weighting.of(self, self.bonus_coef, is_for_explorer=True)
        if updates_statistics:
            reward.update_scale(ordinary, discounts, scores, weighting)
        rewards = reward.weigh(task, scores, weighting)
        if updates_statistics:
            reward.report(scores, rewards, weighting)
        size_of_sum = math.hypot(1, rewards.weight) if self.normalize_reward and self.bonus_coef is None else 1.0
        return ScoredSample(rows, rewards, size_of_sum, error_limits)

    def _error_limits(self, rewards: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
        """Bound an outlier's TD error, as Huber's loss does. One that the state explains is still learned."""
        gain = self.reward_coef * self.reward_moments.gain(standard_deviation(self.gamma))
        return np.where(ordinary == rewards, np.inf, gain * np.abs(ordinary)).astype(np.float32)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take gradient steps on batches from replay. Two policies both learn from all of it."""
        for explores, share in enumerate(self._shares_of_training()):
            self._training_due[explores] += share
            if self._training_due[explores] >= 1:
                self._training_due[explores] -= 1
                self._train_player(bool(explores), gradient_steps, batch_size)
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _shares_of_training(self) -> tuple[float, ...]:
        """Return in what share of the calls of ``train`` each player trains, which is its share of the steps."""
        return (1,) if self._turns is None else (1 - self.turns.share, self.turns.share)

    def _train_player(self, explores: bool, gradient_steps: int, batch_size: int) -> None:
        raise NotImplementedError

    def _next_batch(
        self, explores: bool, batch_size: int, steps_left: int, gradient_steps: int, conditions: Any = None
    ) -> Any:
        """Return the batch of a player's next gradient step.

        :param steps_left: in this call of ``train``, which takes ``gradient_steps`` in all
        :param conditions: whatever else prepared batches depend on, and a user could change
        """
        conditions = batch_size, self.bonus, self.bonus_coef, self.reward_coef, self.gamma, conditions
        arguments = explores, batch_size, steps_left, gradient_steps
        return self.sampler.next_batch(conditions, self._prepare, *arguments, learner=explores)

    def _prepare(self, explores: bool, batch_size: int, steps_left: int, gradient_steps: int) -> list[Any]:
        if self._standardizers and (
            self._n_updates == 0 or self.num_timesteps - self._measured_at >= _STEPS_BETWEEN_LOOKS
        ):
            self._measure_replay()
        with_bonus = explores or self._turns is None
        calls = math.ceil(self._calls_with_fixed_rewards(with_bonus) * self._shares_of_training()[explores])
        count = self._batches_to_prepare(explores, steps_left, gradient_steps, calls)
        count = 1 if count == 1 else min(count, self.sampler.most_batches(batch_size))
        sample = self.sample_replay(count * batch_size, True, with_bonus)
        return self._cut_batches(explores, sample, count)

    def _batches_to_prepare(self, explores: bool, steps_left: int, gradient_steps: int, calls: int) -> int:
        """:param calls: of ``train``, from this one on, whose rows may be drawn and scored now"""
        return steps_left + (calls - 1) * gradient_steps

    def _cut_batches(self, explores: bool, sample: ScoredSample, count: int) -> list[Any]:
        """Return the batches of ``count`` gradient steps, as the algorithm's update takes them."""
        raise NotImplementedError

    def _calls_with_fixed_rewards(self, with_bonus: bool) -> int:
        (frequency, unit), reward = self.train_freq, self._sync_reward() if with_bonus else None  # type: ignore[misc]
        calls = sys.maxsize if reward is None else 1 + math.ceil(reward.steps_until_update / (frequency * self.n_envs))
        if calls <= 1 or self._vec_normalize_env or callable(self.bonus_coef) or unit is not TrainFrequencyUnit.STEP:
            return 1
        return min(self.sampler.most_rows_ahead() // frequency or 1, calls)

    def _measure_replay(self) -> None:
        observations = latest_observations(self.replay_buffer, (self.num_timesteps - self._measured_at) // self.n_envs)
        normalizer, self._measured_at = self._vec_normalize_env, self.num_timesteps
        self._measure_inputs(observations if normalizer is None else normalizer.normalize_obs(observations))

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Save replay. If that fails, a file already at ``path`` stays whole."""
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.flush()
        with open_safely(path, ".pkl") as file:
            super().save_replay_buffer(file)
