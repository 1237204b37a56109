"""Real observations of a model's task, on which to trace and check an export."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.core.transitions import map_arrays
from sb3_explore.experience.masks import MaskReader
from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs, player_of
from sb3_explore.experiments.exporting.observations import by_key, in_order, raw_env, transposed
from sb3_explore.features.spaces import parts

_ROWS = 256
# A greedy agent may stand still.
_RANDOM_SHARE = 0.3


def real_inputs(model: BaseAlgorithm, graph: GreedyGraph) -> Inputs:
    """Return a batch of raw observations, with masks and a GRU's first state if the graph takes them."""
    venv = raw_env(model)
    # A model that has learned will go on from where its environment stands, so that must not move.
    observations, masks = _played(venv, graph) if model._last_obs is None else _remembered(model, venv, graph)
    space = graph.observation_space
    arrays = [rows.astype(part.dtype) for rows, part in zip(in_order(space, observations), parts(space), strict=True)]
    masks = None if masks is None else np.resize(masks, (len(arrays[0]), masks.shape[1]))
    return Inputs(by_key(space, arrays), masks, graph.first_state(len(arrays[0])))


def _played(venv: VecEnv, graph: GreedyGraph) -> tuple[Any, np.ndarray | None]:
    play, rng, space = player_of(graph), np.random.default_rng(0), deepcopy(graph.action_space)
    space.seed(0)
    observations, state = venv.reset(), graph.first_state(venv.num_envs)
    reader = MaskReader(venv)
    seen: list[Inputs] = []
    while len(seen) * venv.num_envs < _ROWS:
        seen.append(inputs := Inputs(observations, masks := reader.read(), state).map(np.copy))
        actions, *next_state = play(inputs)
        if rng.random() < _RANDOM_SHARE:
            actions = _random_actions(graph, space, masks, venv.num_envs)
        observations, _, dones, _ = venv.step(actions)
        state = next_state[0] * ~dones[:, None] if next_state else None
    joined = map_arrays(lambda *steps: np.concatenate(steps), *(step.given() for step in seen))
    return joined[0], joined[1] if graph.has_masks else None


def _random_actions(graph: GreedyGraph, space: spaces.Space, masks: np.ndarray | None, count: int) -> np.ndarray:
    if masks is None:
        return np.array([space.sample() for _ in range(count)])
    n_outputs = masks.shape[1] // (2 if isinstance(space, spaces.MultiBinary) else 1)
    return graph.actions(th.rand(len(masks), n_outputs) - 0.5, th.tensor(masks)).numpy()


def _remembered(model: Any, venv: VecEnv, graph: GreedyGraph) -> tuple[Any, np.ndarray | None]:
    """Return the latest observations in the model's buffer, and the masks that the environment has now."""
    normalizer, replay = model.get_vec_normalize_env(), getattr(model, "replay_buffer", None)
    if replay is not None and replay.size():
        stored = map_arrays(lambda rows: rows[: replay.size()], replay.observations)
    else:  # only replay holds observations as they were before VecNormalize
        has_rollout = replay is None and model.rollout_buffer.full
        stored = model.rollout_buffer.observations if has_rollout else model._last_obs
        stored = stored if normalizer is None else normalizer.unnormalize_obs(stored)
    seen, raw = model.observation_space, graph.observation_space
    each = zip(in_order(seen, stored), parts(seen), parts(raw), strict=True)
    arrays = [transposed(rows.reshape(-1, *own.shape or ())[-_ROWS:], part.shape) for rows, own, part in each]
    return by_key(raw, arrays), MaskReader(venv).read()
