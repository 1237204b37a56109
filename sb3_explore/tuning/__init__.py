"""Tuning with Optuna."""

from sb3_explore.tuning.objective import Objective
from sb3_explore.tuning.study import tune

__all__ = ["Objective", "tune"]
