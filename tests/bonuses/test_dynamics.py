import math

import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import E3B, ICM
from sb3_explore.bonuses.models import action_loss
from sb3_explore.features.inputs import Inputs
from sb3_explore.features.spaces import Selection
from tests.bonuses.steps import patch, pushes, ready


@pytest.mark.parametrize(
    ("space", "predicted", "action", "loss"),
    [
        (spaces.Discrete(3), [0, 0, 0], [0, 1, 0], math.log(3)),
        (spaces.Discrete(2), [math.log(3), 0], [0, 1], math.log(4)),
        (spaces.MultiDiscrete([2, 3]), [5, 5, 0, 0, 0], [1, 0, 0, 0, 1], math.log(6)),
        (spaces.MultiBinary(2), [0, 0, 0, 0], [1, 0, 0, 1], math.log(4)),
        (spaces.Box(-1, 1, (2,)), [0.5, 0], [0.2, 0.4], 0.25),
    ],
)
def test_action_loss(space, predicted, action, loss):
    predicted, actions = (np.float32([row, row]) for row in (predicted, action))
    assert action_loss(predicted, actions, Inputs(Selection(space))).value == pytest.approx(loss)


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(0, 1, (1,))])
def test_features_come_to_favour_what_the_agent_controls(action_space):
    def controlled_over_noise():
        left, right, down, up = bonus.dynamics.features(np.array([[-0.3, 0], [0.3, 0], [0, -0.3], [0, 0.3]]))
        return np.linalg.norm(right - left) / np.linalg.norm(up - down)

    bonus = ready(E3B(learning_rate=1e-3, batch_size=64), action_space=action_space)
    assert controlled_over_noise() < 1.5
    bonus.update(pushes(12_000, seed=0))
    assert controlled_over_noise() > 3


def test_features_are_the_same_for_few_rows_and_many():
    bonus, states = ready(E3B()), patch([0.5, 0], 500)
    bonus.dynamics.features(states[:1])
    bonus.update(pushes(256, seed=0))
    np.testing.assert_allclose(bonus.dynamics.features(states[:2]), bonus.dynamics.features(states)[:2], atol=1e-5)


def test_the_forward_model_shapes_features_only_by_its_weight():
    inverse_only, detached, joint = ready(ICM()), ready(ICM()), ready(ICM(forward_weight=1))
    inverse_only.dynamics.forward_model[-1].weight.data *= 100
    for bonus in (inverse_only, detached, joint):
        bonus.update(pushes(256, seed=0))
    states = patch([0.5, 0], 5)
    np.testing.assert_array_equal(detached.dynamics.features(states), inverse_only.dynamics.features(states))
    assert np.abs(joint.dynamics.features(states) - detached.dynamics.features(states)).max() > 0.01
