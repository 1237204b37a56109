"""Every method and attribute that we replace on another library's object, with its undo where it needs one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize

from sb3_explore.core.transitions import map_arrays
from sb3_explore.envs.vector import step_in_process
from sb3_explore.experience.rollout import DualRolloutBuffer, dual_buffer_class
from sb3_explore.networks.autograd import unrounded

Undo: TypeAlias = Callable[[], None]

#: The key in ``info`` of an episode's final observation as it was before ``VecNormalize``.
ORIGINAL_FINAL = "original_terminal_observation"


def nothing_to_undo() -> None:
    pass


def _replace(owner: object, name: str, value: Any) -> Undo:
    undo = partial(_put_back, owner, name, vars(owner).get(name))
    vars(owner)[name] = value
    return undo


def _put_back(owner: object, name: str, before: Any) -> None:
    vars(owner).pop(name, None)
    if before is not None:
        vars(owner)[name] = before


def step_with_cheap_copies(venv: VecEnv) -> Undo:
    """Spare a plain ``DummyVecEnv`` its deep copies."""
    base = venv.unwrapped
    if type(base) is not DummyVecEnv or "step_wait" in vars(base):
        return nothing_to_undo
    return _replace(base, "step_wait", partial(step_in_process, base))


def keep_final_observations(normalizer: VecNormalize | None) -> Undo:
    """Copy final observations to ``info[ORIGINAL_FINAL]`` beneath ``VecNormalize``, which clips them for good.

    A wrapper would do, but ``EvalCallback`` demands that the evaluation environment has the same wrappers.
    """
    if normalizer is None or getattr(normalizer.venv.step_wait, "func", None) is _step_and_keep_finals:
        return nothing_to_undo
    return _replace(normalizer.venv, "step_wait", partial(_step_and_keep_finals, normalizer.venv.step_wait))


def _step_and_keep_finals(step_wait: Callable[[], Any]) -> Any:
    step = step_wait()
    for info in step[3]:
        if "terminal_observation" in info:
            info[ORIGINAL_FINAL] = deepcopy(info["terminal_observation"])
    return step


def monitor_beneath(normalizer: VecNormalize) -> Undo:
    """Put a monitor where it sees the task's own rewards."""
    return _replace(normalizer, "venv", VecMonitor(normalizer.venv))


def keep_digits(policy: BasePolicy) -> None:
    """Have ``predict`` pass observations to the extractor unrounded. This lasts as long as the policy."""
    vars(policy)["obs_to_tensor"] = partial(_obs_to_tensor, policy)


def _obs_to_tensor(policy: BasePolicy, observation: Any) -> tuple[Any, bool]:
    tensors, is_batch = type(policy).obs_to_tensor(policy, observation)
    return map_arrays(unrounded, tensors), is_batch


def with_dual_columns(buffer: RolloutBuffer) -> DualRolloutBuffer:
    """Mix our class into this buffer's. A model makes its buffer anew when it is loaded, so this needs no undo."""
    if not isinstance(buffer, DualRolloutBuffer):
        buffer.__class__ = dual_buffer_class(type(buffer))
    return cast(DualRolloutBuffer, buffer)


@contextmanager
def replacing_progress(model: BaseAlgorithm, share_done: Callable[[], float]) -> Iterator[None]:
    """Have the model's schedules follow ``share_done``, in place of its steps."""

    def update(num_timesteps: int, total_timesteps: int) -> None:
        model._current_progress_remaining = max(1 - share_done(), 0.0)

    # A callback may save the model meanwhile, and with these it would pickle the whole run.
    usual = model._excluded_save_params
    methods: dict[str, Any] = {
        "_update_current_progress_remaining": update,
        "_excluded_save_params": lambda: [*usual(), *methods],
    }
    with ExitStack() as stack:
        for name, method in methods.items():
            stack.callback(_replace(model, name, method))
        yield


@contextmanager
def changing_logits(distribution: Any, change: Callable[[Any], Any]) -> Iterator[None]:
    """Have one of SB3's discrete distributions take ``change(logits)``, whatever the policy did to make them."""
    own = distribution.proba_distribution
    undo = _replace(distribution, "proba_distribution", lambda action_logits: own(change(action_logits)))
    try:
        yield
    finally:
        undo()


@contextmanager
def drawing_with(distribution: Any, noise: np.ndarray | None) -> Iterator[None]:
    """Have SAC's usual distribution take this standard normal noise. Any other draws its own."""

    def sample() -> th.Tensor:
        normal = distribution.distribution
        return th.tanh(normal.mean + normal.stddev * th.as_tensor(noise, device=normal.mean.device))

    is_usual = type(distribution) is SquashedDiagGaussianDistribution and noise is not None
    undo = _replace(distribution, "sample", sample) if is_usual else nothing_to_undo
    try:
        yield
    finally:
        undo()


@contextmanager
def noting_sampled_rows(buffer: ReplayBuffer) -> Iterator[list[Any]]:
    """Collect the indices at which the buffer reads its actions.

    Each of SB3's buffers draws its rows in a different private place, but all of them read the actions, in batch order.
    """
    spy = _IndexSpy(buffer.actions)
    undo = _replace(buffer, "actions", spy)
    try:
        yield spy.reads
    finally:
        undo()


class _IndexSpy:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.reads: list[Any] = []

    def __getitem__(self, index: Any) -> np.ndarray:
        self.reads.append(index)
        return self.array[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.array, name)


class ReplacedSample:
    """Stands in for a replay buffer's ``sample`` while a stock algorithm trains on one rollout.

    If Ctrl-C leaves this installed, it pickles as ``buffer.sample``, and the next ``learn`` removes it.

    :param sample: takes the same arguments. The buffer's own method is in place while it runs.
    """

    def __init__(self, model: Any, sample: Callable[[int, VecNormalize | None], Any]) -> None:
        self._model, self._buffer, self._sample = model, model.replay_buffer, sample
        self._last_obs = model._last_obs
        self._install()

    def _install(self) -> None:
        self.uninstall = _replace(self._buffer, "sample", self)

    def __call__(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        self.uninstall()
        if self._model._last_obs is not self._last_obs:  # the model has gone on to another rollout
            return self._buffer.sample(batch_size, env=env)
        sample = self._sample(batch_size, env)
        self._install()
        return sample

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._buffer, "sample")


def restore_sample(buffer: ReplayBuffer | None) -> None:
    """Undo a :class:`ReplacedSample`, if the buffer has one."""
    if buffer is not None and isinstance(buffer.sample, ReplacedSample):
        buffer.sample.uninstall()
