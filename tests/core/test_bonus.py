import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from sb3_explore import Bonus, CountBonus, EpisodicCount, Transitions, UsageError
from sb3_explore.lookup import check_keywords, import_object
from tests.toys import CHOICES, PLANE, states

CELLS = spaces.Discrete(5)


def test_transitions_are_cut_and_joined_row_by_row():
    numbers = np.arange(5)
    batch = Transitions({"a": numbers}, numbers + 10, {"a": numbers + 20}, numbers / 10)
    parts = list(batch.split(2))
    assert [len(part) for part in parts] == [2, 2, 1]
    parts[1].episodic_factors = None
    joined = Transitions.concatenate(parts[::-1])
    assert_array_equal(joined.observations["a"], [4, 2, 3, 0, 1])
    assert_array_equal(joined.next_observations["a"] - joined.actions, 10)
    assert_array_equal(joined.factors(), [0.4, 1, 1, 0, 0.1])


def test_a_product_multiplies_scores_and_both_factors_learn():
    bonus = CountBonus() * CountBonus(on="next_state")
    bonus.setup(CELLS, CHOICES)
    bonus.update(states([0] * 4 + [1] * 5, [2] * 9))
    assert_allclose(bonus.score(states([0, 0], [2, 3])), [1 / 6, 1 / 2])
    assert (bonus.metrics()["cells"], bonus.metrics()["second_cells"]) == (2, 1)


def test_a_bonus_times_itself_sees_each_step_once():
    count = CountBonus()
    square = count * count
    square.setup(CELLS, CHOICES)
    square.update(states([0] * 4))
    assert square.score(states([0])) == [1 / 4]


@pytest.mark.parametrize(("other", "score"), [(CountBonus(), 0.5**0.5), (EpisodicCount(first_visit_only=False), 0.5)])
def test_a_product_applies_each_episodic_factor_once(other, score):
    bonus = other * EpisodicCount(first_visit_only=False)
    bonus.setup(CELLS, CHOICES)
    memory, step = bonus.make_memory(1), states([0])
    memory.begin(np.arange(1), np.array([0]))
    step.episodic_factors = memory.visit(step)
    assert_allclose(bonus.score(step), [score])


class OwnSetup(Bonus):
    def setup(self, observation_space, action_space):
        self.steps = 0

    def score(self, batch):
        return np.ones(len(batch))

    def update(self, batch):
        self.steps += len(batch)


def test_a_setup_that_never_calls_super_still_runs_once_and_guards_its_spaces():
    bonus = OwnSetup()
    bonus.setup(CELLS, CHOICES)
    bonus.update(states([0, 1]))
    bonus.setup(CELLS, CHOICES, seed=0)
    assert bonus.steps == 2
    with pytest.raises(UsageError, match="Make a new bonus"):
        bonus.setup(PLANE, CHOICES)


@pytest.mark.parametrize("path", ["tests.core.test_bonus.OwnSetup", " tests.core.test_bonus:OwnSetup"])
def test_import_paths(path):
    assert import_object(path) is OwnSetup


@pytest.mark.parametrize("path", ["no_such_module.Name", "math:Nothing", "not a path"])
def test_bad_import_paths(path):
    with pytest.raises(UsageError, match=path):
        import_object(path)


def test_keywords_follow_kwargs_to_the_parent():
    class Child(CountBonus):
        def __init__(self, extra=0, **kwargs):
            super().__init__(**kwargs)

    check_keywords(Child, ["extra", "bins"])
    with pytest.raises(UsageError, match="Did you mean 'bins'"):
        check_keywords(Child, ["bin"])
