"""PPO's gradient steps on one rollout."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.utils import FloatSchedule, explained_variance

from sb3_explore.algorithms.actor_critic import ActorCritic, Outputs
from sb3_explore.algorithms.buffers import BonusColumns
from sb3_explore.core.transitions import take
from sb3_explore.features.spaces import batches_at_once
from sb3_explore.formulas.losses import clipped_surrogate, value_loss
from sb3_explore.formulas.returns import normalized_advantages


class PPOUpdate:
    """Descends on L = the clipped surrogate loss − ent_coef·entropy + vf_coef·(each critic's squared error).

    :param model: gives the settings
    :param value_learning_rate: the task critic's, if it is not the policy's
    """

    def __init__(
        self, model: PPO, network: ActorCritic, buffer: BonusColumns, value_learning_rate: float | None
    ) -> None:
        self._model, self._network, self._buffer, self._value_learning_rate = (
            model,
            network,
            buffer,
            value_learning_rate,
        )
        progress = model._current_progress_remaining
        self._clip_range = FloatSchedule(model.clip_range)(progress)
        self._clip_range_vf = None if model.clip_range_vf is None else FloatSchedule(model.clip_range_vf)(progress)
        # For the log, with one entry a minibatch.
        self._ratios: list[np.ndarray] = []
        self._entropies: list[np.ndarray] = []
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._first_of_epoch = 0

    def _minibatches(self) -> Iterator[tuple[Any, ...]]:
        """Yield one epoch: the inputs, old log-probabilities, advantages, old values, returns and bonus returns."""
        buffer, size = self._buffer, self._model.batch_size
        # One large sample, cut into views, costs less than a sample for each minibatch.
        for data in buffer.get(size * batches_at_once(buffer.observation_space, size)):
            log_probs, advantages, values, returns = (
                column.numpy(force=True)
                for column in (data.old_log_prob, data.advantages, data.old_values, data.returns)
            )
            if self._model.normalize_advantage:
                advantages = normalized_advantages(advantages, size)
            bonus_returns = (
                returns if buffer.bonus_returns is None else buffer.bonus_returns.T.take(buffer.sampled_rows)
            )
            cuts = [slice(start, start + size) for start in range(0, len(returns), size)]
            inputs = ([take(x, rows) for rows in cuts] for x in self._network.encode(data.observations, data.actions))
            others = ([x[rows] for rows in cuts] for x in (log_probs, advantages, values, returns, bonus_returns))
            yield from zip(zip(*inputs, strict=True), *others, strict=True)

    def run_epoch(self) -> float | None:
        """Take a step on each minibatch. If one is past ``target_kl``, stop there and return its estimate."""
        model, network, losses = self._model, self._network, self._losses
        self._first_of_epoch = len(self._ratios)
        for inputs, old_log_probs, advantages, old_values, returns, bonus_returns in self._minibatches():
            log_probs, entropies, values, bonus_values = network.forward(inputs)
            ratios = np.exp(log_probs - old_log_probs)
            of_policy = clipped_surrogate(ratios, advantages, self._clip_range)
            of_critic = value_loss(values, returns, model.vf_coef, old_values, self._clip_range_vf)
            self._ratios.append(ratios)
            self._entropies.append(entropies)
            losses["policy_gradient_loss"].append(of_policy.value)
            losses["value_loss"].append(of_critic.value)
            bonus_gradient = None
            if bonus_values is not None:
                bonus_loss, bonus_gradient = value_loss(bonus_values, bonus_returns, model.vf_coef)
                losses["bonus_value_loss"].append(bonus_loss)
            if model.target_kl is not None and (kl := _approx_kl(ratios)) > 1.5 * model.target_kl:
                return kl
            network.backward(
                Outputs(of_policy.gradient, -model.ent_coef / len(ratios), of_critic.gradient, bonus_gradient)
            )
            network.step(model.max_grad_norm, self._value_learning_rate)
        return None

    def metrics(self) -> dict[str, float]:
        """Return SB3's figures under ``train/``, and the bonus critic's."""
        model, buffer = self._model, self._buffer
        last = {name: values[-1] for name, values in self._losses.items()}
        of_critics = model.vf_coef * (last["value_loss"] + last.get("bonus_value_loss", 0))
        metrics = {name: float(np.mean(values)) for name, values in self._losses.items()} | {
            "loss": last["policy_gradient_loss"] - model.ent_coef * float(self._entropies[-1].mean()) + of_critics,
            "entropy_loss": -float(np.concatenate(self._entropies).mean()),
            "approx_kl": _approx_kl(np.concatenate(self._ratios[self._first_of_epoch :])),
            "clip_fraction": float(np.mean(np.abs(np.concatenate(self._ratios) - 1) > self._clip_range)),
            "clip_range": self._clip_range,
            "explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel()),
        }
        if self._clip_range_vf is not None:
            metrics["clip_range_vf"] = self._clip_range_vf
        if buffer.bonus_values is not None and buffer.bonus_returns is not None:
            metrics["bonus_explained_variance"] = explained_variance(
                buffer.bonus_values.ravel(), buffer.bonus_returns.ravel()
            )
        if hasattr(model.policy, "log_std"):
            metrics["std"] = model.policy.log_std.exp().mean().item()
        return metrics


def _approx_kl(ratios: np.ndarray) -> float:
    return float(np.mean(ratios - 1 - np.log(ratios)))
