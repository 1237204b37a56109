"""Exploration via elliptical episodic bonuses (Henaff et al., 2022)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from sb3_explore.bonuses.fields import layer_width, number, seed_setting
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Dynamics
from sb3_explore.core import EpisodeMemory, Observations, Transitions
from sb3_explore.errors import check_size


class EllipseMemory(EpisodeMemory):
    """Keeps C⁻¹ for each environment, where C = λI + Σφφᵀ over the episode's observations."""

    def __init__(
        self, n_envs: int, features: Callable[[Observations], np.ndarray], dim: int, ridge: float, most: float
    ) -> None:
        check_size("E3B's memory, n_envs × feature_dim × feature_dim,", n_envs, dim, dim, limit=500_000_000)
        self._features, self._most = features, most
        self._empty = np.eye(dim) / ridge
        self._inverses = np.tile(self._empty, (n_envs, 1, 1))

    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        inverses = np.tile(self._empty, (len(envs), 1, 1))
        _score_and_add(inverses, self._features(observations))
        self._inverses[envs] = inverses

    def visit(self, step: Transitions) -> np.ndarray:
        return np.minimum(_score_and_add(self._inverses, self._features(step.next_observations)), self._most)


def _score_and_add(inverses: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return φᵀC⁻¹φ for each environment, and add φφᵀ to its C in place (Sherman–Morrison)."""
    solved = np.einsum("eij,ej->ei", inverses, features)
    scores = np.maximum(np.einsum("ei,ei->e", features, solved), 0)
    solved /= np.sqrt(1 + scores)[:, None]  # split over both sides, so that C⁻¹ stays exactly symmetric
    inverses -= np.einsum("ei,ej->eij", solved, solved)
    return scores


@dataclass(eq=False, kw_only=True)
class E3B(LearnedBonus):
    """ξ = φ(s′)ᵀC⁻¹φ(s′): how far s′ lies outside the ellipse of the episode's earlier observations.

    It is worked out when the step is collected, with the features φ of that moment.

    :param ridge: λ in C = λI + Σφφᵀ
    :param feature_dim: how many numbers φ gives
    :param max_score: a higher ξ counts as this; without a cap, the first steps of an episode dwarf the rest
    :param seed: of the networks; derived from the model's if left out
    """

    ridge: float = number(0.1, above=True)
    feature_dim: int = layer_width(32)
    max_score: float | None = number(1.0, above=True, optional=True)
    seed: int | None = seed_setting()
    # Features that move quickly make every state look new to the episode's ellipse.
    learning_rate: float = 1e-4
    batch_size: int | None = 512

    def _make_networks(self) -> dict[str, nn.Module]:
        self.dynamics = Dynamics(self.inputs, self.action_inputs, self.net_arch, self.feature_dim)
        return self.dynamics.networks

    def make_memory(self, n_envs: int) -> EpisodeMemory:
        return EllipseMemory(n_envs, self.dynamics.features, self.feature_dim, self.ridge, self.max_score or np.inf)

    def _score(self, batch: Transitions) -> np.ndarray:
        return np.array(batch.factors())

    def _learn(self, batch: Transitions) -> float:
        return self.dynamics.learn(batch)
