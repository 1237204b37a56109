"""PPO's loss: its slope at each network's output, and its terms for the log."""

from dataclasses import dataclass, field

import torch as th


@dataclass
class Objective:
    """L = −mean(min(ratio·A, clip(ratio)·A)) − ent_coef·mean(entropy) + vf_coef·Σ mean((V − target)²).

    Autograd takes the slopes back through the networks. Taking it through L too would add a fifth to each step.
    """

    clip_range: float
    ent_coef: float
    vf_coef: float
    _seen: list[tuple[th.Tensor, ...]] = field(default_factory=list)

    def slopes(
        self,
        log_prob: th.Tensor,
        old_log_prob: th.Tensor,
        advantages: th.Tensor,
        entropy: th.Tensor,
        values_and_targets: list[tuple[th.Tensor, th.Tensor]],
    ) -> dict[th.Tensor, th.Tensor]:
        """Return ∂L/∂x for x = ``log_prob``, ``entropy`` and each critic's values, on one minibatch."""
        rows = advantages.numel()
        with th.no_grad():
            ratio = (log_prob - old_log_prob).exp_()
            gain = ratio * advantages
            clipped_gain = ratio.clamp(1 - self.clip_range, 1 + self.clip_range).mul_(advantages)
            slopes = {log_prob: (gain * (-1 / rows)).masked_fill_(clipped_gain < gain, 0)}
            errors = [values - targets for values, targets in values_and_targets]
            for (values, _), error in zip(values_and_targets, errors, strict=True):
                slopes[values] = error * (2 * self.vf_coef / rows)
            if self.ent_coef:
                slopes[entropy] = th.full_like(entropy, -self.ent_coef / rows)
        self._seen.append((ratio, gain, clipped_gain, entropy.detach(), *errors))
        return slopes

    def approx_kl(self, minibatches: int = 1) -> float:
        """Return the mean estimate over the latest minibatches."""
        ratio = th.cat([seen[0] for seen in self._seen[-minibatches:]])
        return (ratio - 1 - ratio.log()).mean().item()

    def metrics(self) -> dict[str, float]:
        """Return SB3's figures: the means over all minibatches so far, and the whole loss of the last."""
        terms, last = self._terms(self._seen), self._terms(self._seen[-1:])
        value_loss = last["value_loss"] + last.get("bonus_value_loss", 0)
        loss = last["policy_gradient_loss"] + self.ent_coef * last["entropy_loss"] + self.vf_coef * value_loss
        return terms | {"loss": loss, "clip_range": self.clip_range}

    def _terms(self, seen: list[tuple[th.Tensor, ...]]) -> dict[str, float]:
        ratio, gain, clipped_gain, entropy, *errors = map(th.cat, zip(*seen, strict=True))
        rows = {
            "policy_gradient_loss": -th.minimum(gain, clipped_gain),
            "entropy_loss": -entropy,
            "clip_fraction": ((ratio - 1).abs() > self.clip_range).float(),
        } | {name: error.square() for name, error in zip(("value_loss", "bonus_value_loss"), errors, strict=False)}
        return {name: values.mean().item() for name, values in rows.items()}
