"""Tuning with Optuna."""

from sb3_explore.tuning.alike import tune_and_compare
from sb3_explore.tuning.objective import Objective
from sb3_explore.tuning.study import tune

__all__ = ["Objective", "tune", "tune_and_compare"]
