"""PPO's gradient steps on one rollout."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.utils import FloatSchedule, explained_variance

from sb3_explore.algorithms.actor_critic import ActorCritic, Outputs
from sb3_explore.algorithms.buffers import BonusColumns
from sb3_explore.algorithms.recurrent import with_states
from sb3_explore.core.transitions import take
from sb3_explore.features.spaces import batches_at_once
from sb3_explore.formulas.losses import clipped_surrogate, value_loss
from sb3_explore.formulas.returns import normalized_advantages


def run_epochs(
    model: PPO, network: ActorCritic, buffer: BonusColumns, ent_coef: float, value_learning_rate: float | None
) -> dict[str, float]:
    """Descend on L = the clipped surrogate loss − ent_coef·entropy + vf_coef·(each critic's squared error).

    :param value_learning_rate: the task critic's, if it is not the policy's
    :return: SB3's figures under ``train/``, and the bonus critic's
    """
    progress = model._current_progress_remaining
    clip_range = FloatSchedule(model.clip_range)(progress)
    clip_range_vf = None if model.clip_range_vf is None else FloatSchedule(model.clip_range_vf)(progress)
    seen: dict[str, list[Any]] = defaultdict(list)  # for the log, with one entry a minibatch
    is_past_target_kl = False
    for epoch in range(model.n_epochs):
        model._n_updates += 1
        first_of_epoch = len(seen["ratios"])
        for inputs, old_log_probs, advantages, old_values, returns, bonus_returns in _minibatches(
            model, network, buffer
        ):
            log_probs, entropies, values, bonus_values = network.forward(inputs)
            ratios = np.exp(log_probs - old_log_probs)
            of_policy = clipped_surrogate(ratios, advantages, clip_range)
            of_critic = value_loss(values, returns, model.vf_coef, old_values, clip_range_vf)
            seen["ratios"].append(ratios)
            seen["entropies"].append(entropies)
            seen["policy_gradient_loss"].append(of_policy.value)
            seen["value_loss"].append(of_critic.value)
            bonus_gradient = None
            if bonus_values is not None:
                # A bonus that came in the middle of the rollout has no returns yet.
                targets = bonus_values if buffer.bonus_returns is None else bonus_returns
                bonus_loss, bonus_gradient = value_loss(bonus_values, targets, model.vf_coef)
                seen["bonus_value_loss"].append(bonus_loss)
            if is_past_target_kl := model.target_kl is not None and _approx_kl(ratios) > 1.5 * model.target_kl:
                break
            of_entropies = -ent_coef / len(ratios)
            network.backward(Outputs(of_policy.gradient, of_entropies, of_critic.gradient, bonus_gradient))
            network.step(model.max_grad_norm, value_learning_rate)
        if is_past_target_kl:
            if model.verbose >= 1:
                print(f"Early stopping at step {epoch} due to reaching max kl: {_approx_kl(ratios):.2f}")
            break
    metrics = {"clip_range": clip_range, "approx_kl": _approx_kl(np.concatenate(seen["ratios"][first_of_epoch:]))}
    metrics["clip_fraction"] = float(np.mean(np.abs(np.concatenate(seen.pop("ratios")) - 1) > clip_range))
    if clip_range_vf is not None:
        metrics["clip_range_vf"] = clip_range_vf
    return metrics | _loss_metrics(model, ent_coef, seen) | _fit_metrics(model, buffer)


def _minibatches(model: PPO, network: ActorCritic, buffer: BonusColumns) -> Iterator[tuple[Any, ...]]:
    """Yield one epoch: the inputs, old log-probabilities, advantages, old values, returns and bonus returns."""
    size = model.batch_size
    # One large sample, cut into views, costs less than a sample for each minibatch.
    for data in buffer.get(size * batches_at_once(buffer.observation_space, size)):
        columns = data.old_log_prob, data.advantages, data.old_values, data.returns
        log_probs, advantages, values, returns = (column.numpy(force=True) for column in columns)
        if model.normalize_advantage:
            advantages = normalized_advantages(advantages, size)
        bonus_returns = returns if buffer.bonus_returns is None else buffer.bonus_returns.T.take(buffer.sampled_rows)
        cuts = [slice(start, start + size) for start in range(0, len(returns), size)]
        observations = with_states(data.observations, buffer.sampled_states())
        inputs = ([take(x, rows) for rows in cuts] for x in network.encode(observations, data.actions))
        others = ([x[rows] for rows in cuts] for x in (log_probs, advantages, values, returns, bonus_returns))
        yield from zip(zip(*inputs, strict=True), *others, strict=True)


def _loss_metrics(model: PPO, ent_coef: float, seen: dict[str, list[Any]]) -> dict[str, float]:
    """Return each term's mean over the minibatches, and the whole loss of the last."""
    entropies = seen.pop("entropies")
    last = {name: values[-1] for name, values in seen.items()}
    of_critics = model.vf_coef * (last["value_loss"] + last.get("bonus_value_loss", 0))
    return {name: float(np.mean(values)) for name, values in seen.items()} | {
        "entropy_loss": -float(np.concatenate(entropies).mean()),
        "loss": last["policy_gradient_loss"] - ent_coef * float(entropies[-1].mean()) + of_critics,
    }


def _fit_metrics(model: PPO, buffer: BonusColumns) -> dict[str, float]:
    metrics = {"explained_variance": explained_variance(buffer.values.ravel(), buffer.returns.ravel())}
    if buffer.bonus_values is not None and buffer.bonus_returns is not None:
        metrics["bonus_explained_variance"] = explained_variance(
            buffer.bonus_values.ravel(), buffer.bonus_returns.ravel()
        )
    if hasattr(model.policy, "log_std"):
        metrics["std"] = model.policy.log_std.exp().mean().item()
    return metrics


def _approx_kl(ratios: np.ndarray) -> float:
    return float(np.mean(ratios - 1 - np.log(ratios)))
