"""PPO with a second critic for the bonus."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate
from torch import nn

from sb3_explore.algorithms.base import WithBonusCritic, decoded, encoded
from sb3_explore.algorithms.on_policy import BonusOnPolicy, RolloutEnds
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.ppo_networks import ActorCritic, PPOActor, PPONetworks, parameters_by_network
from sb3_explore.algorithms.ppo_update import (
    ActionUnits,
    PPOMetrics,
    PPOSettings,
    approx_kl,
    minibatches,
    summarize_epochs,
    update_ppo,
)
from sb3_explore.algorithms.recurrent import CnnGruPolicy, MlpGruPolicy, MultiInputGruPolicy
from sb3_explore.attach.reward import BonusCoef, IntrinsicReward, Rewards, Weighting
from sb3_explore.attach.scale import RecentRewards, RewardMoments, standard_deviation
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core import migrations
from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import check_bool, check_number
from sb3_explore.experience import patches
from sb3_explore.experience.columns import write_columns
from sb3_explore.formulas.returns import discounted_sum
from sb3_explore.networks.modules import own_random_stream, rescale

_EPISODES_TO_JUDGE = 20


class DualCriticPPO(BonusOnPolicy, WithBonusCritic, PPO):
    """PPO on the summed advantage of the task and of the bonus, each from its own critic.

    Every keyword of :class:`~stable_baselines3.PPO` works too. ``max_grad_norm`` clips each network on its own, so
    that a critic's large gradient cannot starve the actor. ``"MlpGruPolicy"``, ``"CnnGruPolicy"`` and
    ``"MultiInputGruPolicy"`` have a memory. ``ent_coef`` may be a schedule.

    :param policy: a policy's class or name, such as ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment or its id, a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    :param bonus_gamma: the bonus's discount; ``gamma`` if left out
    :param episodic_bonus: whether the bonus's return stops at an episode's end
    :param normalize_bonus: divide scores by the deviation of their return, as RND does; for a given ``bonus_coef``
    :param normalize_actions: learn as if a Box's bounds were [−1, 1]; the policy still acts in the task's units. If
        left out, it is on under ``normalize_reward``, or with a bonus whose ``bonus_coef`` is not 0.
    :param value_gae_lambda: the λ of both critics' targets; ``gae_lambda``, that of the advantages, if left out
    :param value_learning_rate: the task critic's; ``learning_rate`` if left out
    :param bonus_value_learning_rate: the bonus critic's; ``learning_rate`` if left out
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases | {
        policy.__name__: policy for policy in (MlpGruPolicy, CnnGruPolicy, MultiInputGruPolicy)
    }
    bonus_critic: BonusCritic | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        bonus: BonusLike | None = None,
        bonus_coef: BonusCoef = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        normalize_reward: bool | None = None,
        bonus_gamma: float | None = None,
        episodic_bonus: bool = True,
        normalize_bonus: bool = False,
        normalize_actions: bool | None = None,
        value_gae_lambda: float | None = None,
        value_learning_rate: float | Schedule | None = None,
        bonus_value_learning_rate: float | Schedule | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.bonus_gamma, self.episodic_bonus, self.value_gae_lambda = bonus_gamma, episodic_bonus, value_gae_lambda
        self.value_learning_rate, self.bonus_value_learning_rate = value_learning_rate, bonus_value_learning_rate
        self.normalize_bonus = normalize_bonus
        is_stock_ppo = (bonus is None or bonus_coef == 0) and not self.normalize_reward
        self.normalize_actions = not is_stock_ppo if normalize_actions is None else normalize_actions
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_bool("episodic_bonus", self.episodic_bonus)
        check_bool("normalize_bonus", self.normalize_bonus)
        if not callable(self.ent_coef):
            check_number("ent_coef", self.ent_coef)
        for name in ("bonus_gamma", "value_gae_lambda"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, 1)
        check_bool("normalize_actions", self.normalize_actions)
        super()._setup_model()
        self._networks, self._recent_rewards = PPONetworks(), RecentRewards()
        self._fallback = Fallback(**decoded(vars(self).pop("fallback_state", None)) or {})
        self._learning_rates()
        self._setup_bonus_critic()

    def _setup_networks(self) -> None:
        super()._setup_networks()
        if self.normalize_actions and (units := ActionUnits.of(self.policy)) is not None:
            units.stretch_policy()

    def _update_bonus_critic(self, has_own_extractor: bool = False) -> BonusCritic | None:
        if self.bonus is None:
            return None
        if self.bonus_critic is None or has_own_extractor:
            with own_random_stream(derive_seed(self.seed, stream=1)):
                self.bonus_critic = BonusCritic(self.policy, has_own_extractor)
        vars(self.bonus_critic)["policy"] = self.policy  # the user may have assigned another
        return self.bonus_critic

    def _actor(self) -> PPOActor:
        return self._networks.actor(self.policy)

    def _actor_critic(self) -> ActorCritic:
        return self._networks.actor_critic(self.policy, self._update_bonus_critic())

    def _compute_advantages(self, ends: RolloutEnds) -> np.ndarray:
        buffer, network, dones = self.rollout_buffer, self._actor_critic(), self._last_episode_starts
        discounts = self.gamma * ~(episode_ends := buffer.episode_ends(dones))
        if ends.finals is not None:
            discounts[ends.time_limits] = self.gamma
        rewards = buffer.rewards.copy()
        ordinary = self._recent_rewards.without_outliers(rewards, discounts)
        if self.normalize_reward:
            self._update_units(ordinary, discounts)
            rewards, ordinary = (self.reward_moments.standardize(x, discounts, self.gamma) for x in (rewards, ordinary))
        buffer.rewards[:] = self.reward_coef * rewards
        if ends.finals is not None:
            buffer.rewards[ends.time_limits] += self.gamma * network.values(ends.finals)
        last_values, buffer.value_gae_lambda = network.values(ends.last), self.value_gae_lambda
        buffer.compute_returns_and_advantage(th.as_tensor(last_values[:, None], device=self.device), dones)
        # An outlier may sway the actor, but the critic would chase it.
        if self.normalize_reward and (excess := rewards - ordinary).any():
            gae_lambda = self.gae_lambda if self.value_gae_lambda is None else self.value_gae_lambda
            buffer.returns -= self.reward_coef * discounted_sum(excess, episode_ends, self.gamma * gae_lambda)
        # A callback may have taken the bonus away, or replaced it.
        if (reward := self.intrinsic_reward) is not None and reward.bonus is self.bonus and reward.recorder is not None:
            self._add_bonus_advantages(reward, network, ends, self.reward_coef * ordinary, discounts)
        return last_values

    def _update_units(self, rewards: np.ndarray, discounts: np.ndarray) -> None:
        """Take a rollout into the rewards' moments. The critic changes units with them, as in PopArt."""
        moments, deviation = self.reward_moments, standard_deviation(self.gamma)
        value_before, gain_before = moments.value, moments.gain(deviation)
        moments.update(rewards, 1 - discounts)
        gain = moments.gain(deviation) if gain_before else 0.0
        factor, shift = gain / (gain_before or 1), self.reward_coef * gain * (value_before - moments.value)
        if rescale(self.policy.value_net, factor, shift):
            self.rollout_buffer.values[:] = factor * self.rollout_buffer.values + shift

    def _add_bonus_advantages(
        self, reward: IntrinsicReward, network: ActorCritic, ends: RolloutEnds, task: np.ndarray, discounts: np.ndarray
    ) -> None:
        """Run GAE on the intrinsic rewards with their own critic and discount, and add it to the task's."""
        buffer, gamma = self.rollout_buffer, self.gamma if self.bonus_gamma is None else self.bonus_gamma
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)  # as SB3 is about to
        scores = reward.score_rollout()
        weighting = Weighting.of(self, self.bonus_coef, return_gamma=gamma if self.normalize_bonus else None)
        reward.update_scale(task, discounts, scores, weighting)
        rewards = reward.weigh(task, scores, weighting)

        values = self._over_rollout(network.bonus_values)
        next_values = np.vstack([values[1:], network.bonus_values(ends.last)])
        episode_ends = buffer.episode_ends(self._last_episode_starts) & self.episodic_bonus
        next_values[episode_ends] = 0
        if ends.finals is not None and self.episodic_bonus:
            next_values[ends.time_limits] = network.bonus_values(ends.finals)
        advantages, returns = buffer.estimate(rewards.bonus, values, next_values, episode_ends, gamma)
        if self.bonus_coef is None:
            advantages = reward.scale.weigh_advantages(buffer.advantages, advantages)

        reward.report(scores, Rewards(buffer.advantages.copy(), advantages, 1.0, rewards.coef), weighting)
        reward.log(self.logger)
        columns = {"rewards": rewards.bonus, "values": values, "returns": returns, "advantages": advantages}
        write_columns(buffer, slice(None), {f"bonus_{name}": column for name, column in columns.items()})
        buffer.advantages += advantages

    def _learning_rates(self) -> dict[str, float]:
        """Return the rates that apply now, without those that follow ``learning_rate``."""
        own = {name: getattr(self, name) for name in ("value_learning_rate", "bonus_value_learning_rate")}
        rates = {"learning_rate": self.lr_schedule} | {name: rate for name, rate in own.items() if rate is not None}
        progress = self._current_progress_remaining
        return {name: check_number(name, rate(progress) if callable(rate) else rate, 0) for name, rate in rates.items()}

    def train(self) -> None:
        """SB3's ``PPO.train``, with the bonus critic's loss added."""
        automatic = self.intrinsic_reward if self.bonus_coef is None else None
        weight = 0.0 if automatic is None else automatic.weight
        if automatic is not None:
            episodes = self.ep_info_buffer if automatic.scale.task.deviation else None
            if self._fallback.restores_best(self.policy, self.reward_moments, episodes or (), bonus_leads=weight > 1):
                return  # the rollout is another policy's
        critic, rates, progress = self._update_bonus_critic(), self._learning_rates(), self._current_progress_remaining
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        if critic is not None:
            policy_rate = self.policy.optimizer.param_groups[0]["lr"]
            update_learning_rate(critic.train().optimizer, rates.get("bonus_value_learning_rate", policy_rate))
        settings = PPOSettings(
            clip_range=FloatSchedule(self.clip_range)(progress),
            clip_range_vf=None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)(progress),
            # While the bonus leads, the policy must not settle so far that it cannot follow the task again.
            ent_coef=FloatSchedule(self.ent_coef)(progress) * (1 + weight),
            vf_coef=self.vf_coef,
            target_kl=self.target_kl,
            max_grad_norm=self.max_grad_norm,
            value_learning_rate=rates.get("value_learning_rate"),
        )
        units = ActionUnits.of(self.policy) if self.normalize_actions else None
        with nullcontext() if units is None else units.unit_policy():
            epochs = self._run_epochs(settings, units)
        if critic is not None:
            critic.eval()
        for name, value in (rates | summarize_epochs(epochs, settings) | self._fit_metrics()).items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _run_epochs(self, settings: PPOSettings, units: ActionUnits | None) -> list[list[PPOMetrics]]:
        network, buffer = self._actor_critic(), patches.with_dual_columns(self.rollout_buffer)
        epochs: list[list[PPOMetrics]] = []
        for epoch in range(self.n_epochs):
            self._n_updates += 1
            epochs.append([])
            for batch in minibatches(buffer, network, self.batch_size, self.normalize_advantage, units):
                epochs[-1].append(metrics := update_ppo(network, batch, settings))
                if metrics.is_past_target_kl:
                    if self.verbose >= 1:
                        print(f"Early stopping at step {epoch} due to reaching max kl: {approx_kl(metrics.ratios):.2f}")
                    return epochs
        return epochs

    def _fit_metrics(self) -> dict[str, float]:
        buffer = self.rollout_buffer
        metrics = {"explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel())}
        if buffer.bonus_values is not None and buffer.bonus_returns is not None:
            fit = explained_variance(buffer.bonus_values.ravel(), buffer.bonus_returns.ravel())
            metrics["bonus_explained_variance"] = fit
        if hasattr(self.policy, "log_std"):
            metrics["std"] = self.policy.log_std.exp().mean().item()
        return metrics

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fallback", "_recent_rewards"]

    def _plain_data(self) -> dict[str, Any]:
        is_kept = self._fallback.mean_return is not None
        return super()._plain_data() | ({"fallback_state": encoded(vars(self._fallback))} if is_kept else {})

    def _critic_for(self, weights: dict[str, Any]) -> BonusCritic | None:
        return self._update_bonus_critic(any(name.startswith("features_extractor.") for name in weights))

    def _take_format_1_critic(self, params: dict[str, Any]) -> dict[str, Any] | None:
        optimizer = None
        if any("network" in group for group in params.get("policy.optimizer", {}).get("param_groups", ())):
            numbers = {parameter: number for number, parameter in enumerate(self.policy.parameters())}
            indices = {name: [numbers[p] for p in own] for name, own in parameters_by_network(self.policy).items()}
            params["policy.optimizer"], optimizer = migrations.split_ppo_optimizer(params["policy.optimizer"], indices)
        return {"weights": params.pop("bonus_critic"), "optimizer": optimizer} if "bonus_critic" in params else None


@dataclass
class Fallback:
    """The best policy while the bonus leads. PPO has no replay, so it can find the goal, tire of it and forget the way.

    :param moments: those of the rewards, in whose units the policy's critic was
    """

    mean_return: float | None = None
    weights: dict[str, Any] = field(default_factory=dict)
    moments: dict[str, Any] = field(default_factory=dict)

    def restores_best(
        self, policy: nn.Module, moments: RewardMoments, episodes: Sequence[Mapping[str, Any]], bonus_leads: bool
    ) -> bool:
        """Keep the policy if it is the best so far. Once the task leads, put the best back, and tell if that was done.

        :param episodes: the latest ones, as SB3's monitor reports them
        """
        if len(episodes) < _EPISODES_TO_JUDGE or (not bonus_leads and self.mean_return is None):
            return False
        best, latest = self.mean_return, fmean(episode["r"] for episode in list(episodes)[-_EPISODES_TO_JUDGE:])
        is_worse = best is not None and latest < best
        if bonus_leads:
            if not is_worse:
                self.mean_return, self.weights, self.moments = latest, deepcopy(policy.state_dict()), asdict(moments)
            return False
        if is_worse:
            policy.load_state_dict(self.weights)
            vars(moments).update(self.moments)
        self.mean_return, self.weights, self.moments = None, {}, {}
        return is_worse
