"""A user's own classes, which the stored models in the fixtures name. They must not move."""

import numpy as np
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore import ETD, ICM, RE3, Bonus, CoinFlip, CountBonus, SimHash, TileCount


class Tally(Bonus):
    """It has no ``state_dict``, so a model's zip holds it as a pickle."""

    def __init__(self):
        self.steps = 0

    def score(self, batch):
        return np.full(len(batch), 100 / (100 + self.steps))

    def update(self, batch):
        self.steps += len(batch)


class Learned(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.Linear(2, 4)

    def forward(self, observations):
        return self.layer(observations).tanh()


# A subclass of a built-in bonus, multiplied by a Tally, is pickled with all its internals.
class OwnCount(CountBonus):
    pass


class OwnSimHash(SimHash):
    pass


class OwnTileCount(TileCount):
    pass


class OwnRE3(RE3):
    pass


class OwnICM(ICM):
    pass


class OwnETD(ETD):
    pass


class OwnCoinFlip(CoinFlip):
    pass
