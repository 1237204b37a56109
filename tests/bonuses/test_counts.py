import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_explore import CountBonus, EpisodicCount, Normalized, UsageError
from tests.toys import CHOICES, FORCES, PLANE, states

LINE = spaces.Box(0, 10, (1,))
HUGE = np.finfo(np.float32).max


def counted(space, observations, **kwargs):
    bonus = CountBonus(**kwargs)
    bonus.setup(space, CHOICES)
    bonus.update(states(observations))
    return bonus


def test_known_scores_with_repeats_in_one_batch():
    bonus = counted(LINE, [[0.1], [0.9], [1.5], [1.9], [5.0]], bins=5)
    assert_allclose(bonus.score(states([[1.0], [4.5], [9.0]])), [1 / 2, 1, 1])


def test_scoring_counts_nothing():
    bonus = counted(LINE, [[1.0]])
    bonus.score(states([[1.0], [7.0]]))
    assert_array_equal(bonus.visits(states([[1.0], [7.0]])), [1, 0])
    assert bonus.metrics()["cells"] == 1


def test_values_on_or_past_a_bound_fall_in_the_edge_cell():
    bonus = counted(LINE, [[10.0], [99.0], [np.inf], [-5.0], [0.0]], bins=5)
    assert_array_equal(bonus.visits(states([[8.1], [1.9], [7.9]])), [3, 2, 0])


def test_bins_and_bounds_for_each_dimension():
    bonus = counted(PLANE, [[0.1, 0.1]], bins=[1, 4], bounds=([0, 0], [1, 2]))
    assert_array_equal(bonus.visits(states([[0.9, 0.4], [0.1, 0.6]])), [1, 0])


@pytest.mark.parametrize("bound", [np.inf, HUGE])
def test_cells_of_an_unbounded_space_never_move(bound):
    bonus = counted(spaces.Box(-bound, bound, (1,)), [[0.5], [0.5]])
    bonus.update(states([[1e6], [-1e6]]))
    assert_array_equal(bonus.visits(states([[0.5], [1.5], [-0.5], [1e6], [1e3]])), [2, 0, 0, 1, 0])


def test_equal_bounds():
    bonus = counted(spaces.Box(np.float32([3, 0]), np.float32([3, 1])), [[3, 0.1]])
    assert_array_equal(bonus.visits(states([[3, 0.11], [3, 0.9]])), [1, 0])


def test_discrete_values_are_their_own_cells_wherever_they_start():
    bonus = counted(spaces.Discrete(100, start=-50), [-50, -50, 49, 0])
    assert_array_equal(bonus.visits(states([-50, -49, 0, 48, 49])), [2, 0, 1, 0, 1])


def test_twenty_dimensions_keep_only_visited_cells_and_show_that_all_are_new():
    bonus = counted(spaces.Box(0, 1, (20,)), np.random.default_rng(0).random((5000, 20)))
    assert bonus.metrics() == {"cells": 5000, "new_cell_share": 1.0}


def test_no_two_cells_of_a_grid_share_a_count():
    every = np.indices((12, 12, 12)).reshape(3, -1).T
    assert counted(spaces.MultiDiscrete([12] * 3), every).metrics()["cells"] == 12**3


@pytest.mark.parametrize(("on", "visits"), [("state", [3, 0]), ("next_state", [0, 1]), ("state_action", [2, 0])])
def test_on_picks_the_subject(on, visits):
    bonus = CountBonus(on=on)
    bonus.setup(spaces.Discrete(9), CHOICES)
    bonus.update(states([1, 1, 1], [2, 3, 4], [0, 0, 1]))
    assert_array_equal(bonus.visits(states([1, 0], [5, 2], [0, 1])), visits)


def test_continuous_actions_get_the_finest_of_the_bins():
    bonus = CountBonus(bins=np.array([1, 1, 2]), on="state_action")
    bonus.setup(spaces.Box(0, 1, (3,)), FORCES)
    bonus.update(states([[0, 0, 0]], actions=[[2.5, -7]]))
    assert_array_equal(bonus.visits(states([[0, 0, 0]] * 2, actions=[[3.9, -5], [4.1, -5]])), [1, 0])


def test_a_second_setup_keeps_the_counts_and_another_space_is_refused():
    bonus = counted(LINE, [[1.0]] * 4)
    bonus.setup(spaces.Box(0, 10, (1,)), CHOICES)
    assert bonus.score(states([[1.0]])) == [0.5]
    with pytest.raises(UsageError, match="observation space"):
        bonus.setup(PLANE, CHOICES)
    with pytest.raises(UsageError, match="action space"):
        bonus.setup(LINE, FORCES)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"bins": 0}, "bins"),
        ({"bins": 2.5}, "bins"),
        ({"bins": [2, 2, 2]}, "3 entries"),
        ({"bounds": (1, 0)}, "low below high"),
        ({"bounds": 3}, "pair"),
        ({"bounds": ("a", "b")}, "numbers"),
        ({"on": "next_stat"}, "next_state"),
    ],
)
def test_bad_settings(kwargs, message):
    with pytest.raises(UsageError, match=message):
        CountBonus(**kwargs).setup(PLANE, CHOICES)


def test_bad_batches():
    with pytest.raises(UsageError, match="setup"):
        CountBonus().update(states([[0.0]]))
    with pytest.raises(UsageError, match="shape"):
        counted(PLANE, [[0, 0, 0]])
    with pytest.raises(FloatingPointError, match="NaN"):
        counted(PLANE, [[0, np.nan]])


@pytest.mark.parametrize(("first_visit_only", "second"), [(True, 0), (False, 0.5**0.5)])
def test_an_episode_memory_is_kept_for_each_environment_and_counts_the_start(first_visit_only, second):
    bonus = EpisodicCount(first_visit_only=first_visit_only)
    bonus.setup(spaces.Discrete(5), CHOICES)
    memory = bonus.make_memory(2)
    memory.begin(np.arange(2), np.array([0, 1]))
    assert_allclose(memory.visit(states([0, 1], [1, 1])), [1, second])
    memory.begin(np.array([1]), np.array([4]))
    assert_allclose(memory.visit(states([1, 4], [1, 1])), [second, 1])


def test_normalized_divides_by_the_deviation_of_the_scores_that_new_steps_had():
    bonus = Normalized(CountBonus())
    bonus.setup(spaces.Discrete(2), CHOICES)
    bonus.update(states([0] * 4))
    assert_allclose(bonus.score(states([0, 1])), [5, 10])  # all alike so far: a tenth of their mean stands in
    bonus.update(states([0] * 4))
    assert_allclose(bonus.score(states([0, 1])), np.array([8**-0.5, 1]) / 0.25)
