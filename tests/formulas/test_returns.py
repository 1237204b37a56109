import numpy as np
from numpy.testing import assert_allclose

from sb3_explore.formulas.returns import discounted_sum, gae, n_step_weights


def test_discounted_sums_run_along_time_and_stop_at_ends():
    terms = np.array([[1, 10], [2, 20], [4, 40]])
    dones = np.array([[0, 1], [0, 0], [0, 0]])
    assert_allclose(discounted_sum(terms, dones, 0.5), [[3, 10], [4, 40], [4, 40]])


def test_gae_at_a_termination_and_at_a_time_limit():
    rewards, values = np.ones((3, 2)), np.array([[2.0, 2], [4, 4], [6, 6]])
    next_values = np.array([[4.0, 4], [0, 10], [8, 8]])
    dones = np.array([[0, 0], [1, 1], [0, 0]])
    # δ is (1, −3, −1) where the episode terminates, and (1, 2, −1) where it is cut short.
    assert_allclose(gae(rewards, values, next_values, dones, 0.5, 0.5), [[0.25, 1.5], [-3, 2], [-1, -1]])


def test_n_step_weights_include_the_ending_step_and_nothing_after():
    ends = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 1]], dtype=bool)
    assert_allclose(n_step_weights(ends, 0.5), [[1, 0.5, 0.25], [1, 0, 0], [1, 0.5, 0]])
