"""The units of rewards, and the weight of the bonus when no ``bonus_coef`` is given. docs/scale.md has the rule."""

import math
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np

from sb3_explore.features.moments import Moments
from sb3_explore.formulas.returns import outlier_limit

#: The bonus's deviation over the task's, for an explorer.
EXPLORER_WEIGHT = 10.0
#: The same for a stock algorithm, at first. Its one policy must unlearn the bonus later.
FIRST_WEIGHT = 2.0
#: If rewards are informative at once, that weight has fallen to a quarter after so many steps.
STEPS_TO_A_QUARTER = 10_000
# A bonus fades, so only its recent scores say how large it is.
_RECENCY_OF_SCORES = 4.0
LONGEST_HORIZON = 1000
# Below this share of the rewards' size, a deviation is rounding error.
_FLAT = 1e-6
_RECENT_ROWS = 2048
# On so few, as a wrapper has at each step, plain Python is quicker than NumPy.
_FEW_ROWS = 8


@lru_cache(maxsize=16)
def standard_deviation(gamma: float) -> float:
    """Return the deviation of standardised rewards. Were they independent, their discounted sum would have 1."""
    return math.sqrt(1 - min(gamma, 1 - 1 / LONGEST_HORIZON) ** 2)


@dataclass
class RewardMoments:
    """The mean and the deviation of a stream of rewards, by what a constant value would predict of them.

    If every state were worth ``value``, a row's reward would be ``value``·k, where k is 1 minus its discount: 1 − γ for
    a step that goes on, and 1 for one that terminates. Taking that off each reward changes no policy's rank.

    :param recency: 1 weighs all rows alike. With more, the moments are of about the last 1/``recency`` of the rows.
    """

    recency: float = 1.0
    rows: int = 0
    r: float = 0.0
    k: float = 0.0
    rr: float = 0.0
    rk: float = 0.0
    kk: float = 0.0
    value: float = 0.0
    #: Zero while the rewards have told no step from another.
    deviation: float = 0.0

    def update(self, rewards: np.ndarray, k: np.ndarray) -> None:
        self.rows += (rows := rewards.size)
        kept = (1 - rows / self.rows) ** self.recency
        share, (r, k_sum, rr, rk, kk) = (1 - kept) / rows, _sums_and_products(rewards.ravel(), k.ravel())
        self.r = kept * self.r + share * r
        self.k = kept * self.k + share * k_sum
        self.rr = kept * self.rr + share * rr
        self.rk = kept * self.rk + share * rk
        self.kk = kept * self.kk + share * kk
        self.value = value = self.r / max(self.k, 0.1 / LONGEST_HORIZON)
        variance = self.rr - 2 * value * self.rk + value * value * self.kk
        self.deviation = math.sqrt(variance) if variance > _FLAT**2 * self.rr else 0.0

    def gain(self, deviation: float) -> float:
        """Return the factor that gives centred rewards this deviation, or 0 if they are flat."""
        return deviation / self.deviation if self.deviation else 0.0

    def standardize(self, rewards: np.ndarray, discounts: np.ndarray, gamma: float) -> np.ndarray:
        """Return these rows' rewards centred, and with the standard deviation for ``gamma``."""
        return (rewards - self.value * (1 - discounts)) * self.gain(standard_deviation(gamma))


def _sums_and_products(x: np.ndarray, y: np.ndarray) -> tuple[float, ...]:
    """Return Σx, Σy, Σx², Σxy and Σy², in double precision."""
    if len(x) <= _FEW_ROWS:
        xs, ys = x.tolist(), y.tolist()
        return sum(xs), sum(ys), sum(map(mul, xs, xs)), sum(map(mul, xs, ys)), sum(map(mul, ys, ys))
    both = np.empty((3, len(x)))
    both[0], both[1], both[2] = x, y, 1
    (xx, xy, x_sum), (_, yy, y_sum) = both[:2].dot(both.T).tolist()
    return x_sum, y_sum, xx, xy, yy


class RecentRewards:
    """Tells the outliers in a stream of rewards by its latest rows."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._rows = self._new_rows = 0
        self._limit = math.inf

    def without_outliers(self, rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
        """Take in these rows, and return their rewards with any outliers clipped."""
        self._parts.append((rewards.copy(), discounts))
        self._new_rows += rewards.size
        if 4 * self._new_rows >= self._rows:
            kept = [np.concatenate(column, axis=None) for column in zip(*self._parts, strict=True)]
            self._limit = outlier_limit(kept[0], kept[1] == 0)
            self._parts = [(kept[0][-_RECENT_ROWS:], kept[1][-_RECENT_ROWS:])]
            self._rows, self._new_rows = len(self._parts[0][0]), 0
        return clipped(rewards, self._limit)


def clipped(rewards: np.ndarray, limit: float) -> np.ndarray:
    """Return the same array if no reward is beyond the limit."""
    if limit == math.inf:
        return rewards
    flat = rewards.ravel()
    is_within = (max(map(abs, flat.tolist())) if len(flat) <= _FEW_ROWS else np.maximum.reduce(np.abs(flat))) <= limit
    return rewards if is_within else rewards.clip(-limit, limit)


@dataclass
class AutoScale:
    """Gives the centred bonus ``weight`` times the deviation of the task's rewards."""

    task: RewardMoments = field(default_factory=RewardMoments)
    scores: RewardMoments = field(default_factory=lambda: RewardMoments(_RECENCY_OF_SCORES))
    weight: float = EXPLORER_WEIGHT
    #: Since the bonus was first attached, and up to the first informative reward that the learner trained on.
    steps: int = 0
    start: int | None = None

    def see(self, rewards: np.ndarray, discounts: np.ndarray, scores: np.ndarray, lengths: np.ndarray) -> None:
        """Take in rows that the learner is about to train on.

        :param lengths: the discounted number of steps that each row's score sums
        """
        self.task.update(rewards, np.maximum(1 - discounts, 1 / LONGEST_HORIZON))  # so that costs are flat at γ = 1 too
        self.scores.update(scores, lengths)

    def advance(self, new_steps: int, is_for_explorer: bool) -> None:
        """An explorer's weight stays. A stock algorithm's falls from the first informative reward on."""
        self.steps += new_steps
        if not self.task.deviation:
            self.start = None
        elif self.start is None:
            self.start = self.steps
        fall = 1 if self.start is None else (self.start + STEPS_TO_A_QUARTER) / (self.steps + STEPS_TO_A_QUARTER)
        self.weight = EXPLORER_WEIGHT if is_for_explorer else FIRST_WEIGHT * fall**2

    def weigh_advantages(self, of_task: np.ndarray, of_bonus: np.ndarray) -> np.ndarray:
        """Give the bonus's advantages ``weight`` times the deviation of the task's, where a learner has both."""
        task, bonus = float(of_task.std()), float(of_bonus.std())
        return of_bonus * (self.weight * (task / bonus if self.task.deviation and task and bonus else 1))

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "AutoScale":
        moments: dict[str, Any] = {name: RewardMoments(**state[name]) for name in ("task", "scores") if name in state}
        return cls(**state | moments)


@dataclass
class ReturnScale:
    """RND's scale (Burda et al., 2018): the deviation of each environment's running sum, R ← γ·R + ξ.

    No episode's end resets that sum.
    """

    moments: Moments = field(default_factory=Moments)
    sums: Any = 0.0

    def update(self, scores: np.ndarray, gamma: float) -> None:
        """Take in a rollout's scores, as [steps, environments]."""
        sums = self.sums if np.shape(self.sums) == scores.shape[1:] else 0.0
        self.moments.update(np.concatenate([sums := gamma * sums + row for row in scores]))
        self.sums = sums

    @property
    def deviation(self) -> float:
        return math.sqrt(self.moments.variance) or 1.0

    def state_dict(self) -> dict[str, Any]:
        return self.moments.state_dict() | {"sums": self.sums}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "ReturnScale":
        return cls(Moments(state["count"], state["mean"], state["variance"]), state["sums"])
