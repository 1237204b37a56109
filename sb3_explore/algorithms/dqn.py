"""DQN whose bonus is scored when a batch is sampled."""

import math
from functools import partial
from itertools import repeat
from typing import Any, ClassVar

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn import policies as stock_policies

from sb3_explore.algorithms.dqn_update import (
    DQNBatch,
    QNetworks,
    RandomizedValues,
    dqn_targets,
    limits_under_masks,
    update_dqn,
)
from sb3_explore.algorithms.explorer import log_key
from sb3_explore.algorithms.masking import WithMasks, masked, redraw_forbidden, unmasked_predict
from sb3_explore.algorithms.off_policy import BonusOffPolicy, ScoredSample
from sb3_explore.algorithms.policies import DQNCnnPolicy, DQNMlpPolicy, DQNMultiInputPolicy
from sb3_explore.algorithms.repeating import check_repeat
from sb3_explore.attach.reward import BonusCoef
from sb3_explore.bonuses.names import BonusLike
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, choose
from sb3_explore.experience.replay import is_stock_buffer
from sb3_explore.experience.sampler import cut_rows
from sb3_explore.experience.windows import longest_draw
from sb3_explore.formulas.masks import allowed_values
from sb3_explore.networks import FlatNetwork, Network
from sb3_explore.networks.modules import copy_batch_norm_stats, polyak_average

_INDEX_DIM = 4
# The agent's ε is small so that it plays well. An explorer needs more to try what the bonus has not reached yet.
_LEAST_EXPLORER_EPSILON = 0.25
_MOST_INDICES = 1024


class BonusDQN(WithMasks, BonusOffPolicy, DQN):
    """DQN toward the target ``reward_coef·r + bonus_coef·ξ + γ·max Q̄(s′, ·)``, where ξ is the bonus's score now.

    With no ``bonus_coef``, that policy is ``explorer``, and ``policy`` is an agent that learns from the task alone.
    Replay holds the task's reward alone. Every keyword of :class:`~stable_baselines3.DQN` works too.
    If the task has ``action_masks()``, it acts and takes that maximum among the allowed actions.

    :param policy: a policy's class or name, such as ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment or its id, a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    :param bonus: a bonus, or its class, name or import path; None is the control
    :param bonus_coef: multiplies the score: a number or a schedule; if left out, two policies share the steps
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param normalize_reward: standardise the task's rewards; if left out, only under an automatic ``bonus_coef``
    :param loss: ``"huber"``, as in SB3, or ``"mse"``
    :param double_q: let the online network pick the action at s′, and the target network value it
    :param target_update_unit: what ``target_update_interval`` counts: ``"step"``, as in SB3, or ``"gradient_step"``
    :param deep_exploration: follow random guesses at Q for a whole episode, as HyperAgent does. ε is then 0 unless
        it is given.
    :param prior_scale: how far those guesses differ for an action that was never tried, in the units of Q
    :param n_indices: how many guesses to take the highest of; more is more optimistic
    :param distinct_replay: sample each state and action equally often, by its latest step. For deterministic tasks.
    :param action_repeat: while collecting, keep each action for so many steps, and learn what that is worth.
        ``"auto"`` does so under a rare reward, by how slowly the observations change. ``n_steps`` then counts choices.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DQNMlpPolicy,
        "CnnPolicy": DQNCnnPolicy,
        "MultiInputPolicy": DQNMultiInputPolicy,
    }
    #: Under deep exploration, the random indices that each environment follows in its running episode.
    episode_indices: np.ndarray | None = None
    _longest_repeat = 8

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
        action_repeat: int | str = 1,
        **kwargs: Any,
    ) -> None:
        self._set_bonus(bonus, bonus_coef, reward_coef, bonus_kwargs, normalize_reward)
        self.loss, self.double_q, self.target_update_unit = loss, double_q, target_update_unit
        self.deep_exploration, self.prior_scale, self.n_indices = deep_exploration, prior_scale, n_indices
        self.distinct_replay, self.action_repeat = distinct_replay, action_repeat
        if deep_exploration:
            kwargs.setdefault("exploration_initial_eps", kwargs.setdefault("exploration_final_eps", 0.0))
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        self.loss, self.double_q = choose("loss", self.loss, ("huber", "mse")), check_bool("double_q", self.double_q)
        self.target_update_unit = choose("target_update_unit", self.target_update_unit, ("step", "gradient_step"))
        if self.target_update_unit == "gradient_step":
            self.target_update_interval = check_integer("target_update_interval", self.target_update_interval)
        self.action_repeat = check_repeat("action_repeat", self.action_repeat)
        if getattr(self.action_space, "start", 0):
            raise UsageError(f"SB3 numbers actions from 0, so it cannot act in {self.action_space}. Add a wrapper.")
        super()._setup_model()
        is_plain = is_stock_buffer(self.replay_buffer) and not self.optimize_memory_usage
        if check_bool("distinct_replay", self.distinct_replay) and not is_plain:
            raise UsageError("distinct_replay needs one of SB3's plain replay buffers, without optimize_memory_usage.")
        self._networks = QNetworks(), QNetworks()
        #: The gradient steps of the agent, and of the explorer, since its target network moved.
        self._steps_since_target = [0, 0]

    def _setup_networks(self) -> None:
        check_number("prior_scale", self.prior_scale, 0, above=True)
        self.n_indices = check_integer("n_indices", self.n_indices, high=_MOST_INDICES)
        if check_bool("deep_exploration", self.deep_exploration) and not issubclass(self.policy_class, DQNMlpPolicy):
            raise UsageError(f"deep_exploration needs one of BonusDQN's policies, not {self.policy_class.__name__}.")
        given = self.policy_kwargs
        # Only while the policy is built, since SB3's load compares the stored keywords with any that it is given.
        self.policy_kwargs = {"index_dim": _INDEX_DIM} | given if self.deep_exploration else given
        super()._setup_networks()
        self.policy_kwargs = given
        self._require_fitting_policy()

    def _require_fitting_policy(self) -> None:
        if self.deep_exploration != bool(getattr(self.policy, "index_dim", 0)):
            raise UsageError(
                "Choose deep_exploration when the model is made. Then, and only then, its policy has an index_dim."
            )

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        self._require_fitting_policy()
        if was_reset:
            self.episode_indices = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "episode_indices", "_steps_since_target"]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        # Replay that once held repeats must note every step's.
        if self.action_repeat == 1 and longest_draw(self.replay_buffer) == 1:
            actions = self._choose_actions(learning_starts, n_envs)
        else:
            actions = self._repeated_actions(learning_starts, n_envs)
        return actions, actions

    def _repeated_actions(self, learning_starts: int, n_envs: int) -> np.ndarray:
        draws = self._draws
        if self._last_masks is not None and len(draws.latest):  # an action is kept only while it is allowed
            draws.repeats *= self._last_masks[np.arange(n_envs), draws.latest]
        if draws.are_due:
            draws.renew(self._choose_actions(learning_starts, n_envs))
        self._advance_draws(1 if self.num_timesteps < learning_starts else self.action_repeat)
        return draws.latest.copy()

    def _choose_actions(self, learning_starts: int, n_envs: int) -> np.ndarray:
        masks = self._last_masks
        if self.num_timesteps < learning_starts:
            actions = super()._sample_action(learning_starts, None, n_envs)[0]
        elif unmasked_predict(self) is DQN.predict:
            actions = self._epsilon_greedy_actions(n_envs)
        else:  # a user's own predict speaks for the agent alone
            predict: Any = self.predict if masks is None else partial(self.predict, action_masks=masks)
            actions = self._by_player(
                lambda explores: self._epsilon_greedy_actions(n_envs) if explores else predict(self._last_obs)[0]
            )
        if masks is not None:
            redraw_forbidden(actions, masks, self.action_space.np_random)
        return actions

    def _epsilon_greedy_actions(self, n_envs: int) -> np.ndarray:
        """Toss a coin for each environment, where SB3 tosses one for all."""
        if self.deep_exploration and not self.exploration_rate:
            return self._by_player(self._best_actions)
        if n_envs == 1:
            is_random = self._is_random(0, np.random.random())
            return np.array([self.action_space.sample()]) if is_random else self._by_player(self._best_actions)
        actions, highest = self._by_player(self._best_actions), max(self.exploration_rate, _LEAST_EXPLORER_EPSILON)
        for env, coin in enumerate(np.random.random(n_envs).tolist()):
            if coin < highest and self._is_random(env, coin):
                actions[env] = self.action_space.sample()
        return actions

    def _is_random(self, env: int, coin: float) -> bool:
        if coin < self.exploration_rate:
            return True
        may_explore = coin < _LEAST_EXPLORER_EPSILON and not self.deep_exploration
        return may_explore and self._turns is not None and self._turns.acting.item(env)

    def _best_actions(self, explores: bool) -> np.ndarray:
        if self.deep_exploration:
            return self._optimistic_actions(explores)
        if (network := self._networks[explores].greedy(policy := self._policy(explores))) is None:
            with masked(policy, self._last_masks):
                return policy.predict(self._last_obs)[0]
        return allowed_values(network.predict(network.encode(self._last_obs)), self._last_masks).argmax(1)

    def _online(self, explores: bool, to_train: bool = False) -> Network:
        return self._networks[explores].online(self._owner(explores).q_net, self._policy(explores).optimizer, to_train)

    def _target(self, explores: bool) -> Network:
        return self._networks[explores].target(self._owner(explores).q_net_target)

    def _randomized_values(self, explores: bool) -> RandomizedValues:
        policy = self._policy(explores)
        prior = self._networks[explores].prior(policy.prior)
        return RandomizedValues(prior, policy.index_dim, self.prior_scale, self.n_indices)

    def _optimistic_actions(self, explores: bool) -> np.ndarray:
        if type(online := self._online(explores)) is not FlatNetwork:
            self._policy(explores).set_training_mode(False)
        randomized = self._randomized_values(explores)
        if self.episode_indices is None:
            self.episode_indices = randomized.draw_indices(self.n_envs)
        outputs = online.predict(online.encode(self._last_obs))
        (values,) = randomized.values(self._last_obs, self.episode_indices, outputs)
        return allowed_values(values, self._last_masks).argmax(1)

    def _end_episode(self, env: int) -> None:
        super()._end_episode(env)
        if self.episode_indices is not None:
            self.episode_indices[env] = np.random.standard_normal(self.episode_indices.shape[1:])

    def _on_step(self) -> None:
        self._n_calls += 1
        if self.target_update_unit == "step" and self._n_calls % self._calls_between_target_updates() == 0:
            for explores in (False,) if self._turns is None else (False, True):
                if self._turns is None or self._steps_since_target[explores]:
                    self._update_target(explores)
        self.exploration_rate = rate = self.exploration_schedule(self._current_progress_remaining)
        if self._logger.name_to_value.get("rollout/exploration_rate") != rate:
            self._logger.record("rollout/exploration_rate", rate)

    def _calls_between_target_updates(self) -> int:
        return self.target_update_interval // self.n_envs or 1

    def _update_target(self, explores: bool) -> None:
        self.sampler.drop_batches()
        self._steps_since_target[explores] = 0
        polyak_average(self._target(explores).weights, self._online(explores).weights, self.tau)
        if self.batch_norm_stats:
            owner = self._owner(explores)
            copy_batch_norm_stats(owner.q_net, owner.q_net_target)

    def _batches_to_prepare(self, explores: bool, steps_left: int, gradient_steps: int, calls: int) -> int:
        """Targets can be worked out ahead only until the network that gives them moves."""
        if self.double_q:
            return 1
        if self.target_update_unit == "gradient_step":
            return min(steps_left, self._gradient_steps_until_target(explores))
        if calls == 1 or type(self._target(explores)) is not FlatNetwork:  # which has no fingerprint
            return steps_left
        interval, frequency = self._calls_between_target_updates(), self.train_freq[0]  # type: ignore[index]
        until_target_moves = math.ceil((interval - self._n_calls % interval) / frequency)
        return super()._batches_to_prepare(explores, steps_left, gradient_steps, min(calls, until_target_moves))

    def _gradient_steps_until_target(self, explores: bool) -> int:
        steps = self._n_updates if self._turns is None else self._steps_since_target[explores]
        return self.target_update_interval - steps % self.target_update_interval

    def _cut_batches(self, explores: bool, sample: ScoredSample, count: int) -> list[DQNBatch]:
        (rows, rewards, size_of_sum, error_limits), online = sample, self._networks[explores].latest_online
        actions = rows.actions.astype(np.intp, copy=False).ravel()
        targets = dqn_targets(
            rows,
            (rewards.task + rewards.intrinsic) / size_of_sum,
            self._target(explores),
            online if self.double_q else None,
            self._randomized_values(explores) if self.deep_exploration else None,
        )
        error_limits = limits_under_masks(rows, error_limits)
        limits = repeat(None) if error_limits is None else cut_rows(error_limits / np.float32(size_of_sum), count)
        columns = online.encode(rows.observations), actions, targets
        return list(map(DQNBatch, *(cut_rows(column, count) for column in columns), limits))

    def _train_player(self, explores: bool, gradient_steps: int, batch_size: int) -> None:
        policy, online = self._policy(explores), self._online(explores, to_train=True)
        if type(online) is not FlatNetwork:  # whose layers are the same in either mode
            policy.set_training_mode(True)
        self._update_learning_rate(policy.optimizer)
        conditions, loss_sum = (online, self.double_q, self._networks[explores].target_fingerprint()), 0.0
        for steps_left in range(gradient_steps, 0, -1):
            batch = self._next_batch(explores, batch_size, steps_left, gradient_steps, conditions)
            loss_sum += update_dqn(online, batch, self.loss == "huber", self.max_grad_norm)
            is_due = self.target_update_unit == "gradient_step" and self._gradient_steps_until_target(explores) == 1
            self._n_updates += 1
            self._steps_since_target[explores] += 1
            if is_due:
                self._update_target(explores)
        self._logger.record(log_key("loss", explores), loss_sum / max(gradient_steps, 1))
