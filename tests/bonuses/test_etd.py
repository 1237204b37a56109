from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from stable_baselines3 import DQN, PPO, SAC

from sb3_explore import ETD, BonusDQN, BonusWrapper, DualCriticPPO, UsageError, make_bonus
from sb3_explore.bonuses.etd import Trajectories
from sb3_explore.formulas.quasimetric import contrastive_loss, distances
from tests.bonuses.steps import episode, ready, steps, with_plain_features
from tests.toys import train, true_steps


def plain_distance(x, y):
    half = len(x) // 2
    return (x[:half] - y[:half]).max().relu() + (x[half:] - y[half:]).norm()


def test_known_distances_differ_by_direction():
    x, y = np.array([[2.0, 0, 0, 0]]), np.array([[0.0, 1, 3, 4]])
    assert (distances(x, y).item(), distances(y, x).item(), distances(x, x).item()) == (2 + 5, 1 + 5, 0)


def test_distances_keep_the_triangle_inequality_in_blocks():
    points = np.random.default_rng(0).normal(size=(150, 32))
    table = distances(points, points)
    assert (table[:, None] <= table[:, :, None] + table + 1e-6).all()
    assert table[140, 3] == pytest.approx(plain_distance(*th.tensor(points[[140, 3]])).item())


@pytest.mark.parametrize("width", [7, 1001])  # the second has more u's than a byte can number
def test_the_loss_and_its_gradient_are_those_of_two_cross_entropies(width):
    starts, goals = outputs = th.randn(2, 5, width, dtype=th.float64, generator=th.manual_seed(0), requires_grad=True)
    logits = th.stack([y[-1] - plain_distance(x[:-1], y[:-1]) for x, y in product(starts, goals)]).reshape(5, 5)
    expected = sum(th.nn.functional.cross_entropy(table, th.arange(5)) for table in (logits, logits.T)) / 2
    expected.backward()
    loss, gradient = contrastive_loss(*outputs.detach().numpy())
    assert loss == pytest.approx(expected.item())
    assert_allclose(gradient, outputs.grad.reshape(10, width), atol=1e-10)


@pytest.mark.parametrize(("size", "expected"), [(9, [0.6, 0.5, 0, 0.1]), (1, [0.6, 0.5, 0.6, 0.1])])
def test_known_scores_are_the_least_distance_from_the_episodes_states(size, expected):
    # With these features, d(x, y) = relu(x₀ − y₀) + |x₁ − y₁|.
    bonus = with_plain_features(ETD(net_arch=(), feature_dim=2, memory_size=size))
    batch = episode(bonus, [[0, 0], [0.5, 0.6], [0, 0.6], [0, 0], [0, 0.1]])
    assert bonus.score(batch) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("size", [3, 1000])
def test_a_whole_rollout_scores_as_its_steps_do(size):
    bonus, rng = ready(ETD(memory_size=size), spaces.Discrete(700)), np.random.default_rng(0)
    visited, dones = rng.integers(700 if size > 3 else 6, size=(401, 2)), rng.random((400, 2)) < [0.05, 0]
    batch, starts = steps(visited[:-1].ravel(), visited[1:].ravel()), rng.integers(6, size=800)
    embeddings, expected = th.tensor(bonus.embed(np.arange(700))), []
    seen = [[state] for state in visited[0]]
    for row, state in enumerate(batch.next_observations):
        kept = seen[row % 2][-size:]
        expected.append(0 if state in kept else distances(embeddings[kept].numpy(), embeddings[[state]].numpy()).min())
        seen[row % 2] = [starts[row]] if dones.ravel()[row] else seen[row % 2] + [state] * (state not in kept)
    memory = bonus.make_memory(2)
    memory.begin(np.arange(2), visited[0])
    assert_allclose(memory.visit_all(batch, dones, starts), expected, atol=1e-4)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=30),
    st.integers(1, 9),
    st.integers(2, 70),
)
def test_pairs_lie_in_order_within_one_episode(script, arrival, size):
    # A state is 100 times the number of its episode, plus its place in it.
    places, rows = {}, []
    for index, (env, begins) in enumerate(script):
        state = 100 * index if begins or env not in places else places[env]
        places[env] = state + 1
        rows.append((state, state + 1, env))
    trajectories = Trajectories(size)
    for start in range(0, len(rows), arrival):
        trajectories.add(*np.transpose(rows[start : start + arrival]))
    kept = list(dict.fromkeys(state for row in rows for state in row[:2]))[-size:]
    first, later = (trajectories[slots] for slots in trajectories.draw((2000,), 0, np.random.default_rng(0)))
    assert set(zip(first, later, strict=True)) == {(state, state + (state + 1 in kept)) for state in kept}


def test_the_later_state_is_geometric_over_what_is_left_of_the_episode():
    trajectories = Trajectories(9)
    trajectories.add(np.arange(3), np.arange(1, 4), np.zeros(3, int))
    first, later = (trajectories[slots] for slots in trajectories.draw((40_000,), 0.5, np.random.default_rng(0)))
    shares = np.bincount(4 * first + later).reshape(4, 4) / 10_000
    assert_allclose(shares, [[0, 4 / 7, 2 / 7, 1 / 7], [0, 0, 2 / 3, 1 / 3], [0, 0, 0, 1], [0, 0, 0, 1]], atol=0.025)


def test_the_learned_distance_grows_with_the_steps_between_states():
    rng, labels = np.random.default_rng(0), np.random.default_rng(1).permutation(30)
    bonus, place = ready(ETD(gamma=0.8, learning_rate=3e-3, net_arch=(32,)), spaces.Discrete(30)), 15
    walk = labels[[place := min(max(place + move, 0), 29) for move in rng.choice([-1, 1], 20_000)]]
    bonus.update(steps(walk[:-1], walk[1:]))
    embeddings = bonus.embed(labels)
    by_gap = [distances(embeddings, embeddings).diagonal(gap).mean() for gap in (1, 2, 4, 8)]
    assert by_gap == sorted(by_gap)
    assert by_gap[-1] > 4 * by_gap[0]


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC, BonusDQN, DualCriticPPO])
def test_any_algorithm_hands_it_the_true_episodes(algorithm):
    model = train(algorithm, bonus := ETD(batch_size=16, gamma=0), steps=64)
    following = {step.observation.tobytes(): step.next_observation.tobytes() for step in true_steps(model.env)}
    first, later = (bonus.trajectories[x] for x in bonus.trajectories.draw((500,), 0, np.random.default_rng(0)))
    assert [x.tobytes() for x in later] == [following.get(x.tobytes(), x.tobytes()) for x in first]


@pytest.mark.parametrize("settings", [{"feature_dim": 3}, {"gamma": 1}, {"batch_size": None}, {"memory_size": 0}])
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        make_bonus("etd", settings)


def test_it_keeps_only_the_selected_keys_and_takes_a_minigrid_mission_in_its_stride():
    env = BonusWrapper(gym.make("minigrid:MiniGrid-Empty-5x5-v0"), bonus := ETD(select="image", batch_size=4))
    env.reset(seed=0)
    for _ in range(8):
        env.step(0)
    assert {key: len(views) for key, views in bonus.trajectories[slice(None)].items()} == {"image": 9}
