"""PPO with a second critic for the bonus."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.algorithms.actor_critic import (
    ActorCritic,
    FlatActorCritic,
    actor_critic_backends,
    parameters_by_network,
)
from sb3_explore.algorithms.base import does_nothing
from sb3_explore.algorithms.bonus_critic import WithBonusCritic, decoded, encoded
from sb3_explore.algorithms.buffers import BonusColumns, with_bonus_columns
from sb3_explore.algorithms.fallback import Fallback
from sb3_explore.algorithms.policies import BonusCritic
from sb3_explore.algorithms.ppo_update import run_epochs
from sb3_explore.algorithms.recurrent import CnnGruPolicy, MlpGruPolicy, MultiInputGruPolicy, with_states
from sb3_explore.attach.reward import BonusCoef, IntrinsicReward, Progress
from sb3_explore.attach.standardizing import standard_deviation
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core import Observations, migrations
from sb3_explore.core.bonus import derive_seed
from sb3_explore.core.transitions import as_row, join, take
from sb3_explore.errors import check_bool, check_number, require_finite_rewards
from sb3_explore.features.spaces import rows_at_once
from sb3_explore.networks import choose_network
from sb3_explore.networks.modules import own_random_stream, rescale

#: The final observation, with any states, at each time limit of a rollout, by step and environment.
_Finals: TypeAlias = dict[tuple[int, int], Observations]


class DualCriticPPO(WithBonusCritic, PPO):
    """PPO on the summed advantage of the task and of the bonus, each from its own critic.

    Every keyword of :class:`~stable_baselines3.PPO` works too. ``max_grad_norm`` clips each network on its own, so
    that a critic's large gradient cannot starve the actor. ``"MlpGruPolicy"``, ``"CnnGruPolicy"`` and
    ``"MultiInputGruPolicy"`` have a memory. ``ent_coef`` may be a schedule.

    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    :param bonus_gamma: the bonus's discount; ``gamma`` if left out
    :param episodic_bonus: whether the bonus's return stops at an episode's end
    :param normalize_bonus: divide scores by the deviation of their return, as RND does; for a given ``bonus_coef``
    :param value_gae_lambda: the λ of both critics' targets; ``gae_lambda``, that of the advantages, if left out
    :param value_learning_rate: the task critic's; ``learning_rate`` if left out
    :param bonus_value_learning_rate: the bonus critic's; ``learning_rate`` if left out
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases | {
        policy.__name__: policy for policy in (MlpGruPolicy, CnnGruPolicy, MultiInputGruPolicy)
    }
    rollout_buffer: BonusColumns
    #: A GRU policy's memory of what came before ``_last_obs``.
    _last_states: np.ndarray | None = None
    _last_obs: Any
    _last_episode_starts: np.ndarray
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
        value_gae_lambda: float | None = None,
        value_learning_rate: float | Schedule | None = None,
        bonus_value_learning_rate: float | Schedule | None = None,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.bonus_gamma, self.episodic_bonus, self.value_gae_lambda = bonus_gamma, episodic_bonus, value_gae_lambda
        self.value_learning_rate, self.bonus_value_learning_rate = value_learning_rate, bonus_value_learning_rate
        self.normalize_bonus = normalize_bonus
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_bool("episodic_bonus", self.episodic_bonus)
        check_bool("normalize_bonus", self.normalize_bonus)
        if not callable(self.ent_coef):
            check_number("ent_coef", self.ent_coef)
        for name in ("bonus_gamma", "value_gae_lambda"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0, 1)
        self._setup_bonus()
        super()._setup_model()
        self._backends = actor_critic_backends()
        self._fallback = Fallback(**decoded(vars(self).pop("fallback_state", None)) or {})
        self._learning_rates()
        self._setup_bonus_critic()

    def _update_bonus_critic(self, has_own_extractor: bool = False) -> BonusCritic | None:
        if self.bonus is None:
            return None
        if self.bonus_critic is None or has_own_extractor:
            with own_random_stream(derive_seed(self.seed, stream=1)):
                self.bonus_critic = BonusCritic(self.policy, has_own_extractor)
        vars(self.bonus_critic)["policy"] = self.policy  # the user may have assigned another
        return self.bonus_critic

    def _choose_back_ends(self) -> None:
        self._network()

    def _network(self, to_train: bool = True) -> ActorCritic:
        critic = self._update_bonus_critic()
        return choose_network(
            self._backends, self.policy, self.policy.optimizer, critic, critic and critic.optimizer, to_train=to_train
        )

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """SB3's loop, with each step recorded for the bonus. Callbacks read these local names, so they are SB3's."""
        buffer = self._with_bonus_columns(rollout_buffer)
        self.policy.set_training_mode(False)
        buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        reward, network, has_callback = self._recording_reward(), self._network(), not does_nothing(callback)
        if reward is not None:
            reward.follow_rollout(buffer)
        has_stock_add = buffer.has_stock_add
        # Where no one can look at each step's value and log-probability, they wait for one pass over the rollout.
        can_wait = isinstance(network, FlatActorCritic) and has_stock_add and not self._is_watched
        is_box = isinstance(self.action_space, spaces.Box)
        task_rewards = np.zeros_like(buffer.rewards)
        finals: _Finals = {}
        self._start_states(buffer)
        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            inputs = with_states(self._last_obs, self._last_states)
            if can_wait:
                actions = network.sample(inputs)  # type: ignore[union-attr]
            else:
                obs_tensor, actions, values, log_probs = network.act(inputs)
            next_states = network.next_states
            clipped_actions = self._within_bounds(actions) if is_box else actions
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            goes_on = True
            if has_callback:
                callback.update_locals(locals())
                goes_on = callback.on_step()
                network = self._network(to_train=False) if self._is_watched else network
            if reward is not None:
                reward.record(clipped_actions, new_obs, rewards, dones, infos)
            if not goes_on:
                self._update_bonus(at_once=True)
                return False
            self._update_info_buffer(infos, dones)
            task_rewards[n_steps] = rewards
            stored = rewards if self.reward_coef == 1 else self.reward_coef * rewards
            if True in dones.tolist():
                stored = stored + self._bootstrap(network, n_steps, dones, infos, next_states, finals)
            if has_stock_add:
                if not can_wait:
                    buffer.values[n_steps], buffer.log_probs[n_steps] = (
                        values.numpy(force=True).T,
                        log_probs.numpy(force=True),
                    )
                buffer.store(self._last_obs, actions, stored, self._last_episode_starts)
            else:
                buffer.add(self._last_obs, actions, stored, self._last_episode_starts, values, log_probs)
            self._last_obs, self._last_episode_starts = new_obs, dones
            if buffer.states is not None:
                buffer.states[n_steps], self._last_states = self._last_states, next_states * ~dones[:, None]

        require_finite_rewards(float(task_rewards.sum(dtype=np.float64)))
        if isinstance(network, FlatActorCritic) and has_stock_add:
            self._evaluate_rollout(network, has_estimates=not can_wait)
        if self.normalize_reward:
            task_rewards = self._standardize_rollout(network, task_rewards, finals)
        values = th.as_tensor(network.values(with_states(new_obs, self._last_states))[:, None], device=self.device)
        self._compute_advantages(network, reward, task_rewards, finals, values)
        callback.update_locals(locals())
        callback.on_rollout_end()
        self._update_bonus(at_once=True)
        return True

    def _with_bonus_columns(self, buffer: RolloutBuffer) -> BonusColumns:
        if not isinstance(buffer, BonusColumns):
            buffer.__class__ = with_bonus_columns(type(buffer))
        assert isinstance(buffer, BonusColumns)
        buffer.value_gae_lambda = self.value_gae_lambda
        self.rollout_buffer = buffer
        return buffer

    def _start_states(self, buffer: BonusColumns) -> None:
        """Go on from the last rollout's memory, wherever its episodes go on."""
        if not isinstance(self.policy, MlpGruPolicy):
            buffer.states = self._last_states = None
            return
        shape = self.n_envs, self.policy.gru_hidden_size
        if self._last_states is None or self._last_states.shape != shape:
            self._last_states = np.zeros(shape, np.float32)
        self._last_states = self._last_states * ~self._last_episode_starts[:, None]
        buffer.states = np.zeros((buffer.buffer_size, *shape), np.float32)

    def _within_bounds(self, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        space: Any = self.action_space
        return np.minimum(np.maximum(actions, space.low[None]), space.high[None])

    def _bootstrap(
        self,
        network: ActorCritic,
        step: int,
        dones: np.ndarray,
        infos: Any,
        states: np.ndarray | None,
        finals: _Finals,
    ) -> np.ndarray:
        """Return γ·V(final observation) where a time limit has ended the episode, and note it in ``finals``."""
        bootstrap = np.zeros(len(dones), np.float32)
        for env in dones.nonzero()[0].tolist():
            if infos[env].get("TimeLimit.truncated", False) and infos[env].get("terminal_observation") is not None:
                final = as_row(infos[env]["terminal_observation"])
                finals[step, env] = with_states(final, None if states is None else states[[env]])
                if not self.normalize_reward:  # whose units are known only at the end of the rollout
                    bootstrap[env] = self.gamma * network.values(finals[step, env]).item()
        return bootstrap

    def _over_rollout(self, function: Callable[..., np.ndarray], *columns: Any) -> np.ndarray:
        """Apply ``function`` to the policy's inputs and these of the buffer's arrays. Return [steps, environments]."""
        buffer, size = self.rollout_buffer, rows_at_once(self.observation_space)
        rows = buffer.in_order((with_states(buffer.observations, buffer.states), *columns))
        parts = [function(*take(rows, slice(start, start + size))) for start in range(0, buffer.rewards.size, size)]
        return np.concatenate(parts).reshape(*buffer.rewards.shape, *parts[0].shape[1:])

    def _evaluate_rollout(self, network: FlatActorCritic, has_estimates: bool) -> None:
        """Fill in the values and log-probabilities, in one pass over the rollout.

        :param has_estimates: each step has its own already. They stay if a callback has changed the policy since.
            Otherwise the pass replaces them, so that it rounds alike and a callback does not change the run.
        """
        buffer = self.rollout_buffer
        values, log_probs = self._over_rollout(network.estimates, buffer.actions).transpose(2, 0, 1)
        for stored, fresh in (buffer.values, values), (buffer.log_probs, log_probs):
            if not has_estimates or np.abs(stored - fresh).max() <= 1e-5 * (1 + np.abs(fresh).max()):
                stored[:] = fresh

    def _standardize_rollout(self, network: ActorCritic, task_rewards: np.ndarray, finals: _Finals) -> np.ndarray:
        """Put standardised rewards in the buffer, and return them. The critic changes units with them, as in PopArt."""
        buffer, moments, deviation = self.rollout_buffer, self.reward_moments, standard_deviation(self.gamma)
        value_before, gain_before = moments.value, moments.gain(deviation)
        at_time_limits = tuple(zip(*finals, strict=True))
        discounts = self.gamma * ~buffer.episode_ends(self._last_episode_starts)
        if finals:
            discounts[at_time_limits] = self.gamma
        rewards = moments.standardize(task_rewards, discounts, self.gamma)
        buffer.rewards[:] = self.reward_coef * rewards
        gain = moments.gain(deviation)
        factor, shift = (
            (gain / gain_before, self.reward_coef * gain * (value_before - moments.value))
            if gain_before
            else (0.0, 0.0)
        )
        if rescale(self.policy.value_net, factor, shift):
            buffer.values[:] = factor * buffer.values + shift
        if finals:
            buffer.rewards[at_time_limits] += self.gamma * network.values(join(list(finals.values())))
        return rewards

    def _compute_advantages(
        self,
        network: ActorCritic,
        reward: IntrinsicReward | None,
        task_rewards: np.ndarray,
        finals: _Finals,
        last_values: th.Tensor,
    ) -> None:
        buffer, dones = self.rollout_buffer, self._last_episode_starts
        buffer.compute_returns_and_advantage(last_values, dones)
        # A callback may have taken the bonus away, or replaced it.
        if reward is None or reward.bonus is not self.bonus or self.bonus_critic is None:
            return
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)  # as SB3 is about to
        gamma = self.gamma if self.bonus_gamma is None else self.bonus_gamma
        reward.return_gamma = gamma if self.normalize_bonus else None
        reward.compute_rollout(task_rewards, Progress.of(self))
        values = self._over_rollout(network.bonus_values)
        next_values = np.vstack([values[1:], network.bonus_values(with_states(self._last_obs, self._last_states))])
        ends = buffer.episode_ends(dones) & self.episodic_bonus
        next_values[ends] = 0
        if finals and self.episodic_bonus:
            next_values[tuple(zip(*finals, strict=True))] = network.bonus_values(join(list(finals.values())))
        advantages = buffer.compute_bonus_returns(reward.unweighted, values, next_values, ends, gamma)
        buffer.add_bonus_advantages(reward.weigh_advantages(buffer.advantages, advantages))
        reward.log(self.logger)

    def _learning_rates(self) -> dict[str, float]:
        """Return the rates that apply now, without those that follow ``learning_rate``."""
        own = {name: getattr(self, name) for name in ("value_learning_rate", "bonus_value_learning_rate")}
        rates = {"learning_rate": self.lr_schedule} | {name: rate for name, rate in own.items() if rate is not None}
        progress = self._current_progress_remaining
        return {name: check_number(name, rate(progress) if callable(rate) else rate, 0) for name, rate in rates.items()}

    def _falls_back(self, reward: IntrinsicReward) -> bool:
        episodes = self.ep_info_buffer if reward.scale.task.deviation else None
        return self._fallback.follow(self.policy, self.reward_moments, episodes or (), bonus_leads=reward.weight > 1)

    def train(self) -> None:
        """SB3's ``PPO.train``, with the bonus critic's loss added."""
        reward = self.intrinsic_reward if self.bonus_coef is None else None
        if reward is not None and self._falls_back(reward):
            return  # the rollout is another policy's
        network, critic, rates = self._network(), self._update_bonus_critic(), self._learning_rates()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        if critic is not None:
            policy_rate = self.policy.optimizer.param_groups[0]["lr"]
            update_learning_rate(critic.train().optimizer, rates.get("bonus_value_learning_rate", policy_rate))
        buffer = self._with_bonus_columns(self.rollout_buffer)
        observations = None  # held only if needed, since the buffer is about to make a reordered copy
        if self._standardizers:
            observations = buffer.observations if buffer.generator_ready else buffer.in_order(buffer.observations)
        # While the bonus leads, the policy must not settle so far that it cannot follow the task again.
        ent_coef = FloatSchedule(self.ent_coef)(self._current_progress_remaining) * (
            1 if reward is None else 1 + reward.weight
        )
        metrics = run_epochs(self, network, buffer, ent_coef, rates.get("value_learning_rate"))
        if critic is not None:
            critic.eval()
        if self._standardizers:
            self._follow_observations(observations)
        for name, value in (rates | metrics).items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_fallback"]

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
