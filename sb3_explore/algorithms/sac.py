"""SAC with a critic of its own for the bonus, which is scored when a batch is sampled."""

import math
from collections import defaultdict
from functools import partial
from itertools import repeat
from statistics import fmean
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.sac.policies import SACPolicy

from sb3_explore.algorithms.base import WithBonusCritic
from sb3_explore.algorithms.explorer import log_key
from sb3_explore.algorithms.off_policy import BonusOffPolicy, ScoredSample
from sb3_explore.algorithms.policies import BonusQCritic
from sb3_explore.algorithms.repeating import check_repeat
from sb3_explore.algorithms.sac_noise import CollectingNoise
from sb3_explore.algorithms.sac_update import (
    FlatCritics,
    FlatSACActor,
    SACBatch,
    SACNetworks,
    update_critics,
    update_sac,
)
from sb3_explore.attach.reward import BonusCoef
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import check_bool, check_integer
from sb3_explore.experience import patches
from sb3_explore.experience.sampler import cut_rows
from sb3_explore.networks.modules import copy_batch_norm_stats, own_random_stream, polyak_average


class BonusSAC(BonusOffPolicy, WithBonusCritic, SAC):
    """SAC whose actor maximises min Q + Q_bonus + α·entropy. Q_bonus learns from the bonus's scores as they are now.

    With no ``bonus_coef``, that policy is ``explorer``, and ``policy`` is an agent that learns from the task alone.
    Replay holds the task's reward alone. Every keyword of :class:`~stable_baselines3.SAC` works too.

    :param policy: a policy's class or name, such as ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment or its id, a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; if left out, two policies share the steps
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    :param policy_delay: the actor and α learn in one of so many gradient steps, as in TD3 and CrossQ
    :param noise_repeat: while collecting, keep each draw of the policy's noise for so many steps. ``"auto"`` does so
        under a rare reward, by how slowly the observations change. ``n_steps`` then counts draws.
    :param clipped_double_q: take the lower of the critics' values, as SAC does, and not their mean. ``"auto"`` does
        so once an episode has terminated.
    """

    policy: SACPolicy
    bonus_critic: BonusQCritic | None = None
    _has_terminated = False
    _longest_repeat = 4

    def __init__(
        self,
        policy: str | type[SACPolicy],
        env: GymEnv | str,
        *args: Any,
        bonus: BonusLike | None = None,
        bonus_coef: BonusCoef = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        normalize_reward: bool | None = None,
        policy_delay: int = 1,
        noise_repeat: int | str = 1,
        clipped_double_q: bool | str = True,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.policy_delay, self.noise_repeat, self.clipped_double_q = policy_delay, noise_repeat, clipped_double_q
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        self.policy_delay = check_integer("policy_delay", self.policy_delay)
        self.noise_repeat = check_repeat("noise_repeat", self.noise_repeat)
        if self.clipped_double_q != "auto":
            check_bool("clipped_double_q", self.clipped_double_q)
        super()._setup_model()
        self._networks = SACNetworks(), SACNetworks()
        #: How many gradient steps the agent has taken in this process, and the explorer.
        self._gradient_steps_taken = [0, 0]
        # Replay holds actions in [−1, 1], which SB3 would round to the whole numbers of an integer Box.
        self.replay_buffer.actions = self.replay_buffer.actions.astype(np.float32, copy=False)
        self._setup_bonus_critic()

    def _update_bonus_critic(self) -> BonusQCritic | None:
        if self.bonus is None:
            return None
        if self.bonus_critic is None:
            with own_random_stream(derive_seed(self.seed, stream=1)):
                self.bonus_critic = BonusQCritic(self.policy)
        return self.bonus_critic

    def _new_draws(self) -> CollectingNoise:
        return CollectingNoise(self.n_envs, spaces.flatdim(self.action_space))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_gradient_steps_taken"]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return actions in the task's units, and in [−1, 1] for replay."""
        space: Any = self.action_space
        is_warm_up = self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup)
        if is_warm_up:
            scaled = self._scaled(np.array([space.sample() for _ in range(n_envs)]))
        else:
            noise = None if self.use_sde else self._draws.draw(self._turns and self._turns.acting)
            scaled = self._by_player(partial(self._drawn_actions, noise))
        self._advance_draws(1 if is_warm_up or self.use_sde else self.noise_repeat)
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _drawn_actions(self, noise: np.ndarray | None, explores: bool) -> np.ndarray:
        policy = self._policy(explores)
        has_own_predict = not explores and getattr(self.predict, "__func__", None) is not SAC.predict
        if has_own_predict or (actor := self._networks[explores].acting(policy)) is None:
            with patches.drawing_with(getattr(policy.actor, "action_dist", None), noise):
                return self._scaled(self._owner(explores).predict(self._last_obs)[0])
        return actor.predict(self._last_obs, noise)[0].reshape(-1, *self.action_space.shape or ())

    def _scaled(self, actions: np.ndarray) -> np.ndarray:
        space: Any = self.action_space
        # SB3 divides by the width, which is zero for a joint that is locked.
        return 2 * ((actions - space.low) / np.where(space.high > space.low, space.high - space.low, 1)) - 1

    def _make_explorer(self) -> SACPolicy:
        """The explorer has an entropy coefficient of its own."""
        explorer = super()._make_explorer()
        explorer.ent_coef_optimizer = None
        if self.ent_coef_optimizer is not None and self.log_ent_coef is not None:
            explorer.log_ent_coef = self.log_ent_coef.detach().clone().requires_grad_()
            explorer.ent_coef_optimizer = th.optim.Adam([explorer.log_ent_coef], self.lr_schedule(1))
        return explorer

    def _cut_batches(self, explores: bool, sample: ScoredSample, count: int) -> list[SACBatch]:
        rows, rewards, size_of_sum, error_limits = sample
        columns = rows.observations, rows.actions, rows.next_observations, rows.discounts, rewards.task
        optional = rewards.bonus if rewards.weight else None, error_limits
        cut = [repeat(None) if column is None else cut_rows(column, count) for column in (*columns, *optional)]
        self._has_terminated = self._has_terminated or not rows.discounts.all()
        is_clipped = self._has_terminated if self.clipped_double_q == "auto" else self.clipped_double_q
        return list(map(SACBatch, *cut, *map(repeat, (rewards.weight, size_of_sum, is_clipped))))

    def _ent_coef(self, explores: bool) -> float:
        owner = self._owner(explores)
        return self.ent_coef_tensor.item() if owner.ent_coef_optimizer is None else math.exp(owner.log_ent_coef.item())

    def _step_ent_coef(self, explores: bool, entropy: float) -> dict[str, float]:
        if (owner := self._owner(explores)).ent_coef_optimizer is None:
            return {"ent_coef": self._ent_coef(explores)}
        surplus = entropy - float(self.target_entropy)
        return self._networks[explores].temperature.step(owner.log_ent_coef, owner.ent_coef_optimizer, surplus)

    def _train_player(self, explores: bool, gradient_steps: int, batch_size: int) -> None:
        """SB3's ``SAC.train``, with the bonus critic beside the task's for the policy that follows the bonus."""
        self._sync_reward()
        owner, bonus = self._owner(explores), self._update_bonus_critic() if explores or self._turns is None else None
        optimizers = [part.optimizer for part in (owner.actor, owner.critic, bonus) if part is not None]
        self._update_learning_rate([*optimizers, *filter(None, [owner.ent_coef_optimizer])])
        actor, critics, targets = self._networks[explores].training(owner, bonus)
        if type(actor) is not FlatSACActor or type(critics) is not FlatCritics:
            self._policy(explores).set_training_mode(True)
        seen = defaultdict(list)
        for step in range(gradient_steps):
            batch = self._next_batch(explores, batch_size, gradient_steps - step, gradient_steps)
            if self.use_sde:
                owner.actor.reset_noise()
            if self._gradient_steps_taken[explores] % self.policy_delay == 0:
                metrics = update_sac(actor, critics, targets, partial(self._step_ent_coef, explores), batch)
            else:
                inputs = critics.encode(batch.observations)
                metrics = update_critics(actor, critics, targets, self._ent_coef(explores), batch, inputs)
            for name, value in metrics.items():
                seen[name].append(value)
            self._gradient_steps_taken[explores] += 1
            self._n_updates += 1
            if step % self.target_update_interval == 0:
                polyak_average(targets.weights, critics.weights, self.tau)
                if self.batch_norm_stats:
                    copy_batch_norm_stats(owner.critic, owner.critic_target)
        for name, values in seen.items():
            self._logger.record(log_key(name, explores), fmean(values))
