import pytest
import torch as th

from sb3_explore import ICM, Disagreement
from sb3_explore.bonuses.disagreement import Ensemble
from tests.bonuses.steps import noise, patch, ready, steps


def test_the_variance_divides_by_the_number_of_models():
    bonus = ready(Disagreement(n_models=2, net_arch=()))
    bonus.models.weights[0].data.zero_()
    bonus.models.biases[0].data[1] = 2
    assert bonus.score(noise(3, seed=0)) == pytest.approx([1, 1, 1])


def test_each_member_is_its_own_relu_network():
    ensemble = Ensemble(2, [1, 1, 1])
    ensemble.weights[0].data[:, 0, 0] = th.tensor([2.0, -1.0])
    ensemble.weights[1].data[:, 0, 0] = th.tensor([-3.0, 5.0])
    assert ensemble(th.tensor([[1.0], [-2.0]]))[..., 0].tolist() == [[-6, 0], [0, 10]]


def test_the_score_reads_the_action_but_not_the_next_state():
    scores = ready(Disagreement()).score(steps([[0.1, 0.2]] * 3, [[0, 0], [1, 1], [0, 0]], actions=[0, 0, 1]))
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0] != pytest.approx(scores[2])


def test_it_loses_interest_in_noise_where_icm_does_not():
    def interest_left(bonus):
        """After the first rough fit, which any network makes."""
        bonus.update(noise(1280, seed=0))
        early = bonus.score(noise(500, seed=1)).mean()
        bonus.update(noise(16_000, seed=2))
        return bonus.score(noise(500, seed=1)).mean() / early

    assert interest_left(ready(Disagreement())) < 0.15
    assert interest_left(ready(ICM())) > 0.3


def test_models_still_disagree_where_they_have_no_data():
    bonus = ready(Disagreement())
    bonus.update(steps(patch([-0.6, -0.6], 6400)))
    seen, unseen = bonus.score(steps([[-0.6, -0.6], [0.6, 0.6]]))
    assert unseen > 10 * seen
