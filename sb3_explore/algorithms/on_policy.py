"""Collecting on-policy: SB3's loop, with each step recorded for the bonus."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.algorithms.base import BonusAlgorithm, does_nothing
from sb3_explore.algorithms.ppo_networks import ActorCritic, Estimates, PPOActor, with_states
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.core import Observations
from sb3_explore.core.transitions import as_row, join, take
from sb3_explore.errors import require_finite_rewards
from sb3_explore.experience import patches
from sb3_explore.experience.columns import write_columns
from sb3_explore.experience.rollout import DualRolloutBuffer
from sb3_explore.features.spaces import rows_at_once

SelfOnPolicy = TypeVar("SelfOnPolicy", bound="BonusOnPolicy")

_ON_DEMAND = ("obs_tensor", "values", "log_probs")


class RolloutEnds(NamedTuple):
    """Where a rollout's steps lead beyond its buffer. Inputs are observations, with any states.

    :param time_limits: the steps and the environments at which a time limit ended an episode
    :param finals: the inputs that those episodes ended on, or None if there are none
    :param last: the inputs that the next rollout starts from
    """

    time_limits: tuple[Any, ...]
    finals: Any
    last: Any


class StepLocals(dict[str, Any]):
    """A callback's ``locals``. SB3's three tensors cost as much as a step, so they are made when it reads them."""

    make_tensors: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None

    def __missing__(self, name: str) -> Any:
        if name not in self._on_demand() or self.make_tensors is None:
            raise KeyError(name)
        return self.make_tensors(self)[name]

    def _on_demand(self) -> list[str]:
        has = super().__contains__
        return [name for name in _ON_DEMAND if not has(name)] if has("new_obs") else []

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._on_demand()

    def __iter__(self) -> Iterator[str]:
        return chain(super().__iter__(), self._on_demand())

    get, keys, items = Mapping.get, Mapping.keys, Mapping.items  # type: ignore[assignment]


class BonusOnPolicy(BonusAlgorithm, OnPolicyAlgorithm):
    """A mixin that goes before one of SB3's on-policy algorithms."""

    rollout_buffer: DualRolloutBuffer
    #: A GRU policy's memory of what came before ``_last_obs``.
    _last_states: np.ndarray | None = None
    _last_obs: Any
    _last_episode_starts: np.ndarray

    def _actor(self) -> PPOActor:
        raise NotImplementedError

    def _actor_critic(self) -> ActorCritic:
        raise NotImplementedError

    def _compute_advantages(self, ends: RolloutEnds) -> np.ndarray:
        """Finish the full buffer, whose rewards are still the task's own. Return the values of ``ends.last``."""
        raise NotImplementedError

    def learn(
        self: SelfOnPolicy,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfOnPolicy:
        """Train for ``total_timesteps``. The arguments are those of the stock algorithm's ``learn``."""
        iteration = 0
        with self._learning():
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            shown = StepLocals(locals())
            shown.make_tensors = self._step_tensors
            callback.on_training_start(shown, globals())
            assert self.env is not None
            while self.num_timesteps < total_timesteps:
                if not self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps):
                    break
                iteration += 1
                self._update_current_progress_remaining(self.num_timesteps, total_timesteps)
                if log_interval is not None and iteration % log_interval == 0:
                    self.dump_logs(iteration)
                self.train()
            callback.on_training_end()
        return self

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, or return False if a callback stops. Callbacks read these local names, so they are SB3's."""
        self.rollout_buffer = buffer = patches.with_dual_columns(rollout_buffer)
        self.policy.set_training_mode(False)
        buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        callback.locals.pop("values", None)  # those at the end of the last rollout
        if (reward := self._recording_reward()) is not None:
            reward.use_rollout(buffer)
        self._start_states()
        is_box, has_own_add = isinstance(self.action_space, spaces.Box), not buffer.is_stock("add")
        has_callback, goes_on = not does_nothing(callback), True
        acted: list[tuple[Estimates, np.ndarray]] = []
        finals: dict[tuple[int, int], Observations] = {}
        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            actor = self._actor()
            actions, outputs, states = actor.act(self._last_obs, self._last_states)
            clipped_actions = self._within_bounds(actions) if is_box else actions
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            acted.append((actor.estimates, outputs))
            if has_callback:
                callback.update_locals(locals())
                goes_on = callback.on_step()
            if reward is not None:
                reward.record(clipped_actions, new_obs, rewards, dones, infos)
            if not goes_on:
                self._finish_with_steps()
                return False
            self._update_info_buffer(infos, dones)
            if True in dones.tolist():
                finals.update(_finals_at_time_limits(n_steps, dones, infos, states))
            if has_own_add:
                estimates = itemgetter("values", "log_probs")(self._step_tensors(locals()))
                buffer.add(self._last_obs, actions, rewards, self._last_episode_starts, *estimates)
            else:
                buffer.store(self._last_obs, actions, rewards, self._last_episode_starts)
            if self._last_states is not None:
                write_columns(buffer, n_steps, {"states": self._last_states})
                self._last_states = states * np.logical_not(dones)[:, None]
            self._last_obs, self._last_episode_starts = new_obs, dones

        require_finite_rewards(float(buffer.rewards.sum(dtype=np.float64)))
        if self._standardizers:
            self._measure_inputs(buffer.in_order(buffer.observations))
        if not has_own_add:
            self._store_estimates(acted)
        acted.clear()  # which would live on in the callback's locals
        last = with_states(self._last_obs, self._last_states)
        ends = RolloutEnds(tuple(zip(*finals, strict=True)), join(list(finals.values())) if finals else None, last)
        values = th.as_tensor(self._compute_advantages(ends)[:, None], device=self.device)
        callback.update_locals(locals())
        callback.on_rollout_end()
        self._finish_with_steps()
        return True

    def _start_states(self) -> None:
        """Go on from the last rollout's memory, wherever its episodes go on."""
        if not isinstance(self.policy, MlpGruPolicy):
            self._last_states = None
            return
        shape = self.n_envs, self.policy.gru_hidden_size
        if self._last_states is None or self._last_states.shape != shape:
            self._last_states = np.zeros(shape, np.float32)
        self._last_states = self._last_states * np.logical_not(self._last_episode_starts)[:, None]

    def _within_bounds(self, actions: np.ndarray) -> np.ndarray:
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        space: Any = self.action_space
        return np.minimum(np.maximum(actions, space.low[None]), space.high[None])

    def _step_tensors(self, step: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors that SB3 has at each step, from the other locals of that step."""
        log_probs, values = step["actor"].estimates(step["outputs"], step["actions"])
        if values is None:
            values = self._actor_critic().values(with_states(self._last_obs, self._last_states))
        arrays = self._last_obs, values[:, None], log_probs
        return {name: obs_as_tensor(array, self.device) for name, array in zip(_ON_DEMAND, arrays, strict=True)}

    def _store_estimates(self, acted: list[tuple[Estimates, np.ndarray]]) -> None:
        """Fill in the buffer's log-probabilities and values, in one pass unless the actor has been changed."""
        buffer, start, has_values = self.rollout_buffer, 0, True
        if self._standardizers and self._n_updates == 0:  # the inputs have only now been measured
            has_values = False
        for estimates, steps in groupby(acted, itemgetter(0)):
            outputs = list(map(itemgetter(1), steps))
            rows = slice(start, start := start + len(outputs))
            log_probs, values = estimates(np.concatenate(outputs), buffer.in_order(buffer.actions[rows]))
            buffer.log_probs[rows] = log_probs.reshape(-1, self.n_envs)
            if values is None:
                has_values = False
            else:
                buffer.values[rows] = values.reshape(-1, self.n_envs)
        if not has_values:
            buffer.values[:] = self._over_rollout(self._actor_critic().values)

    def _over_rollout(self, critic: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Return a critic's value of each step in the buffer, as [steps, environments]."""
        buffer, size = self.rollout_buffer, rows_at_once(self.observation_space)
        inputs = buffer.in_order(with_states(buffer.observations, buffer.states))
        parts = [critic(take(inputs, slice(start, start + size))) for start in range(0, buffer.rewards.size, size)]
        return np.concatenate(parts).reshape(buffer.rewards.shape)


def _finals_at_time_limits(
    step: int, dones: np.ndarray, infos: Any, states: np.ndarray | None
) -> Iterator[tuple[tuple[int, int], Observations]]:
    for env in dones.nonzero()[0].tolist():
        final = infos[env].get("terminal_observation")
        if final is not None and infos[env].get("TimeLimit.truncated", False):
            yield (step, env), with_states(as_row(final), None if states is None else states[[env]])
