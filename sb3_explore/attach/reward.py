"""From an environment's steps to the rewards that a learner trains on."""

import math
from typing import Any, NamedTuple, TypeAlias

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.attach import replay
from sb3_explore.attach.notes import ReplayNotes
from sb3_explore.attach.recorder import Recorder
from sb3_explore.attach.return_scale import ReturnScale
from sb3_explore.attach.rollout_steps import RolloutSteps, in_rollout, whole
from sb3_explore.attach.scale import FIRST_WEIGHT_IN_TASK_UNITS, AutoScale
from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.errors import UsageError, check_number, require_finite_rewards
from sb3_explore.features.spaces import flat_size

#: A number, a schedule of the remaining progress, or None for the automatic scale.
BonusCoef: TypeAlias = float | Schedule | None

# A rollout of pictures is kept in parts of about this many values, so that it is never copied whole.
_VALUES_IN_A_PART = 2**21
# What a reward of 1 in every 2,500 steps has.
_DEVIATION_BEFORE_REWARD = 0.02


def check_coefs(bonus_coef: BonusCoef, reward_coef: float) -> None:
    if bonus_coef is not None and not callable(bonus_coef):
        check_number("bonus_coef", bonus_coef, 0)
    check_number("reward_coef", reward_coef, 0)


class Rewards(NamedTuple):
    """The two streams that a learner trains on: reward_coef·r from the task, and bonus_coef·ξ from the bonus."""

    extrinsic: np.ndarray
    intrinsic: np.ndarray


class Progress(NamedTuple):
    """How far a call of ``learn`` has come.

    :param remaining: as SB3 gives it to a schedule
    :param steps_left: None if the call is not known, as to a wrapper
    """

    remaining: float = 1.0
    steps_left: float | None = None

    @classmethod
    def of(cls, model: BaseAlgorithm) -> "Progress":
        # The last rollout can overshoot the budget, which would take a linear schedule below zero.
        remaining = max(model._current_progress_remaining, 0)
        # From the share, since a run's budget may be in episodes.
        return cls(remaining, model.num_timesteps * remaining / (1 - remaining) if remaining < 1 else math.inf)


_UNKNOWN = Progress()


class IntrinsicReward:
    """Joins a bonus to a learner. The callback, the wrappers and our algorithms each hold one.

    Its holder calls :meth:`start` once, and then for each rollout :meth:`record` after each step,
    :meth:`compute_rollout` or :meth:`compute_replay` for the rewards, and :meth:`update` once they have been used.
    """

    def __init__(self, bonus: Bonus, bonus_coef: BonusCoef = None, reward_coef: float = 1.0) -> None:
        check_coefs(bonus_coef, reward_coef)
        self.bonus, self.bonus_coef, self.reward_coef = bonus, bonus_coef, reward_coef
        self.scale = AutoScale()
        #: The learner's discount.
        self.gamma = 0.99
        self.first_weight = FIRST_WEIGHT_IN_TASK_UNITS
        #: Stands in for the deviation of the task's rewards while they are flat.
        self.flat_deviation = _DEVIATION_BEFORE_REWARD
        #: The latest intrinsic rewards are ``weight`` times these. A critic of the bonus's own learns them.
        self.unweighted, self.weight = np.zeros(0), 1.0
        #: If set, a rollout's scores are divided by the deviation of their sums with this discount.
        self.return_gamma: float | None = None
        self.return_scale = ReturnScale()
        #: While false, steps are scored, but neither the bonus nor the scale changes.
        self.training = True
        #: What the latest scores were multiplied by.
        self.coef: float | None = None
        self.recorder: Recorder | None = None
        self._notes: ReplayNotes | None = None
        self._replay_rows: list[int] = []  # of the steps that the recorder holds
        self._parts: list[Transitions | RolloutSteps] = []  # the steps that the bonus has yet to learn from
        self._rollout: RolloutBuffer | None = None
        self._parts_checked = self._steps_checked = 0  # against that buffer
        self._rows = self._rows_in_a_part = 0
        self._is_holding_back = False
        self._terminated_rows: list[int] = []  # among those steps
        self._unscored_steps = 0
        self._scores = np.zeros(0)
        self._compared: Rewards | None = None

    def start(self, env: VecEnv | gym.Env, observations: Observations, was_reset: bool = True) -> None:
        """Begin to record ``env``, which has just given ``observations``. Episodes that go on keep their memory."""
        self.update(at_once=True)  # with steps that an exception left behind
        self.stop()
        if was_reset or self.recorder is None or not self.recorder.continues_episode(env, observations):  # type: ignore[arg-type]
            memory = self.bonus.make_memory(env.num_envs if isinstance(env, VecEnv) else 1)
            self.recorder = Recorder(env, observations, memory)
        self.recorder.listeners.clear()
        self.recorder.open()
        self.scale.is_new_call = True
        self._rows_in_a_part = max(_VALUES_IN_A_PART // flat_size(self.bonus.observation_space), 1)
        self._notes = None

    def stop(self) -> None:
        """Undo whatever recording changed on the environment."""
        if self.recorder is not None:
            self.recorder.close()

    def follow(self, buffer: ReplayBuffer) -> None:
        """Keep notes on this replay buffer, in which the recorded steps are stored."""
        if self._notes is None or self._notes.buffer is not buffer:
            self.flush()
            is_normalized = self.recorder is not None and self.recorder.normalizer is not None
            self._notes = ReplayNotes(buffer, self.bonus, is_normalized)

    def follow_rollout(self, buffer: RolloutBuffer) -> None:
        """Share observations with this empty buffer, in which the steps up to the next :meth:`update` are stored."""
        self._rollout = None if self._rows else buffer
        self._parts_checked = self._steps_checked = 0

    def _share_observations(self, buffer: RolloutBuffer) -> None:
        for index in range(self._parts_checked, len(self._parts)):
            end = self._steps_checked + len(steps := whole(self._parts[index])) // buffer.n_envs
            if end >= buffer.pos:
                return
            self._parts[index] = in_rollout(steps, buffer, self._steps_checked) or steps
            self._parts_checked, self._steps_checked = index + 1, end

    def record(
        self, actions: np.ndarray, new_obs: Observations, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> None:
        """Note the step that the environments have just taken. Call it before that step goes into replay."""
        recorder, values, ends = self.recorder, rewards.tolist(), dones.tolist()
        assert recorder is not None
        require_finite_rewards(sum(values))
        waiting = recorder.record(actions, new_obs, ends, infos)
        if self._notes is not None:
            self._replay_rows.append(self._notes.buffer.pos)
        if True in ends and self._notes is None:
            ended = (env for env, end in enumerate(ends) if end and not infos[env].get("TimeLimit.truncated", False))
            self._terminated_rows += [self._rows + env for env in ended]
        self._rows += len(values)
        self._unscored_steps += len(values)
        if waiting * len(values) >= self._rows_in_a_part:
            self.flush()
            if self._rollout is not None:
                self._share_observations(self._rollout)

    def flush(self) -> None:
        """Work out the episodic factors of the steps recorded so far, and bring replay's notes up to date."""
        if self.recorder is not None and len(self.recorder):
            recorded = self.recorder.take()
            self._parts.append(recorded.steps)
            if self._notes is not None:
                self._notes.add(self._replay_rows, recorded)
                self._replay_rows = []

    def compute_rollout(self, rewards: np.ndarray, progress: Progress = _UNKNOWN) -> Rewards:
        """Return the streams of the steps recorded since the last update, in the shape of the task's ``rewards``."""
        self.flush()
        parts = [self._score(whole(part)) for part in self._parts]
        scores = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self.return_gamma is not None and self.bonus_coef is not None:
            scores = scores / self.return_scale.update(scores.reshape(rewards.shape), self.return_gamma)
        discounts = np.full(len(scores), self.gamma)
        if self._terminated_rows:
            discounts[self._terminated_rows] = 0
        return self._scaled(rewards, discounts, scores, None, progress)

    def compute_replay(
        self,
        buffer: ReplayBuffer,
        windows: replay.Windows,
        rewards: np.ndarray,
        discounts: np.ndarray,
        progress: Progress,
    ) -> Rewards:
        """Return the streams of sampled rows, with the bonus as it is now.

        :param rewards: the task's, for each row
        :param discounts: γⁿ after a row's n steps, and 0 where it terminates
        """
        self.follow(buffer)
        if self._replay_rows:
            first, last = self._replay_rows[0], self._replay_rows[-1]
            span = max((last - first) % buffer.buffer_size + 1, len(self._replay_rows))
            ages = (windows.places - first * buffer.n_envs) % buffer.rewards.size
            if ages[ages.argmin()] < span * buffer.n_envs:
                self.flush()
        scores = self._score(replay.stored_steps(buffer, windows.places))
        return self._scaled(rewards, replay.discounts_to_centre_by(buffer, discounts), scores, windows, progress)

    def _score(self, steps: Transitions) -> np.ndarray:
        scores = np.asarray(self.bonus.score(steps), dtype=np.float64)
        if scores.shape != (len(steps),):
            name = type(self.bonus).__name__
            raise UsageError(f"{name}.score must give one number a row, shape ({len(steps)},), not {scores.shape}.")
        return scores

    def _scaled(
        self,
        rewards: np.ndarray,
        discounts: np.ndarray,
        scores: np.ndarray,
        windows: replay.Windows | None,
        progress: Progress,
    ) -> Rewards:
        size = sum(map(abs, scores.tolist())) if len(scores) <= 32 else float(np.abs(scores).sum())
        if not math.isfinite(size):
            raise FloatingPointError(
                f"The bonus {type(self.bonus).__name__} gave a score that is NaN or infinite. "
                "If the observations are finite and it has networks, lower its learning_rate."
            )
        extrinsic = rewards if self.reward_coef == 1 else self.reward_coef * rewards
        sums = scores if windows is None else replay.window_sums(windows, scores)
        if self.bonus_coef is None:
            lengths = np.ones(len(sums)) if windows is None or windows.weights is None else windows.weights.sum(axis=1)
            scale = self.scale
            if self.training:
                scale.see(extrinsic.astype(np.float64).ravel(), discounts.astype(np.float64), sums, lengths)
                scale.advance(self._unscored_steps, progress.steps_left, self.first_weight)
            gain = scale.scores.gain(scale.task.deviation or self.flat_deviation)
            self.coef, self.weight = scale.weight * gain, scale.weight
            unweighted = gain * (sums - scale.scores.value * lengths)
        else:
            self.coef = self._given_coef(self.bonus_coef, progress)
            self.weight, unweighted = 1.0, self.coef * sums
        self._scores, self._unscored_steps, self.unweighted = scores, 0, unweighted.reshape(rewards.shape)
        self._compared = Rewards(extrinsic, self.unweighted if self.weight == 1 else self.weight * self.unweighted)
        return self._compared

    @staticmethod
    def _given_coef(given: float | Schedule, progress: Progress) -> float:
        if callable(given):
            return check_number("The value of bonus_coef's schedule", given(progress.remaining))
        return given

    @property
    def steps_until_update(self) -> int:
        """How many more steps must be recorded before :meth:`update` changes any score."""
        return self.bonus.steps_until_change - self._rows

    def update(self, at_once: bool = False) -> None:
        """Have the bonus learn from the recorded steps.

        :param at_once: do not hold steps back, even if they are too few to change any score
        """
        self._is_holding_back = not at_once and self.steps_until_update > 0
        if self._is_holding_back or not self._rows:
            return
        self.flush()
        parts, is_small = map(whole, self._parts), self._rows <= self._rows_in_a_part
        self._parts, self._terminated_rows, self._rows, self._rollout = [], [], 0, None
        if self.training:
            for part in [Transitions.concatenate(list(parts))] if is_small else parts:
                self.bonus.update(part)

    def prepare_to_save(self) -> None:
        """Give the bonus the steps that :meth:`update` held back, and replay its notes, so that both can be saved."""
        self.flush()
        if self._is_holding_back and self.steps_until_update > 0:
            self.update(at_once=True)

    def weigh_advantages(self, of_task: np.ndarray, of_bonus: np.ndarray) -> np.ndarray:
        """Return what a learner adds to the task's advantages, given those of the ``unweighted`` rewards."""
        if self.bonus_coef is None:
            of_bonus = self.scale.weigh_advantages(of_task, of_bonus)
        self._compared = Rewards(of_task.copy(), of_bonus)
        return of_bonus

    def metrics(self) -> dict[str, float]:
        """Return the figures that are logged under ``bonus/``."""
        if self.coef is None or self._compared is None:
            return self.bonus.metrics()
        mean = float(self._scores.sum()) / len(self._scores)
        task, bonus = (float(np.abs(stream).sum()) for stream in self._compared)
        share = bonus / (bonus + task) if bonus else 0.0
        own = {"coef": self.coef, "score_mean": mean, "reward_mean": self.coef * mean, "share": share}
        return own | ({"weight": self.weight} if self.bonus_coef is None else {}) | self.bonus.metrics()

    def log(self, logger: Any) -> None:
        for name, value in self.metrics().items():
            logger.record(f"bonus/{name}", value)

    def state_dict(self) -> dict[str, Any]:
        given = self.coef if callable(self.bonus_coef) else self.bonus_coef
        return {"scale": self.scale.state_dict(), "given_coef": given, "return_scale": self.return_scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = AutoScale.from_state_dict(state["scale"])
        if "return_scale" in state:
            self.return_scale = ReturnScale.from_state_dict(state["return_scale"])
        # The automatic scale would make a bonus that has faded large again.
        if self.bonus_coef is None:
            self.bonus_coef = state["given_coef"]
