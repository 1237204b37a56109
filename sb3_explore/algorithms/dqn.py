"""DQN whose bonus is scored when a batch is sampled."""

import io
import math
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional as F

from sb3_explore.algorithms.base import BonusAlgorithm, open_safely
from sb3_explore.algorithms.batches import minibatches
from sb3_explore.algorithms.policies import DQNCnnPolicy, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.attach.payer import BonusCoef
from sb3_explore.attach.recorder import observation_normalizer
from sb3_explore.attach.replay import draws_uniformly, end_windows
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.errors import check_integer, choose
from sb3_explore.features.descent import Descent, fuse
from sb3_explore.features.spaces import batches_at_once

_LOSSES = {"huber": F.smooth_l1_loss, "mse": F.mse_loss}


class BonusDQN(BonusAlgorithm, DQN):
    """DQN toward the target ``reward_coef·r + bonus_coef·ξ + γ·max Q̄(s′, ·)``, with ξ as it is now.

    Replay holds the task's reward alone. Every keyword of :class:`~stable_baselines3.DQN` works too.

    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param loss: ``"huber"``, as in SB3, or ``"mse"``
    :param double_q: let the online network pick the action at s′, and the target network value it
    :param target_update_unit: what ``target_update_interval`` counts: ``"step"``, as in SB3, or ``"gradient_step"``
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNMlpPolicy,
        "CnnPolicy": DQNCnnPolicy,
        "MultiInputPolicy": DQNMultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        *args: Any,
        bonus: BonusLike | None = None,
        bonus_coef: BonusCoef = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        loss: str = "huber",
        double_q: bool = False,
        target_update_unit: str = "step",
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs)
        self.loss = choose("loss", loss, _LOSSES)
        self.double_q = double_q
        self.target_update_unit = choose("target_update_unit", target_update_unit, ("step", "gradient_step"))
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        if (
            self.replay_buffer_class is NStepReplayBuffer
            and self.replay_buffer_kwargs.get("n_steps") == self.n_steps > 1
        ):
            self.replay_buffer_class = None  # as before saving: SB3 warns that a named class switches n_steps off
        if self.target_update_unit == "gradient_step":
            check_integer("target_update_interval", self.target_update_interval)
        self._setup_bonus()
        super()._setup_model()
        fuse(self.policy.optimizer)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        before = self._last_obs
        result = super()._setup_learn(*args, **kwargs)
        assert self.replay_buffer is not None
        observations = self._last_original_obs if observation_normalizer(self.env) else self._last_obs
        end_windows(self.replay_buffer, observations, was_reset=self._last_obs is not before)
        return result

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Act ε-greedily, with a coin for each environment where SB3 tosses one for all."""
        if self.num_timesteps < learning_starts or type(self).predict is not DQN.predict:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if type(self.policy) is DQNMlpPolicy:
            actions = self.policy.q_net.best_actions(self._last_obs)
        else:
            actions, _ = self.policy.predict(self._last_obs)  # type: ignore[arg-type]
        for env in range(n_envs):
            if np.random.rand() < self.exploration_rate:
                actions[env] = self.action_space.sample()
        return actions, actions

    def _on_step(self) -> None:
        if self.target_update_unit == "step":
            super()._on_step()
        else:
            self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _sample(self, batch_size: int) -> Any:
        assert self.replay_buffer is not None
        if (attachment := self._attachment()) is not None:
            return attachment.sample(self.replay_buffer, batch_size, self._vec_normalize_env)[0]
        samples = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
        return samples._replace(rewards=self.reward_coef * samples.rewards)

    def _targets(self, samples: Any) -> th.Tensor:
        with th.no_grad():
            next_q_values = self.q_net_target(samples.next_observations)
            if self.double_q:
                best = self.q_net(samples.next_observations).argmax(dim=1, keepdim=True)
                next_values = next_q_values.gather(1, best)
            else:
                next_values = next_q_values.amax(dim=1, keepdim=True)
            discounts = self.gamma if samples.discounts is None else samples.discounts
            return samples.rewards + (1 - samples.dones) * discounts * next_values

    def _steps_with_fixed_targets(self, batch_size: int) -> int:
        """Return how many of the next gradient steps can have their targets worked out together."""
        if not draws_uniformly(self.replay_buffer) or self.double_q:
            return 1
        most = batches_at_once(self.observation_space, batch_size)
        if self.target_update_unit == "step":
            return most
        return min(most, self.target_update_interval - self._n_updates % self.target_update_interval)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        descent = Descent(self.policy.optimizer, self.max_grad_norm)
        losses: list[float] = []
        while (steps := min(gradient_steps - len(losses), self._steps_with_fixed_targets(batch_size))) > 0:
            samples = self._sample(steps * batch_size)
            columns = samples.observations, samples.actions.long(), self._targets(samples)
            for observations, actions, targets in minibatches(batch_size, *columns):
                loss = _LOSSES[self.loss](self.q_net(observations).gather(1, actions), targets)
                descent.step(loss)
                losses.append(loss.item())
            self._n_updates += steps
            if self.target_update_unit == "gradient_step" and self._n_updates % self.target_update_interval == 0:
                polyak_update(self.q_net.parameters(), self.q_net_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        if not math.isfinite(sum(losses)):  # Huber's gradient stays finite even so
            raise FloatingPointError("The loss is infinite. The environment may have returned an infinite reward.")
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", sum(losses) / max(len(losses), 1))

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """Save replay. If that fails, a file already at ``path`` stays whole."""
        with open_safely(path, ".pkl") as file:
            super().save_replay_buffer(file)
