"""The code that a zip needs beyond SB3's. The zip holds this file as text, so it may import only what SB3 needs."""

import io
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

_HEADS = "action_net", "q_net", "quantile_net"


def _first(tensors: Any) -> th.Tensor:
    return next(iter(tensors.values())) if isinstance(tensors, dict) else tensors


def _each(function: Any, tensors: Any, *others: Any) -> Any:
    if isinstance(tensors, dict):
        return {key: function(part, *(other[key] for other in others)) for key, part in tensors.items()}
    return function(tensors, *others)


class TracedExtractor(BaseFeaturesExtractor):
    """Runs a ``torch.export`` program, which stays on the CPU and is not trained.

    :param dtypes: of the program's inputs, laid out as an observation is
    :param state_size: of a GRU, whose next state ends the features; or 0
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int, program: io.BytesIO, dtypes: Any, state_size: int
    ) -> None:
        super().__init__(observation_space, features_dim)
        self._program, self._dtypes, self.state_size = program, dtypes, state_size
        self.state: th.Tensor | None = None

    def _run(self, *inputs: Any) -> th.Tensor:
        if "_module" not in vars(self):  # not by assignment, or torch would move it and call its train, which raises
            vars(self)["_module"] = th.export.load(io.BytesIO(self._program.getvalue())).module()
        return vars(self)["_module"](*inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_module"}

    def forward(self, observations: Any) -> th.Tensor:
        device = _first(observations).device
        given = _each(lambda dtype, rows: rows.to("cpu", dtype), self._dtypes, observations)
        if not self.state_size:
            return self._run(given).to(device)
        if self.state is None:
            raise RuntimeError("This policy has a GRU, which stock SB3 can only play, through predict.")
        features = self._run(given, self.state)
        self.state = features[:, -self.state_size :]
        return features.to(device)


class _Unrounded(th.Tensor):
    """Survives the call of ``float`` that SB3 makes before the extractor can take an offset off."""

    def float(self) -> th.Tensor:
        return self.as_subclass(th.Tensor)


def _unrounded(rows: th.Tensor, space: spaces.Space) -> th.Tensor:
    return rows.as_subclass(_Unrounded) if isinstance(space, spaces.Box) else rows


class ExportedPolicy(BasePolicy):
    """Goes before a stock policy. Its ``predict`` takes action masks, and a GRU's state.

    :param traced: the keywords of a :class:`TracedExtractor`, which then takes the place of the policy's own
    """

    def __init__(self, *args: Any, traced: dict[str, Any] | None = None, **kwargs: Any) -> None:
        if traced is not None:
            kwargs.update(features_extractor_class=TracedExtractor, features_extractor_kwargs=traced)
            kwargs["normalize_images"] = False  # the program does that
        super().__init__(*args, **kwargs)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        tensors, is_batch = super().obs_to_tensor(observation)
        is_traced = self.features_extractor_class is TracedExtractor
        return _each(_unrounded, tensors, self.observation_space) if is_traced else tensors, is_batch

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        extractor: Any = self.features_extractor
        with ExitStack() as undo:
            if action_masks is not None:
                head = next(getattr(self, name) for name in _HEADS if hasattr(self, name))
                undo.enter_context(head.register_forward_hook(partial(_mask, action_masks)))
            if size := getattr(extractor, "state_size", 0):
                rows = len(_first(self.obs_to_tensor(observation)[0]))
                before = np.zeros((rows, size)) if state is None else state[0][0]
                kept = 1 if episode_start is None else np.logical_not(episode_start).reshape(-1, 1)
                extractor.state = th.tensor(before * kept, dtype=th.float32)
                undo.callback(setattr, extractor, "state", None)
            actions = super().predict(observation, deterministic=deterministic)[0]
            return actions, (extractor.state.numpy()[None],) if size else state


def _mask(masks: np.ndarray, _layer: Any, _inputs: Any, outputs: th.Tensor) -> th.Tensor:
    shape = len(outputs), *[1] * (outputs.ndim - 2), -1  # QR-DQN's quantiles lie in between
    allowed = th.as_tensor(np.array(masks, bool), device=outputs.device).reshape(shape)
    if allowed.shape[-1] == 2 * outputs.shape[-1]:  # a bit has two choices but one logit
        return outputs + 1e8 * (allowed[:, 1::2].float() - allowed[:, ::2].float())
    return th.where(allowed, outputs, -th.inf)


def exported_policy(stock: type) -> type:
    return type(f"Exported{stock.__name__}", (ExportedPolicy, stock), {"__module__": __name__})
