"""Learning in batches of one size, however the steps arrive."""

import numpy as np

from sb3_explore.core import Transitions


def take_whole_batches(
    waiting: list[Transitions], new: Transitions, batch_size: int, least: int = 0
) -> Transitions | None:
    """Add ``new`` to the waiting steps, and take out as many whole batches as they make, if any.

    :param least: take none until so many steps wait
    """
    rows = len(new) + sum(map(len, waiting))
    if rows < max(batch_size, least):
        waiting.append(new[np.arange(len(new))])  # a copy, since the caller may reuse its arrays
        return None
    steps, ready = Transitions.concatenate([*waiting, new]), rows - rows % batch_size
    waiting[:] = [steps[np.arange(ready, rows)]] if ready < rows else []
    return steps[:ready]
