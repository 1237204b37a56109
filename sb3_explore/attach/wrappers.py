"""Wrappers that add the bonus to each step's reward. They are for on-policy learners: replay would store it."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    is_vecenv_wrapped,
    subproc_vec_env,
    unwrap_vec_normalize,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_explore.attach.reward import IntrinsicReward, Weighting, check_coefs
from sb3_explore.attach.scale import RecentRewards
from sb3_explore.bonuses.names import BonusLike, make_bonus
from sb3_explore.core import Bonus, Observations
from sb3_explore.core.transitions import as_row
from sb3_explore.envs.adapters import adapted
from sb3_explore.envs.vector import ExactMonitor
from sb3_explore.errors import UsageError, check_bool
from sb3_explore.experience import patches
from sb3_explore.experience.recorder import original_space

# A wrapper cannot see the learner's.
_USUAL_GAMMA = 0.99
_MONITORS = (Monitor, VecMonitor, gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics)
_METHODS: tuple[str, ...] = ("reset", "_setup_learn", "collect_rollouts", "init_callback", "on_step")
_METHODS += ("on_training_start", "on_training_end", "on_rollout_start", "on_rollout_end")


class _HoldsBonus:
    """What both wrappers hold."""

    def _set_bonus(
        self, bonus: Bonus, bonus_coef: float | None, reward_coef: float, training: bool, allow_replay: bool
    ) -> None:
        if callable(bonus_coef):
            raise UsageError(
                "A wrapper cannot follow a bonus_coef schedule: it does not know the progress of training."
            )
        check_coefs(bonus_coef, reward_coef)
        self.bonus, self.bonus_coef, self.reward_coef = bonus, bonus_coef, reward_coef
        self.intrinsic_reward, self._recent_rewards = IntrinsicReward(bonus), RecentRewards()
        self.training = check_bool("training", training)
        self._allow_replay = check_bool("allow_replay", allow_replay)

    def _check_callers(self) -> "CheckOnArrival | None":
        # A frozen bonus never changes, so what replay stores stays right.
        return check_callers(self._allow_replay or not self.training)

    def _step_rewards(
        self, actions: np.ndarray, observations: Observations, rewards: np.ndarray, dones: np.ndarray, infos: Any
    ) -> np.ndarray:
        """Score a step, then learn from it. Return the learner's rewards, and write their two parts into ``infos``."""
        reward, weighting = self.intrinsic_reward, Weighting(self.bonus_coef)
        reward.record(actions, observations, rewards, dones, infos)
        task, scores = rewards if self.reward_coef == 1 else self.reward_coef * rewards, reward.score_rollout()
        if self.training and self.bonus_coef is None:
            discounts = reward.rollout_discounts(_USUAL_GAMMA)
            reward.update_scale(self._recent_rewards.without_outliers(task, discounts), discounts, scores, weighting)
        reward.report(scores, streams := reward.weigh(task, scores, weighting), weighting)
        if self.training:
            reward.update_bonus(at_once=True)
        else:
            reward.drop_steps()
        intrinsic = streams.intrinsic
        for info, of_task, of_bonus in zip(infos, rewards.tolist(), intrinsic.tolist(), strict=True):
            info["extrinsic_reward"], info["intrinsic_reward"] = float(of_task), of_bonus
        return task + intrinsic


class BonusWrapper(_HoldsBonus, gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Gives ``reward_coef·r + bonus_coef·ξ`` as the reward, with a ``Monitor`` beneath it to log the task's return.

    :param bonus: a bonus, or its class, name or import path
    :param bonus_coef: multiplies the score; chosen automatically if left out
    :param reward_coef: multiplies the task's reward; 0 is pure exploration
    :param bonus_kwargs: keywords for a bonus given by class or name
    :param training: while false, the bonus is added but neither it nor its scale changes
    :param allow_replay: let an off-policy algorithm store the bonus, to measure the harm that this does
    """

    def __init__(
        self,
        env: gym.Env,
        bonus: BonusLike,
        bonus_coef: float | None = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        training: bool = True,
        allow_replay: bool = False,
    ) -> None:
        if not isinstance(env, gym.Env) or isinstance(env, gym.vector.VectorEnv):
            raise UsageError(
                f"BonusWrapper takes one Gymnasium environment, not a {type(env).__name__}. For several, use "
                "VecBonusWrapper."
            )
        refuse_wrapped(env)
        gym.utils.RecordConstructorArgs.__init__(
            self,
            bonus=bonus,
            bonus_coef=bonus_coef,
            reward_coef=reward_coef,
            bonus_kwargs=bonus_kwargs,
            training=training,
            allow_replay=allow_replay,
            _disable_deepcopy=True,
        )
        gym.Wrapper.__init__(self, env if is_wrapped(env, Monitor) else ExactMonitor(env))
        self._set_bonus(make_bonus(bonus, bonus_kwargs), bonus_coef, reward_coef, training, allow_replay)
        # A bonus with no seed waits for the first reset, which brings one.
        if self.bonus.is_set_up or self.bonus.seed is not None:
            self.bonus.setup(self.observation_space, self.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        found = self._check_callers()
        observation, info = self.env.reset(seed=seed, options=options)
        if (recorder := self.intrinsic_reward.recorder) is None:
            self.bonus.setup(self.observation_space, self.action_space, seed)
            self.intrinsic_reward.start(self.env, as_row(observation))
        else:
            recorder.restart(as_row(observation))
        return observation, info if found is None else info | {"bonus_wrapper": found}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A time limit is left to the reset that follows. Only a true end matters to the automatic scale.
        parts: dict[str, Any] = {"terminal_observation": observation}
        step = np.array(action), as_row(observation), np.array([float(reward)]), np.array([bool(terminated)])
        total = self._step_rewards(*step, [parts]).item()
        del parts["terminal_observation"]
        return observation, total, terminated, truncated, info | parts


class VecBonusWrapper(_HoldsBonus, VecEnvWrapper):
    """:class:`BonusWrapper` for an SB3 ``VecEnv``: one bonus, in this process, is shared by all its environments.

    It takes the same keywords.

    :param venv: a ``VecEnv``, a Gymnasium vector environment or an envpool pool
    """

    def __init__(
        self,
        venv: VecEnv,
        bonus: BonusLike,
        bonus_coef: float | None = None,
        reward_coef: float = 1.0,
        bonus_kwargs: dict[str, Any] | None = None,
        training: bool = True,
        allow_replay: bool = False,
    ) -> None:
        if not isinstance(venv := adapted(venv), VecEnv):
            raise UsageError(
                f"VecBonusWrapper takes a vector environment, as make_vec_env gives, not a {type(venv).__name__}."
            )
        refuse_wrapped(venv)
        self._set_bonus(make_bonus(bonus, bonus_kwargs), bonus_coef, reward_coef, training, allow_replay)
        self._undos = [patches.step_with_cheap_copies(venv)]
        if not (is_vecenv_wrapped(venv, VecMonitor) or all(venv.env_is_wrapped(Monitor))):
            if (normalizer := unwrap_vec_normalize(venv)) is None:
                venv = VecMonitor(venv)
            else:
                self._undos.append(patches.monitor_beneath(normalizer))
        VecEnvWrapper.__init__(self, venv)
        # A copy, since a VecNormalize around this wrapper would rewrite the images of a Dict space in place.
        self._bonus_space = deepcopy(original_space(self.venv))
        self._bonus_seed: int | None = None
        if self.bonus.is_set_up or self.bonus.seed is not None:
            self.bonus.setup(self._bonus_space, self.action_space)

    def seed(self, seed: int | None = None) -> Any:
        self._bonus_seed = seed
        return self.venv.seed(seed)

    def reset(self) -> VecEnvObs:
        self._check_callers()
        self.bonus.setup(self._bonus_space, self.action_space, self._bonus_seed)
        observations = self.venv.reset()
        self.intrinsic_reward.start(self.venv, observations)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        if True in dones.tolist():  # a learner may have taken over with no reset
            self._check_callers()
        totals = self._step_rewards(self._actions, observations, rewards, dones, infos)
        return observations, totals.astype(np.float32), dones, infos

    def close(self) -> None:
        super().close()
        self.intrinsic_reward.stop()
        while self._undos:
            self._undos.pop()()


def refuse_wrapped(env: gym.Env | VecEnv) -> None:
    """Raise if the rewards of ``env`` hold a bonus already."""
    if isinstance(env, VecEnv):
        has_bonus = is_vecenv_wrapped(env, VecBonusWrapper) or any(env.env_is_wrapped(BonusWrapper))
    else:
        has_bonus = is_wrapped(env, BonusWrapper)
    if has_bonus:
        raise UsageError(
            "This environment is wrapped in a BonusWrapper or VecBonusWrapper, so its rewards hold a bonus already. "
            "Remove the wrapper, and attach the bonus in one place."
        )


def _callers() -> Iterator[Any]:
    """Yield the objects whose methods led here, nearest first, or the module of an SB3 worker process.

    Nothing else tells a wrapper what lies around it, or which algorithm trains on it.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(subproc_vec_env) and frame.f_code.co_name == "_worker":
            yield subproc_vec_env
            return  # a forked worker inherits its parent's frames
        if frame.f_code.co_name in _METHODS:
            yield frame.f_locals.get("self")


def check_callers(is_replay_allowed: bool, has_outer_monitor: bool = False) -> "CheckOnArrival | None":
    """Raise if whoever resets a wrapper would get a wrong result from it.

    :return: in a worker process, what finishes the check in the main one
    """
    caller = None
    for caller in _callers():
        if caller is subproc_vec_env:
            return CheckOnArrival(is_replay_allowed, has_outer_monitor)
        has_outer_monitor = has_outer_monitor or isinstance(caller, _MONITORS)
        if isinstance(caller, gym.wrappers.TimeLimit):
            raise UsageError(
                "The episodes that a TimeLimit around BonusWrapper ends would be missing from the log. "
                "Use BonusWrapper(TimeLimit(env, ...), ...), or gym.make(..., max_episode_steps=...)."
            )
        if isinstance(caller, BaseAlgorithm | BaseCallback):  # a callback's environment is for evaluation
            break
    if has_outer_monitor:
        raise UsageError(
            "A monitor around BonusWrapper or VecBonusWrapper would log the bonus as the task's return. "
            "Use make_vec_env(..., wrapper_class=BonusWrapper) or VecBonusWrapper(make_vec_env(...)), "
            "which put the monitor beneath the wrapper."
        )
    if isinstance(caller, OffPolicyAlgorithm) and not is_replay_allowed:
        raise UsageError(
            f"{type(caller).__name__} would store a wrapper's bonus in replay, and train on it after the state has "
            "become familiar. Remove the wrapper, and use learn(callback=BonusCallback(bonus)) or BonusDQN."
        )
    return None


class CheckOnArrival:
    """Sent by a worker in the info of a reset, it finishes the check in the main process as it is unpickled."""

    def __init__(self, *arguments: bool) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _check_in_main_process, self._arguments


def _check_in_main_process(*arguments: bool) -> None:
    check_callers(*arguments)
