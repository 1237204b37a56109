"""The bonus of Never Give Up (Badia et al., 2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from sb3_explore.bonuses.fields import layer_width, number, seed_setting, whole
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Distillation, Dynamics, distil, distillation_errors
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.errors import check_integer, check_size
from sb3_explore.features.moments import Moments
from sb3_explore.formulas.losses import squared_error, squared_norms

_CLUSTER_DISTANCE = 0.008  # neighbours nearer than this share of the mean count as the same state
_PSEUDO_COUNT = 0.001
_MOST_SIMILARITY = 8.0
_MEAN_WINDOW = 10_000  # steps; the features' scale drifts as they learn
_LEAST_MEAN = 1e-8  # keeps rounding errors from passing for distances while the agent has not moved


class NeighbourMemory(EpisodeMemory):
    """Keeps the features of each episode's last ``size`` observations, and gives 1/√(a soft count of near ones)."""

    def __init__(
        self, n_envs: int, features: Callable[[Observations], np.ndarray], dim: int, size: int, k: int, epsilon: float
    ) -> None:
        check_size("NGU's memory, n_envs × memory_size × feature_dim,", n_envs, size, dim, limit=1_000_000_000)
        self._features, self._size, self._k, self._epsilon = features, size, k, epsilon
        self._envs = np.arange(n_envs)
        self._points = np.zeros((n_envs, size, dim))
        self._squared_norms = np.full((n_envs, size), np.inf)  # an empty slot is infinitely far from everything
        self._lengths = np.zeros(n_envs, dtype=np.int64)
        # The mean distance to a neighbour outlives episodes. It is kept as a decaying sum and count.
        self._distance_sums, self._distance_counts = np.zeros(n_envs), np.zeros(n_envs)

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        self._squared_norms[envs], self._lengths[envs] = np.inf, 0
        self._add(envs, self._features(observations))

    def visit(self, step: Transitions) -> np.ndarray:
        points = self._features(step.next_observations)
        distances = self._nearest(points)
        relative = np.maximum(distances / self._update_mean(distances)[:, None] - _CLUSTER_DISTANCE, 0)
        similarity = np.sqrt((self._epsilon / (relative + self._epsilon)).sum(axis=1)) + _PSEUDO_COUNT
        self._add(self._envs, points)
        return np.where(similarity > _MOST_SIMILARITY, 0, 1 / similarity)

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        """Return the k smallest squared distances of each environment, as [environments, k]."""
        used = min(self._lengths.max(), self._size)
        distances = self._squared_norms[:, :used] - 2 * (self._points[:, :used] @ points[:, :, None])[:, :, 0]
        if used > self._k:
            distances = np.partition(distances, self._k - 1, axis=1)[:, : self._k]
        return distances + np.square(points).sum(axis=1, keepdims=True)

    def _update_mean(self, distances: np.ndarray) -> np.ndarray:
        found, kept = distances != np.inf, 1 - 1 / _MEAN_WINDOW
        self._distance_sums = kept * self._distance_sums + distances.sum(axis=1, where=found)
        self._distance_counts = kept * self._distance_counts + found.sum(axis=1)
        return np.maximum(self._distance_sums / self._distance_counts, _LEAST_MEAN)

    def _add(self, envs: np.ndarray, points: np.ndarray) -> None:
        slots = self._lengths[envs] % self._size
        self._points[envs, slots], self._squared_norms[envs, slots] = points, np.square(points).sum(axis=1)
        self._lengths[envs] += 1


@dataclass(eq=False, kw_only=True)
class NGU(LearnedBonus):
    """ξ = the episode's novelty of s′, from its nearest neighbours in learned features, times a lifelong multiplier.

    The multiplier is 1 + (e − mean)/deviation, kept within [1, ``max_multiplier``], where e is RND's error at s′.

    :param k: how many neighbours count
    :param kernel_epsilon: a neighbour counts half at about this share of the mean squared distance
    :param memory_size: how many of an episode's latest observations are kept
    :param max_multiplier: 1 leaves the episodic part alone
    :param output_dim: how many numbers each of RND's networks gives
    :param feature_dim: how many numbers φ gives
    :param seed: of the networks; derived from the model's if left out
    """

    k: int = whole(10)
    kernel_epsilon: float = number(1e-4, above=True)
    memory_size: int = whole(1000, high=1_000_000)
    max_multiplier: float = number(5.0, low=1)
    output_dim: int = layer_width(16)
    feature_dim: int = layer_width(32)
    seed: int | None = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("memory_size", self.memory_size, self.k)

    def _make_networks(self) -> dict[str, nn.Module]:
        self.dynamics = Dynamics(self.inputs, self.action_inputs, self.net_arch, self.feature_dim)
        self.distillation = Distillation(self.inputs, self.net_arch, self.output_dim)
        return self.dynamics.networks | {"distillation": self.distillation}

    def build(self) -> None:
        super().build()
        self.error_moments = Moments()

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        features = self.dynamics.features
        return NeighbourMemory(n_envs, features, self.feature_dim, self.memory_size, self.k, self.kernel_epsilon)

    def _score(self, batch: Transitions) -> np.ndarray:
        moments = self.error_moments
        if moments.count == 0 or moments.variance == 0:
            return np.array(batch.factors())
        errors = squared_norms(distillation_errors(self.distillation, self.inputs(batch.next_observations)))
        surprise = (errors - moments.mean) / math.sqrt(moments.variance)
        return batch.factors() * (1 + surprise).clip(1, self.max_multiplier)

    def _learn(self, batch: Transitions) -> float:
        loss, errors = distil(self.distillation, self.inputs(batch.next_observations), squared_error)
        self.error_moments.update(squared_norms(errors))
        return loss + self.dynamics.learn(batch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"error_moments": self.error_moments.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.error_moments = Moments(**state["error_moments"])
