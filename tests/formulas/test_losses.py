"""Each loss and distribution against torch's own, whose gradients come from autograd."""

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from torch.nn import functional as F

from sb3_explore.formulas import distributions, losses

rng = np.random.default_rng(0)
TABLE = rng.normal(0, 2, (7, 5)).astype(np.float32)
COLUMN, OTHER = TABLE[:, 0].copy(), TABLE[:, 1].copy()
CHOSEN = np.array([0, 4, 2, 2, 1, 3, 0])
ONE_HOT = np.hstack([np.eye(2)[CHOSEN % 2], np.eye(3)[CHOSEN % 3]]).astype(np.float32)
t = th.from_numpy


def surrogate(log_ratios):
    ratios = log_ratios.exp()
    return -th.minimum(ratios * t(OTHER), ratios.clamp(0.7, 1.3) * t(OTHER)).mean()


LOSSES = {
    "squared": (TABLE, lambda x: losses.squared_error(x, 0.5), lambda x: x.square().sum(1).mean() / 2),
    "huber": (COLUMN, losses.huber, lambda x: F.smooth_l1_loss(x, 0 * x.detach())),
    "distance": (TABLE * (CHOSEN > 0)[:, None], losses.distance, lambda x: x.norm(dim=1).mean()),
    "cross-entropy": (
        TABLE,
        lambda x: losses.cross_entropy(x, ONE_HOT, [2, 3]),
        lambda x: F.cross_entropy(x[:, :2], t(CHOSEN % 2)) + F.cross_entropy(x[:, 2:], t(CHOSEN % 3)),
    ),
    "td": (
        TABLE,
        lambda x: losses.td_loss(x, CHOSEN, OTHER, is_huber=False),
        lambda x: F.mse_loss(x[range(7), CHOSEN], t(OTHER)),
    ),
    "surrogate": (COLUMN / 4, lambda x: losses.clipped_surrogate(np.exp(x), OTHER, 0.3), surrogate),
    "clipped value": (
        COLUMN,
        lambda x: losses.value_loss(x, OTHER, 1.0, TABLE[:, 2], 1.5),
        lambda x: F.mse_loss(t(TABLE[:, 2]) + (x - t(TABLE[:, 2])).clamp(-1.5, 1.5), t(OTHER)),
    ),
}


@pytest.mark.parametrize(("outputs", "ours", "torchs"), LOSSES.values(), ids=LOSSES)
def test_a_loss_and_its_gradient(outputs, ours, torchs):
    tensor = th.tensor(outputs, requires_grad=True)
    (expected := torchs(tensor)).backward()
    value, gradient = ours(outputs)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    assert_allclose(gradient, tensor.grad, atol=1e-6)


def test_double_dqn_values_the_action_that_the_other_network_picks():
    next_q_values, picks = np.array([[1.0, 5.0], [3.0, 2.0]]), np.array([[9.0, 0.0], [9.0, 0.0]])
    assert losses.td_targets(np.array([1.0, 2.0]), np.array([0.5, 0.0]), next_q_values, picks).tolist() == [1.5, 2]


def two_entries(logits, actions):
    parts = [th.distributions.Categorical(logits=part) for part in logits.split([2, 3], dim=1)]
    return sum(p.log_prob(a) for p, a in zip(parts, actions.T, strict=True)), sum(p.entropy() for p in parts)


def summed(distribution, actions):
    return distribution.log_prob(actions).reshape(7, -1).sum(1), distribution.entropy().reshape(7, -1).sum(1)


LOG_STD = np.linspace(-1, 1, 5, dtype=np.float32)
DISTRIBUTIONS = {
    "categorical": (
        distributions.categorical,
        CHOSEN[:, None],
        lambda x, a, _: summed(th.distributions.Categorical(logits=x), a[:, 0]),
    ),
    "multi-categorical": (
        lambda x, a: distributions.multi_categorical(x, a, [slice(2), slice(2, 5)]),
        np.stack([CHOSEN % 2, CHOSEN % 3], axis=1),
        lambda x, a, _: two_entries(x, a),
    ),
    "bernoulli": (distributions.bernoulli, ONE_HOT, lambda x, a, _: summed(th.distributions.Bernoulli(logits=x), a)),
    "gaussian": (
        lambda x, a: distributions.gaussian(x, a, LOG_STD),
        TABLE[::-1].copy(),
        lambda x, a, log_std: summed(th.distributions.Normal(x, log_std.exp()), a),
    ),
}


@pytest.mark.parametrize("entropy_weight", [0, -0.3])
@pytest.mark.parametrize(("ours", "actions", "torchs"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_a_distribution_and_the_way_back(ours, actions, torchs, entropy_weight):
    outputs, log_std = th.tensor(TABLE, requires_grad=True), th.tensor(LOG_STD, requires_grad=True)
    log_probs, entropies = torchs(outputs, t(actions), log_std)
    (log_probs * t(OTHER) + entropy_weight * entropies).sum().backward()
    evaluation = ours(TABLE, actions)
    assert_allclose(evaluation[:2], [log_probs.detach(), entropies.detach()], rtol=1e-5, atol=1e-5)
    expected = [tensor.grad for tensor in (outputs, log_std) if tensor.grad is not None]
    for gradient, of_torch in zip(evaluation.backward(OTHER, entropy_weight), expected, strict=True):
        assert_allclose(gradient, of_torch, rtol=1e-4, atol=1e-5)


def test_extreme_logits_stay_finite():
    evaluation = distributions.categorical(np.float32([[500, -500]]), np.array([[1]]))
    assert (evaluation.log_probs.item(), evaluation.entropies.item()) == (-1000, 0)
