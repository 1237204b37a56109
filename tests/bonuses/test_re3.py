import math

import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import RE3
from tests.bonuses.steps import patch, ready, steps, with_plain_features


def on_a_line(**kwargs):
    """φ(s) = s."""
    return with_plain_features(RE3(net_arch=(), feature_dim=1, **kwargs), 10, spaces.Box(-10, 10, (1,)))


def test_distance_to_the_kth_other_state():
    bonus = on_a_line(k=3)
    bonus.update(steps([[0.0], [1.0], [3.0], [7.0]]))
    # 0 and 3 are stored, and skip themselves. 2.5 is not.
    assert bonus.score(steps([[0.0], [3.0], [2.5]])) == pytest.approx(np.log([8, 5, 3.5]))


def test_only_one_copy_of_the_state_is_skipped():
    bonus = on_a_line(k=2)
    bonus.update(steps([[1.0], [1.0], [4.0]]))
    assert bonus.score(steps([[1.0]])) == pytest.approx([math.log(4)])
    bonus.update(steps([[1.0]]))
    assert bonus.score(steps([[1.0]])) == pytest.approx([0])


def test_the_distance_is_one_until_there_are_enough_neighbours():
    bonus = on_a_line(k=3)
    bonus.update(steps([[0.0], [1.0], [3.0]]))
    assert bonus.score(steps([[9.0]])) == pytest.approx([math.log(2)])


def test_thinly_visited_regions_score_higher():
    bonus = ready(RE3())
    bonus.update(steps(np.concatenate([patch([-0.5, 0], 2000), patch([0.5, 0], 20)])))
    dense, thin, empty = (bonus.score(steps(patch(centre, 50, 1))).mean() for centre in ([-0.5, 0], [0.5, 0], [0, 0.9]))
    assert 5 * dense < thin < empty / 3


@pytest.mark.parametrize("batch_size", [7, 5000])
def test_a_full_store_is_a_uniform_sample_of_all_steps(batch_size):
    bonus = on_a_line(buffer_size=400)
    for batch in steps(np.linspace(0, 10, 5000)[:, None]).split(batch_size):
        bonus.update(batch)
    stored = bonus.state_dict()["networks"]["store"][:, 0].numpy()
    assert len(set(stored)) == bonus.metrics()["stored"] == 400
    assert np.histogram(stored, bins=4, range=(0, 10))[0] == pytest.approx([100] * 4, abs=30)


def test_stored_features_stay_valid_on_an_unbounded_space():
    bonus = ready(RE3(), spaces.Box(-np.inf, np.inf, (2,)))
    bonus.update(steps([[50.0, 1.0]] * 4))
    bonus.update(steps(1000 * patch([-1, 1], 200)))
    seen, further = bonus.score(steps([[50.0, 1.0], [500.0, 1.0]]))
    assert seen < 1e-4 < 0.1 < further


def test_nan_is_kept_out_of_the_store():
    with pytest.raises(FloatingPointError, match="not finite"):
        ready(RE3()).update(steps([[np.nan, 0]]))
