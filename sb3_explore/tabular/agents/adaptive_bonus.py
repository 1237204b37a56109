"""The default bonus of UCBVI and LinUCBVI: an empirical Bernstein bound that never rules an action out for good.

For rewards in [0, 1], and a pair with n visits, and m episodes played for each pair tried so far:

    b = √((c² + 2·ln(1 + m/n))·σ²/n) + c·(H − h)/n + 2·ln⁺(m/(5n))·gain/n

σ² is the variance of the reward plus that of the next value. The gain is the most that an outcome not yet seen could
add, by a better reward or a better next state. The logarithms follow MOSS (Audibert and Bubeck, 2009). They are small
for a pair that is tried often, and grow without limit for one that is left alone.
"""

from typing import Any

import numpy as np

# This is c. It is small, so that a large deterministic task is not explored many times over before it is solved.
BASE_SCALE = 0.05
# Trying a pair again can cost a whole episode. This is about the largest share of episodes that can go on that.
RETRY_SHARE = 0.2


class AdaptiveBonus:
    """The bonus of some pairs (s, a). All arrays have one entry for each pair.

    :param inverse_visits: 1/n
    :param episodes_per_pair: m, the episodes played divided by the number of pairs tried. 0 drops both logarithms.
    :param reward_moments: the estimated E[r] and E[r²], or None if the mean rewards are known
    """

    def __init__(
        self, inverse_visits: np.ndarray, episodes_per_pair: float, reward_moments: tuple[np.ndarray, np.ndarray] | None
    ) -> None:
        neglect = episodes_per_pair * inverse_visits
        self._range_weights = BASE_SCALE * inverse_visits
        self._variance_weights = (BASE_SCALE**2 + 2 * np.log1p(neglect)) * inverse_visits
        self._retry_weights = None
        if neglect.max(initial=0) * RETRY_SHARE > 1:
            self._retry_weights = 2 * np.log(np.maximum(RETRY_SHARE * neglect, 1)) * inverse_visits
        self._reward_variance: Any = 0.0
        self._reward_gain: Any = 0.0
        if reward_moments is not None:
            mean, mean_square = reward_moments
            self._reward_variance = np.maximum(mean_square - np.square(mean), 0)
            self._reward_gain = np.maximum(1 - mean, 0)

    def __call__(self, steps_left: int, next_values: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return b.

        :param steps_left: H − h
        :param next_values: V_(h+1) of every state that could come next
        :param mean: the estimated mean of V_(h+1)
        :param variance: its estimated variance
        """
        bonus = np.sqrt((variance + self._reward_variance) * self._variance_weights)
        bonus += steps_left * self._range_weights
        if self._retry_weights is not None:
            bonus += self._retry_weights * np.maximum(self._reward_gain, next_values.max(initial=0) - mean)
        return bonus
