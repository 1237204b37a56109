"""What holds for every built-in bonus."""

import pickle
import random

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor

import sb3_explore
from sb3_explore import E3B, RE3, CoinFlip, GridExtractor, Normalized, UsageError, check_bonus, make_bonus
from sb3_explore.bonuses import BONUSES
from sb3_explore.core import archive
from tests.bonuses.steps import episode, noise, pushes, ready, steps

GRID = spaces.Box(0, 255, (3, 7, 7), np.uint8)
MIXED = spaces.Dict(
    room=spaces.Discrete(5, start=2),
    speed=spaces.Box(-np.inf, np.inf, (3,)),
    keys=spaces.MultiBinary(3),
    dials=spaces.MultiDiscrete([2, 4]),
    camera=spaces.Box(0, 255, (13, 13, 1), np.uint8),
)
SPACES = {
    "box": (spaces.Box(-1, 1, (2,)), spaces.Box(-2, 2, (2,))),
    "discrete": (spaces.Discrete(30), spaces.MultiBinary(2)),
    "grid": (GRID, spaces.Discrete(7)),
    "dict": (MIXED, spaces.MultiDiscrete([2, 3])),
}
SMALL = {"net_arch": (16,)}


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("name", BONUSES)
def test_every_bonus_keeps_the_contract(name, kind):
    check_bonus(name, *SPACES[kind])


OPEN_PLANE = spaces.Box(-np.inf, np.inf, (2,), np.float64)


@pytest.mark.parametrize("learned", [0, 200])
@pytest.mark.parametrize("name", BONUSES)
def test_scoring_alters_no_state_and_draws_no_random_number(name, learned):
    def everything():
        streams = random.getstate(), np.random.get_state(), th.get_rng_state().numpy()
        return archive.dumps(bonus.state_dict()), bonus.metrics(), pickle.dumps(streams)

    bonus, far = ready(make_bonus(name), OPEN_PLANE), noise(100, seed=1)
    bonus.update(pushes(learned, seed=0))
    far.observations += 1e6
    before = everything()
    bonus.score(far)
    assert everything() == before


def scores_by_arrival(name, arrival):
    bonus = ready(make_bonus(name, {"batch_size": 64} if name == "e3b" else {}), OPEN_PLANE)
    for batch in pushes(300, seed=0).split(arrival):
        bonus.update(batch)
    probes = pushes(50, seed=1)
    return bonus.score(probes if bonus.make_memory(1) is None else episode(bonus, probes.observations))


@pytest.mark.parametrize("name", BONUSES)
def test_how_steps_arrive_within_a_batch_changes_nothing(name):
    # A larger call is shuffled and standardised as a whole, which only the counts and RE3 have no need of.
    for arrival in (7, 64, 300) if name in ("tabular", "simhash", "re3") else (7, 64):
        np.testing.assert_allclose(scores_by_arrival(name, arrival), scores_by_arrival(name, 1), rtol=1e-4)


@pytest.mark.parametrize("name", ["e3b*rnd", "rnd*e3b", "episodic_count*tabular", "e3b*noveld", "ride*ngu*simhash"])
def test_products_keep_the_contract(name):
    check_bonus(name)


@pytest.mark.parametrize("name", ["tabular", "e3b*rnd"])
def test_normalized_bonuses_keep_the_contract(name):
    check_bonus(Normalized(name))


@pytest.mark.parametrize("bonus", [RE3(buffer_size=100), CoinFlip(buffer_size=100), CoinFlip(buffer_size=10)])
def test_a_full_store_keeps_the_contract(bonus):
    check_bonus(bonus)


@pytest.mark.parametrize("name", ["re3", "coin_flip", "ngu"])
def test_an_sb3_extractor_keeps_the_contract(name):
    space = spaces.Dict(room=spaces.Discrete(5), speed=spaces.Box(-np.inf, np.inf, (3,)), clock=spaces.Discrete(9))
    settings = {"features_extractor_class": CombinedExtractor, "select": ["room", "speed"]}
    check_bonus(name, space, bonus_kwargs=settings | SMALL)


def test_the_grid_extractor_tells_views_apart():
    bonus, views = ready(E3B(features_extractor_class=GridExtractor), GRID), np.ones((2, 3, 7, 7), np.uint8)
    views[1, 0, 3, 3] = 5
    *_, again, changed = bonus.score(episode(bonus, views[[0] * 20 + [1]]))
    assert changed > 3 * again


@pytest.mark.parametrize("name", BONUSES)
def test_select_hides_the_rest(name):
    def scores(clock):
        states = noise(130, seed=0).observations
        states[:, 1] = clock
        bonus = ready(make_bonus(name, {"select": [0]}))
        batch = steps(states[:-1], states[1:]) if bonus.make_memory(1) is None else episode(bonus, states)
        bonus.update(batch)
        return bonus.score(batch)

    stopped = scores(clock=0)
    assert np.ptp(stopped) > 0
    np.testing.assert_array_equal(scores(clock=np.linspace(-1, 1, 130)), stopped)


@pytest.mark.parametrize("name", ["simhash", "re3", "coin_flip"])
@pytest.mark.parametrize(("on", "read"), [("state", [1, 0, 0]), ("next_state", [0, 1, 0]), ("state_action", [1, 0, 1])])
def test_on_chooses_the_part_of_the_step(name, on, read):
    here, there = [0.5, 0.5], [-0.5, 0.2]
    bonus = ready(make_bonus(name, {"on": on}))
    bonus.update(steps([here] * 64))
    # The familiar step, then with another state, another next state and another action.
    familiar, *changed = bonus.score(steps([here, there, here, here], [here, here, there, here], [0, 0, 0, 1]))
    assert (~np.isclose(changed, familiar, atol=1e-4)).tolist() == read


@pytest.mark.parametrize("name", ["re3", "coin_flip"])
def test_a_full_store_stops_growing(name):
    bonus, sizes = ready(make_bonus(name, {"buffer_size": 128})), []
    for seed in range(2):
        bonus.update(noise(640, seed))
        sizes.append(len(archive.dumps(bonus.state_dict())))
    assert sizes[1] == pytest.approx(sizes[0], abs=20)


@pytest.mark.parametrize("name", BONUSES)
def test_every_bonus_is_exported(name):
    assert getattr(sb3_explore, BONUSES[name].__name__) is BONUSES[name]


@pytest.mark.parametrize(
    ("name", "keyword", "value"),
    [
        ("simhash", "bits", 0),
        ("simhash", "on", "action"),
        ("simhash", "seed", -1),
        ("icm", "feature_dim", 2.5),
        ("icm", "forward_weight", -1),
        ("disagreement", "n_models", 1),
        ("re3", "k", 0),
        ("re3", "buffer_size", 3),
        ("re3", "learning_rate", 0.1),
        ("coin_flip", "n_flips", 0),
        ("coin_flip", "replay_ratio", 0.5),
        ("e3b", "ridge", 0),
        ("noveld", "alpha", float("nan")),
        ("noveld", "bins", [4, 4, 4]),
        ("ride", "bins", 0),
        ("ride", "bounds", (1, 0)),
        ("ngu", "memory_size", 5),
        ("ngu", "kernel_epsilon", 0),
        ("ngu", "max_multiplier", 0.5),
    ],
)
def test_a_bad_setting_is_named(name, keyword, value):
    with pytest.raises(UsageError, match=rf"\b{keyword}\b"):
        ready(make_bonus(name, {keyword: value}))


@pytest.mark.parametrize("name", ["icm", "re3"])
@pytest.mark.parametrize("method", ["score", "update"])
def test_use_before_setup_is_named(name, method):
    with pytest.raises(UsageError, match="setup"):
        getattr(make_bonus(name), method)(noise(1, seed=0))
