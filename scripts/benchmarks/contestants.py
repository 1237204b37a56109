"""The learners that race. Each is a function that plays one turn and returns how many steps it took."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.tasks import Task


@dataclass(frozen=True)
class Entry:
    """:param kind: "stock", "MaskablePPO", "SBX", "RLeXplore", "ours", "callback", "train", or a wrapper's name"""

    task: Task
    algorithm: str
    kind: str
    bonus: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    #: Turns played before the timing starts.
    head_start: int = 1
    #: Whether a callback of the user's own runs, which does nothing.
    has_callback: bool = False


def make(entry: Entry) -> Callable[[], int]:
    play = {"BonusWrapper": _wrapper, "VecBonusWrapper": _wrapper, "train": _run}.get(entry.kind, _learner)(entry)
    for _ in range(entry.head_start):  # this also fills replay, and lets JAX compile
        play()
    return play


def _envs(task: Task, n_envs: int) -> Any:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

    if "NoFrameskip" in task.env:
        return VecTransposeImage(VecFrameStack(make_atari_env(f"ale_py:{task.env}", n_envs, seed=0), 4))
    return make_vec_env(lambda: gym.make(task.env, **task.env_kwargs), n_envs, seed=0)


def _learner(entry: Entry) -> Callable[[], int]:
    task, algorithm, callback = entry.task, entry.algorithm, None
    settings = {"seed": 0, "device": "cpu", **{"DQN": task.dqn, "PPO": task.ppo}.get(algorithm, {}), **entry.settings}
    # SBX's default networks are wider than SB3's.
    if task.policy != "CnnPolicy":
        settings["policy_kwargs"] = {"net_arch": task.net_arch or [64, 64]}
    cls = getattr(import_module("sbx" if entry.kind == "SBX" else "stable_baselines3"), algorithm)
    policy: Any = task.policy
    if policy == "custom":
        policy = type("CustomPolicy", (cls.policy_aliases["MlpPolicy"],), {})
        settings["policy_kwargs"]["activation_fn"] = import_module("torch.nn").SiLU
    if entry.kind == "ours":
        cls = getattr(
            import_module("sb3_explore"), {"DQN": "BonusDQN", "PPO": "DualCriticPPO", "SAC": "BonusSAC"}[algorithm]
        )
        settings["bonus"] = entry.bonus
    elif entry.kind == "MaskablePPO":
        cls = import_module("sb3_contrib").MaskablePPO
    elif entry.kind == "callback":
        callback = import_module("sb3_explore").BonusCallback(entry.bonus)
    elif entry.kind == "RLeXplore":
        callback = import_module("benchmarks.rlexplore").RLeXploreRND(_envs(task, task.n_envs))
    if entry.has_callback:
        callback = _idle_callback()
    model = cls(policy, _envs(task, task.n_envs), **settings)

    def play() -> int:
        before = model.num_timesteps
        model.learn(task.steps, callback=callback, reset_num_timesteps=False)
        return model.num_timesteps - before

    return play


def _idle_callback() -> Any:
    from stable_baselines3.common.callbacks import BaseCallback

    class Idle(BaseCallback):
        def _on_step(self) -> bool:
            return True

    return Idle()


def _run(entry: Entry) -> Callable[[], int]:
    """A whole run of the task's preset, with its folder and figures."""
    from sb3_explore.experiments import Settings, train

    task = entry.task
    settings = Settings.resolve(entry.settings, env=task.env, timesteps=task.steps, live=False)

    def play() -> int:
        with TemporaryDirectory() as folder:
            return train(settings, folder)["timesteps"]

    return play


def _wrapper(entry: Entry) -> Callable[[], int]:
    """Random play with no learner, so that the wrapper is most of what is timed."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    from sb3_explore import BonusWrapper, VecBonusWrapper

    task, rng = entry.task, np.random.default_rng(0)
    if entry.kind == "BonusWrapper":
        venv: Any = DummyVecEnv([lambda: BonusWrapper(gym.make(task.env, **task.env_kwargs), entry.bonus)])
    else:
        venv = VecBonusWrapper(_envs(task, 8), entry.bonus)
    venv.reset()

    def play() -> int:
        for actions in rng.integers(venv.action_space.n, size=(task.steps, venv.num_envs)):
            venv.step(actions)
        return task.steps * venv.num_envs

    return play
