import pytest

from sb3_explore.experiments.comparing.statistics import (
    bootstrap_interval,
    interquartile_mean,
    probability_of_improvement,
)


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
