"""Action masks for any of SB3's policies, and a ``predict`` that takes them as MaskablePPO's does."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_explore.algorithms.base import BonusAlgorithm
from sb3_explore.errors import UsageError
from sb3_explore.experience import patches
from sb3_explore.experience.masks import MaskLayout
from sb3_explore.formulas.masks import logit_offsets


def masked(policy: Any, masks: np.ndarray | None) -> AbstractContextManager[Any]:
    """Have a policy heed these masks meanwhile. It needs no class of ours, so stock SB3 can still load it."""
    if masks is None:
        return nullcontext()
    if isinstance(policy, DQNPolicy):
        return policy.q_net.register_forward_hook(partial(_allowed_values, masks))
    return _masked_logits(policy, masks)


def _allowed_values(masks: np.ndarray, _network: Any, _inputs: Any, q_values: th.Tensor) -> th.Tensor:
    return th.where(th.as_tensor(masks, device=q_values.device), q_values, -th.inf)


@contextmanager
def _masked_logits(policy: Any, masks: np.ndarray) -> Iterator[None]:
    is_used = False

    def mask(logits: th.Tensor) -> th.Tensor:
        nonlocal is_used
        is_used = True
        return logits + th.as_tensor(logit_offsets(masks, logits.shape[1]), device=logits.device)

    with patches.changing_logits(policy.action_dist, mask):
        yield
    if not is_used:
        name = type(policy).__name__
        raise UsageError(f"{name} cannot heed action_masks: it must pass its logits to action_dist.proba_distribution.")


def redraw_forbidden(actions: np.ndarray, masks: np.ndarray, rng: np.random.Generator) -> None:
    """Replace each forbidden action by any allowed one. A uniform draw thus becomes uniform over the allowed ones."""
    for row, action in enumerate(actions.ravel().tolist()):
        if not masks[row, action]:
            (allowed,) = masks[row].nonzero()
            actions.put(row, allowed[rng.integers(len(allowed))])


def predict_with_masks(
    predict: Callable[..., Any], policy: BasePolicy, action_masks: Any, observation: Any, *args: Any
) -> tuple[np.ndarray, Any]:
    """Call a ``predict`` that knows nothing of masks, and acts through ``policy``."""
    if action_masks is None:
        return predict(observation, *args)
    tensors = policy.obs_to_tensor(observation)[0]
    rows = len(next(iter(tensors.values())) if isinstance(tensors, dict) else tensors)
    with masked(policy, masks := MaskLayout(policy.action_space).checked(action_masks, rows)):
        actions, state = predict(observation, *args)
    if isinstance(policy, DQNPolicy):  # ε's random actions pass by the network
        redraw_forbidden(actions, masks, policy.action_space.np_random)
    return actions, state


class WithMasks(BonusAlgorithm):
    """A mixin for an algorithm that heeds a task's ``action_masks()``."""

    #: Whether the task that it last trained on had masks.
    _is_masked = False

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        assert self.env is not None
        self._is_masked = self._mask_reader(self.env).has_masks

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the agent's actions, and a GRU's next state. The other arguments are those of SB3's ``predict``.

        :param action_masks: what the task's ``action_masks()`` gives, for each observation
        """
        if action_masks is None and self._is_masked:
            warnings.warn(
                "This agent was trained with action masks, but predict got none, so it may choose a forbidden action. "
                "Pass action_masks. For SB3's evaluate_policy and EvalCallback, use sb3-contrib's maskable ones.",
                stacklevel=2,
            )
        arguments = observation, state, episode_start, deterministic
        return predict_with_masks(super().predict, self.policy, action_masks, *arguments)


def unmasked_predict(model: BaseAlgorithm) -> Any:
    """Return the function behind ``model.predict``, masks aside. It tells whether a user has replaced SB3's."""
    function = getattr(model.predict, "__func__", None)
    return super(WithMasks, model).predict.__func__ if function is WithMasks.predict else function  # type: ignore[misc]
