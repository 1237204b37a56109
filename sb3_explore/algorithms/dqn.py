"""DQN whose bonus is scored when a batch is sampled."""

import math
from typing import Any, ClassVar

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import polyak_update
from stable_baselines3.dqn import policies as stock_policies

from sb3_explore.algorithms.deep_exploration import RandomizedValues
from sb3_explore.algorithms.distinct_pairs import DistinctPairs
from sb3_explore.algorithms.lookahead import Batch, cut
from sb3_explore.algorithms.off_policy import BonusOffPolicy
from sb3_explore.algorithms.policies import DQNCnnPolicy, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.algorithms.q_networks import QNetworks, is_greedy
from sb3_explore.algorithms.replay import ReplaySample, is_stock_buffer
from sb3_explore.attach.reward import BonusCoef
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.core.transitions import take
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, choose
from sb3_explore.features.spaces import rows_at_once
from sb3_explore.formulas.losses import td_loss, td_targets
from sb3_explore.networks import FlatNetwork, choose_network
from sb3_explore.networks.modules import follow

_INDEX_DIM = 4
_MOST_INDICES = 1024


class BonusDQN(BonusOffPolicy, DQN):
    """DQN toward the target ``reward_coef·r + bonus_coef·ξ + γ·max Q̄(s′, ·)``, with ξ as it is now.

    Replay holds the task's reward alone. Every keyword of :class:`~stable_baselines3.DQN` works too.

    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    :param loss: ``"huber"``, as in SB3, or ``"mse"``
    :param double_q: let the online network pick the action at s′, and the target network value it
    :param target_update_unit: what ``target_update_interval`` counts: ``"step"``, as in SB3, or ``"gradient_step"``
    :param deep_exploration: in place of ε-greedy, follow random guesses at Q for a whole episode, as HyperAgent does
    :param prior_scale: how far those guesses differ for an action that was never tried, in the units of Q
    :param n_indices: how many guesses to take the highest of; more is more optimistic
    :param distinct_replay: sample each state and action equally often, by its latest step. For deterministic tasks.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNMlpPolicy,
        "CnnPolicy": DQNCnnPolicy,
        "MultiInputPolicy": DQNMultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[stock_policies.DQNPolicy],
        env: GymEnv | str,
        *args: Any,
        bonus: BonusLike | None = None,
        bonus_coef: BonusCoef = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        normalize_reward: bool | None = None,
        loss: str = "huber",
        double_q: bool = False,
        target_update_unit: str = "step",
        deep_exploration: bool = False,
        prior_scale: float = 0.3,
        n_indices: int = 8,
        distinct_replay: bool = False,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.loss, self.double_q, self.target_update_unit = loss, double_q, target_update_unit
        self.deep_exploration, self.prior_scale, self.n_indices = deep_exploration, prior_scale, n_indices
        self.distinct_replay = distinct_replay
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        self.loss, self.double_q = choose("loss", self.loss, ("huber", "mse")), check_bool("double_q", self.double_q)
        self.target_update_unit = choose("target_update_unit", self.target_update_unit, ("step", "gradient_step"))
        if self.target_update_unit == "gradient_step":
            self.target_update_interval = check_integer("target_update_interval", self.target_update_interval)
        if getattr(self.action_space, "start", 0):
            raise UsageError(f"SB3 numbers actions from 0, so it cannot act in {self.action_space}. Add a wrapper.")
        self._setup_bonus()
        self._setup_policy()
        is_plain = is_stock_buffer(self.replay_buffer) and not self.optimize_memory_usage
        if check_bool("distinct_replay", self.distinct_replay) and not is_plain:
            raise UsageError("distinct_replay needs one of SB3's plain replay buffers, without optimize_memory_usage.")
        self._backends = QNetworks(rows_at_once(self.observation_space))

    def _setup_policy(self) -> None:
        check_number("prior_scale", self.prior_scale, 0, above=True)
        self.n_indices = check_integer("n_indices", self.n_indices, high=_MOST_INDICES)
        if check_bool("deep_exploration", self.deep_exploration):
            if not issubclass(self.policy_class, DQNMlpPolicy):
                raise UsageError(
                    f"deep_exploration needs one of BonusDQN's policies, not {self.policy_class.__name__}."
                )
            self.exploration_initial_eps = self.exploration_final_eps = 0.0
        given = self.policy_kwargs
        # Only while the policy is built, since SB3's load compares the stored keywords with any that it is given.
        self.policy_kwargs = {"index_dim": _INDEX_DIM} | given if self.deep_exploration else given
        super()._setup_model()
        self.policy_kwargs = given
        self._require_fitting_policy()

    def _require_fitting_policy(self) -> None:
        if self.deep_exploration != bool(getattr(self.policy, "index_dim", 0)):
            raise UsageError(
                "Choose deep_exploration when the model is made. Then, and only then, its policy has an index_dim."
            )

    def _choose_back_ends(self) -> None:
        self._choose_online(to_train=True)
        self._backends.target = choose_network(self._backends.target_backends, self.q_net_target, None, to_train=False)
        if self.deep_exploration:
            policy: Any = self.policy
            prior = choose_network(self._backends.prior_backends, policy.prior, None, to_train=False)
            self._backends.randomized = RandomizedValues(prior, policy.index_dim, self.prior_scale, self.n_indices)

    def _choose_online(self, to_train: bool) -> None:
        networks, policy = self._backends, self.policy
        networks.online = choose_network(networks.online_backends, self.q_net, policy.optimizer, to_train=to_train)
        networks.acts_greedily = (
            type(networks.online) is FlatNetwork and is_greedy(policy) and policy.q_net is self.q_net
        )

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        self._require_fitting_policy()
        self._backends.batches_ahead.clear()
        if was_reset:
            self._backends.indices = None

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Act ε-greedily, with a coin for each environment where SB3 tosses one for all."""
        has_own_predict = self._is_watched and getattr(self.predict, "__func__", None) is not DQN.predict
        if self.num_timesteps < learning_starts or has_own_predict:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        if self.deep_exploration:
            actions = self._optimistic_actions()
        elif n_envs == 1:
            is_random = np.random.rand() < self.exploration_rate
            actions = np.array([self.action_space.sample()]) if is_random else self._greedy_actions()
        else:
            actions = self._greedy_actions()
            for env, coin in enumerate(np.random.rand(n_envs).tolist()):
                if coin < self.exploration_rate:
                    actions[env] = self.action_space.sample()
        return actions, actions

    def _greedy_actions(self) -> np.ndarray:
        networks = self._backends
        if self._is_watched:
            self._choose_online(to_train=False)
        if networks.acts_greedily:
            return networks.online.predict(networks.online.encode(self._last_obs)).argmax(1)
        return self.policy.predict(self._last_obs)[0]  # type: ignore[arg-type]

    def _optimistic_actions(self) -> np.ndarray:
        networks = self._backends
        if self._is_watched:
            self._choose_back_ends()
        if type(online := networks.online) is not FlatNetwork:
            self.policy.set_training_mode(False)
        assert networks.randomized is not None
        if networks.indices is None:
            networks.indices = networks.randomized.draw_indices(self.n_envs)
        outputs = online.predict(online.encode(self._last_obs))
        return networks.randomized.values(self._last_obs, networks.indices, outputs)[0].argmax(1)

    def _end_episode(self, env: int) -> None:
        if self._backends.indices is not None:
            self._backends.indices[env] = np.random.standard_normal(self._backends.indices.shape[1:])

    def _draw_places(self, size: int) -> np.ndarray:
        if not self.distinct_replay:
            return super()._draw_places(size)
        networks = self._backends
        if networks.pairs is None or networks.pairs.buffer is not self.replay_buffer:
            networks.pairs = DistinctPairs(self.replay_buffer)
        return networks.pairs.draw(size)

    def _on_step(self) -> None:
        self._n_calls += 1
        if self._n_calls % self._calls_between_target_updates() == 0 and self.target_update_unit == "step":
            self._update_target()
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        if self._is_watched:
            self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _log(self) -> None:
        super()._log()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _calls_between_target_updates(self) -> int:
        return self.target_update_interval // self.n_envs or 1

    def _update_target(self) -> None:
        if self._is_watched:
            self._choose_back_ends()
        self._backends.batches_ahead.clear()
        follow(self._backends.target.parameters, self._backends.online.parameters, self.tau)
        if self.batch_norm_stats:
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

    def _sample(self, size: int) -> ReplaySample:
        """Return rows of replay, with reward_coef·r + bonus_coef·ξ as their rewards."""
        (observations, actions, rewards, next_observations, discounts), reward = self._sample_replay(size)
        if reward is not None:
            rewards = (rewards + reward.weight * reward.unweighted) / self._size_of_sum(reward)
        actions = actions.astype(np.intp, copy=False).ravel()
        return ReplaySample(observations, actions, rewards, next_observations, discounts)

    def _targets(self, sample: ReplaySample) -> np.ndarray:
        online, target = self._backends.online, self._backends.target
        choosing = values = target.predict(target.encode(sample.next_observations))
        if self.double_q:
            choosing = online.predict(online.encode(sample.next_observations))
        if (randomized := self._backends.randomized) is not None:
            values, *others = randomized.values(
                sample.next_observations, randomized.draw_indices(), values, *[choosing] * self.double_q
            )
            choosing = others[0] if others else values
        targets = td_targets(sample.rewards, sample.discounts, values, choosing).astype(np.float32)
        return targets if randomized is None else randomized.targets(sample.observations, sample.actions, targets)

    def _prepare(self, size: int) -> Batch:
        sample = self._sample(size)
        return Batch(self._backends.online.encode(sample.observations), sample.actions, self._targets(sample))

    def _steps_with_fixed_targets(self, batch_size: int) -> int:
        """Return how many of the next gradient steps can have their targets worked out together."""
        if self.double_q or not is_stock_buffer(self.replay_buffer):
            return 1
        most = self._backends.rows_at_once // batch_size or 1
        if self.target_update_unit == "step":
            return most
        return min(most, self.target_update_interval - self._n_updates % self.target_update_interval)

    def _calls_with_fixed_targets(self, size: int) -> int:
        """Return how many calls of ``train``, from this one on, have the same target network and bonus."""
        if self.target_update_unit != "step":
            return 1
        interval, frequency = self._calls_between_target_updates(), self.train_freq[0]  # type: ignore[index]
        until_target_moves = math.ceil((interval - self._n_calls % interval) / frequency)
        return min(self._steps_with_fixed_targets(size), until_target_moves, self._calls_with_fixed_rewards())

    def _next_batch(self, size: int) -> Batch:
        networks, buffer = self._backends, self.replay_buffer
        if type(networks.online) is not FlatNetwork or type(networks.target) is not FlatNetwork:
            return self._prepare(size)
        conditions: tuple[Any, ...] = (size,)
        if self._is_watched:
            settings = self.bonus, self.bonus_coef, self.reward_coef, self.gamma, self.double_q
            conditions = size, buffer, networks.online, networks.target.weight_bytes(), settings
        if not networks.batches_ahead or conditions != networks.conditions:
            networks.batches_ahead.clear()
            if (calls := self._calls_with_fixed_targets(size)) == 1:
                return self._prepare(size)
            networks.batches_ahead, networks.conditions = cut(self._prepare(calls * size), size), conditions
        return networks.batches_ahead.pop()

    def _descend(self, inputs: Any, actions: np.ndarray, targets: np.ndarray) -> float:
        online = self._backends.online
        loss, gradient = td_loss(online.forward(inputs), actions, targets, self.loss == "huber")
        if not math.isfinite(loss):  # Huber's gradient stays finite even so
            raise FloatingPointError(
                "The loss is NaN or infinite. Either the environment returned such a reward or observation, "
                "or training has diverged and needs a lower learning_rate."
            )
        online.backward(gradient)
        online.step(self.max_grad_norm)
        return loss

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self._is_watched:
            self._choose_back_ends()
        if type(self._backends.online) is not FlatNetwork:  # whose layers are the same in either mode
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        loss_sum, steps_left = 0.0, gradient_steps
        while steps_left > 0:
            steps = 1 if steps_left == 1 else min(steps_left, self._steps_with_fixed_targets(batch_size))
            size = steps * batch_size
            inputs, actions, targets = self._next_batch(size) if steps == gradient_steps else self._prepare(size)
            if steps == 1:
                loss_sum += self._descend(inputs, actions, targets)
            else:
                for start in range(0, size, batch_size):
                    rows = slice(start, start + batch_size)
                    loss_sum += self._descend(take(inputs, rows), actions[rows], targets[rows])
            self._n_updates += steps
            steps_left -= steps
            if self.target_update_unit == "gradient_step" and self._n_updates % self.target_update_interval == 0:
                self._update_target()
        self._logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._logger.record("train/loss", loss_sum / max(gradient_steps, 1))
        self._update_bonus()
