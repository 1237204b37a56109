from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_explore import RND, UsageError
from sb3_explore.core.bonus import derive_seed
from tests.toys import CHOICES, PLANE, states, weights

POINTS = np.random.default_rng(0).uniform(-1, 1, (256, 2)).astype(np.float32)


def rnd(space=PLANE, **kwargs):
    bonus = RND(**{"seed": 0, "net_arch": [16]} | kwargs)
    bonus.setup(space, CHOICES)
    return bonus


@pytest.mark.parametrize("copies", [1, 40_000], ids=["few rows", "many rows"])
def test_known_score_is_summed_over_outputs_on_inputs_scaled_by_the_bounds(copies):
    bonus = rnd(spaces.Box(np.float32([0, -4]), np.float32([10, 4])), net_arch=[], output_dim=2)
    bonus.predictor.head[0].load_state_dict({"weight": th.tensor([[1.0, 0], [0, 3]]), "bias": th.zeros(2)})
    bonus.target.head[0].load_state_dict({"weight": th.zeros(2, 2), "bias": th.tensor([0.0, 1])})
    # The inputs are (1, −1) and (−0.5, 0.5), so the differences are (1, −4) and (−0.5, 0.5).
    assert_allclose(bonus.score(states([[10.0, -4], [2.5, 2]] * copies)), [17, 0.5] * copies, rtol=1e-6)


def test_the_plain_update_is_one_adam_step_on_the_mean_score():
    bonus = rnd(batch_size=None, learning_rate=0.01)
    predictor, target = deepcopy(bonus.predictor.head), deepcopy(bonus.target.head)
    optimizer, inputs = th.optim.Adam(predictor.parameters(), 0.01), th.tensor(POINTS)
    for _ in range(3):
        bonus.update(states(POINTS))
        optimizer.zero_grad()
        (predictor(inputs) - target(inputs)).square().sum(dim=1).mean().backward()
        optimizer.step()
    assert_allclose(weights(bonus.predictor), weights(predictor), atol=1e-5)
    assert_array_equal(weights(bonus.target), weights(target))


def test_familiar_states_score_less_than_new_ones():
    bonus, corner = rnd(learning_rate=0.01, batch_size=8), POINTS * 0.1 - 0.8
    before = bonus.score(states(corner)).mean()
    for _ in range(4):
        bonus.update(states(corner))
    assert bonus.score(states(corner)).mean() < min(before, bonus.score(states(-corner)).mean()) / 20


def test_it_learns_at_one_pace_however_the_steps_are_batched():
    at_once, one_by_one = rnd(batch_size=16), rnd(batch_size=16)
    before = at_once.score(states(POINTS)).mean()
    at_once.update(states(POINTS))
    for point in POINTS:
        one_by_one.update(states([point]))
    progress = [before - bonus.score(states(POINTS)).mean() for bonus in (at_once, one_by_one)]
    assert 0 < progress[0] == pytest.approx(progress[1], rel=0.1)


def test_scores_change_nothing_and_no_row_depends_on_another():
    bonus = rnd(spaces.Box(-np.inf, np.inf, (2,)))
    bonus.update(states(POINTS * 100))
    together = bonus.score(states(POINTS[:5] * 50))
    assert_allclose([bonus.score(states([point * 50]))[0] for point in POINTS[:5]], together, rtol=1e-4)


def test_unbounded_inputs_are_standardised():
    small, large = (rnd(spaces.Box(-np.inf, np.inf, (2,))) for _ in range(2))
    small.update(states(POINTS))
    large.update(states(POINTS * 1000 + 500))
    assert_allclose(large.score(states(POINTS * 1000 + 500)), small.score(states(POINTS)), rtol=1e-2)


@pytest.mark.parametrize(("on", "differs"), [("state", [0, 0]), ("next_state", [1, 0]), ("state_action", [0, 1])])
def test_on_picks_the_subject(on, differs):
    scores = rnd(on=on).score(states(POINTS[[0, 0, 0]], POINTS[[1, 2, 1]], [0, 0, 1]))
    assert_array_equal(~np.isclose(scores[1:], scores[0]), differs)


def test_it_draws_nothing_from_the_global_random_streams():
    def next_draws(use_a_bonus):
        th.manual_seed(0)
        np.random.seed(0)
        if use_a_bonus:
            rnd(seed=None).update(states(POINTS))
        return th.rand(1).item(), np.random.rand()

    assert next_draws(True) == next_draws(False)


def test_a_missing_seed_is_derived_and_a_given_one_is_kept():
    def target(own_seed, model_seed):
        bonus = RND(seed=own_seed)
        bonus.setup(PLANE, CHOICES, model_seed)
        return weights(bonus.target).tolist()

    assert target(None, 0) == target(None, 0) != target(None, 1)
    assert target(5, 0) == target(5, 1)


def test_neighbouring_seeds_share_no_stream():
    assert len({derive_seed(seed, stream) for seed in range(10) for stream in range(10)}) == 100


def test_bad_use():
    with pytest.raises(UsageError, match="output_dim"):
        RND(output_dim=0)
    with pytest.raises(UsageError, match="setup"):
        RND().score(states(POINTS))
