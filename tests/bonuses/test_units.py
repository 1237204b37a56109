"""Observations as users' simulators give them: far from zero, with odd readings, of very many kinds, without end."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_explore import RND, Bonus, CountBonus, EpisodicCount, TileCount, UsageError, check_bonus, make_bonus
from sb3_explore.bonuses import BONUSES, episodic_count, tile_count
from sb3_explore.features.inputs import Inputs
from sb3_explore.features.spaces import Selection
from tests.bonuses.steps import PLANE, ready, steps
from tests.bonuses.test_pictures import LEARNED
from tests.bonuses.test_tile_count import unbounded, walk


def small(name, **kwargs):
    """A bonus that has learned something after 128 steps."""
    return make_bonus(name, {"e3b": {"batch_size": 64, "max_score": None}}.get(name, {}) | kwargs)


def with_factors(bonus, states, actions=None):
    """Return one episode's steps, with the factors of any memory."""
    batch = steps(states[:-1], states[1:], actions)
    if (memory := bonus.make_memory(1)) is not None:
        memory.begin(np.arange(1), states[:1])
        batch.episodic_factors = memory.visit_all(batch, np.zeros((len(batch), 1), bool), states[1:])
    return batch


def scores_after_learning(name, space, states):
    bonus = ready(small(name), space)
    bonus.update(with_factors(bonus, states[:129]))
    return bonus.score(with_factors(bonus, states[64:]))


WANDER = np.random.default_rng(0).normal(0, 0.3, (200, 2)).cumsum(axis=0)
COUNTER = np.random.default_rng(0).integers(-1, 3, (200, 2)).cumsum(axis=0)


@pytest.mark.parametrize("name", BONUSES)
@pytest.mark.parametrize(
    ("states", "offset", "bound"),
    [
        (WANDER, [1.7e9, -5.4e6], np.inf),
        (WANDER, [1e8, -5.4e6], 8),
        (COUNTER, [10**12, 0], 2**62),
        (COUNTER.astype(np.int32), [1_700_000_000, 0], 2**31 - 1),
    ],
    ids=["a Unix time", "a bounded map", "an int64 counter", "an int32 counter"],
)
def test_an_offset_changes_no_score(name, states, offset, bound):
    def scores(shift):
        shift = np.array(shift, states.dtype)
        low, high = (shift - bound, shift + bound) if bound < 1e9 else (np.full(2, -bound), np.full(2, bound))
        return scores_after_learning(name, spaces.Box(low, high, dtype=states.dtype.type), states + shift)

    plain = scores([0, 0])
    assert np.ptp(plain) > 0
    assert_allclose(scores(offset), plain, rtol=2e-3, atol=1e-3 * plain.max())


def test_an_offset_changes_no_score_of_a_height_map():
    maps, space = (
        np.random.default_rng(0).normal(size=(200, 1, 13, 13)),
        spaces.Box(-np.inf, np.inf, (1, 13, 13), float),
    )
    assert_allclose(scores_after_learning("rnd", space, maps + 1e8), scores_after_learning("rnd", space, maps), 1e-3)


@pytest.mark.parametrize("name", ["tabular", "simhash", "re3", "tile_count"])
def test_the_origin_is_saved(name, tmp_path):
    bonus, batch = ready(make_bonus(name), spaces.Box(-np.inf, np.inf, (2,), float)), steps(WANDER + 1.7e9)
    bonus.update(batch[:128])
    bonus.save(tmp_path / "bonus")
    loaded = Bonus.load(tmp_path / "bonus")
    for twin in bonus, loaded:
        twin.update(batch[128:])
    assert_array_equal(loaded.score(batch), bonus.score(batch))


@pytest.mark.parametrize("name", ["tabular", "simhash"])
def test_an_odd_first_reading_does_not_hide_the_later_ones(name):
    bonus = ready(make_bonus(name, {"bits": 2000} if name == "simhash" else {}), unbounded(1))
    bonus.update(steps([[1e6], [0], [0], [4]]))
    assert bonus.visits(steps([[1e6], [0], [4], [-4]])).tolist() == [1, 2, 1, 0]


def test_given_bounds_stay_in_the_tasks_own_units():
    bonus = ready(CountBonus(bins=2, bounds=(100, 102)), unbounded(1))
    bonus.update(steps([[100.9]]))
    assert bonus.visits(steps([[100.1], [101.1]])).tolist() == [1, 0]


def test_each_episode_is_measured_from_its_own_start():
    # Two clocks, far apart. The first is set anew after its second step, and then both go back to an earlier value.
    bonus = ready(EpisodicCount(), spaces.Box(-np.inf, np.inf, (1,), float))
    reached = np.array([[1e9 + 1, 5e6], [1e9 + 1, 5e6 + 1], [2e9 + 1, 5e6 + 2], [2e9, 5e6 + 1]]).reshape(8, 1)
    starts, dones = reached.copy(), np.arange(8).reshape(4, 2) == 2
    starts[2] = 2e9
    memory = bonus.make_memory(2)
    memory.begin(np.arange(2), np.array([[1e9], [5e6]]))
    assert memory.visit_all(steps(reached[:6]), dones[:3], starts[:6]).tolist() == [1, 0, 0, 1, 1, 1]
    assert memory.visit(steps(reached[6:])).tolist() == [0, 0]


def circle_with(extra):
    return np.column_stack([walk(len(extra) - 1), extra])


def teach(bonus, states):
    for batch in steps(states[:-1], states[1:]).split(64):
        bonus.update(batch)


@pytest.mark.parametrize("rest", [0, 1, 5])
@pytest.mark.parametrize(("reading", "length"), [(2, 1), (1e6, 1), (-0.001, 5), (2, 400)])
@pytest.mark.parametrize("n_quiet", [1, 2])
def test_a_late_reading_on_a_quiet_channel_leaves_the_tiles_counts(rest, reading, length, n_quiet):
    quiet = np.full((4097, n_quiet), float(rest))
    late = quiet.copy()
    late[3600 : 3600 + length] += reading
    control, bonus = (ready(TileCount(), unbounded(2 + n_quiet)) for _ in range(2))
    teach(control, circle_with(quiet))
    teach(bonus, circle_with(late))
    probes = steps(circle_with(quiet[:126]))
    assert bonus.counts.sum() == control.counts.sum()
    assert_allclose(bonus.score(probes), control.score(probes), rtol=0.15)


@pytest.mark.parametrize("channels", [[0], [2, 3, 4, 5, 6, 7, 8, 9, 10, 11]], ids=["a live channel", "many quiet ones"])
def test_one_wild_observation_leaves_the_grid(channels):
    states, probes = circle_with(np.zeros((4097, 10))), steps(np.random.default_rng(0).normal(size=(50, 12)))
    control, bonus = (ready(TileCount(), unbounded(12)) for _ in range(2))
    teach(control, states)
    states[3600, channels] = 1e6
    teach(bonus, states)
    assert_array_equal(bonus.tiles(probes.observations), control.tiles(probes.observations))
    assert bonus.counts.sum() == control.counts.sum()


@pytest.mark.parametrize("name", [name for name in BONUSES if name != "tile_count"])
def test_a_late_reading_leaves_what_any_other_bonus_knows(name):
    def scores(reading):
        bonus, states = ready(small(name), unbounded(3)), circle_with(np.full(1025, 5.0))
        probes = states[:126] * [1.5, 1.5, 1]
        states[900, 2] += reading
        bonus.update(with_factors(bonus, states[:897]))
        bonus.update(with_factors(bonus, states[896:]))
        return bonus.score(with_factors(bonus, np.concatenate([states[:126], probes])))

    control = scores(0)
    assert np.abs(scores(2) - control).sum() < 0.25 * control.sum()


HUGE = spaces.Discrete(100_000, start=-5)


@pytest.mark.parametrize("name", BONUSES)
@pytest.mark.parametrize("of_actions", [False, True])
def test_a_huge_discrete_space_takes_little_memory(name, of_actions):
    values = np.random.default_rng(0).integers(-5, 99_995, size=129)
    bonus = small(name, **{"on": "state_action"} if hasattr(BONUSES[name], "on") else {})
    ready(bonus, *((PLANE, HUGE) if of_actions else (HUGE,)))
    assert sum(tensor.numel() for tensor in getattr(bonus, "networks", th.nn.Module()).parameters()) < 2_000_000
    tracemalloc.start()
    try:
        batch = with_factors(bonus, WANDER[:129] / 9, values[1:]) if of_actions else with_factors(bonus, values)
        bonus.update(batch)
        assert np.isfinite(bonus.score(batch)).all()
        assert tracemalloc.get_traced_memory()[1] < 128 * 100_000 * 4 / 2  # half of these steps as one-hot rows
    finally:
        tracemalloc.stop()


def test_known_remainders_beside_a_small_category():
    (row,) = Inputs(Selection(spaces.MultiDiscrete([3, 100_000], start=[1, -5])))(np.array([[3, 2015]]))
    assert (row.nonzero()[0] - np.cumsum([0, 3, 1009, 1013, 1019])).tolist() == [2, 2, 1007, 1001, 999]


@pytest.mark.parametrize("bonus", [RND(), TileCount()], ids=["rnd", "tile_count"])
def test_values_of_a_huge_space_are_told_apart(bonus):
    seen = np.arange(50_000, 50_032)
    ready(bonus, HUGE).update(steps(np.tile(seen, 64)))
    assert bonus.score(steps(seen + 32)).mean() > 5 * bonus.score(steps(seen)).mean()
    check_bonus(bonus, HUGE, same_pace=False)


@pytest.mark.parametrize("name", ["episodic_count", "tile_count", "e3b", "ngu", "etd", "ride", "noveld"])
def test_an_endless_episode_takes_bounded_memory(name, monkeypatch):
    for module in episodic_count, tile_count:
        monkeypatch.setattr(module, "MOST_VISITED", 64)
    limits = {"etd": {"memory_size": 32, "buffer_size": 256}, "ngu": {"memory_size": 32}}.get(name, {})
    bonus, rng = ready(small(name, **limits), spaces.Box(-1, 1, (8,))), np.random.default_rng(0)
    memory, states, sizes = bonus.make_memory(1), rng.uniform(-1, 1, (1, 8)), []
    memory.begin(np.arange(1), states)
    for _ in range(4):
        states = np.concatenate([states[-1:], rng.uniform(-1, 1, (512, 8))])
        batch = steps(states[:-1], states[1:])
        batch.episodic_factors = memory.visit_all(batch, np.zeros((512, 1), bool), states[1:])
        bonus.update(batch)
        own = {key: part for key, part in vars(memory).items() if not callable(part)}
        sizes.append(len(pickle.dumps((own, getattr(bonus, "trajectories", None)))))
        assert batch.episodic_factors.mean() > 0
    assert sizes[-1] < sizes[0] + 1000


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("shape", [(2,), (1, 13, 13)])
def test_no_float64_reaches_a_networks_device(name, shape, monkeypatch):
    # Apple's GPUs have none. A hook brings in the back end that any GPU gets.
    kinds, as_tensor = set(), th.as_tensor

    def noting(data, **kwargs):
        kinds.add((tensor := as_tensor(data, **kwargs)).dtype)
        return tensor

    monkeypatch.setattr(th, "as_tensor", noting)
    bonus = ready(small(name), spaces.Box(-np.inf, np.inf, shape, float), spaces.Box(-1, 1, (1,), float))
    for module in bonus.networks.modules():
        module.register_forward_hook(lambda *_: None)
    batch = with_factors(bonus, np.random.default_rng(0).normal(size=(129, *shape)), np.zeros((128, 1)))
    bonus.update(batch)
    bonus.score(batch)
    assert kinds | {tensor.dtype for tensor in bonus.networks.state_dict().values()} == {th.float32}


UNREADABLE = [spaces.Sequence(PLANE), spaces.Graph(PLANE, None), spaces.Text(5), spaces.OneOf([PLANE])]


@pytest.mark.parametrize("name", BONUSES)
@pytest.mark.parametrize("space", UNREADABLE, ids=lambda space: type(space).__name__)
def test_a_space_that_is_no_array_is_refused_by_name(name, space):
    kind = type(space).__name__
    with pytest.raises(UsageError, match=f"{kind} space of 'observation'"):
        check_bonus(name, space)
    with pytest.raises(UsageError, match=f"{kind} space of 'log'"):
        ready(make_bonus(name), spaces.Dict(place=PLANE, log=space))
    ready(make_bonus(name, {"select": "place"}), spaces.Dict(place=PLANE, log=space))
    if hasattr(BONUSES[name], "on"):
        with pytest.raises(UsageError, match=f"{kind} space of 'action'"):
            ready(make_bonus(name, {"on": "state_action"}), PLANE, space)
