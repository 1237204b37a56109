import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import SimHash
from tests.bonuses.steps import patch, ready, steps


def test_n_visits_give_one_over_root_n():
    bonus, visit = ready(SimHash()), steps([[0.3, -0.2]])
    scores = []
    for _ in range(4):
        bonus.update(visit)
        scores += bonus.score(visit).tolist()
    assert scores == pytest.approx([1, 0.707107, 0.577350, 0.5], abs=1e-6)


def test_a_bit_differs_with_probability_angle_over_pi():
    # With the constant that stands for the offset, these are (1, 0, 1) and (0, 1, 1), which are 60° apart.
    pair = steps([[1.0, 0.0], [0.0, 1.0]])
    differs = [len(set(ready(SimHash(bits=1, seed=seed)).keys(pair))) == 2 for seed in range(600)]
    assert np.mean(differs) == pytest.approx(1 / 3, abs=0.06)


def test_near_states_share_counts_in_many_dimensions():
    rng = np.random.default_rng(0)
    here, elsewhere = rng.uniform(-0.9, 0.9, (2, 100))
    bonus = ready(SimHash(bits=16), spaces.Box(-1, 1, (100,)))
    bonus.update(steps(here + rng.normal(0, 0.01, (400, 100))))
    near, far = bonus.score(steps([here, elsewhere]))
    assert near < 0.1
    assert far == 1


def test_a_positive_number_has_many_cells():
    bonus = ready(SimHash(bits=200), spaces.Box(0, np.inf, (1,)))
    assert len(set(bonus.keys(steps([[1.0], [2.0], [4.0], [30.0], [3000.0]])))) == 5


def test_cells_stay_put_on_an_unbounded_space():
    bonus, probes = ready(SimHash(), spaces.Box(-np.inf, np.inf, (2,))), steps(patch([1, 1], 20))
    bonus.update(probes)
    keys = bonus.keys(probes)
    bonus.update(steps(1000 * patch([1, -1], 100)))
    assert bonus.keys(probes) == keys


def test_nan_is_refused():
    with pytest.raises(FloatingPointError, match="not finite"):
        ready(SimHash()).update(steps([[np.nan, 0]]))
