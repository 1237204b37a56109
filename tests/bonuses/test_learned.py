from dataclasses import dataclass, field

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore import RND, UsageError, check_bonus, make_bonus
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.bonuses.models import Encoder, predict, trainable
from tests.bonuses.steps import PLANE, noise, patch, pushes, ready, set_linear, steps


@dataclass(eq=False)
class Watched(LearnedBonus):
    """Scores by its one output, and notes the first coordinates of each minibatch."""

    minibatches: list = field(default_factory=list)

    def _make_networks(self):
        self.encoder = Encoder(self.inputs, (), 1)
        return {"encoder": self.encoder}

    def _score(self, batch):
        return predict(self.encoder, self._encode(batch.observations))[:, 0]

    def _learn(self, batch):
        self.minibatches.append(batch.observations[:, 0].tolist())
        network = trainable(self.encoder)
        outputs = network.forward(self._encode(batch.observations))
        network.backward(outputs * 0 + 1 / len(batch))
        network.step()
        return outputs.mean()


@pytest.mark.parametrize("arrival", [1, 3, 8, 30])
def test_each_step_is_learned_once_in_full_minibatches(arrival):
    bonus, batch = ready(Watched(batch_size=8)), noise(30, seed=0)
    for part in batch.split(arrival):
        bonus.update(part)
    assert [len(rows) for rows in bonus.minibatches] == [8, 8, 8]
    assert sorted(np.ravel(bonus.minibatches)) == sorted(batch.observations[:24, 0])


def test_no_batch_size_means_one_step_a_call():
    bonus = ready(Watched(batch_size=None))
    for rows in (1, 0, 100):
        bonus.update(noise(rows, seed=0))
    assert [len(rows) for rows in bonus.minibatches] == [1, 100]


def test_a_gradient_step_is_adams():
    bonus = ready(Watched(batch_size=2, learning_rate=0.01))
    set_linear(bonus.encoder.head[0], 0, 1.0)
    assert bonus.metrics() == {}
    # Under a constant gradient, Adam moves each weight by the learning rate: the bias, and the weight on 0.5.
    bonus.update(steps([[0.5, 0]] * 4))
    assert bonus.score(steps([[0, 0], [1, 1]])) == pytest.approx([0.98, 0.96])
    assert bonus.metrics()["loss"] == pytest.approx((1 + 0.985) / 2, abs=1e-4)


@pytest.mark.parametrize("name", ["rnd", "icm", "disagreement", "coin_flip", "noveld"])
def test_the_pace_is_the_same_for_small_batches_and_large(name):
    scores = []
    for arrival in (2, 2048):
        bonus = ready(make_bonus(name))
        untrained = bonus.score(pushes(200, seed=1)).mean()
        for part in pushes(2048, seed=0).split(arrival):
            bonus.update(part)
        scores.append(bonus.score(pushes(200, seed=1)).mean())
    assert scores[0] == pytest.approx(scores[1], rel=0.15)
    assert scores[0] != pytest.approx(untrained, rel=0.15)


def test_it_learns_where_gradients_are_switched_off():
    bonus, batch = ready(RND()), steps(patch([0.5, 0.5], 640))
    before = bonus.score(batch).mean()
    with th.no_grad():
        bonus.update(batch)
    assert bonus.score(batch).mean() < before / 2


def test_a_batch_larger_than_a_chunk_keeps_its_order():
    bonus, batch = ready(Watched()), noise(9000, seed=0)
    set_linear(bonus.encoder.head[0], 1)
    assert bonus.score(batch) == pytest.approx(batch.observations[:, 0], abs=1e-6)


def test_a_state_dict_is_a_copy():
    bonus, probe = ready(RND()), noise(5, seed=1)
    bonus.update(noise(100, seed=0))
    state, before = bonus.state_dict(), bonus.score(probe)
    after = []
    for _ in range(2):
        bonus.update(noise(100, seed=2))
        after.append(bonus.score(probe))
        bonus.load_state_dict(state)
        np.testing.assert_array_equal(bonus.score(probe), before)
    np.testing.assert_array_equal(*after)


class Noisy(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout())

    def forward(self, observations):
        return self.layers(observations)


def test_dropout_and_batch_statistics_stay_out_of_scores():
    check_bonus(RND(features_extractor_class=Noisy, features_extractor_kwargs={"width": 8}), PLANE)


def test_a_loss_that_is_not_finite_stops_the_run():
    with pytest.raises(FloatingPointError, match="Watched has a loss that is NaN"):
        ready(Watched(batch_size=1), spaces.Box(-1, 1, (1,))).update(steps([[np.nan]]))


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": -1},
        {"batch_size": 0},
        {"seed": 0.5},
        {"net_arch": 64},
        {"features_extractor_class": "GridExtractor"},
        {"net_arch": [64, 0]},
        {"features_extractor_kwargs": {"width": 8}},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        RND(**settings)
