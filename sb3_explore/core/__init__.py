"""What bonuses and algorithms agree on. Neither knows anything else about the other."""

from sb3_explore.core.bonus import Bonus, EpisodeMemory
from sb3_explore.core.product import Product
from sb3_explore.core.transitions import Observations, Transitions

__all__ = ["Bonus", "EpisodeMemory", "Observations", "Product", "Transitions"]
