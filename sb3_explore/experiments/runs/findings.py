"""What a run's episodes and coverage show. Each finding is a fact to decide by, and the sentence that states it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from enum import Enum
from statistics import fmean, stdev, variance

import numpy as np

from sb3_explore.experiments.output import format_number
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard

#: A quarter of the run with fewer of the agent's episodes shows no trend.
FEWEST_EPISODES = 10
_STANDARD_ERRORS, _LUCK_OF_THE_BEST = 2, 5
_ROUNDING = 1e-6
#: Coverage is rising if the last quarter found this share of the cells.
_NEW_SHARE = 0.02


class Trend(Enum):
    UNKNOWN = "unknown"
    BETTER = "better"
    FLAT = "flat"
    WORSE = "worse"


def first_reward(board: Scoreboard) -> tuple[bool, str]:
    """Tell whether either player found a reward. Where every return is a cost, that is a lower cost than the first."""
    returns = [episode.total_reward for episode in board.episodes]
    floor = 0.0 if max(returns) >= 0 else returns[0]
    for number, episode in enumerate(board.episodes, start=1):
        if episode.total_reward > floor:
            what = "reward" if not any(returns[: number - 1]) and not floor else f"return above {format_number(floor)}"
            return (
                True,
                f"The first {what} came in episode {number:,}, the {episode.player}'s, by step {episode.timesteps:,}.",
            )
    if min(returns) == floor:
        return False, f"No reward was found: each of the {len(returns):,} episodes returned {format_number(floor)}."
    return False, f"None of the {len(returns):,} episodes returned more than {format_number(floor)}."


def _last_quarters(board: Scoreboard, timesteps: int) -> tuple[slice, slice]:
    """Return the agent's episodes that ended in the third quarter of the steps, and in the last."""
    half, three_quarters = (bisect_right(board.agent.timesteps, share * timesteps) for share in (0.5, 0.75))
    return slice(half, three_quarters), slice(three_quarters, None)


def learning_trend(board: Scoreboard, timesteps: int) -> tuple[Trend, str]:
    """Compare the last two quarters, in whatever the run is judged by."""
    scores, subject = board.agent_scores, f"agent's {board.measure}"
    before, after = (scores[quarter] for quarter in _last_quarters(board, timesteps))
    if min(len(before), len(after)) < FEWEST_EPISODES:
        count = len(before) + len(after)
        return Trend.UNKNOWN, f"The agent ended {count:,} episodes in the run's second half, too few to show a trend."
    change = fmean(after) - fmean(before)
    noise = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    sign = 1 if board.target_length is None else -1
    first, second = (format_number(sign * fmean(quarter)) for quarter in (before, after))
    means = f"its mean was {first} in the third quarter of the run, and {second} in the last."
    if abs(change) <= _STANDARD_ERRORS * noise or math.isclose(fmean(before), fmean(after), rel_tol=_ROUNDING):
        # The best of many running averages is lucky, so it must lead by far more than one mean would.
        luck = _LUCK_OF_THE_BEST * stdev(scores) / math.sqrt(WINDOW) + _STANDARD_ERRORS * noise
        if board.best_score is not None and board.best_score - fmean(after) > luck + _ROUNDING * abs(board.best_score):
            best = format_number(sign * board.best_score)
            return Trend.WORSE, f"The {subject} had got worse since its best running average, {best}: {means}"
        return Trend.FLAT, f"The {subject} was not clearly changing: {means}"
    verb = f"{'still ' * (change > 0)}{'rising' if sign * change > 0 else 'falling'}"
    return Trend.BETTER if change > 0 else Trend.WORSE, f"The {subject} was {verb}: {means}"


def better_episode(board: Scoreboard, timesteps: int) -> str | None:
    """Tell of an episode that beat all the agent's recent ones by more than those differ, if there was one."""
    recent = board.agent.returns[_last_quarters(board, timesteps)[1]]
    best = max(board.episodes, key=lambda episode: episode.total_reward)
    if not recent or best.total_reward - max(recent) <= max(np.ptp(recent), abs(max(recent)) / 10):
        return None
    return (
        f"More is possible: the {best.player} had a return of {format_number(best.total_reward)} by step "
        f"{best.timesteps:,}, and the agent's best in the last quarter was {format_number(max(recent))}."
    )


def coverage_trend(history: Sequence[tuple[int, int]]) -> tuple[Trend, str | None]:
    """:param history: the steps and the cells by then"""
    if not history or not history[-1][1] or history[0][0] > 0.5 * history[-1][0]:
        return Trend.UNKNOWN, None
    steps, cells = history[-1]
    if cells > steps / 2:
        return Trend.UNKNOWN, f"Coverage says little here: {steps:,} steps visited {cells:,} cells."
    new = cells - next(count for step, count in reversed(history) if step <= 0.75 * steps)
    found = f"{new:,} of its {cells:,} cells came in the last quarter."
    if new >= _NEW_SHARE * cells:
        return Trend.BETTER, f"Coverage was still rising: {found}"
    return Trend.FLAT, f"Coverage had levelled off: {found}"
