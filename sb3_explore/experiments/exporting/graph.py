"""A greedy agent as one torch module, from raw observations to actions in the task's units."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import nn

from sb3_explore.core.transitions import map_arrays
from sb3_explore.experience.masks import MaskReader
from sb3_explore.experiments.exporting.actor import actor_of
from sb3_explore.experiments.exporting.observations import Preprocessing, raw_env
from sb3_explore.features.spaces import categories


class Inputs(NamedTuple):
    """A batch, in the order of a file's inputs. A file lacks those that are None."""

    observations: Any
    action_masks: Any = None
    gru_state: Any = None

    def given(self) -> tuple[Any, ...]:
        return tuple(part for part in self if part is not None)

    def map(self, function: Callable[[Any], Any]) -> "Inputs":
        return Inputs(*(None if part is None else map_arrays(function, part) for part in self))


#: Takes arrays. Gives the actions, followed by a GRU's next state.
Player: TypeAlias = Callable[[Inputs], list[np.ndarray]]


class GreedyGraph(nn.Module):
    """Takes what :meth:`Inputs.given` returns. Gives the actions, or a pair of them and a GRU's next state."""

    low: th.Tensor
    high: th.Tensor

    def __init__(self, model: BaseAlgorithm) -> None:
        super().__init__()
        self.extractor, self.trunk, self.hidden, self.head = actor_of(model.policy)
        venv, actions = raw_env(model), model.action_space
        self.observation_space, self.action_space = venv.observation_space, actions
        self.preprocessing = Preprocessing(model)
        self.has_masks = MaskReader(venv).has_masks
        self._is_squashed = model.policy.squash_output
        if isinstance(actions, spaces.Box):
            for name, bound in ("low", actions.low), ("high", actions.high):
                self.register_buffer(name, th.tensor(bound.ravel().astype(np.promote_types(bound.dtype, np.float32))))
        self.eval()

    def first_state(self, rows: int) -> np.ndarray | None:
        return None if self.trunk is None else np.zeros((rows, self.trunk.gru.hidden_size), np.float32)

    def forward(self, *inputs: Any) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        outputs, state = self.outputs(inputs[0], inputs[-1])
        actions = self.actions(outputs, inputs[1] if self.has_masks else None)
        return actions if state is None else (actions, state)

    def outputs(self, observations: Any, state: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        """Return what the head gives, and a GRU's next state."""
        features = self.extractor(self.preprocessing(observations))
        if self.trunk is None:
            return self.head(self.hidden(features)), None
        features = self.trunk(features, state)
        return self.head(self.hidden(features)), features[:, -self.trunk.gru.hidden_size :]

    def actions(self, outputs: th.Tensor, masks: th.Tensor | None) -> th.Tensor:
        space = self.action_space
        if isinstance(space, spaces.MultiBinary):
            # A bit's mask says whether it may be 0, and whether it may be 1.
            actions = (outputs > 0 if masks is None else (outputs > 0) & masks[:, 1::2] | ~masks[:, ::2]).to(th.int8)
        elif not isinstance(space, spaces.Box):
            allowed = outputs if masks is None else th.where(masks, outputs, -th.inf)
            actions = th.stack([part.argmax(1) for part in allowed.split(categories(space)[0].tolist(), 1)], 1)
        elif self._is_squashed:
            actions = self.low + 0.5 * (outputs.tanh() + 1) * (self.high - self.low)
        else:
            actions = outputs.to(self.low.dtype).maximum(self.low).minimum(self.high)
        return actions.reshape(-1, *space.shape or ())


def player_of(module: nn.Module) -> Player:
    """:param module: a graph, or one that was traced from it"""

    def play(inputs: Inputs) -> list[np.ndarray]:
        outputs = module(*inputs.map(th.tensor).given())
        return [part.numpy(force=True) for part in (outputs if isinstance(outputs, tuple) else [outputs])]

    return play


def traced(module: nn.Module, inputs: Inputs) -> th.export.ExportedProgram:
    """Trace a module whose ``forward`` takes ``*inputs``, for batches of any size."""
    # torch would take a size of 1 for a constant.
    example, batch = inputs.map(lambda rows: th.tensor(np.asarray(rows[[0, 0]], order="C"))), th.export.Dim("batch")
    shapes = example.map(lambda _: {0: batch}).given()
    return th.export.export(module, example.given(), dynamic_shapes=(shapes,), strict=False)
