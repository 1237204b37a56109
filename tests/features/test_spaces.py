import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import SAC
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN

from sb3_explore import (
    RND,
    CountBonus,
    DualCriticPPO,
    EpisodicCount,
    GridExtractor,
    NovelD,
    ScaledExtractor,
    UsageError,
)
from sb3_explore.features.inputs import Inputs
from sb3_explore.features.spaces import Selection
from tests.bonuses.steps import episode
from tests.toys import ATTACHED, CHOICES, FORCES, PLANE, TinyGrid, scripted_envs, states, train

PICTURE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
VIEW = spaces.Box(0, 255, (3, 7, 7), np.uint8)
SPACES = {
    "bounded": spaces.Box(-3, 5, (2, 3), np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (3,)),
    "picture": spaces.Box(0, 255, (16, 14, 3), np.uint8),
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([2, 4]),
    "multi-binary": spaces.MultiBinary(3),
    "dict": spaces.Dict(cell=spaces.Discrete(3), place=PLANE, bits=spaces.MultiBinary(2), picture=PICTURE),
}


@pytest.mark.parametrize("algorithm", ATTACHED)
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_every_space_trains_every_kind_of_bonus(space, algorithm):
    count, rnd = CountBonus(on="next_state"), RND(batch_size=8, net_arch=[8])
    train(algorithm, count * rnd * EpisodicCount(), scripted_envs(space=space))
    assert sum(count.counts.values()) == 32
    assert 0 < rnd.metrics()["loss"] < np.inf
    has_picture = space in (SPACES["picture"], SPACES["dict"])
    assert any(isinstance(layer, th.nn.Conv2d) for layer in rnd.predictor.modules()) == has_picture


@pytest.mark.parametrize("algorithm", [SAC, DualCriticPPO])
def test_continuous_actions_can_be_part_of_the_subject(algorithm):
    count, rnd = CountBonus(bins=2, on="state_action"), RND(on="state_action", batch_size=8, net_arch=[8])
    train(algorithm, count * rnd, scripted_envs(space=spaces.Discrete(1), actions=spaces.Box(-1, 1, (1,))))
    assert count.metrics()["cells"] == 2
    assert rnd.metrics()["loss"] > 0


@pytest.mark.parametrize(
    ("space", "observations", "expected"),
    [
        (FORCES, [[2, -2]], [[-1, 0.5]]),
        (spaces.Box(np.float32([-3.4e38, 2]), np.float32([3.4e38, 2])), [[0.5, 2]], [[0.5, -1]]),
        (spaces.Discrete(3, start=-1), [-1, 1], [[1, 0, 0], [0, 0, 1]]),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [[6, 0]], [[0, 1, 1, 0, 0]]),
        (spaces.MultiBinary(2), [[1, 0]], [[0, 1, 1, 0]]),
    ],
)
def test_known_network_inputs(space, observations, expected):
    assert_allclose(Inputs(Selection(space))(np.array(observations)), expected)


@pytest.mark.parametrize("make", [CountBonus, RND])
def test_a_bonus_fed_channels_first_also_reads_the_environments_own_images(make):
    bonus = make()
    bonus.setup(spaces.Box(0, 255, (3, 16, 14), np.uint8), CHOICES)
    images = np.random.default_rng(0).integers(256, size=(2, 16, 14, 3), dtype=np.uint8)
    transposed = images.transpose(0, 3, 1, 2)
    bonus.update(states(transposed[[0] * 4]))
    assert_allclose(bonus.score(states(images)), bonus.score(states(transposed)), rtol=1e-5)


@pytest.mark.parametrize("make", [CountBonus, RND, lambda: RND(features_extractor_class=GridExtractor)])
def test_one_tile_of_a_grid_makes_a_view_new(make):
    views = np.ones((2, 3, 7, 7), np.uint8)
    views[1, 0, 3, 3] = 2
    bonus = make()
    bonus.setup(VIEW, CHOICES, seed=0)
    bonus.update(states(views[[0] * 4]))
    familiar, new = bonus.score(states(views))
    assert abs(new / familiar - 1) > 0.005


def test_an_extractor_of_a_bonus_gets_a_grids_codes_whole():
    bonus = RND(features_extractor_class=GridExtractor)
    bonus.setup(VIEW, CHOICES)
    assert bonus.inputs.preprocess([th.full((1, 3, 7, 7), 2, dtype=th.uint8)]).unique().tolist() == [2]


@pytest.mark.parametrize("algorithm", ATTACHED)
def test_a_grid_is_counted_view_by_view(algorithm):
    bonus = CountBonus()
    train(algorithm, bonus, scripted_envs(cls=TinyGrid))
    assert bonus.metrics()["cells"] == 32


def test_minigrid_itself():
    wrappers = pytest.importorskip("minigrid.wrappers")
    count, rnd = CountBonus(), RND(batch_size=8)
    env = wrappers.ImgObsWrapper(gym.make("MiniGrid-Empty-5x5-v0"))
    train(DualCriticPPO, count * rnd, env, steps=64, policy_kwargs={"features_extractor_class": GridExtractor})
    assert 3 < count.metrics()["cells"] <= 9 * 4
    assert rnd.metrics()["loss"] > 0


@pytest.mark.parametrize("divisor", [1, 255], ids=["codes", "as SB3 scales them"])
def test_the_grid_extractor_is_one_hot(divisor):
    view = np.random.default_rng(0).integers((11, 6, 3), size=(7, 7, 3)).transpose(2, 0, 1)
    expected = [view[channel] == code for channel, size in enumerate((11, 6, 3)) for code in range(size)]
    assert_array_equal(GridExtractor(VIEW)(th.tensor(view)[None] / divisor)[0], np.ravel(expected))


def test_the_scaled_extractor_maps_bounds_and_passes_the_rest():
    space = spaces.Box(np.float32([2, -np.inf]), np.float32([6, np.inf]))
    assert_allclose(ScaledExtractor(space, limit=3)(th.tensor([[2.0, 50], [5, -1]])), [[-3, 50], [1.5, -1]])


@pytest.mark.parametrize("extractor", [GridExtractor, ScaledExtractor])
def test_extractors_refuse_other_spaces(extractor):
    with pytest.raises(UsageError, match=extractor.__name__):
        extractor(CHOICES)


@pytest.mark.parametrize(("space", "extractor"), [(PICTURE, NatureCNN), (SPACES["dict"], CombinedExtractor)])
def test_sb3s_extractors_serve_a_bonus(space, extractor):
    bonus = RND(features_extractor_class=extractor, batch_size=8, net_arch=[])
    train(DualCriticPPO, bonus, scripted_envs(space=space), steps=16)
    assert isinstance(bonus.predictor.extractor, extractor)
    assert bonus.metrics()["loss"] > 0


CLOCKED = spaces.Dict(place=PLANE, clock=spaces.Discrete(9))
# The second row differs from the first in the clock and in the place's first entry, and the third in its second entry.
PLACES = np.float32([[0, 0], [0.9, 0], [0, 0.9]])
ROWS = {"place": PLACES, "clock": np.array([0, 1, 0])}


@pytest.mark.parametrize("make", [CountBonus, RND])
@pytest.mark.parametrize(
    ("space", "observations", "select", "is_new"),
    [
        (PLANE, PLACES, [1], [False, True]),
        (PLANE, PLACES, -2, [True, False]),
        (spaces.MultiDiscrete([2, 2]), PLACES.round().astype(int), [1], [False, True]),
        (CLOCKED, ROWS, "clock", [True, False]),
        (CLOCKED, ROWS, {"place": [1]}, [False, True]),
        (CLOCKED, ROWS, ["place", "clock"], [True, True]),
    ],
)
def test_select_picks_what_counts_as_novel(make, space, observations, select, is_new):
    bonus, batch = make(select=select), states(observations)
    bonus.setup(space, CHOICES, seed=0)
    bonus.update(batch[[0] * 4])
    scores = bonus.score(batch)
    assert_array_equal(~np.isclose(scores[1:], scores[0]), is_new)


@pytest.mark.parametrize(
    ("space", "select", "message"),
    [
        (PLANE, [2], "at most 1"),
        (PLANE, [], "empty"),
        (PLANE, "place", "index"),
        (CLOCKED, ["plaec"], "Did you mean 'place'"),
        (spaces.Dict(mission=spaces.Text(5), place=PLANE), None, "Text space of 'mission'"),
        (spaces.Tuple([PLANE]), None, "Tuple"),
    ],
)
def test_bad_selections(space, select, message):
    with pytest.raises(UsageError, match=message):
        CountBonus(select=select).setup(space, CHOICES)


def moving_marker(shape, dtype=np.uint8, wall=2):
    """Five grids of small codes, in which one code moves along."""
    grids = np.ones((5, np.prod(shape)), dtype)
    grids[range(5), range(5)], grids[:, -1] = 3, wall
    return grids.reshape(5, *shape)


@pytest.mark.parametrize(("bins", "wall"), [(4, 2), (20, 100)])
@pytest.mark.parametrize(
    ("shape", "dtype", "high"),
    [((13, 13, 3), np.uint8, 255), ((3, 50, 50), np.uint8, 255), ((20, 20), np.float32, 255), ((768,), np.int64, 100)],
)
def test_codes_are_told_apart_in_a_grid_of_any_size(shape, dtype, high, bins, wall):
    grids, space = moving_marker(shape, dtype, wall), spaces.Box(0, high, shape, dtype)
    counts, noveld = CountBonus(bins), NovelD(bins=bins, alpha=0)
    for bonus in counts, noveld:
        bonus.setup(space, CHOICES)
    counts.update(states(grids[[0, 0, 0, 0, 1]]))
    assert counts.visits(states(grids)).tolist() == [4, 1, 0, 0, 0]
    assert (noveld.score(episode(noveld, grids[[0, 1, 2, 1, 3]])) > 0).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("kwargs", "batch"),
    [
        ({}, moving_marker((16, 16, 3)) + 128),
        ({"bounds": (0, 255)}, moving_marker((16, 16, 3))),
        ({}, moving_marker((6,))),
    ],
    ids=["a picture", "bounds", "a short vector"],
)
def test_other_bytes_are_still_cut_into_bins(kwargs, batch):
    bonus = CountBonus(**kwargs)
    bonus.setup(spaces.Box(0, 255, batch.shape[1:], np.uint8), CHOICES)
    bonus.update(states(batch))
    assert len(bonus.counts) == 1


@pytest.mark.parametrize(("size", "stretched"), [(16, 160), (2, 10)])
def test_a_network_gets_a_grids_codes_stretched_and_other_bytes_as_they_are(size, stretched):
    inputs = Inputs(Selection(spaces.Box(0, 255, (size,), np.uint8)))
    rows = np.tile(np.uint8([[0, 10], [10, 255]]), size // 2)
    assert_allclose(inputs(rows)[:, :2], np.array([[0, stretched], [10, 255]]) / 127.5 - 1, atol=1e-6)
