"""Adapters that join any bonus to any learner."""

from sb3_explore.attach.callback import BonusCallback
from sb3_explore.attach.wrappers import BonusWrapper, VecBonusWrapper

__all__ = ["BonusCallback", "BonusWrapper", "VecBonusWrapper"]
