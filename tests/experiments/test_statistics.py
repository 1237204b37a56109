from functools import partial

import numpy as np
import pytest

from sb3_explore.experiments.comparing.statistics import (
    bootstrap_interval,
    estimate_improvement,
    estimate_mean,
    interquartile_mean,
    performance_profile,
    pooled_interquartile_mean,
    probability_of_improvement,
    stratified_interval,
)

# Three tasks of five runs. The values expected of them are those of rliable 1.2.0, whose intervals have other draws.
OURS = list(np.array([[0.1, 0.4, 0.3, 0.8, 0.2], [0.9, 1.2, 0.7, 1.0, 0.95], [0, 0, 0.5, 0, 1.1]]))
THEIRS = list(np.array([[0, 0.35, 0.1, 0.5, 0.05], [0.9, 0.6, 0.8, 1.1, 0.3], [0, 0, 0, 0.2, 0]]))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7], 7),
        ([1, 2, 9], 4),  # a quarter of three rounds down to none
        ([100, 1, 2, 4], 3),
        ([9, -500, 2, 1, 1000], 4),
        ([8, 0, 0, 1, 2, 5, 90, 90], 4),
    ],
)
def test_the_interquartile_mean_drops_a_quarter_at_each_end(values, expected):
    assert interquartile_mean(values) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3, 3, 3], (3, 3)),
        ([2, 4], (2, 4)),  # each end has a chance of 1/4
        # A resample of five holds k sixes, with k binomial(5, 1/5). Its middle three average 0 for k ≤ 1 (73.7%),
        # at most 2 for k ≤ 2 (94.2%), and at most 4 for k ≤ 3 (99.3%).
        ([0, 0, 6, 0, 0], (0, 4)),
        ([6, 6, 0, 6, 6], (2, 6)),
    ],
)
def test_the_bootstrap_interval_holds_the_middle_95_percent(values, expected):
    assert bootstrap_interval(values) == expected


def test_the_interval_does_not_depend_on_the_order_of_the_seeds():
    values = [value**1.5 for value in range(12)]
    assert bootstrap_interval(values) == bootstrap_interval(values[::-1])


def test_the_probability_of_improvement_counts_pairs_and_half_the_ties():
    # 1 beats one of the four, 2 beats one and ties with two, and 5 beats all.
    assert probability_of_improvement([1, 2, 5], [0, 2, 2, 3]) == pytest.approx((1 + 2 + 4) / 12)
    assert probability_of_improvement([0, 0], [0]) == 0.5
    assert probability_of_improvement([-1], [0, 1]) == 0


def test_the_mean_across_tasks_is_rliables():
    value, *ends = estimate_mean(OURS)
    assert (value, estimate_mean(THEIRS).value) == pytest.approx((0.5388888889, 0.2333333333))
    assert ends == pytest.approx([0.3333, 0.7611], abs=0.012)


def test_the_improvement_across_tasks_is_rliables():
    value, *ends = estimate_improvement(OURS, THEIRS)
    assert (value, ends) == (pytest.approx(0.6933333333), pytest.approx([0.5067, 0.86], abs=0.015))


def test_the_profile_is_rliables():
    profile = partial(performance_profile, thresholds=np.array([0, 0.5, 1]))
    assert profile(OURS) * 15 == pytest.approx([12, 7, 2])
    assert stratified_interval(profile, OURS) * 15 == pytest.approx(np.array([[10, 5, 0], [14, 10, 5]]))


def test_a_task_with_more_seeds_weighs_no_more():
    assert pooled_interquartile_mean([np.zeros(6), np.ones(2)]) == pytest.approx(0.5)
