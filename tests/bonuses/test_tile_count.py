import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from sb3_explore import TileCount, Transitions
from tests.bonuses.steps import episode, ready, steps


def unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,))


def walk(rows=2048):
    """A path round and round the unit circle."""
    angles = np.arange(rows + 1) * 0.05
    return np.column_stack([np.cos(angles), np.sin(angles)])


def test_a_discrete_state_scores_its_count_to_the_power():
    bonus = ready(TileCount(width=0.01, batch_size=1), spaces.Discrete(4))
    bonus.update(steps([0] * 15 + [1] * 80 + [2]))
    assert_allclose(bonus.score(steps([0, 1, 2, 3])), [1 / 8, 1 / 27, 2**-0.75, 1], rtol=1e-6)


def test_a_return_within_the_episode_gets_the_floor():
    bonus = ready(TileCount(width=0.01, floor=0.1), spaces.Discrete(4))
    assert_allclose(bonus.score(episode(bonus, [0, 1, 2, 1, 0, 3])), [1, 1, 0.1, 0.1, 1], rtol=1e-6)


def test_a_category_that_is_looked_up_scores_as_one_that_is_projected_while_the_grid_changes():
    looked_up = ready(TileCount(seed=1), spaces.Discrete(300, start=-5))
    projected = ready(TileCount(seed=1), spaces.MultiDiscrete([300], start=[-5]))
    every, rng = np.arange(-5, 295), np.random.default_rng(0)
    for highest in (0, 10, 100, 295, 295):
        visits = rng.integers(-5, highest, 1024)
        looked_up.update(steps(visits))
        projected.update(steps(visits[:, None]))
        assert_allclose(looked_up.score(steps(every)), projected.score(steps(every[:, None])))


def contrast(disguise, space):
    """Return the scores of the circle's centre and of the circle itself, after a walk round it."""
    bonus, path = ready(TileCount(), space), disguise(walk())
    bonus.update(steps(path[:-1], path[1:]))
    return [bonus.score(steps(disguise(points))).mean() for points in (np.zeros((50, 2)), walk(49))]


def test_each_channels_unit_and_offset_make_no_difference():
    plain = contrast(lambda points: points, unbounded(2))
    assert plain[0] > 5 * plain[1]
    assert contrast(lambda points: points * [1000, 0.001] + [5000, -0.003], unbounded(2)) == pytest.approx(plain, 0.02)


@pytest.mark.parametrize(
    "draw", [np.random.default_rng(0).standard_normal, lambda size: np.random.randint(2, size=size)]
)
def test_channels_of_noise_are_left_out(draw):
    new, old = contrast(lambda points: np.hstack([points, draw((len(points), 30))]), unbounded(32))
    assert new > 5 * old


def test_a_goal_that_changes_between_episodes_is_left_out():
    bonus, path = ready(TileCount(), spaces.Dict(place=unbounded(2), goal=unbounded(2))), walk()
    goals = np.random.default_rng(0).normal(size=(32, 2)).repeat(64, axis=0)
    seen = {"place": path[:-1], "goal": goals}
    batch = Transitions(seen, np.zeros(2048, int), seen | {"place": path[1:]})
    bonus.update(batch)
    before = bonus.score(batch)
    batch.next_observations["goal"] = goals + 100
    assert_allclose(bonus.score(batch), before)


def test_the_grid_is_laid_anew_when_the_states_outgrow_it():
    bonus, path = ready(TileCount(), unbounded(2)), walk()
    for radius in 1, 1, 100, 100:
        bonus.update(steps(radius * path[:-1], radius * path[1:]))
    assert bonus.counts.sum() == 2048 * 8  # it is checked as the steps double
    assert bonus.score(steps(101 * path)).mean() < 0.2


def test_a_nan_is_named():
    with pytest.raises(FloatingPointError, match="not finite"):
        ready(TileCount()).score(steps([[0, np.nan]]))


def test_an_object_that_lies_still_at_first_comes_to_count():
    bonus, path = ready(TileCount(), unbounded(3)), walk()
    lying = np.random.default_rng(0).normal(size=(32, 1)).repeat(64, axis=0)
    bonus.update(steps(np.hstack([path[:-1], lying]), np.hstack([path[1:], lying])))
    pushed = np.hstack([path, np.linspace(-1, 1, len(path))[:, None]])
    bonus.update(steps(pushed[:-1], pushed[1:]))
    assert bonus.score(steps(pushed + np.array([0, 0, 9]))).mean() > 2 * bonus.score(steps(pushed)).mean()
