"""The built-in bonuses, a file each."""

from sb3_explore.bonuses.coin_flip import CoinFlip
from sb3_explore.bonuses.count import CountBonus
from sb3_explore.bonuses.disagreement import Disagreement
from sb3_explore.bonuses.e3b import E3B
from sb3_explore.bonuses.episodic_count import EpisodicCount
from sb3_explore.bonuses.etd import ETD
from sb3_explore.bonuses.icm import ICM
from sb3_explore.bonuses.names import BONUSES, make_bonus
from sb3_explore.bonuses.ngu import NGU
from sb3_explore.bonuses.normalized import Normalized
from sb3_explore.bonuses.noveld import NovelD
from sb3_explore.bonuses.re3 import RE3
from sb3_explore.bonuses.ride import RIDE
from sb3_explore.bonuses.rnd import RND
from sb3_explore.bonuses.simhash import SimHash
from sb3_explore.bonuses.tile_count import TileCount

__all__ = [
    "BONUSES",
    "E3B",
    "ETD",
    "ICM",
    "NGU",
    "RE3",
    "RIDE",
    "RND",
    "CoinFlip",
    "CountBonus",
    "Disagreement",
    "EpisodicCount",
    "Normalized",
    "NovelD",
    "SimHash",
    "TileCount",
    "make_bonus",
]
