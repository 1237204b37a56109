"""An MDP whose transitions and rewards are linear in known features."""

import numpy as np
from numpy.typing import ArrayLike

from sb3_explore.errors import UsageError, check_size
from sb3_explore.tabular.problems import checks
from sb3_explore.tabular.problems.kernels import Kernel, LowRankKernel
from sb3_explore.tabular.problems.mdp import FiniteMDP


class LinearMDP(FiniteMDP):
    """P_h(s' | s, a) = μ_h(s')·φ(s, a) and r_h(s, a) = θ_h·φ(s, a).

    Planning and evaluation go through the d features: the S×A×S model is never formed.

    :param features: φ as [S, A, d]
    :param measures: μ as [S, d] or [H, S, d]
    :param reward_weights: θ as [d] or [H, d]

    The other parameters are :class:`FiniteMDP`'s.
    """

    def __init__(
        self,
        features: ArrayLike,
        measures: ArrayLike,
        reward_weights: ArrayLike,
        horizon: int,
        initial: ArrayLike = 0,
        *,
        reward_range: tuple[float, float] | None = None,
    ) -> None:
        horizon = checks.check_horizon(horizon)
        self.features = checks.as_finite_array("features", features)
        if self.features.ndim != 3:
            raise UsageError(f"features must have shape [S, A, d], not {self.features.shape}.")
        n_states, n_actions, dimension = self.features.shape
        check_size("horizon × states × actions", horizon, n_states, n_actions)
        self.measures = checks.as_finite_array("measures", measures)
        checks.check_shape("measures", self.measures, "S, d", (n_states, dimension), horizon)
        self.reward_weights = checks.as_finite_array("reward_weights", reward_weights)
        checks.check_shape("reward_weights", self.reward_weights, "d", (dimension,), horizon)

        checks.check_totals("measures·features", self._combine(self.measures.sum(axis=-2)))
        rows = self.features.reshape(-1, dimension)
        kernels: list[Kernel] = []
        for step_measures in self.measures.reshape(-1, n_states, dimension):
            _check_not_negative(self.features, step_measures)
            kernels.append(LowRankKernel(rows, step_measures))
        rewards = checks.as_finite_array("rewards", self._combine(self.reward_weights))
        self._assemble(kernels, rewards, horizon, initial, reward_range)

    def weights(self, policy: ArrayLike | None = None) -> np.ndarray:
        """Return w_h = θ_h + μ_hᵀ·V_(h+1) as [H, d], so that Q_h = φ·w_h, for a policy or else the optimal one."""
        values = self.solve().values if policy is None else self.evaluate(policy)
        n_states, _, dimension = self.features.shape
        measures = self.measures.reshape(-1, n_states, dimension)[: self.horizon]
        return self.reward_weights.reshape(-1, dimension)[: self.horizon] + (values[1:, None] @ measures)[:, 0]

    def _combine(self, weights: np.ndarray) -> np.ndarray:
        return np.einsum("sad,...d->...sa", self.features, weights)


def _check_not_negative(features: np.ndarray, measures: np.ndarray) -> None:
    if features.min() >= 0 and measures.min() >= 0:
        return
    for state, state_features in enumerate(features):  # One state at a time keeps memory small.
        if (lowest := (state_features @ measures.T).min()) < -checks.TOLERANCE:
            raise UsageError(f"measures·features gives the negative probability {lowest:.9g} from state {state}.")
