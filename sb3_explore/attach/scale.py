"""The ``bonus_coef`` that applies when none is given. docs/scale.md gives the reason for each constant."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

#: - ``"dense"``: most steps earn reward, or the rewards vary smoothly and so follow the state. They show the way.
#: - ``"effort"``: they are costs that the action decides, and idling would avoid them all.
#: - ``"plain"``: anything else, such as no reward, or the same cost at each step until a goal.
RewardKind: TypeAlias = Literal["dense", "effort", "plain"]

# A bonus changes fastest at first, so the first half of calibration is not averaged into the second.
CALIBRATION_STEPS = 4096
# The mean intrinsic reward of a step, as a multiple of the task's reward a step.
RATIO_IF_DENSE = 0.01
RATIO_AFTER_REWARD = 0.5
RATIO_TO_STEP_COST = 0.1
RATIO_TO_EFFORT = 30.0
RATIO_BEFORE_REWARD = 2.0
# A task with no reward yet gives no unit to go by. This stands out from a fresh network's noise.
LEAST_BONUS_BEFORE_REWARD = 0.1
# With no success by these shares of a learn, the bonus starts to give way, and has fallen to a thousandth.
_GIVING_WAY = (0.4, 0.6)
_LEFT_AT_THE_END = 1e-3
_LONGEST_HORIZON = 1000
# SB3's off-policy learners act at random for 100 steps. Later, the policy's own habits would make costs look smooth.
_FIRST_STEPS = 100
# Five standard errors from what independent rewards give.
_SMOOTH_CORRELATION = 0.5
_NEARLY_FREE = 0.05


class AutoScale:
    """Sizes the bonus against the task's rewards at the start, and from then on holds the scale or lowers it.

    It never rises again, so the bonus fades as states get familiar. Once the agent has reached a reward or a goal, the
    mean bonus stays below what a step's delay would cost, so that the agent gains nothing by lingering.

    Some tasks have only costs, and avoiding them is all there is to learn. So where the costs differ and the search
    has found nothing, the bonus gives way in the second half of a ``learn``.
    """

    def __init__(self) -> None:
        self.gamma = 0.99
        self.least_bonus = LEAST_BONUS_BEFORE_REWARD
        #: What the scores are multiplied by now.
        self.coef = 1.0
        self._held_coef = 1.0
        self._first_progress: float | None = None
        self._steps_of_learn = 0
        self.is_calibrated = False
        #: Whether the latest scores were sized for a task that, after many steps, had given no reward.
        self.no_reward_yet = False
        self.kind: RewardKind | None = None
        self._first_steps: list[tuple[list[float], list[bool]]] = []
        self._usual_reward = 0.0  # of the first steps, in the environment's units, as is the next
        self._best_ending = -math.inf
        self._best_reward = -math.inf
        self._has_varied = False
        self._is_second_half = False
        self._reward_rate = 0.0  # the highest that any environment's discounted mean of |r| has been
        self._reward_coef = 1.0
        self._traces: list[float] = []
        self._unscored_steps = self._steps = 0
        self._score_sum = self._score_steps = 0.0  # both decay

    def set_gamma(self, gamma: float) -> None:
        """Take the learner's discount, which says what a step's delay costs."""
        self.gamma = min(gamma, 1 - 1 / _LONGEST_HORIZON)

    def begin_learn(self) -> None:
        self._first_progress, self._steps_of_learn = None, 0

    def see_outcomes(self, rewards: list[float], terminated: list[bool]) -> None:
        """Take in one step, with the environment's own rewards. Once ``kind`` is known, only episodes' ends matter."""
        for env, (reward, is_end) in enumerate(zip(rewards, terminated, strict=True)):
            if is_end:
                self._best_ending = max(self._best_ending, reward)
            # A step's delay puts off this goal's reward alone, however soon the next episode reaches another.
            if is_end and reward > 0 and env < len(self._traces):
                self._traces[env] = 0.0
        self._has_varied = self._has_varied or (self.kind is not None and set(rewards) != {self._usual_reward})
        if self.kind is None:
            self._first_steps.append((rewards, terminated))
            if (len(self._first_steps) - 1) * len(rewards) >= _FIRST_STEPS:
                first, ends = map(np.array, zip(*self._first_steps, strict=True))
                self._usual_reward, self._first_steps = float(np.median(first)), []
                self._has_varied = bool(np.ptp(first))
                self.kind = _kind(first, ends, self._usual_reward)

    def see_rewards(self, rewards: list[list[float]], reward_coef: float) -> None:
        """Take in the task's rewards as the learner gets them, as [steps, environments]."""
        gamma, weight, rate = self.gamma, (1 - self.gamma) * reward_coef, self._reward_rate
        if len(self._traces) != len(rewards[0]):
            self._traces = [0.0] * len(rewards[0])
        for env, trace in enumerate(self._traces):
            for step in rewards:
                trace = gamma * trace + weight * abs(step[env])
                if trace > rate:
                    rate = trace
            self._traces[env] = trace
        self._reward_rate, self._reward_coef = rate, reward_coef
        self.see_best_reward(max(map(max, rewards)))
        self._unscored_steps += len(rewards) * len(rewards[0])

    def see_best_reward(self, reward: float) -> None:
        self._best_reward = max(self._best_reward, reward)

    def see_scores(self, mean_size: float, progress_remaining: float = 1.0) -> None:
        """Take in the mean size of the scores that are about to be multiplied, and move ``coef``."""
        # Scores are weighed by steps collected, so that replaying more or less does not change the pace.
        steps, self._unscored_steps = self._unscored_steps, 0
        half = CALIBRATION_STEPS // 2
        if not self._is_second_half and self._steps >= half and steps:
            self._is_second_half, self._steps, self._score_sum, self._score_steps = True, 0, 0.0, 0.0
        self._steps += steps
        kept = (1 - 1 / (2 * CALIBRATION_STEPS)) ** steps
        self._score_sum, self._score_steps = (
            kept * self._score_sum + mean_size * steps,
            kept * self._score_steps + steps,
        )
        has_succeeded = self._has_succeeded()
        self.no_reward_yet = not has_succeeded and (self._is_second_half or self._steps >= half)
        if size := self._score_sum / self._score_steps if self._score_sum else mean_size:
            fitting = self._largest_mean_bonus(has_succeeded) / size
            self._held_coef = min(self._held_coef, fitting) if self.is_calibrated else fitting
            self.is_calibrated = self.is_calibrated or (self._is_second_half and self._steps >= half)
        self._steps_of_learn += steps
        self._first_progress = self._first_progress or progress_remaining
        self.coef = self._held_coef
        # A learn that is one short piece of many has no end to prepare for.
        has_costs_to_avoid = self._has_varied and self._reward_rate and self.kind != "dense"
        if (
            has_costs_to_avoid
            and not has_succeeded
            and self._first_progress
            and self._steps_of_learn > CALIBRATION_STEPS
        ):
            start, end = _GIVING_WAY
            share = (1 - progress_remaining / self._first_progress - start) / (end - start)
            self.coef *= _LEFT_AT_THE_END ** min(max(share, 0), 1)

    def _has_succeeded(self) -> bool:
        if not self._reward_rate:  # as with reward_coef=0
            return False
        # Where time itself costs, the goal is a step that is free, or an end that is not punished.
        has_reached_goal = self._best_reward == 0 or self._best_ending >= self._usual_reward
        return self._best_reward > 0 or (self._costs_time() and has_reached_goal)

    def _costs_time(self) -> bool:
        return self.kind == "plain" and self._usual_reward < 0

    def _largest_mean_bonus(self, has_succeeded: bool) -> float:
        if self.kind == "dense" and self._reward_rate:
            return RATIO_IF_DENSE * self._reward_rate
        if has_succeeded and self._best_reward <= 0:
            # All that the goal is worth is the steps that it saves. Penalties on the way do not add to that.
            return RATIO_TO_STEP_COST * min(self._reward_rate, -self._usual_reward * self._reward_coef)
        if has_succeeded:
            return RATIO_AFTER_REWARD * self._reward_rate
        ratio = RATIO_TO_EFFORT if self.kind == "effort" else RATIO_BEFORE_REWARD
        return max(ratio * self._reward_rate, self.least_bonus)

    def state_dict(self) -> dict[str, Any]:
        return {
            "coef": self._held_coef,
            "has_varied": self._has_varied,
            "is_calibrated": self.is_calibrated,
            "is_searching": self.no_reward_yet,
            "is_second_half": self._is_second_half,
            "reward_kind": self.kind,
            "has_paid": self._best_reward > 0,
            "has_reached_goal": self._has_succeeded(),
            "usual_reward": self._usual_reward,
            "reward_rate": self._reward_rate,
            "steps": self._steps,
            "scores": {"window": 2 * CALIBRATION_STEPS, "total": self._score_sum, "rows": self._score_steps},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coef = self._held_coef = state["coef"]
        self.is_calibrated, self._has_varied = state["is_calibrated"], state.get("has_varied", False)
        self._is_second_half, self._reward_rate = state["is_second_half"], state["reward_rate"]
        self._best_reward = math.inf if state["has_paid"] else -math.inf
        self._best_ending = math.inf if state.get("has_reached_goal") else -math.inf
        self._steps, self._score_sum, self._score_steps = (
            state["steps"],
            state["scores"]["total"],
            state["scores"]["rows"],
        )
        self.kind, self._usual_reward = state.get("reward_kind", "plain"), state.get("usual_reward", 0.0)
        self.no_reward_yet = state.get("is_searching", not state["has_paid"] and self._is_second_half)


def _kind(rewards: np.ndarray, terminated: np.ndarray, usual: float) -> RewardKind:
    earlier, later = rewards[:-1].ravel(), rewards[1:].ravel()
    # One short burst, such as a few steps against a wall, is correlated too.
    varies_throughout = np.ptp(earlier) > 0 and np.ptp(later) > 0 and np.mean(later != usual) > 0.5
    if usual > 0 or (varies_throughout and np.corrcoef(earlier, later)[0, 1] > _SMOOTH_CORRELATION):
        return "dense"
    on_the_way = rewards[~terminated]
    if not on_the_way.any() or not _NEARLY_FREE * usual <= on_the_way.max() <= 0:
        return "plain"
    # If nearly every step costs the same, the few that are free lie at a goal.
    return "plain" if usual < 0 and np.mean(on_the_way == usual) > 2 / 3 else "effort"
