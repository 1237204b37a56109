import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore import FigureCallback, Transitions
from sb3_explore.core.transitions import take
from sb3_explore.experience.recorder import Recorded
from sb3_explore.experiments.runs.coverage import MOST_KEYS, MOST_POINTS, Coverage


def walk(path):
    path = np.asarray(path)
    return Recorded(Transitions(path[:-1], np.zeros(len(path) - 1, dtype=int), path[1:]), {})


def test_a_cell_counts_once_at_the_step_that_first_reaches_it():
    coverage = Coverage(spaces.Box(0, 20, (1,)))
    coverage.add(walk([[0.5], [0.9], [1.1], [0.2]]))
    coverage.add(walk([[0.2], [19.5], [20], [np.nan]]))
    assert coverage.history == [(0, 0), (1, 1), (2, 2), (3, 2), (4, 3), (5, 3), (6, 3)]


def test_only_the_selected_entries_count_whatever_the_order_of_their_keys():
    space = spaces.Dict(clock=spaces.Discrete(9), place=spaces.Box(0, 20, (2,)), room=spaces.Discrete(2))
    path = {"clock": np.arange(5), "place": np.array([[0, 0], [0, 5], [1, 6], [1, 7], [1, 8]]), "room": np.eye(5)[4]}
    steps = Recorded(Transitions(take(path, slice(4)), np.zeros(4), take(path, slice(1, 5))), {})
    first = Coverage(space, select={"place": [0], "room": None})
    first.add(steps)
    assert first.history == [(0, 0), (1, 1), (2, 2), (3, 2), (4, 3)]
    resumed = Coverage(space, select={"room": "none", "place": [0]})
    resumed.load_state_dict(first.state_dict())
    resumed.add(steps)
    assert resumed.cells == 3


def test_the_history_is_thinned_and_does_not_depend_on_batches_or_on_a_resume():
    path = np.random.default_rng(0).integers(3000, size=5001)
    whole, pieces = Coverage(spaces.Discrete(3000)), Coverage(spaces.Discrete(3000))
    whole.add(walk(path))
    for start in range(0, 5000, 333):
        state, pieces = pieces.state_dict(), Coverage(spaces.Discrete(3000))
        pieces.load_state_dict(state)
        pieces.add(walk(path[start : start + 334]))
    expected = [(0, 0), *((step, len(set(path[: step + 1].tolist()))) for step in range(8, 5001, 8))]
    assert whole.history == pieces.history == expected


def test_a_million_cells_are_estimated_in_bounded_memory():
    coverage = Coverage(spaces.Discrete(10**7))
    for start in [*range(0, 10**6, 4000), 0, 500_000]:  # the last two are visited again
        coverage.add(walk(np.arange(start, start + 4001)))
    steps, cells = np.transpose(coverage.history)
    np.testing.assert_allclose(cells[1:], np.minimum(steps[1:], 10**6) + 1, rtol=0.01)
    assert len(set(cells[steps >= 10**6])) == 1
    assert len(coverage.state_dict()["keys"]) <= MOST_KEYS
    assert len(steps) <= MOST_POINTS + 2


@pytest.mark.parametrize("select", [None, [1]])
def test_first_and_last_observations_count_in_the_environments_own_units(tmp_path, monkeypatch, select):
    seen = set()

    def note(observation):
        seen.add(tuple(np.floor((observation - [-1.2, -0.07]) * 20 / [1.8, 0.14])[select or [0, 1]].tolist()))
        return observation

    def jumpy(env):
        space = env.observation_space
        space.seed(len(seen) + next(seeds))
        return gym.wrappers.TransformObservation(env, lambda _: note(space.sample()), space)

    seeds = iter(range(3))
    monkeypatch.setattr(FigureCallback, "_open", lambda *_, **__: None)
    env = make_vec_env("MountainCar-v0", 3, env_kwargs={"max_episode_steps": 3}, wrapper_class=jumpy)
    callback = FigureCallback(tmp_path, coverage_select=select)
    A2C("MlpPolicy", VecNormalize(env)).learn(60, callback)
    assert callback.counter.count_cells().history[-1] == (60, len(seen))
    assert len(seen) > (10 if select else 60)
