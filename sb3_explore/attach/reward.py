"""From an environment's steps to the rewards that a learner trains on."""

import math
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.attach.scale import (
    AutoScale,
    ReturnScale,
    standard_deviation,
)
from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.errors import UsageError, check_number, require_finite_rewards
from sb3_explore.experience.recorder import Recorder
from sb3_explore.experience.replay import ReplayNotes, stored_steps
from sb3_explore.experience.windows import Windows
from sb3_explore.formulas import ones

#: A number, a schedule of the remaining progress, or None for the automatic scale.
BonusCoef: TypeAlias = float | Schedule | None

#: Stands in for the deviation of a task's own rewards while they are flat. A reward of 1 in every 2,500 steps has it.
DEVIATION_BEFORE_REWARD = 0.02


def check_coefs(bonus_coef: BonusCoef, reward_coef: float) -> None:
    if bonus_coef is not None and not callable(bonus_coef):
        check_number("bonus_coef", bonus_coef, 0)
    check_number("reward_coef", reward_coef, 0)


class Weighting(NamedTuple):
    """The learner's settings that weigh its bonus, as they are now.

    :param bonus_coef: None for the automatic scale
    :param is_for_explorer: whether the policy that gets the bonus may follow it for good, as in our algorithms
    :param standard_gamma: the learner's discount, if it standardises the task's rewards
    :param return_gamma: if set, the scores are divided by the deviation of their sums with this discount
    """

    bonus_coef: float | None
    is_for_explorer: bool = False
    standard_gamma: float | None = None
    return_gamma: float | None = None

    @classmethod
    def of(
        cls, model: Any, bonus_coef: BonusCoef, is_for_explorer: bool = False, return_gamma: float | None = None
    ) -> "Weighting":
        if callable(bonus_coef):
            # The last rollout can overshoot the budget, which would take a linear schedule below zero.
            remaining = max(model._current_progress_remaining, 0)
            bonus_coef = check_number("The value of bonus_coef's schedule", bonus_coef(remaining))
        standard_gamma = model.gamma if getattr(model, "normalize_reward", False) else None
        return cls(bonus_coef, is_for_explorer, standard_gamma, return_gamma)


class Scores(NamedTuple):
    """ξ for some rows.

    :param sums: for each row, the discounted sum over its steps
    :param lengths: the discounted number of those steps; None where each row is one step
    """

    of_steps: np.ndarray
    sums: np.ndarray
    lengths: np.ndarray | None = None


class Rewards(NamedTuple):
    """What a learner trains on: ``task`` + ``weight``·``bonus``. A critic of the bonus's own learns ``bonus`` alone.

    :param coef: what the scores were multiplied by, in all
    """

    task: np.ndarray
    bonus: np.ndarray
    weight: float
    coef: float

    @property
    def intrinsic(self) -> np.ndarray:
        return self.bonus if self.weight == 1 else self.weight * self.bonus


class IntrinsicReward:
    """A bonus with its scale, and the recorder that feeds it. The callback, the wrappers and our algorithms hold one.

    The holder owns the settings. It calls :meth:`start` once and :meth:`record` at each step. For each batch it then
    calls :meth:`score_rollout` or :meth:`score_replay`, :meth:`update_scale` and :meth:`weigh`. Once the rewards have
    been used, it calls :meth:`update_bonus`. Scoring and weighing change nothing.
    """

    def __init__(self, bonus: Bonus) -> None:
        self.bonus = bonus
        self.scale, self.return_scale = AutoScale(), ReturnScale()
        self.recorder: Recorder | None = None
        self._notes: ReplayNotes | None = None
        self._unscaled_rows = 0  # recorded since the scale last moved
        self._is_holding_back = False
        self._reported: tuple[Scores, Rewards, Weighting] | None = None

    def start(self, env: VecEnv | gym.Env, observations: Observations, was_reset: bool = True) -> None:
        """Begin to record ``env``, which has just given ``observations``. Episodes that go on keep their memory."""
        self.update_bonus(at_once=True)  # with steps that an exception left behind
        self.stop()
        if was_reset or self.recorder is None or not self.recorder.continues_episode(env, observations):  # type: ignore[arg-type]
            memory = self.bonus.make_memory(env.num_envs if isinstance(env, VecEnv) else 1)
            self.recorder = Recorder(env, observations, memory)
        self.recorder.listeners.clear()
        self.recorder.open(is_shared=True)
        self.recorder.notes = self._notes = None

    def stop(self) -> None:
        """Undo whatever recording changed on the environment."""
        if self.recorder is not None:
            self.recorder.close()

    def use_replay(self, buffer: ReplayBuffer) -> ReplayNotes:
        """Keep notes on this buffer, in which the recorded steps are stored."""
        if self._notes is None or self._notes.buffer is not buffer:
            self.flush()
            is_normalized = self.recorder is not None and self.recorder.normalizer is not None
            self._notes = ReplayNotes(buffer, self.bonus, is_normalized)
            if self.recorder is not None:
                self.recorder.notes = self._notes
        return self._notes

    def use_rollout(self, buffer: RolloutBuffer) -> None:
        """Share observations with this empty buffer, which stores the steps up to the next :meth:`update_bonus`."""
        assert self.recorder is not None
        self.recorder.new_steps.rollout = None if self.recorder.new_rows else buffer

    def record(
        self, actions: np.ndarray, new_obs: Observations, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> None:
        """Note the step that the environments have just taken. Call it before that step goes into replay."""
        if not math.isfinite(total := sum(rewards.tolist())):
            require_finite_rewards(total)
        self.recorder.record(actions, new_obs, dones.tolist(), infos)  # type: ignore[union-attr]
        self._unscaled_rows += len(rewards)

    def flush(self) -> None:
        if self.recorder is not None:
            self.recorder.flush()

    def rollout_discounts(self, gamma: float) -> np.ndarray:
        """Return γ for each step since the last :meth:`update_bonus`, and 0 for one that terminates."""
        assert self.recorder is not None
        discounts = np.full(self.recorder.new_rows, gamma)
        if terminated := self.recorder.new_steps.terminated:
            discounts[terminated] = 0
        return discounts

    def score_rollout(self) -> Scores:
        """Score the steps since the last :meth:`update_bonus`."""
        assert self.recorder is not None
        self.recorder.flush()
        parts = list(map(self._score, self.recorder.new_steps))
        scores = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Scores(scores, scores)

    def score_replay(self, buffer: ReplayBuffer, windows: Windows) -> Scores:
        """Score sampled rows, with the bonus as it is now."""
        if self.use_replay(buffer).lacks(windows.indices):
            self.flush()
        scores = self._score(stored_steps(buffer, windows.indices))
        return Scores(scores, windows.sums(scores), None if windows.weights is None else windows.weights.sum(axis=1))

    def _score(self, steps: Transitions) -> np.ndarray:
        scores = np.asarray(self.bonus.score(steps), dtype=np.float64)
        if scores.shape != (len(steps),):
            name = type(self.bonus).__name__
            raise UsageError(f"{name}.score must give one number a row, shape ({len(steps)},), not {scores.shape}.")
        if not math.isfinite(sum(map(abs, scores.tolist())) if len(scores) <= 32 else float(np.abs(scores).sum())):
            raise FloatingPointError(
                f"The bonus {type(self.bonus).__name__} gave a score that is NaN or infinite. "
                "If the observations are finite and it has networks, lower its learning_rate."
            )
        return scores

    def update_scale(self, task: np.ndarray, discounts: np.ndarray, scores: Scores, weighting: Weighting) -> None:
        """Take in rows that the learner is about to train on.

        :param task: their rewards as the learner gets them, but with any outliers clipped
        :param discounts: γⁿ after a row's n steps, and 0 where it terminates
        """
        if weighting.bonus_coef is None:
            self.scale.see(task, discounts, scores.sums, ones(task.size) if scores.lengths is None else scores.lengths)
            self.scale.advance(self._unscaled_rows, weighting.is_for_explorer)
        elif weighting.return_gamma is not None:
            self.return_scale.update(scores.sums.reshape(task.shape), weighting.return_gamma)
        self._unscaled_rows = 0

    def weigh(self, task: np.ndarray, scores: Scores, weighting: Weighting) -> Rewards:
        """Return both streams, in the shape of the ``task``'s rewards."""
        if (coef := weighting.bonus_coef) is not None:
            return Rewards(task, (coef / self._divisor(weighting) * scores.sums).reshape(task.shape), 1.0, coef)
        scale, gamma = self.scale, weighting.standard_gamma
        flat_deviation = DEVIATION_BEFORE_REWARD if gamma is None else standard_deviation(gamma)
        gain = scale.scores.gain(scale.task.deviation or flat_deviation)
        centred = scores.sums - (scale.scores.value if scores.lengths is None else scale.scores.value * scores.lengths)
        return Rewards(task, (gain * centred).reshape(task.shape), scale.weight, scale.weight * gain)

    def _divisor(self, weighting: Weighting) -> float:
        is_divided = weighting.return_gamma is not None and weighting.bonus_coef is not None
        return self.return_scale.deviation if is_divided else 1.0

    @property
    def steps_until_update(self) -> int:
        """How many more steps must be recorded before :meth:`update_bonus` changes any score."""
        return self.bonus.steps_until_change - (0 if self.recorder is None else self.recorder.new_rows)

    def update_bonus(self, at_once: bool = False) -> None:
        """Have the bonus learn from the recorded steps.

        :param at_once: do not hold steps back, even if they are too few to change any score
        """
        self._is_holding_back = not at_once and self.steps_until_update > 0
        if not self._is_holding_back and self.recorder is not None:
            for steps in self.recorder.take_new_steps():
                self.bonus.update(steps)

    def drop_steps(self) -> None:
        """Forget the recorded steps, so that neither the bonus nor the scale ever sees them."""
        assert self.recorder is not None
        self.recorder.take_new_steps()
        self._unscaled_rows = 0

    def prepare_to_save(self) -> None:
        """Give the bonus the steps that were held back, and replay its notes, so that both can be saved."""
        self.flush()
        if self._is_holding_back and self.steps_until_update > 0:
            self.update_bonus(at_once=True)

    def report(self, scores: Scores, rewards: Rewards, weighting: Weighting) -> None:
        """Keep the latest batch for :meth:`metrics`."""
        self._reported = scores, rewards, weighting

    @property
    def coef(self) -> float | None:
        """What the latest scores were multiplied by."""
        return None if self._reported is None else self._reported[1].coef

    @property
    def weight(self) -> float:
        """The automatic scale's weight in the latest batch, and otherwise 1."""
        return self.scale.weight if self._reported is not None and self._reported[2].bonus_coef is None else 1.0

    def metrics(self) -> dict[str, float]:
        """Return the figures that are logged under ``bonus/``."""
        if self._reported is None:
            return self.bonus.metrics()
        scores, rewards, weighting = self._reported
        mean = float(scores.of_steps.sum()) / len(scores.of_steps) / self._divisor(weighting)
        task, bonus = float(np.abs(rewards.task).sum()), rewards.weight * float(np.abs(rewards.bonus).sum())
        share = bonus / (bonus + task) if bonus else 0.0
        own = {"coef": rewards.coef, "score_mean": mean, "reward_mean": rewards.coef * mean, "share": share}
        return own | ({"weight": self.weight} if weighting.bonus_coef is None else {}) | self.bonus.metrics()

    def log(self, logger: Any) -> dict[str, float]:
        """Record the figures, and return them by their keys."""
        figures = {f"bonus/{name}": value for name, value in self.metrics().items()}
        for name, value in figures.items():
            logger.record(name, value)
        return figures
