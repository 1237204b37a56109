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

from sb3_explore.algorithms.base import does_nothing
from sb3_explore.algorithms.explorer import WithExplorer
from sb3_explore.algorithms.masking import WithMasks
from sb3_explore.algorithms.ppo_networks import ActorCritic, Estimates, PPOActor, with_states
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.algorithms.turns import Turn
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


class Acted(NamedTuple):
    """One player's outputs at a step, for all environments, and what turns them into estimates later."""

    explores: bool
    estimates: Estimates
    step: int
    outputs: np.ndarray


class StepLocals(dict[str, Any]):
    """A callback's ``locals``. SB3's three tensors cost as much as a step, so each is made when it is read."""

    make_tensor: Callable[[str, Mapping[str, Any]], Any] | None = None

    def __missing__(self, name: str) -> Any:
        if name not in self._on_demand() or self.make_tensor is None:
            raise KeyError(name)
        return self.make_tensor(name, self)

    def _on_demand(self) -> list[str]:
        has = super().__contains__
        return [name for name in _ON_DEMAND if not has(name)] if has("new_obs") else []

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self._on_demand()

    def __iter__(self) -> Iterator[str]:
        return chain(super().__iter__(), self._on_demand())

    get, keys, items = Mapping.get, Mapping.keys, Mapping.items  # type: ignore[assignment]


class BonusOnPolicy(WithMasks, WithExplorer, OnPolicyAlgorithm):
    """A mixin that goes before one of SB3's on-policy algorithms."""

    rollout_buffer: DualRolloutBuffer
    #: A GRU policy's memory of what came before ``_last_obs``.
    _last_states: np.ndarray | None = None
    _last_obs: Any
    _last_episode_starts: np.ndarray
    #: The turns that ended in the latest rollout, each with its step.
    _ended_turns: list[tuple[int, Turn]]

    def _actor(self, explores: bool) -> PPOActor:
        raise NotImplementedError

    def _actor_critic(self, explores: bool) -> ActorCritic:
        raise NotImplementedError

    def _compute_advantages(self, ends: RolloutEnds) -> np.ndarray:
        """Finish the full buffer, whose rewards are still the task's own. Return the values of ``ends.last``."""
        raise NotImplementedError

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_ended_turns"]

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
            shown.make_tensor = self._step_tensor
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
        for policy in self._policies:
            policy.set_training_mode(False)
        buffer.reset()
        if self.use_sde:
            self._reset_noise()
        callback.on_rollout_start()
        callback.locals.pop("values", None)  # those at the end of the last rollout
        if (reward := self._recording_reward()) is not None:
            reward.use_rollout(buffer)
        self._start_states()
        self._update_players()
        turns, exploring, self._ended_turns = self._turns, np.zeros(env.num_envs, bool), []
        is_box, has_own_add = isinstance(self.action_space, spaces.Box), not buffer.is_stock("add")
        has_callback, continue_training = not does_nothing(callback), True
        mask_reader = self._mask_reader(env)
        acted: list[Acted] = []
        finals: dict[tuple[int, int], Observations] = {}
        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self._reset_noise()
            if turns is not None:
                exploring = turns.exploring
                write_columns(buffer, n_steps, {"exploring": turns.acting})
            if (action_masks := mask_reader.read()) is not None:
                write_columns(buffer, n_steps, {"masks": action_masks})
            last_obs = self._last_obs
            actions, states = self._act(n_steps, acted, action_masks)
            clipped_actions = self._within_bounds(actions) if is_box else actions
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            if has_callback:
                callback.update_locals(locals())
                continue_training = callback.on_step()
            if reward is not None:
                reward.record(clipped_actions, new_obs, rewards, dones, infos)
            if continue_training or turns is not None:  # SB3 leaves out the step on which a callback stops
                self._ended_turns += [(n_steps, turn) for turn in self._note_step(rewards, dones, infos)]
            if not continue_training:
                self._finish_with_steps()
                return False
            if True in dones.tolist():  # several times as quick as any()
                finals.update(_finals_at_time_limits(n_steps, dones, infos, states))
            if has_own_add:
                estimates = self._step_tensor("values", locals()), self._step_tensor("log_probs", locals())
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
        del acted[:-2]  # they live on in the callback's locals, whose tensors need only the last step
        last = with_states(self._last_obs, self._last_states)
        ends = RolloutEnds(tuple(zip(*finals, strict=True)), join(list(finals.values())) if finals else None, last)
        values = th.as_tensor(self._compute_advantages(ends)[:, None], device=self.device)
        if turns is not None:
            self._ended_turns += [(n_rollout_steps - 1, turn) for turn in turns.end_long_turns()]
        callback.update_locals(locals())
        callback.on_rollout_end()
        self._finish_with_steps()
        return True

    def _reset_noise(self) -> None:
        for policy in self._policies:
            policy.reset_noise(self.n_envs)

    def _act(self, step: int, acted: list[Acted], masks: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """Return each environment's action by its player, and a GRU's next states."""
        results = []
        for explores in (False,) if self._turns is None else self._turns.players:
            actor = self._actor(explores)
            actions, outputs, states = actor.act(self._last_obs, self._last_states, masks)
            acted.append(Acted(explores, actor.estimates, step, outputs))
            results.append((actions, states))
        if len(results) > 1:
            (agents, agent_states), acting = results[0], self.turns.acting
            agents[acting] = actions[acting]
            if states is not None:
                agent_states[acting] = states[acting]
        return results[0]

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

    def _step_tensor(self, name: str, step: Mapping[str, Any]) -> Any:
        """Return one of the tensors that SB3 has at each step, from the other locals of that step."""
        if name == "obs_tensor":
            return obs_as_tensor(step["last_obs"], self.device)
        latest = [own for own in step["acted"][-2:] if own.step == step["n_steps"]]
        log_probs, values = zip(*(own.estimates(own.outputs, step["actions"]) for own in latest), strict=True)
        acting = self._acting(step["n_steps"])
        if name == "log_probs":
            array = np.where(acting, log_probs[-1], log_probs[0])
        elif any(own is None for own in values):  # the NumPy back end acts without its critic
            array = self._values(with_states(self._last_obs, self._last_states), acting)[:, None]
        else:
            array = np.where(acting, values[-1], values[0])[:, None]
        return obs_as_tensor(array, self.device)

    def _acting(self, index: Any) -> np.ndarray:
        """Tell where the explorer acted, for an index of the rollout's [steps, environments]."""
        buffer = self.rollout_buffer
        return (np.broadcast_to(False, buffer.rewards.shape) if buffer.exploring is None else buffer.exploring)[index]

    def _values(self, inputs: Any, acting: np.ndarray) -> np.ndarray:
        """Return the task's value of each row, by the critic of the policy that acts there."""
        if not acting.any():
            return self._actor_critic(False).values(inputs)
        values = np.empty(len(acting), np.float32)
        for explores in (False, True):
            if len(rows := np.flatnonzero(acting == explores)):
                values[rows] = self._actor_critic(explores).values(take(inputs, rows))
        return values

    def _store_estimates(self, acted: list[Acted]) -> None:
        """Fill in the buffer's log-probabilities and values, in one pass a player unless its actor has been changed."""
        buffer, acting = self.rollout_buffer, self._acting(...)
        has_values = not (self._standardizers and self._n_updates == 0)  # the inputs have only now been measured
        for (explores, estimates), group in groupby(sorted(acted, key=itemgetter(0)), itemgetter(0, 1)):
            _, _, steps, outputs = map(list, zip(*group, strict=True))
            log_probs, values = estimates(np.concatenate(outputs), buffer.in_order(buffer.actions[steps]))
            is_own, has_values = acting[steps] == explores, has_values and values is not None
            for column, own in (buffer.log_probs, log_probs), (buffer.values, values):
                if own is not None:
                    column[steps] = np.where(is_own, own.reshape(is_own.shape), column[steps])
        if not has_values:
            buffer.values[:] = self._over_rollout(self._values, acting)

    def _over_rollout(self, critic: Callable[..., np.ndarray], *columns: np.ndarray) -> np.ndarray:
        """Return a critic's value of each step in the buffer, as [steps, environments].

        :param columns: further arguments of the critic, in that shape too
        """
        buffer = self.rollout_buffer
        inputs = buffer.in_order((with_states(buffer.observations, buffer.states), *columns))
        return self._in_parts(critic, buffer.rewards.size, *inputs).reshape(buffer.rewards.shape)

    def _in_parts(self, critic: Callable[..., np.ndarray], rows: int, *inputs: Any) -> np.ndarray:
        size = rows_at_once(self.observation_space)
        return np.concatenate([critic(*take(inputs, slice(start, start + size))) for start in range(0, rows, size)])


def _finals_at_time_limits(
    step: int, dones: np.ndarray, infos: Any, states: np.ndarray | None
) -> Iterator[tuple[tuple[int, int], Observations]]:
    for env in dones.nonzero()[0].tolist():
        final = infos[env].get("terminal_observation")
        if final is not None and infos[env].get("TimeLimit.truncated", False):
            yield (step, env), with_states(as_row(final), None if states is None else states[[env]])
