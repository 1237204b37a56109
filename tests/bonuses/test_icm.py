import numpy as np
import pytest

from sb3_explore import ICM
from tests.bonuses.steps import pushes, ready, set_linear, steps, with_plain_features


def test_half_the_squared_error():
    bonus = with_plain_features(ICM(net_arch=(), feature_dim=2), scale=10)
    set_linear(bonus.dynamics.forward_model[0], 0)
    assert bonus.score(steps([[0.9, 0.1]], [[0.3, 0.4]])) == pytest.approx([12.5])
    # F adds (2, 0) under action 1.
    set_linear(bonus.dynamics.forward_model[0], [[1.0, 0, 0, 2], [0, 1, 0, 0]])
    assert bonus.score(steps([[0.1, 0.1]] * 2, [[0.3, 0.4]] * 2, actions=[0, 1])) == pytest.approx([6.5, 4.5])


def test_a_step_that_breaks_the_learned_rule_is_surprising():
    bonus = ready(ICM(select=[0]))
    bonus.update(pushes(12_000, seed=0))
    usual, reversed_push = pushes(200, seed=1), pushes(200, seed=1)
    reversed_push.actions = 1 - usual.actions
    assert np.mean(bonus.score(reversed_push)) > 10 * np.mean(bonus.score(usual))
