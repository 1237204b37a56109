"""A task that has no import path: an instance, a vector environment, a lambda, or a class of a script or notebook."""

from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.errors import UsageError
from sb3_explore.experiments.settings.user_code import describe_failure

#: Stands where a module's name would.
PREFIX = "<python>:"


class Held(str):
    """A task's name that carries the task, so that it goes wherever settings go, to worker processes too.

    :param source: the task, or its pickle, or a file of that. Those are opened only when the task is needed.
    """

    _source: Any

    def __new__(cls, name: str, source: Any) -> "Held":
        held = super().__new__(cls, name)
        held._source = source
        return held

    @classmethod
    def of(cls, task: Any) -> "Held":
        return cls(PREFIX + _name_of(task), task)

    @property
    def task(self) -> Any:
        if isinstance(source := self._source, bytes | Path):
            try:
                self._source = cloudpickle.loads(source.read_bytes() if isinstance(source, Path) else source)
            except Exception as error:
                raise UsageError(f"Cannot unpickle the task {self}: {describe_failure(error)}") from error
        return self._source

    def pickled(self) -> bytes:
        if is_instance(self.task):
            raise UsageError(f"{self} is an instance, so it cannot go to another process. Give its class or a factory.")
        try:
            return cloudpickle.dumps(self.task)
        except Exception as error:
            raise UsageError(f"Cannot pickle the task {self}: {error}. Define it in a module of its own.") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (str(self), self.pickled())

    def __deepcopy__(self, memo: Any) -> "Held":
        return self


def _name_of(task: Any) -> str:
    if isinstance(task, partial):
        return _name_of(task.func)
    if not isinstance(task, gym.Env) or is_vector(task):
        return getattr(task, "__name__", type(task).__name__).strip("<>")
    spec = task.spec  # an id brings its preset, which is made for the task without wrappers
    return spec.id if spec and not spec.additional_wrappers else type(task.unwrapped).__name__


def is_instance(task: Any) -> bool:
    return isinstance(task, gym.Env | VecEnv | VectorEnv)


def is_vector(task: Any) -> bool:
    return isinstance(task, VecEnv | VectorEnv) or (is_instance(task) and hasattr(task, "all_env_ids"))  # envpool's


def instance_in(env: str) -> Any:
    """Return the environment itself if the user has made it already, or else None."""
    return env.task if isinstance(env, Held) and is_instance(env.task) else None
