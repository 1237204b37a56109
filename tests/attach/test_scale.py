"""The promises of the automatic scale, whatever its constants."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_explore import Bonus
from sb3_explore.attach.payer import Payer
from tests.toys import states

BATCH = states(np.zeros(256))


class Dial(Bonus):
    level = 1.0

    def score(self, batch):
        return np.full(len(batch), self.level)

    def update(self, batch):
        pass


def pay(payer, level, reward=-1.0):
    """Collect and pay for one batch, and return the bonus of a step."""
    payer.bonus.level = level
    for _ in range(len(BATCH) // 8):
        payer.see_rewards(np.full(8, reward), reward_coef=1.0)
    return payer.pay(BATCH)[0]


def calibrated(level=1.0, reward=-1.0):
    payer = Payer(Dial(), None)
    for _ in range(400):
        pay(payer, level, reward)
        if payer.scale.is_calibrated:
            return payer
    raise AssertionError("The scale never calibrated.")


@pytest.mark.parametrize("reward", [-1.0, 0.0, 1.0])
def test_the_paid_bonus_does_not_depend_on_the_scores_unit(reward):
    small, large = (pay(calibrated(level, reward), level, reward) for level in (1e-4, 1e4))
    assert 0 < small == pytest.approx(large)


def test_once_calibrated_it_never_rises():
    payer, rng = calibrated(), np.random.default_rng(0)
    coefs = [payer.coef]
    for _ in range(60):
        pay(payer, level=10 ** rng.uniform(-4, 2), reward=rng.choice([-100.0, 0.0, 100.0]))
        coefs.append(payer.coef)
    assert (np.diff(coefs) <= 0).all()


def test_the_bonus_fades_with_the_score():
    payer = calibrated()
    first = pay(payer, 1.0)
    assert max(pay(payer, 0.01) for _ in range(100)) <= first / 99


def test_scores_of_zero_do_not_break_it():
    payer = Payer(Dial(), None)
    assert [pay(payer, 0.0) for _ in range(40)] == [0] * 40
    assert 0 < pay(payer, 1.0) < np.inf


def test_a_saved_scale_is_not_calibrated_again_on_a_faded_bonus():
    payer, loaded = calibrated(), Payer(Dial(), None)
    loaded.load_state_dict(payer.state_dict())
    assert_allclose([pay(loaded, 0.01) for _ in range(40)], [pay(payer, 0.01) for _ in range(40)], rtol=0.05)
