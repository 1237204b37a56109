import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore import CoinFlip
from sb3_explore.bonuses.coin_flip import FlipReplay
from sb3_explore.features.moments import Moments
from tests.bonuses.steps import CHOICE, ready, set_linear, steps

STATES = spaces.Discrete(24)


def test_root_mean_square_of_the_prediction_plus_the_standardised_prior():
    bonus = ready(CoinFlip(n_flips=2, net_arch=()))
    set_linear(bonus.predictor.head[0], 0, [2.0, -1.0])
    set_linear(bonus.prior.head[0], 10)
    bonus.prior_moments = Moments(10, np.array([1.0, 0.0]), np.array([4.0, 1.0]))
    # f = (2 + (3 − 1)/2, −1 + 5) = (3, 4)
    assert bonus.score(steps([[0.3, 0.5]])) == pytest.approx([12.5**0.5], rel=1e-4)


def scores_by_count(bonus, counts):
    """Visit four states for each count. Return each four's root mean square, since the square is unbiased for 1/n."""
    bonus.update(steps(np.random.default_rng(0).permutation(np.repeat(np.arange(24), np.repeat(counts, 4)))))
    return np.sqrt(np.square(bonus.score(steps(np.arange(24)))).reshape(6, 4).mean(axis=1))


def test_it_tracks_one_over_root_n():
    # A close fit in a short run: many gentle steps, each on a large sample.
    bonus = ready(CoinFlip(batch_size=4, replay_ratio=256, learning_rate=2e-3), STATES)
    unseen, *seen = scores_by_count(bonus, [0, 1, 4, 16, 64, 256])
    # Replay favours the newest visits, which leaves a floor under large counts.
    assert seen == pytest.approx([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16], rel=0.2, abs=0.07)
    assert 0.7 < unseen < 2.5


def test_the_defaults_rank_states_by_their_counts():
    scores = scores_by_count(ready(CoinFlip(), STATES), [0, 4, 16, 64, 256, 2048])
    assert (np.diff(scores) < 0).all()
    assert scores[-1] < 0.15


def test_flips_are_drawn_once():
    bonus = ready(CoinFlip(), STATES)
    bonus.update(steps(np.arange(64) % 24))
    flips = bonus.replay[np.arange(64)][2]
    bonus.update(steps(np.arange(640) % 24))
    assert set(flips.ravel()) == {-1, 1}
    np.testing.assert_array_equal(bonus.replay[np.arange(64)][2], flips)


def filled_replay(size, states):
    replay = FlipReplay(STATES, None, CHOICE, flips=2, size=size)
    for state in states:
        replay.add(np.array([state]), np.zeros(1), np.ones((1, 2)))
    return replay


def test_the_replay_keeps_the_latest_visits():
    replay = filled_replay(3, range(8))
    assert len(replay) == 3
    assert sorted(replay[np.arange(3)][0]) == [5, 6, 7]


def test_draws_follow_the_priorities():
    replay = filled_replay(10, range(3))
    replay.note_replay(np.array([0, 1]), np.array([0.0, 0.5]))  # priorities 1/4 and 1/2, beside a new visit's 1
    shares = np.bincount(replay.draw(20_000, np.random.default_rng(0))) / 20_000
    assert shares == pytest.approx([1 / 7, 2 / 7, 4 / 7], abs=0.015)


def test_large_observations_shorten_the_replay():
    mebibyte = spaces.Box(0, 255, (1024, 1024, 1), np.uint8)
    assert FlipReplay(mebibyte, None, CHOICE, flips=20, size=100_000).size == 255
