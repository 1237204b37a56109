"""PPO with a second critic for the bonus."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate

from sb3_explore.algorithms.base import WithBonusCritic
from sb3_explore.algorithms.explorer import log_key
from sb3_explore.algorithms.imitation import (
    BetterEpisodes,
    Episode,
    as_agents_rows,
    imitate,
    imitation_weights,
    teaches_nothing,
)
from sb3_explore.algorithms.on_policy import BonusOnPolicy, RolloutEnds
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.ppo_networks import ActorCritic, PPOActor, PPONetworks, parameters_by_network
from sb3_explore.algorithms.ppo_update import (
    ActionUnits,
    Minibatch,
    PPOMetrics,
    PPOSettings,
    Rows,
    approx_kl,
    minibatches,
    rows_by_env,
    shuffled_rows,
    shuffled_sequences,
    summarize_epochs,
    update_ppo,
)
from sb3_explore.algorithms.recurrent import CnnGruPolicy, MlpGruPolicy, MultiInputGruPolicy
from sb3_explore.attach.reward import BonusCoef, IntrinsicReward, Rewards, Weighting
from sb3_explore.attach.scale import EXPLORER_WEIGHT, RecentRewards, standard_deviation
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core import migrations
from sb3_explore.core.bonus import derive_seed
from sb3_explore.core.transitions import join, take
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number
from sb3_explore.experience import patches
from sb3_explore.experience.columns import write_columns
from sb3_explore.features.spaces import batches_at_once
from sb3_explore.formulas.returns import discounted_sum
from sb3_explore.networks.modules import own_random_stream, rescale

_ROWS_FOR_AN_UPDATE = 512


class DualCriticPPO(BonusOnPolicy, WithBonusCritic, PPO):
    """PPO on the summed advantage of the task and of the bonus, each from its own critic.

    With no ``bonus_coef``, that policy is ``explorer``, and ``policy`` is an agent that learns from the task alone.

    Every keyword of :class:`~stable_baselines3.PPO` works too. ``max_grad_norm`` clips each network on its own, so
    that a critic's large gradient cannot starve the actor. ``"MlpGruPolicy"``, ``"CnnGruPolicy"`` and
    ``"MultiInputGruPolicy"`` have a memory. ``ent_coef`` may be a schedule. If the task has ``action_masks()``,
    it acts and learns as MaskablePPO does.

    :param policy: a policy's class or name, such as ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment or its id, a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; if left out, two policies share the steps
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
    :param bptt_steps: for a GRU policy, the length of the sequences that gradients go back through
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
        bptt_steps: int = 1,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.bonus_gamma, self.episodic_bonus, self.value_gae_lambda = bonus_gamma, episodic_bonus, value_gae_lambda
        self.value_learning_rate, self.bonus_value_learning_rate = value_learning_rate, bonus_value_learning_rate
        self.normalize_bonus, self.bptt_steps = normalize_bonus, bptt_steps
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
        self.bptt_steps = check_integer("bptt_steps", self.bptt_steps)
        if self.bptt_steps > 1 and not issubclass(self.policy_class, MlpGruPolicy):
            raise UsageError(
                f"bptt_steps needs a policy with a memory, such as MlpGruPolicy, not {self.policy_class.__name__}."
            )
        super()._setup_model()
        self._networks, self._recent_rewards = (PPONetworks(), PPONetworks()), RecentRewards()
        self._forget_steps()
        migrations.drop_fallback(vars(self))
        self._learning_rates()
        self._setup_bonus_critic()

    def _setup_networks(self) -> None:
        super()._setup_networks()
        if self.normalize_actions and (units := ActionUnits.of(self.policy)) is not None:
            units.stretch_policy()

    def _forget_steps(self) -> None:
        #: The steps of the agent, and of the explorer, that are still too few for an update.
        self._waiting: tuple[list[Rows], list[Rows]] = [], []
        self._better_episodes = BetterEpisodes()

    def _start_episodes(self, was_reset: bool) -> None:
        was_masked = self._is_masked
        super()._start_episodes(was_reset)
        if self._is_masked != was_masked:  # steps with masks and without cannot share a batch
            self._forget_steps()
        if was_reset or not self.rollout_buffer.full:  # the steps of a rollout that was stopped are lost
            self._better_episodes.running.clear()

    def _update_bonus_critic(self, has_own_extractor: bool = False) -> BonusCritic | None:
        if self.bonus is None:
            return None
        if self.bonus_critic is None or has_own_extractor:
            with own_random_stream(derive_seed(self.seed, stream=1)):
                self.bonus_critic = BonusCritic(self.policy, has_own_extractor)
        # The user may have assigned another.
        vars(self.bonus_critic)["policy"] = self.policy if self._turns is None else self.explorer
        return self.bonus_critic

    def _player(self, explores: bool) -> tuple[ActorCriticPolicy, BonusCritic | None]:
        """Return the explorer's policy or the agent's, and the bonus critic if that policy follows the bonus."""
        follows_bonus = explores or self._turns is None
        return self._policy(explores), self._update_bonus_critic() if follows_bonus else None

    def _actor(self, explores: bool) -> PPOActor:
        return self._networks[explores].actor(self._policy(explores))

    def _actor_critic(self, explores: bool) -> ActorCritic:
        return self._networks[explores].actor_critic(*self._player(explores))

    def _compute_advantages(self, ends: RolloutEnds) -> np.ndarray:
        buffer, dones = self.rollout_buffer, self._last_episode_starts
        discounts = self.gamma * ~(episode_ends := buffer.episode_ends(dones))
        if ends.finals is not None:
            discounts[ends.time_limits] = self.gamma
        rewards = buffer.rewards.copy()
        ordinary = self._recent_rewards.without_outliers(rewards, discounts)
        if self._turns is not None:
            write_columns(buffer, slice(None), {"task_rewards": ordinary, "discounts": discounts})
        if self.normalize_reward:
            self._update_units(ordinary, discounts)
        rewards, ordinary = self._standardized(rewards, discounts), self._standardized(ordinary, discounts)
        buffer.rewards[:] = self.reward_coef * rewards
        if ends.finals is not None:
            buffer.rewards[ends.time_limits] += self.gamma * self._values(ends.finals, self._acting(ends.time_limits))
        last_values, buffer.value_gae_lambda = self._values(ends.last, self._acting(-1)), self.value_gae_lambda
        buffer.compute_returns_and_advantage(th.as_tensor(last_values[:, None], device=self.device), dones)
        # An outlier may sway the actor, but the critic would chase it.
        if self.normalize_reward and (excess := rewards - ordinary).any():
            gae_lambda = self.gae_lambda if self.value_gae_lambda is None else self.value_gae_lambda
            buffer.returns -= self.reward_coef * discounted_sum(excess, episode_ends, self.gamma * gae_lambda)
        # A callback may have taken the bonus away, or replaced it.
        if (reward := self.intrinsic_reward) is not None and reward.bonus is self.bonus and reward.recorder is not None:
            self._add_bonus_advantages(reward, ends, self.reward_coef * ordinary, discounts)
        return last_values

    def _standardized(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        return self.reward_moments.standardize(rewards, discounts, self.gamma) if self.normalize_reward else rewards

    def _update_units(self, rewards: np.ndarray, discounts: np.ndarray) -> None:
        """Take a rollout into the rewards' moments. The critic changes units with them, as in PopArt."""
        moments, deviation = self.reward_moments, standard_deviation(self.gamma)
        value_before, gain_before = moments.value, moments.gain(deviation)
        moments.update(rewards, 1 - discounts)
        gain = moments.gain(deviation) if gain_before else 0.0
        factor, shift = gain / (gain_before or 1), self.reward_coef * gain * (value_before - moments.value)
        if self.explorer is not None:
            rescale(self.explorer.value_net, factor, shift)
        if rescale(self.policy.value_net, factor, shift):
            waiting = (rows[name] for own in self._waiting for rows in own for name in ("values", "returns"))
            for values in self.rollout_buffer.values, *waiting:
                values[:] = factor * values + shift

    def _add_bonus_advantages(
        self, reward: IntrinsicReward, ends: RolloutEnds, task: np.ndarray, discounts: np.ndarray
    ) -> None:
        """Run GAE on the intrinsic rewards with their own critic and discount, and add it to the task's."""
        buffer, gamma = self.rollout_buffer, self.gamma if self.bonus_gamma is None else self.bonus_gamma
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)  # as SB3 is about to
        scores = reward.score_rollout()
        weighting = Weighting.of(
            self, self.bonus_coef, is_for_explorer=True, return_gamma=gamma if self.normalize_bonus else None
        )
        reward.update_scale(task, discounts, scores, weighting)
        rewards = reward.weigh(task, scores, weighting)

        network, follows = self._actor_critic(self._turns is not None), self._acting(...) | (self._turns is None)
        values = self._over_rollout(network.bonus_values)
        next_values = np.vstack([values[1:], network.bonus_values(ends.last)])
        episode_ends = buffer.episode_ends(self._last_episode_starts) & self.episodic_bonus
        next_values[episode_ends] = 0
        if ends.finals is not None and self.episodic_bonus:
            next_values[ends.time_limits] = network.bonus_values(ends.finals)
        episode_ends[:-1] |= ~follows[1:]  # what the agent does next is no credit to the explorer
        advantages, returns = buffer.estimate(rewards.bonus, values, next_values, episode_ends, gamma)
        advantages *= follows
        if self.bonus_coef is None and follows.any():
            advantages[follows] = reward.scale.weigh_advantages(buffer.advantages[follows], advantages[follows])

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
        """SB3's ``PPO.train``, with the bonus critic's loss added. Of two policies, each learns from its own steps."""
        buffer = patches.with_dual_columns(self.rollout_buffer)
        if self._turns is None or buffer.exploring is None:
            size = self.batch_size * batches_at_once(buffer.observation_space, self.batch_size)
            only_explores = self.bonus is not None and self.bonus_coef is None
            entropy_factor = 1 + EXPLORER_WEIGHT if only_explores else 1
            if self.bptt_steps == 1:
                epoch_rows = partial(shuffled_rows, buffer, size)
            else:
                epoch_rows = partial(shuffled_sequences, rows_by_env(buffer), self.bptt_steps, size)
            self._train_player(False, epoch_rows, self.batch_size, entropy_factor)
            self._waiting = [], []
        else:
            self._train_both(rows_by_env(buffer), buffer.exploring)
        for name, value in self._fit_metrics().items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _train_both(self, rollout: Rows, exploring: np.ndarray) -> None:
        self._better_episodes.add_rollout(rollout, self.n_envs, self._ended_turns, self.turns.latest)
        self._ended_turns = []
        for explores, waiting in zip((False, True), self._waiting, strict=True):
            if len(own := np.flatnonzero(explores == exploring.T)):
                waiting.append(take(rollout, own))
            # An update on a few steps would be mostly noise. They keep, since their policy stands still meanwhile.
            if sum(len(part["actions"]) for part in waiting) >= min(exploring.size / 2, _ROWS_FOR_AN_UPDATE):
                self._train_on(explores, join(waiting) if len(waiting) > 1 else waiting[0])
                waiting.clear()

    def _train_on(self, explores: bool, rows: Rows) -> None:
        """Update one of two policies. The agent then imitates, and does only that if its own steps teach nothing."""
        count, only_imitates = len(rows["actions"]), not explores and teaches_nothing(rows, self.turns.latest)
        size = math.ceil(count / max(round(count / self.batch_size), 1))  # so that no minibatch is a few rows
        episodes = [] if explores else self._better_episodes.use(self.turns, only_fresh=not only_imitates)
        # A policy must not settle while it follows the bonus, or is still being shown better ways.
        entropy_factor = 1 + EXPLORER_WEIGHT if explores or episodes else 1
        if only_imitates:
            rows["advantages"][:] = entropy_factor = 0
        at_once = size * batches_at_once(self.observation_space, size)
        self._train_player(explores, partial(shuffled_sequences, rows, self.bptt_steps, at_once), size, entropy_factor)
        if not explores:
            self._imitate(episodes)

    def _imitate(self, episodes: list[Episode]) -> None:
        self.logger.record("train/imitated_episodes", len(episodes))
        if not episodes:
            return
        rows, network = as_agents_rows(episodes, self._actor(False)), self._actor_critic(False)
        rewards = self.reward_coef * self._standardized(rows["task_rewards"], rows["discounts"])
        values = self._in_parts(network.values, len(rewards), rows["inputs"])
        if (weights := imitation_weights(rewards, rows["discounts"], rows["ends"], values, self.gamma)).any():
            with self._in_action_units(self.policy) as units:
                imitate(network, rows, weights, self.max_grad_norm, units)

    @contextmanager
    def _in_action_units(self, policy: ActorCriticPolicy) -> Iterator[ActionUnits | None]:
        units = ActionUnits.of(policy) if self.normalize_actions else None
        with nullcontext() if units is None else units.unit_policy():
            yield units

    def _train_player(
        self, explores: bool, epoch_rows: Callable[[], Iterable[Rows]], batch_size: int, entropy_factor: float
    ) -> None:
        """:param epoch_rows: gives the rows of one epoch, shuffled anew"""
        (policy, critic), rates = self._player(explores), self._learning_rates()
        progress = self._current_progress_remaining
        policy.set_training_mode(True)
        self._update_learning_rate(policy.optimizer)
        if critic is not None:
            policy_rate = policy.optimizer.param_groups[0]["lr"]
            update_learning_rate(critic.train().optimizer, rates.get("bonus_value_learning_rate", policy_rate))
        for name, rate in rates.items():
            self.logger.record(f"train/{name}", rate)
        settings = PPOSettings(
            clip_range=FloatSchedule(self.clip_range)(progress),
            clip_range_vf=None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)(progress),
            ent_coef=FloatSchedule(self.ent_coef)(progress) * entropy_factor,
            vf_coef=self.vf_coef,
            target_kl=self.target_kl,
            max_grad_norm=self.max_grad_norm,
            value_learning_rate=rates.get("value_learning_rate"),
        )
        with self._in_action_units(policy) as units:
            network = self._actor_critic(explores)

            def epoch() -> Iterator[Minibatch]:
                for rows in epoch_rows():
                    yield from minibatches(rows, network, batch_size, self.normalize_advantage, units)

            epochs = self._run_epochs(network, epoch, settings)
        if critic is not None:
            critic.eval()
        for name, value in summarize_epochs(epochs, settings).items():
            self.logger.record(log_key(name, explores), value)

    def _run_epochs(
        self, network: ActorCritic, epoch: Callable[[], Iterator[Minibatch]], settings: PPOSettings
    ) -> list[list[PPOMetrics]]:
        epochs: list[list[PPOMetrics]] = []
        for index in range(self.n_epochs):
            self._n_updates += 1
            epochs.append([])
            for batch in epoch():
                epochs[-1].append(metrics := update_ppo(network, batch, settings))
                if metrics.is_past_target_kl:
                    if self.verbose >= 1:
                        print(f"Early stopping at step {index} due to reaching max kl: {approx_kl(metrics.ratios):.2f}")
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
        return [*super()._excluded_save_params(), "_recent_rewards", "_waiting", "_better_episodes"]

    def _critic_for(self, weights: dict[str, Any]) -> BonusCritic | None:
        return self._update_bonus_critic(any(name.startswith("features_extractor.") for name in weights))

    def _take_format_1_critic(self, params: dict[str, Any]) -> dict[str, Any] | None:
        optimizer = None
        if any("network" in group for group in params.get("policy.optimizer", {}).get("param_groups", ())):
            numbers = {parameter: number for number, parameter in enumerate(self.policy.parameters())}
            indices = {name: [numbers[p] for p in own] for name, own in parameters_by_network(self.policy).items()}
            params["policy.optimizer"], optimizer = migrations.split_ppo_optimizer(params["policy.optimizer"], indices)
        return {"weights": params.pop("bonus_critic"), "optimizer": optimizer} if "bonus_critic" in params else None
