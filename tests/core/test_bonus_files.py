import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_explore import RND, Bonus, BonusDQN, CountBonus, EpisodicCount, Normalized, UsageError
from sb3_explore.core import archive
from tests.toys import CHOICES, PLANE, Probe, states

BATCH = states(np.random.default_rng(0).uniform(-1, 1, (100, 2)).astype(np.float32))


class Tally(Bonus):
    """Its ``__init__`` and ``setup`` never call super, and only ``setup`` makes ``edge``."""

    def __init__(self, power=0.5):
        self.power = power

    def setup(self, observation_space, action_space):
        self.edge, self.counts = observation_space.high[0] / 2, defaultdict(int)

    def score(self, batch):
        return np.array([(1 + self.counts[bool(x > self.edge)]) ** -self.power for x in batch.observations[:, 0]])

    def update(self, batch):
        for x in batch.observations[:, 0]:
            self.counts[bool(x > self.edge)] += 1

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


class Payload:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


MAKERS = {
    "counts": lambda: CountBonus(bins=[3, 4], bounds=(np.array([-1, 0]), 1), on="state_action"),
    "rnd": lambda: RND(net_arch=[8]),
    "extractor": lambda: RND(net_arch=[8], features_extractor_class=FlattenExtractor),
    "normalized": lambda: Normalized("tests.core.test_bonus_files:Tally", {"power": 2}),
    "product": lambda: EpisodicCount() * Normalized(RND(net_arch=[8])) * CountBonus(3),
    "own": lambda: Tally(2),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bonus.npz"


def trained(bonus):
    bonus.setup(PLANE, CHOICES)
    bonus.update(BATCH)
    return bonus


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_loaded_bonus_scores_and_goes_on_learning_as_the_saved_one(make, path):
    bonus = trained(make())
    bonus.save(path)
    loaded = Bonus.load(path)
    assert type(loaded) is type(bonus)
    assert_array_equal(loaded.score(BATCH), bonus.score(BATCH))
    assert_array_equal(trained(loaded).score(BATCH), trained(bonus).score(BATCH))


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_bonus_that_is_not_set_up_saves_its_settings(make, path):
    make().save(path)
    loaded, fresh = Bonus.load(path), make()
    for bonus in (loaded, fresh):
        bonus.setup(PLANE, CHOICES, seed=0)
    assert_array_equal(trained(loaded).score(BATCH), trained(fresh).score(BATCH))


def test_a_new_product_of_trained_bonuses_saves_what_they_learned(path):
    product = trained(CountBonus(3)) * Normalized(trained(RND(net_arch=[8])))
    product.save(path)
    loaded = Bonus.load(path)
    for bonus in (loaded, product):
        bonus.setup(PLANE, CHOICES)
    assert_array_equal(loaded.score(BATCH), product.score(BATCH))


def test_counts_stay_in_their_cells_when_dict_keys_are_not_sorted(path):
    bonus, batch = CountBonus(), states({"z": np.array([0] * 4), "a": np.array([1] * 4)})
    bonus.setup(spaces.Dict(OrderedDict(z=CHOICES, a=CHOICES)), CHOICES)
    bonus.update(batch)
    bonus.save(path)
    assert_array_equal(Bonus.load(path).score(batch), 0.5)


@pytest.mark.parametrize(
    "value",
    [
        {(1, 2): [None, 1.5, "text", b"\x00", {3}], 7: np.float32(2)},
        Counter("aab"),
        defaultdict(list, {1: [2]}),
        deque([1, 2], maxlen=5),
        th.arange(3),
        np.eye(2, dtype=np.uint8),
        spaces.Box(-np.inf, 3, (2, 1), np.float64),
        spaces.Discrete(3, start=-1),
        spaces.Dict(a=spaces.MultiBinary([2, 2]), b=spaces.MultiDiscrete([2, 3], start=[1, 1])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(archive.loads(archive.dumps(value), "data")) == repr(value)


def test_a_failed_save_leaves_the_previous_file_whole(path, monkeypatch):
    bonus = trained(Tally())
    bonus.save(path)
    before, write = path.read_bytes(), Path.write_bytes

    def fill_the_disk(self, data):
        write(self, data[:10])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        bonus.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_what_cannot_be_saved_says_why(path):
    with pytest.raises(NotImplementedError, match="Probe needs state_dict"):
        Probe().save(path)
    with pytest.raises(UsageError, match="plain data only"):
        Tally(power=lambda: 1).save(path)
    assert not path.exists()


def test_damage_anywhere_is_reported_or_harmless(path):
    bonus = trained(CountBonus(3))
    bonus.save(path)
    data, refused = path.read_bytes(), 0
    for place in range(0, len(data), 23):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x5A]) + data[place + 1 :])
        try:
            assert_array_equal(Bonus.load(path).score(BATCH), bonus.score(BATCH))
        except UsageError as error:
            refused += "bonus.npz is damaged" in str(error)
    assert refused > len(data) / 23 / 2


@pytest.mark.parametrize("data", [b"", b"text", archive.dumps([1])[:100], archive.dumps({"other": 1})], ids=len)
def test_other_files_are_refused(data, path):
    path.write_bytes(data)
    with pytest.raises(UsageError, match="damaged"):
        Bonus.load(path)


def test_a_newer_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        CountBonus().save(path)
    with pytest.raises(UsageError, match="Upgrade"):
        Bonus.load(path)


def test_no_pickle_in_a_file_is_run(path, tmp_path):
    payload = Payload(tmp_path / "ran")
    for data in (pickle.dumps(payload), archive.dumps({"recipe": payload}, allow_pickle=True)):
        path.write_bytes(data)
        with pytest.raises(UsageError):
            Bonus.load(path)
    assert not payload.path.exists()


@pytest.mark.parametrize(
    "recipe",
    [
        {"class": type("Unseen", (), {"__module__": "unseen_module"}), "arguments": {}},
        {"class": Normalized, "arguments": {"bonus": "unseen_module:Unseen"}},
        {
            "class": RND,
            "arguments": {
                "features_extractor_class": BonusDQN,
                "features_extractor_kwargs": {"env": "unseen_module:Unseen-v0"},
            },
        },
    ],
    ids=["class", "import path", "environment id"],
)
def test_a_file_cannot_have_a_module_imported(recipe, path, tmp_path, monkeypatch):
    (tmp_path / "unseen_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    path.write_bytes(archive.dumps({"recipe": recipe, "spaces": (PLANE, CHOICES), "seed": 0, "state": None}))
    with pytest.raises(UsageError, match="imports nothing"):
        Bonus.load(path)
    assert "unseen_module" not in sys.modules
