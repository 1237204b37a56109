"""Playing an exported file as a user would, and tasks to export from."""

import importlib.util

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("onnxscript"), reason="needs the onnx extra")
ONNX = pytest.param(".onnx", marks=needs_onnx)


def run_graph(path, observations, **others):
    """Return the outputs of an .onnx or a .pt2, as a list of arrays."""
    if path.suffix == ".onnx":
        import onnxruntime

        named = observations if isinstance(observations, dict) else {"observations": observations}
        session = onnxruntime.InferenceSession(path)
        assert [each.name for each in session.get_inputs()] == [*named, *others]
        return session.run(None, named | others)
    if isinstance(observations, dict):  # in another order than the space's, as a task may give them
        given = {key: th.tensor(observations[key]) for key in reversed(observations)}
    else:
        given = th.tensor(observations)
    outputs = th.export.load(path).module()(given, *map(th.tensor, others.values()))
    return [part.numpy() for part in (outputs if isinstance(outputs, tuple) else [outputs])]


def batch_of(space, rows=40):
    space = gym.vector.utils.batch_space(space, rows)
    space.seed(1)
    return space.sample()


def shaken(model):
    """Give a policy large random weights, so that its actions depend on its inputs."""
    for layer in model.policy.modules():
        if isinstance(layer, th.nn.Linear | th.nn.Conv2d):
            layer.weight.data.normal_(0, 1.5 / layer.weight[0].numel() ** 0.5)
            layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
            layer.bias.data.normal_(0, 0.03)
    return model


class Doors(gym.Env):
    """One door is locked at each step, and trying it is an error. ``choices`` are those of a MultiDiscrete."""

    def __init__(self, choices=None):
        self.observation_space = spaces.Dict(place=spaces.Box(50, 90, (2,)), view=spaces.Discrete(4))
        self.action_space = spaces.Discrete(3) if choices is None else spaces.MultiDiscrete(choices)
        self._sizes = choices or [3]

    def _observe(self):
        self._locked = self.np_random.integers(self._sizes)
        return {"place": self.np_random.uniform(50, 90, 2).astype(np.float32), "view": self.np_random.integers(4)}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def action_masks(self):
        return np.concatenate([np.arange(size) != door for size, door in zip(self._sizes, self._locked, strict=True)])

    def step(self, action):
        assert (action != self._locked).all()
        return self._observe(), 1.0, False, False, {}


gym.register("Doors-v0", Doors, max_episode_steps=5)
