"""Two changes to SB3's own classes, without which a run would fail on a sound task. Stored models name these."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, Schedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore.features.spaces import finite_bounds


class EarlyHerReplayBuffer(HerReplayBuffer):
    """Samples the episodes under way until one has ended, where SB3's raises an error."""

    #: So our algorithms may draw from it as they do from SB3's own.
    relabels_as_stock = True

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:  # type: ignore[override]
        if self.ep_length.any():
            return super().sample(batch_size, env)
        # No episode has ended, so all began together, and each fills its column.
        self.ep_length[: self.size()] = self.size()
        starts, self.ep_start = self.ep_start, np.full_like(self.ep_start, self.pos if self.full else 0)
        try:
            return super().sample(batch_size, env)
        finally:
            self.ep_length[:], self.ep_start = 0, starts


class ScaledActionsPolicy(ActorCriticPolicy):
    """Learns a Gaussian as if the actions' bounds were ±1, and acts in the task's own units."""

    action_centre: th.Tensor
    action_scale: th.Tensor

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        centre, scale = (th.tensor(array, dtype=th.float32) for array in _centre_and_scale(self.action_space))
        self.register_buffer("action_centre", centre)
        self.register_buffer("action_scale", scale)
        self.log_std.data += scale.log()
        self.action_net.register_forward_hook(self._to_units)

    def _to_units(self, _layer: Any, _inputs: Any, means: th.Tensor) -> th.Tensor:
        return th.addcmul(self.action_centre, means, self.action_scale)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Weights that come without a scale are those of a stock policy, and already answer in the task's units."""
        plain = {"action_centre": th.zeros_like(self.action_centre), "action_scale": th.ones_like(self.action_scale)}
        return super().load_state_dict(plain | state_dict, *args, **kwargs)


def _centre_and_scale(space: Any) -> tuple[np.ndarray, np.ndarray]:
    low, width, bounded = finite_bounds(space)
    return np.where(bounded, low + width / 2, 0), np.where(bounded, width / 2, 1)


def with_scaled_actions(policy: type, action_space: spaces.Space) -> type:
    """Return a subclass of one of the libraries' Gaussian policies that scales its actions, if they need that."""
    if not (
        isinstance(action_space, spaces.Box) and policy.__module__.startswith(("stable_baselines3", "sb3_contrib"))
    ):
        return policy
    centre, scale = _centre_and_scale(action_space)
    if not centre.any() and (scale == 1).all():
        return policy
    bases = (ScaledActionsPolicy,) if policy is ActorCriticPolicy else (ScaledActionsPolicy, policy)
    return type(f"Scaled{policy.__name__}", bases, {})
