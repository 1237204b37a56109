"""Telling whether training could go on from a model. One that could not must never replace a saved one."""

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.core import Bonus, Transitions

DIVERGED = "Training has diverged: the policy's weights are NaN or huge. Lower the learning_rate."
# Beyond these, a few layers or one variance overflow float32, although the weights themselves are finite.
_LARGEST_WEIGHT, _LARGEST_LOG_STD = 1e6, 40
#: A deep network overflows sooner. Once torch has raised an error, weights this large are taken for its cause.
SUSPECT_WEIGHT = 1e3


def has_diverged(model: BaseAlgorithm, largest_weight: float = _LARGEST_WEIGHT) -> bool:
    return not all(
        (weights.abs() < (_LARGEST_LOG_STD if name.endswith("log_std") else largest_weight)).all()
        for name, weights in model.policy.named_parameters()
    )


def require_sound(model: BaseAlgorithm, bonus: Bonus | None, steps: Transitions | None) -> None:
    """Raise ``FloatingPointError`` if the policy, the normaliser or the bonus is spoilt.

    :param steps: for the bonus to score. Its state may hold infinities on purpose, so it is judged by what it gives.
    """
    if has_diverged(model):
        raise FloatingPointError(DIVERGED)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        of_observations = vars(normalizer).get("obs_rms", {})
        moments = of_observations.values() if isinstance(of_observations, dict) else [of_observations]
        if not all(np.isfinite(each.var).all() for each in [*moments, normalizer.ret_rms]):
            raise FloatingPointError("VecNormalize's statistics have overflowed. Scale the observations or rewards.")
    if bonus is not None and steps is not None and not np.isfinite(bonus.score(steps)).all():
        raise FloatingPointError(
            f"The bonus {type(bonus).__name__} gives NaN or infinity. If it has networks, lower its learning_rate."
        )
