from copy import deepcopy

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from torch import nn

from sb3_explore import ScaledExtractor
from sb3_explore.features.descent import Descent, fuse
from sb3_explore.features.moments import Moments, RecentMean
from sb3_explore.features.networks import DirectSequential
from sb3_explore.features.numpy_view import NumpyView
from tests.toys import FORCES, weights

ROWS = th.linspace(-3, 3, 10).reshape(5, 2)


@pytest.fixture
def network():
    th.manual_seed(0)
    layers = nn.Linear(2, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)
    return nn.Sequential(ScaledExtractor(FORCES), *layers)


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network[-1].bias.data.add_(1),
        lambda network: setattr(network[-1].bias, "data", th.ones(1)),
        lambda network: setattr(network[-1], "bias", nn.Parameter(th.ones(1))),
    ],
    ids=["in place", "new data", "new parameter"],
)
def test_a_view_and_its_copy_follow_their_own_weights(network, change):
    view = NumpyView(network)
    assert view.fits(5)
    copied_network, copied_view = deepcopy((network, view))
    change(network)
    for module, of_module in ((network, view), (copied_network, copied_view)):
        assert of_module.fits(5)
        assert_allclose(of_module(ROWS.numpy()), module(ROWS).detach(), atol=1e-6)


def test_a_view_declines_what_it_cannot_run(network):
    assert not NumpyView(network).fits(10**6)
    assert not NumpyView(network, nn.Dropout()).fits(1)
    assert not NumpyView(deepcopy(network).double()).fits(1)
    network[1].register_forward_hook(lambda *args: None)
    assert not NumpyView(network).fits(1)


def test_direct_layers_give_the_same_gradients_and_respect_hooks(network):
    network[4].register_forward_hook(lambda module, inputs, output: 2 * output)
    gradients = [th.autograd.grad(m(ROWS).sum(), network[1].weight)[0] for m in (network, DirectSequential(*network))]
    assert_allclose(*gradients)


@pytest.mark.parametrize("kwargs", [{}, {"weight_decay": 0.1}, {"amsgrad": True}, {"betas": (0.5, 0.6), "eps": 0.1}])
def test_descent_is_torchs_clipped_step(network, kwargs):
    twin = deepcopy(network)
    ours, theirs = (th.optim.Adam(module.parameters(), 0.01, **kwargs) for module in (network, twin))
    fuse(ours)
    for size in (1, 100, 0.01, 5):
        Descent(ours, max_grad_norm=0.5).step(size * network(ROWS).square().mean())
        theirs.zero_grad()
        (size * twin(ROWS).square().mean()).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        theirs.step()
    assert_allclose(weights(network), weights(twin), atol=1e-5)


def test_a_nan_gradient_stops_before_it_reaches_the_weights(network):
    with pytest.raises(FloatingPointError, match="gradient"):
        Descent(th.optim.Adam(network.parameters())).step(network(ROWS).sum() * np.nan)
    assert np.isfinite(weights(network)).all()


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
