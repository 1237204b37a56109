"""Comparing an exported file with the agent's own ``predict``."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.errors import UsageError
from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs, Player
from sb3_explore.experiments.exporting.observations import by_key, in_order, transposed
from sb3_explore.features.spaces import finite_bounds, parts
from sb3_explore.lookup import named_keywords

# Of a GRU's state, and of an action in widths of its Box.
_TOLERANCE = 1e-4
# Of a number's size. Logits or Q-values this close are a tie, which another runtime may break the other way.
_ROUNDING = 2e-6


def takes_masks(predict: Callable[..., Any]) -> bool:
    return "action_masks" in named_keywords(predict)


def predicted(predict: Callable[..., Any], inputs: Inputs) -> list[np.ndarray]:
    """Return what a file would, from a ``predict`` with SB3's signature."""
    masks = {"action_masks": inputs.action_masks} if inputs.action_masks is not None and takes_masks(predict) else {}
    state = None if inputs.gru_state is None else (inputs.gru_state[None],)
    actions, state = predict(inputs.observations, state=state, deterministic=True, **masks)
    return [actions] if state is None else [actions, state[0][0]]


def check(play: Player, model: BaseAlgorithm, graph: GreedyGraph, inputs: Inputs) -> None:
    """Raise unless the file acts as the model does: on the batch, on one row, and with something in its memory."""
    if graph.has_masks and not takes_masks(model.predict):
        inputs = inputs._replace(action_masks=np.ones_like(inputs.action_masks))
    _, *state = _compare(play, model, graph, inputs)
    if state:
        inputs = inputs._replace(gru_state=np.roll(state[0], 1, axis=0))
        _compare(play, model, graph, inputs)
    _compare(play, model, graph, inputs.map(lambda rows: rows[:1]))


def _compare(play: Player, model: BaseAlgorithm, graph: GreedyGraph, inputs: Inputs) -> list[np.ndarray]:
    expected = predicted(model.predict, inputs._replace(observations=_as_in_training(model, inputs.observations)))
    actual, space = play(inputs), graph.action_space
    if isinstance(space, spaces.Box):
        widths = finite_bounds(space)[1].reshape(space.shape)
        agrees = _are_close(actual[0], expected[0], _TOLERANCE * widths + _ROUNDING * np.abs(expected[0]))
    else:
        agrees = _are_close(actual[0], expected[0], 0) | _is_tie(graph, inputs)
    if graph.trunk is not None:
        agrees &= _are_close(actual[1], expected[1], _TOLERANCE)
    if not agrees.all():
        raise UsageError(
            f"The export differs from the agent's predict on {np.sum(~agrees)} of {len(agrees)} observations, so it "
            "was not written. A policy or an extractor of your own may do something that tracing cannot see."
        )
    return expected


def _as_in_training(model: BaseAlgorithm, observations: Any) -> Any:
    space, normalizer = model.observation_space, model.get_vec_normalize_env()
    each = zip(in_order(space, observations), parts(space), strict=True)
    observations = by_key(space, [transposed(rows, part.shape) for rows, part in each])
    return observations if normalizer is None else normalizer.normalize_obs(observations)


def _are_close(actual: np.ndarray, expected: np.ndarray, tolerance: Any) -> np.ndarray:
    """Tell for each row. NaN is close to nothing."""
    return (np.abs(actual - expected) <= tolerance).reshape(len(expected), -1).all(axis=1)


def _is_tie(graph: GreedyGraph, inputs: Inputs) -> np.ndarray:
    """Tell for each row whether a slight tilt of the outputs changes the action."""
    observations, masks, state = inputs.map(th.tensor)
    outputs = graph.outputs(observations, state)[0]
    tilt = _ROUNDING * (1 + outputs.abs().amax(1, keepdim=True)) * th.arange(1, outputs.shape[1] + 1)
    up, down = (graph.actions(outputs + sign * tilt, masks).numpy() for sign in (1, -1))
    return ~_are_close(up, down, 0)
