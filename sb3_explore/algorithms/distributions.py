"""SB3's two common action distributions, without building and validating a torch distribution at every step."""

import math

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from torch.distributions import Categorical, Normal

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class DirectCategorical(CategoricalDistribution):
    def __init__(self, action_dim: int) -> None:
        self.action_dim = action_dim  # not the parent's, which in SB3 2.7 assigns to the property below

    def proba_distribution(self, action_logits: th.Tensor) -> "DirectCategorical":
        self.log_probs = action_logits.log_softmax(dim=-1)
        return self

    @property
    def distribution(self) -> Categorical:  # type: ignore[override]
        return Categorical(logits=self.log_probs)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        if actions.shape != self.log_probs.shape[:-1]:
            return super().log_prob(actions)
        return self.log_probs.gather(-1, actions.long().unsqueeze(-1)).view_as(actions)

    def entropy(self) -> th.Tensor:
        return -th.linalg.vecdot(self.log_probs.exp(), self.log_probs)

    def sample(self) -> th.Tensor:
        # The race of exponentials that th.multinomial runs, without its checks.
        return (self.log_probs.exp() / th.empty_like(self.log_probs).exponential_()).argmax(dim=-1)

    def mode(self) -> th.Tensor:
        return self.log_probs.argmax(dim=-1)


class DirectGaussian(DiagGaussianDistribution):
    def __init__(self, action_dim: int) -> None:
        self.action_dim = action_dim  # not the parent's, which in SB3 2.7 assigns to the property below

    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "DirectGaussian":
        self.mean, self.log_std, self.std = mean_actions, log_std, log_std.exp()
        return self

    @property
    def distribution(self) -> Normal:  # type: ignore[override]
        return Normal(self.mean, self.std)

    def log_prob(self, actions: th.Tensor) -> th.Tensor:
        return (-0.5 * ((actions - self.mean) / self.std).square() - (self.log_std + _LOG_SQRT_2PI)).sum(dim=-1)

    def entropy(self) -> th.Tensor:
        return (self.log_std + (0.5 + _LOG_SQRT_2PI)).sum().expand(len(self.mean))

    def sample(self) -> th.Tensor:
        return th.addcmul(self.mean, th.randn_like(self.mean), self.std)

    def mode(self) -> th.Tensor:
        return self.mean
