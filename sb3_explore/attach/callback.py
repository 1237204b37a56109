"""One line that adds a bonus to any SB3 or sb3-contrib algorithm."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore.attach import saving
from sb3_explore.attach.reward import (
    DEVIATION_BEFORE_REWARD,
    BonusCoef,
    IntrinsicReward,
    Rewards,
    Scores,
    Weighting,
    check_coefs,
)
from sb3_explore.attach.scale import RecentRewards, clipped
from sb3_explore.bonuses.names import BonusLike, make_bonus
from sb3_explore.core import Bonus
from sb3_explore.errors import UsageError
from sb3_explore.experience import patches
from sb3_explore.experience.recorder import taken_actions
from sb3_explore.experience.replay import draws_uniformly
from sb3_explore.experience.sampler import Sampler, discounts_of
from sb3_explore.experience.windows import end_windows
from sb3_explore.features.spaces import batches_at_once
from sb3_explore.formulas.returns import discounted_sum
from sb3_explore.networks.modules import rescale


class BonusCallback(BaseCallback):
    """Adds a bonus to the algorithm that it is passed to.

    On-policy, the bonus flows back through GAE. Off-policy, it is scored when a batch is sampled, and never stored.
    The model stays a plain SB3 model. Its zip carries the bonus's state, which a new callback goes on from.

    :param bonus: a bonus, or its class, name or import path
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    """

    model: Any

    def __init__(
        self,
        bonus: BonusLike,
        bonus_coef: BonusCoef = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        check_coefs(bonus_coef, reward_coef)
        self.bonus_coef, self.reward_coef = bonus_coef, reward_coef
        self.intrinsic_reward = IntrinsicReward(make_bonus(bonus, bonus_kwargs))
        self._learn_locals: dict[str, Any] | None = None
        self._rewards: list[np.ndarray] = []
        self._recent_rewards = RecentRewards()
        self._sampler: Sampler | None = None

    @property
    def bonus(self) -> Bonus:
        return self.intrinsic_reward.bonus

    def connect(self, model: BaseAlgorithm) -> None:
        """Set the bonus up for ``model``. ``learn`` does this, so call it only to find mistakes sooner."""
        if hasattr(model, "bonus_kwargs"):
            raise UsageError(f"{type(model).__name__} takes its bonus as bonus=, not through a BonusCallback.")
        if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
            raise UsageError(f"{type(model).__name__} has no rollout or replay buffer to add a bonus to.")
        buffer = getattr(model, "replay_buffer", None)
        self._sampler = None if buffer is None else Sampler(buffer)
        patches.restore_sample(buffer)
        self.bonus_coef = saving.connect(model, self.intrinsic_reward, self.bonus_coef)

    def _init_callback(self) -> None:
        self.connect(self.model)

    def _on_training_start(self) -> None:
        reward, was_reset = self.intrinsic_reward, self.locals.get("reset_num_timesteps", True)
        # The model carries the reward of the last callback that connected. Two are one too many, and so is one twice.
        if self.model.bonus_state.reward is not reward or self.locals is self._learn_locals:
            raise UsageError("A model takes one BonusCallback at a time. To combine two bonuses, pass first * second.")
        self._learn_locals = self.locals
        reward.start(self.training_env, self.model._last_obs, was_reset)
        if self._sampler is not None and reward.recorder is not None:
            end_windows(self._sampler.buffer, reward.recorder.observations, was_reset)

    def _on_rollout_start(self) -> None:
        # SB3 ends a rollout before it trains on it, and replay must get its rewards before the bonus learns.
        self._finish_training(at_once=self._sampler is None)
        if self._sampler is None:
            self._rewards = []
            self.intrinsic_reward.use_rollout(self.model.rollout_buffer)
        else:
            if self._sampler.buffer is not self.model.replay_buffer:
                self._sampler = Sampler(self.model.replay_buffer)
            self.intrinsic_reward.use_replay(self._sampler.buffer)

    def _on_step(self) -> bool:
        seen, reward = self.locals, self.intrinsic_reward
        reward.record(taken_actions(seen), seen["new_obs"], seen["rewards"], seen["dones"], seen["infos"])
        if self._sampler is None:
            # A copy, since SB3 goes on to add the time-limit bootstrap to this array.
            self._rewards.append(seen["rewards"].astype(np.float64))
        else:
            reward.flush()  # another callback may save the buffer at any step
        return True

    def _on_rollout_end(self) -> None:
        if self._sampler is None:
            self._add_to_rollout()
            self.intrinsic_reward.update_bonus(at_once=True)
        else:
            self._sampler.drop_batches()
            self._steps_left = self.model.gradient_steps if draws_uniformly(self._sampler.buffer) else 1
            patches.ReplacedSample(self.model, self._sample)

    def _on_training_end(self) -> None:
        self._finish_training(at_once=True)
        self.intrinsic_reward.stop()
        self._learn_locals = None

    def _finish_training(self, at_once: bool) -> None:
        if self._sampler is not None:
            patches.restore_sample(self._sampler.buffer)
        self.intrinsic_reward.update_bonus(at_once)
        self.intrinsic_reward.log(self.logger)

    def _weigh(self, rewards: np.ndarray, ordinary: np.ndarray, discounts: np.ndarray, scores: Scores) -> Rewards:
        """:param ordinary: the task's ``rewards`` with any outliers clipped"""
        reward, weighting = self.intrinsic_reward, Weighting.of(self.model, self.bonus_coef)
        reward.update_scale(self.reward_coef * ordinary, discounts, scores, weighting)
        reward.report(scores, streams := reward.weigh(self.reward_coef * rewards, scores, weighting), weighting)
        return streams

    def _add_to_rollout(self) -> None:
        model, reward, rewards = self.model, self.intrinsic_reward, np.array(self._rewards)
        buffer, task = model.rollout_buffer, reward.scale.task
        dones = np.vstack([buffer.episode_starts[1:], self.locals["dones"]])
        had_no_reward, discounts = task.rows > 0 and not task.rr, reward.rollout_discounts(model.gamma)
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)  # as SB3 is about to
        ordinary = self._recent_rewards.without_outliers(rewards, discounts)
        streams = self._weigh(rewards, ordinary, discounts, reward.score_rollout())
        if had_no_reward and 0 < task.deviation < DEVIATION_BEFORE_REWARD:
            _shrink_critic(model, task.deviation / DEVIATION_BEFORE_REWARD, rewards, dones)
        # SB3 has already run GAE. GAE is linear, so what is added to the rewards can be summed on its own.
        added = streams.task - rewards + streams.intrinsic
        credit = discounted_sum(added, dones, buffer.gamma * buffer.gae_lambda)
        buffer.rewards += added
        buffer.advantages += credit
        buffer.returns += credit
        reward.log(self.logger)

    def _sample(self, batch_size: int, env: VecNormalize | None) -> Any:
        """Return a sample of the buffer, with reward_coef·r + bonus_coef·ξ in place of r."""
        assert self._sampler is not None
        sample = self._sampler.next_batch(batch_size, self._prepare, self._sampler, batch_size, env)
        self._steps_left -= 1
        return sample

    def _prepare(self, sampler: Sampler, batch_size: int, env: VecNormalize | None) -> list[Any]:
        # The bonus stands still while the model trains, and scoring many batches costs little more than one.
        count = max(min(self._steps_left, batches_at_once(self.model.observation_space, batch_size)), 1)
        samples, windows = sampler.draw_own(batch_size, count, env)
        assert windows is not None
        task = np.array([sample.rewards.numpy(force=True) for sample in samples])
        discounts = np.concatenate([discounts_of(sample, self.model.gamma) for sample in samples])
        ordinary = clipped(task, sampler.reward_limit(env)) if self.bonus_coef is None else task
        scores = self.intrinsic_reward.score_replay(sampler.buffer, windows)
        streams = self._weigh(task, ordinary, sampler.centring_discounts(discounts), scores)
        totals = (streams.task + streams.intrinsic).astype(np.float32)
        return [
            sample._replace(rewards=th.as_tensor(rewards, device=sample.rewards.device))
            for sample, rewards in zip(samples, totals, strict=True)
        ]


def _shrink_critic(model: Any, factor: float, rewards: np.ndarray, dones: np.ndarray) -> None:
    """Multiply the critic by ``factor``, and with it the critic's part in the rollout that GAE has just run on.

    The automatic scale falls at the task's first reward. A critic that had learned larger bonuses would then give
    reaching the goal a negative advantage.

    :param rewards: those of the rollout without the time limits' bootstrap, as [steps, environments]
    """
    if not rescale(model.policy.value_net, factor):
        return
    buffer = model.rollout_buffer
    earned = discounted_sum(rewards, dones, buffer.gamma * buffer.gae_lambda)
    buffer.values *= factor
    buffer.rewards[:] = rewards + factor * (buffer.rewards - rewards)
    buffer.advantages[:] = earned + factor * (buffer.advantages - earned)
    buffer.returns[:] = buffer.advantages + buffer.values
