"""Finding out who resets a wrapper. Nothing else tells it what lies around it, or which algorithm trains on it."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecMonitor, subproc_vec_env

from sb3_explore.errors import UsageError

_MONITORS = (Monitor, VecMonitor, gym.wrappers.RecordEpisodeStatistics, gym.wrappers.vector.RecordEpisodeStatistics)
_METHODS: tuple[str, ...] = ("reset", "_setup_learn", "collect_rollouts", "init_callback", "on_step")
_METHODS += ("on_training_start", "on_training_end", "on_rollout_start", "on_rollout_end")


def _callers() -> Iterator[Any]:
    """Yield the objects whose methods led here, nearest first, or the module of an SB3 worker process."""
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
