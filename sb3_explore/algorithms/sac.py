"""SAC with a critic of its own for the bonus, which is scored when a batch is sampled."""

from itertools import repeat
from statistics import fmean
from typing import Any

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.sac.policies import SACPolicy

from sb3_explore.algorithms.base import WithBonusCritic
from sb3_explore.algorithms.off_policy import BonusOffPolicy, ScoredSample
from sb3_explore.algorithms.policies import BonusQCritic
from sb3_explore.algorithms.sac_update import FlatCritics, FlatSACActor, SACBatch, SACNetworks, update_sac
from sb3_explore.attach.reward import BonusCoef
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core.bonus import derive_seed
from sb3_explore.experience.sampler import cut_rows
from sb3_explore.networks.modules import own_random_stream, polyak_average


class BonusSAC(BonusOffPolicy, WithBonusCritic, SAC):
    """SAC whose actor maximises min Q + Q_bonus + α·entropy. Q_bonus learns from the bonus's scores as they are now.

    Replay holds the task's reward alone. Every keyword of :class:`~stable_baselines3.SAC` works too.

    :param policy: a policy's class or name, such as ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment or its id, a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    """

    policy: SACPolicy
    bonus_critic: BonusQCritic | None = None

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
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._networks = SACNetworks()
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

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return actions in the task's units, and in [−1, 1] for replay."""
        space: Any = self.action_space
        is_warm_up = self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup)
        has_own_predict = getattr(self.predict, "__func__", None) is not SAC.predict
        if not (is_warm_up or has_own_predict) and (actor := self._networks.acting(self.policy)) is not None:
            scaled = actor.predict(self._last_obs)[0].reshape(n_envs, *space.shape)
        else:
            observations: Any = self._last_obs
            actions = np.array([space.sample() for _ in range(n_envs)]) if is_warm_up else self.predict(observations)[0]
            # SB3 divides by the width, which is zero for a joint that is locked.
            scaled = 2 * ((actions - space.low) / np.where(space.high > space.low, space.high - space.low, 1)) - 1
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        return self.policy.unscale_action(scaled), scaled

    def _cut_batches(self, sample: ScoredSample, count: int) -> list[SACBatch]:
        rows, rewards, size_of_sum, error_limits = sample
        # Once the automatic weight has fallen to zero, the bonus's critic rests.
        columns = rows.observations, rows.actions, rows.next_observations, rows.discounts, rewards.task
        optional = rewards.bonus if rewards.weight else None, error_limits
        cut = [repeat(None) if column is None else cut_rows(column, count) for column in (*columns, *optional)]
        return list(map(SACBatch, *cut, repeat(rewards.weight), repeat(size_of_sum)))

    def _step_ent_coef(self, entropy: float) -> dict[str, float]:
        if self.ent_coef_optimizer is None:
            return {"ent_coef": self.ent_coef_tensor.item()}
        surplus = entropy - float(self.target_entropy)
        return self._networks.temperature.step(self.log_ent_coef, self.ent_coef_optimizer, surplus)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """SB3's ``SAC.train``, with the bonus critic beside the task's."""
        self._sync_reward()
        bonus, has_bonus = self._update_bonus_critic(), None
        optimizers = [part.optimizer for part in (self.actor, self.critic, bonus) if part is not None]
        self._update_learning_rate([*optimizers, *filter(None, [self.ent_coef_optimizer])])
        seen = []
        for step in range(gradient_steps):
            batch = self._next_batch(batch_size, gradient_steps - step, gradient_steps)
            if has_bonus != (batch.bonus_rewards is not None):
                has_bonus = batch.bonus_rewards is not None
                actor, critics, targets = self._networks.training(self, bonus if has_bonus else None)
                if type(actor) is not FlatSACActor or type(critics) is not FlatCritics:
                    self.policy.set_training_mode(True)
            if self.use_sde:
                self.actor.reset_noise()
            seen.append(update_sac(actor, critics, targets, self._step_ent_coef, batch))
            self._n_updates += 1
            if step % self.target_update_interval == 0:
                polyak_average(targets.weights, critics.weights, self.tau)
                if self.batch_norm_stats:
                    polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name in seen[0] if seen else ():
            self._logger.record(f"train/{name}", fmean([metrics[name] for metrics in seen if name in metrics]))
