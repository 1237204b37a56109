"""DQN's exploration by randomised values, in the manner of HyperAgent (Li et al., 2024)."""

from dataclasses import dataclass

import numpy as np

from sb3_explore.core import Observations
from sb3_explore.formulas.randomized_values import optimistic_values, prior_spreads, regression_targets
from sb3_explore.networks import Network


@dataclass(eq=False)
class RandomizedValues:
    """Turns a Q-network's outputs into action values, with a frozen ``prior`` and random indices."""

    prior: Network
    index_dim: int
    prior_scale: float
    n_indices: int

    def draw_indices(self, *shape: int) -> np.ndarray:
        return np.random.standard_normal((*shape, self.n_indices, self.index_dim)).astype(np.float32)

    def _spreads(self, observations: Observations) -> np.ndarray:
        return prior_spreads(self.prior.predict(self.prior.encode(observations)), self.index_dim, self.prior_scale)

    def values(self, observations: Observations, indices: np.ndarray, *outputs: np.ndarray) -> list[np.ndarray]:
        """Return the optimistic values by each network's ``outputs`` for these observations."""
        spreads = self._spreads(observations)
        return [optimistic_values(own, spreads, self.prior_scale, indices) for own in outputs]

    def targets(self, observations: Observations, actions: np.ndarray, td_targets: np.ndarray) -> np.ndarray:
        return regression_targets(td_targets, self._spreads(observations), actions)
