import numpy as np
import pytest

from sb3_explore import NGU
from sb3_explore.features.moments import Moments
from tests.bonuses.steps import episode, noise, patch, ready, set_linear, steps, with_plain_features


def plain(**kwargs):
    return with_plain_features(NGU(net_arch=(), feature_dim=2, output_dim=2, **kwargs), scale=10)


def test_copies_of_the_state_count_up_to_k():
    bonus = ready(NGU())
    factors = episode(bonus, [[0.3, 0.7]] * 15).episodic_factors
    assert factors[[0, 3, 9, 13]] == pytest.approx([0.999001, 0.499750, 0.316128, 0.316128], abs=1e-6)


def test_the_kernel_on_the_k_nearest():
    factors = episode(plain(k=2, kernel_epsilon=0.5), [[0, 0], [0.1, 0], [0.3, 0], [0.4, 0]]).episodic_factors
    # Squared distances to the nearest two are {1}, {4, 9} and {1, 9}, so the running means are 1, 14/3 and 24/5.
    expected = [
        1 / (sum(0.5 / (distance / mean - 0.008 + 0.5) for distance in distances) ** 0.5 + 0.001)
        for distances, mean in [([1], 1), ([4, 9], 14 / 3), ([1, 9], 24 / 5)]
    ]
    assert factors == pytest.approx(expected, rel=1e-3)


def test_a_state_seen_very_often_scores_nothing():
    factors = episode(plain(k=100), [[0.3, 0.7]] * 66).episodic_factors
    assert factors[62] == pytest.approx(1 / (63**0.5 + 0.001))
    assert factors[63:].tolist() == [0, 0]


def test_the_memory_keeps_only_the_latest_states():
    states = [[0, 0], [0.2, 0], [0.4, 0], [0.6, 0], [0, 0]]
    remembered, forgotten = (episode(plain(k=1, memory_size=size), states).episodic_factors[-1] for size in (4, 3))
    assert remembered == pytest.approx(0.999001)
    assert forgotten > 50


def test_the_mean_distance_outlives_the_episode():
    bonus, creep = plain(), [[0, 0], [0.001, 0]]
    memory = bonus.make_memory(1)
    episode(bonus, [[0, 0], [0.9, 0]], memory)
    assert episode(bonus, creep, memory).episodic_factors == pytest.approx([0.999001])
    assert episode(bonus, creep).episodic_factors > 50


def test_the_lifelong_multiplier():
    bonus = plain()
    set_linear(bonus.distillation.predictor.head[0], 10)
    set_linear(bonus.distillation.target.head[0], 0)
    batch = steps(np.zeros((3, 2)), [[0.1, 0], [0.3, 0], [0.9, 0]], factors=[2, 2, 2])
    assert bonus.score(batch).tolist() == [2, 2, 2]
    # e is 1, 9 and 81, which is −2, 2 and 38 deviations from the mean.
    bonus.error_moments = Moments(100, 5.0, 4.0)
    assert bonus.score(batch) == pytest.approx([2, 6, 10])


def test_the_error_statistics_take_each_step_once():
    bonus, batch = plain(learning_rate=0), noise(128, seed=0)
    set_linear(bonus.distillation.predictor.head[0], 1)
    set_linear(bonus.distillation.target.head[0], 0)
    bonus.update(batch)
    errors, moments = np.square(batch.next_observations).sum(axis=1), bonus.error_moments
    assert (moments.count, moments.mean, moments.variance) == pytest.approx((128, errors.mean(), errors.var()))


def test_a_familiar_state_still_scores_in_each_new_episode():
    bonus = ready(NGU())
    bonus.update(steps(patch([-0.6, -0.6], 3200)))
    familiar, new = bonus.score(steps([[-0.6, -0.6], [0.6, 0.6]]))
    assert familiar == 1
    assert new > 3
    first, _, again = bonus.score(episode(bonus, [[-0.55, -0.6], [-0.65, -0.6]] * 2))
    assert first > 10 * again
