"""A bonus of the user's own."""

from typing import ClassVar

import numpy as np

from sb3_explore import Bonus


class Flat(Bonus):
    search_space: ClassVar = {"height": (2, 3)}

    def __init__(self, height=1):
        self.height = height

    def score(self, batch):
        return np.full(len(batch), float(self.height))

    def update(self, batch):
        pass
