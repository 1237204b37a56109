"""PPO's gradient steps on one rollout (Schulman et al., 2017)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_explore.algorithms.ppo_networks import ActorCritic, Outputs, with_states
from sb3_explore.core.transitions import map_arrays, put, take
from sb3_explore.errors import UsageError
from sb3_explore.experience.rollout import DualRolloutBuffer
from sb3_explore.features.spaces import finite_bounds, rows_at_once
from sb3_explore.formulas.losses import clipped_surrogate, value_loss
from sb3_explore.formulas.returns import normalized_advantages

# SB3 adds this to the variance of gSDE, which is in the units of the actions.
_SDE_EPSILON = 1e-6


class Minibatch(NamedTuple):
    """``bonus_returns`` is None if the rollout had no bonus, and ``masks`` if the task has none."""

    inputs: Any
    old_log_probs: np.ndarray
    advantages: np.ndarray
    old_values: np.ndarray
    returns: np.ndarray
    bonus_returns: np.ndarray | None
    masks: np.ndarray | None = None


class PPOSettings(NamedTuple):
    """SB3's keywords, with each schedule at its present value."""

    clip_range: float
    clip_range_vf: float | None
    ent_coef: float
    vf_coef: float
    target_kl: float | None
    max_grad_norm: float
    value_learning_rate: float | None


class PPOMetrics(NamedTuple):
    """Of one minibatch, before its step. Past ``target_kl``, no step is taken."""

    ratios: np.ndarray
    entropies: np.ndarray
    policy_gradient_loss: float
    value_loss: float
    bonus_value_loss: float | None
    is_past_target_kl: bool


def update_ppo(network: ActorCritic, batch: Minibatch, settings: PPOSettings) -> PPOMetrics:
    """Descend on L = the clipped surrogate loss − ent_coef·entropy + vf_coef·(each critic's squared error)."""
    log_probs, entropies, values, bonus_values = network.forward(batch.inputs, batch.masks)
    ratios = np.exp(log_probs - batch.old_log_probs)
    policy = clipped_surrogate(ratios, batch.advantages, settings.clip_range)
    critic = value_loss(values, batch.returns, settings.vf_coef, batch.old_values, settings.clip_range_vf)
    bonus_loss = grad_bonus_values = None
    if bonus_values is not None:
        # A bonus that came in the middle of the rollout has no returns yet.
        targets = bonus_values if batch.bonus_returns is None else batch.bonus_returns
        bonus_loss, grad_bonus_values = value_loss(bonus_values, targets, settings.vf_coef)
    is_past_target_kl = settings.target_kl is not None and approx_kl(ratios) > 1.5 * settings.target_kl
    if not is_past_target_kl:
        network.backward(Outputs(policy.gradient, -settings.ent_coef / len(ratios), critic.gradient, grad_bonus_values))
        network.step(settings.max_grad_norm, settings.value_learning_rate)
    return PPOMetrics(ratios, entropies, policy.value, critic.value, bonus_loss, is_past_target_kl)


def approx_kl(ratios: np.ndarray) -> float:
    return float(np.mean(ratios - 1 - np.log(ratios)))


def summarize_epochs(epochs: Sequence[Sequence[PPOMetrics]], settings: PPOSettings) -> dict[str, float]:
    """Return SB3's figures under ``train/``: each term's mean, the last epoch's KL and the last minibatch's loss."""
    ratios, entropies, policy, critic, bonus, _ = zip(*(metrics for epoch in epochs for metrics in epoch), strict=True)
    of_critics = settings.vf_coef * (critic[-1] + (bonus[-1] or 0))
    figures = {
        "clip_range": settings.clip_range,
        "clip_range_vf": settings.clip_range_vf,
        "approx_kl": approx_kl(np.concatenate(ratios[-len(epochs[-1]) :])),
        "clip_fraction": np.mean(np.abs(np.concatenate(ratios) - 1) > settings.clip_range),
        "policy_gradient_loss": np.mean(policy),
        "value_loss": np.mean(critic),
        "bonus_value_loss": None if bonus[-1] is None else np.mean(bonus),
        "entropy_loss": -np.concatenate(entropies).mean(),
        "loss": policy[-1] - settings.ent_coef * entropies[-1].mean() + of_critics,
    }
    return {name: float(value) for name, value in figures.items() if value is not None}


class ActionUnits:
    """The map from [−1, 1] to a Box's bounds, for a Gaussian policy.

    The policy always acts in the task's units, so it stays a stock one. Only while it trains is its last layer put
    into the units of [−1, 1], so that an optimiser's step has the same effect whatever the bounds.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        space: Any = policy.action_space
        low, width, is_bounded = finite_bounds(space)
        has_range = is_bounded & (space.high > space.low).ravel()
        centre = np.where(has_range, low + width / 2, np.clip(0, space.low, space.high).ravel())
        half_width = np.where(has_range, width / 2, 1)
        # Two forms of gSDE have no log_std for each action, and their actions can only be shifted.
        has_own_std = policy.log_std.shape[-1] == len(low) and not getattr(policy.action_dist, "use_expln", False)
        if not has_own_std:
            if np.abs(np.log10(half_width)).max() > 1:
                raise UsageError(
                    f"With use_expln or without full_std, gSDE cannot fit its noise to the actions {space}. "
                    "Leave those keywords out, or add the wrapper gymnasium.wrappers.RescaleAction."
                )
            half_width = np.ones(len(low))
        self._distribution = vars(policy.action_dist) if policy.use_sde and has_own_std else {}
        self.centre, self.half_width = (th.tensor(np.float32(x), device=policy.device) for x in (centre, half_width))
        head: Any = policy.action_net
        #: Each parameter, with its factor and its shift.
        self._maps: list[Any] = [(head.weight, self.half_width[:, None], 0), (head.bias, self.half_width, self.centre)]
        self._maps += [(policy.log_std, 1, self.half_width.log())] if has_own_std else []

    @classmethod
    def of(cls, policy: ActorCriticPolicy) -> "ActionUnits | None":
        """Return None if the policy needs no such map, or is not one that it suits."""
        head, is_gaussian = getattr(policy, "action_net", None), hasattr(policy, "log_std") and not policy.squash_output
        if not (isinstance(policy.action_space, spaces.Box) and is_gaussian):
            return None
        if not isinstance(head, nn.Linear) or head.bias is None:
            return None
        units = cls(policy)
        return units if units.centre.any() or (units.half_width != 1).any() else None

    def stretch_policy(self) -> None:
        """Have a new policy, which was made for [−1, 1], cover the bounds."""
        for parameter, factor, shift in self._maps:
            parameter.data.mul_(factor).add_(shift)
        self._distribution["epsilon"] = _SDE_EPSILON * self.half_width**2

    @contextmanager
    def unit_policy(self) -> Iterator[None]:
        """Have the policy act in [−1, 1] meanwhile. Only what it learns is mapped back, so no rounding builds up."""
        before = [parameter.data.clone() for parameter, _, _ in self._maps]
        starts = [parameter.data.sub_(shift).div_(factor).clone() for parameter, factor, shift in self._maps]
        self._distribution["epsilon"] = _SDE_EPSILON
        try:
            yield
        finally:
            self._distribution["epsilon"] = _SDE_EPSILON * self.half_width**2
            for (parameter, factor, _), start, own in zip(self._maps, starts, before, strict=True):
                parameter.data.sub_(start).mul_(factor).add_(own)

    def unit_actions(self, actions: np.ndarray) -> np.ndarray:
        return (actions - self.centre.numpy(force=True)) / self.half_width.numpy(force=True)

    def unit_log_probs(self, log_probs: np.ndarray) -> np.ndarray:
        return log_probs + self.half_width.log().sum().item()


#: Steps by column: ``inputs``, ``actions``, ``log_probs``, ``advantages``, ``values``, ``returns`` and any named ones.
Rows: TypeAlias = dict[str, Any]


def shuffled_rows(buffer: DualRolloutBuffer, size: int | None, *columns: str) -> Iterator[Rows]:
    """Yield what the buffer's own ``get`` does, with these named columns."""
    for data in buffer.get(size):
        tensors = data.actions, data.old_log_prob, data.advantages, data.old_values, data.returns
        names = "actions", "log_probs", "advantages", "values", "returns"
        rows = {name: tensor.numpy(force=True) for name, tensor in zip(names, tensors, strict=True)}
        rows |= buffer.sampled_columns("states", "bonus_returns", "masks", *columns)
        yield rows | {"inputs": with_states(data.observations, rows.pop("states", None))}


def rows_by_env(buffer: DualRolloutBuffer) -> Rows:
    """Return a rollout as arrays that list one environment after another.

    ``sequence_starts`` marks the rows that do not follow on from the one before. Players change only at such rows.
    """
    rows: Rows = {}
    for sampled in shuffled_rows(buffer, rows_at_once(buffer.observation_space), "task_rewards", "discounts"):
        part = map_arrays(lambda x: x.numpy(force=True) if th.is_tensor(x) else x, sampled)
        rows = rows or map_arrays(lambda x: np.empty((buffer.episode_starts.size, *x.shape[1:]), x.dtype), part)
        map_arrays(lambda whole, x: put(whole, buffer.sampled_indices, x), rows, part)
    starts, is_first = buffer.episode_starts.T > 0, np.arange(buffer.buffer_size) == 0
    return rows | {"episode_starts": starts.ravel(), "sequence_starts": (starts | is_first).ravel()}


def shuffled_sequences(rows: Rows, bptt_steps: int, size: int) -> Iterator[Rows]:
    """Shuffle rows in sequences of at most ``bptt_steps``, and yield ``size`` rows at a time."""
    count = len(rows["actions"])
    if bptt_steps == 1:
        order = np.random.permutation(count)
    else:
        # The cuts move, so that no two steps are apart in every epoch.
        starts = rows["sequence_starts"] | (np.arange(count) % bptt_steps == np.random.randint(bptt_steps))
        order = np.random.permutation(starts.sum())[starts.cumsum() - 1].argsort(kind="stable")
        rows = rows | {"inputs": (*rows["inputs"], starts)}
    return (take(rows, order[start : start + size]) for start in range(0, count, size))


def minibatches(
    rows: Rows, network: ActorCritic, size: int, normalizes: bool, units: ActionUnits | None
) -> Iterator[Minibatch]:
    """Cut rows into views. That costs less than a sample for each minibatch."""
    actions, log_probs, advantages = rows["actions"], rows["log_probs"], rows["advantages"]
    if units is not None:
        actions, log_probs = units.unit_actions(actions), units.unit_log_probs(log_probs)
    advantages = normalized_advantages(advantages, size) if normalizes else advantages
    cuts = [slice(start, start + size) for start in range(0, len(actions), size)]
    inputs = zip(*([take(x, cut) for cut in cuts] for x in network.encode(rows["inputs"], actions)), strict=True)
    others = log_probs, advantages, rows["values"], rows["returns"], rows.get("bonus_returns"), rows.get("masks")
    return map(Minibatch, inputs, *([None if x is None else x[cut] for cut in cuts] for x in others))
