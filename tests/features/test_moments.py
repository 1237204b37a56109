import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_explore.features.moments import Moments, RecentMean


def test_moments_are_exact_however_rows_are_batched():
    rows, moments = np.random.default_rng(0).normal(1e3, 2, (50, 3)), Moments()
    for part in np.split(rows, [1, 1, 2, 30]):
        moments.update(part)
    assert_allclose([moments.mean, moments.variance], [rows.mean(axis=0), rows.var(axis=0)])


def test_a_recent_mean_forgets():
    mean = RecentMean(window=2)
    mean.add(total=8, rows=1)
    mean.add(total=0, rows=2)
    assert mean.value == pytest.approx(8 / 4 / (1 / 4 + 2))
