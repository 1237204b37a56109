"""Small ways to make steps and bonuses whose right scores can be worked out by hand."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_explore import Transitions

PLANE = spaces.Box(-1, 1, (2,))
CHOICE = spaces.Discrete(2)


def ready(bonus, observation_space=PLANE, action_space=CHOICE):
    bonus.setup(observation_space, action_space, seed=0)
    return bonus


def steps(states, next_states=None, actions=None, factors=None):
    """Steps that stay in place and take action 0, unless told otherwise."""
    states = np.array(states)
    next_states = states.copy() if next_states is None else np.array(next_states)
    actions = np.zeros(len(states), dtype=np.int64) if actions is None else np.array(actions)
    return Transitions(states, actions, next_states, None if factors is None else np.array(factors))


def set_linear(layer, weight, bias=0.0):
    """Overwrite a linear layer. A number for ``weight`` means that multiple of the identity."""
    weight = th.eye(*layer.weight.shape) * weight if np.isscalar(weight) else th.tensor(weight)
    with th.no_grad():
        layer.weight.copy_(weight)
        layer.bias.copy_(th.tensor(bias))


def with_plain_features(bonus, scale=1.0, space=PLANE):
    """Set up a bonus that has no hidden layers, with φ(s) = scale·s."""
    (layer,) = ready(bonus, space).networks["encoder"].head
    assert isinstance(layer, nn.Linear)
    set_linear(layer, scale)
    return bonus


def episode(bonus, states, memory=None):
    """Return the steps of one episode through ``states``, with the factors that the bonus's memory gives them."""
    batch = steps(states[:-1], states[1:])
    memory = memory or bonus.make_memory(1)
    memory.begin(np.arange(1), batch.observations[:1])
    batch.episodic_factors = np.concatenate([memory.visit(step) for step in batch.split(1)])
    return batch


def patch(centre, rows, seed=0):
    """States within 0.1 of ``centre``."""
    return np.add(centre, np.random.default_rng(seed).uniform(-0.1, 0.1, (rows, len(centre))))


def noise(rows, seed):
    """Steps in the plane whose outcome nothing predicts."""
    rng = np.random.default_rng(seed)
    return steps(rng.uniform(-1, 1, (rows, 2)), rng.uniform(-1, 1, (rows, 2)), rng.integers(2, size=rows))


def pushes(rows, seed):
    """Steps in the plane where the action moves the first coordinate, and the second is noise."""
    batch = noise(rows, seed)
    batch.observations[:, 0] /= 2
    batch.next_observations[:, 0] = batch.observations[:, 0] + 0.4 * batch.actions - 0.2
    return batch
