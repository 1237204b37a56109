"""The built-in bonuses, a file each."""

from sb3_explore.bonuses.count import CountBonus
from sb3_explore.bonuses.episodic_count import EpisodicCount
from sb3_explore.bonuses.names import BONUSES, make_bonus
from sb3_explore.bonuses.normalized import Normalized
from sb3_explore.bonuses.rnd import RND

__all__ = ["BONUSES", "RND", "CountBonus", "EpisodicCount", "Normalized", "make_bonus"]
