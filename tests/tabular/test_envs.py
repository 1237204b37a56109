import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN

from sb3_explore.errors import UsageError
from sb3_explore.tabular import FiniteMDP
from tests.tabular.tasks import RIVER

DEEP_SEA = "sb3_explore/DeepSea-v0"


@pytest.mark.parametrize(("env_id", "kwargs"), [(RIVER, {}), (DEEP_SEA, {}), (DEEP_SEA, {"observation": "Index"})])
def test_gymnasium_accepts_them(env_id, kwargs):
    env = gym.make(env_id, **kwargs).unwrapped
    check_env(env, skip_render_check=True)
    with pytest.raises(UsageError, match="actions are 0"):
        env.step(2)


@pytest.mark.parametrize("env_id", [RIVER, DEEP_SEA])
def test_the_picture_shows_the_agent_in_the_first_cell(env_id):
    env = gym.make(env_id, render_mode="rgb_array")
    env.reset()
    is_white = (env.render() == 255).all(axis=2)
    assert is_white[0, 0]
    assert is_white.mean() == pytest.approx(1 / 6 if env_id == RIVER else 1 / 100)


def test_riverswim_has_its_known_value():
    mdp = FiniteMDP.from_env(gym.make(RIVER))
    assert mdp.optimal_value == pytest.approx(3.397264, abs=1e-6)
    assert mdp.evaluate([0] * 6)[0, 0] == pytest.approx(20 * 0.005)


def test_riverswim_steps_as_its_model_says():
    env = gym.make(RIVER, max_episode_steps=20_000)
    counts, (state, _) = np.zeros((6, 6)), env.reset(seed=0)
    for _ in range(20_000):
        next_state, reward, terminated, truncated, _ = env.step(1)
        assert (reward, terminated) == (state == 5, False)
        counts[state, next_state] += 1
        state = next_state
    assert truncated
    expected = [[0, 0, 0.05, 0.6, 0.35, 0], [0, 0, 0, 0.05, 0.6, 0.35], [0, 0, 0, 0, 0.4, 0.6]]
    np.testing.assert_allclose(counts[3:] / counts[3:].sum(axis=1, keepdims=True), expected, atol=0.03)


@pytest.mark.parametrize("slip_at", [None, 0, 3, 5])
def test_only_the_diagonal_finds_the_treasure(slip_at):
    env = gym.make(DEEP_SEA, size=6, mapping_seed=4)
    grid, _ = env.reset()
    total = 0
    for step in range(6):
        ((row, column),) = np.argwhere(grid)
        assert row == step
        grid, reward, terminated, truncated, info = env.step(
            env.unwrapped.right_actions[row, column] ^ (step == slip_at)
        )
        assert (terminated, truncated) == (step == 5, False)
        total += reward
    assert total == pytest.approx(0.99 if slip_at is None else -0.01 * 5 / 6)
    assert info == {"is_success": slip_at is None}
    assert not grid.any()


def test_the_mapping_follows_its_own_seed_alone():
    def best_policy(mapping_seed, reset_seed):
        env = gym.make(DEEP_SEA, size=20, mapping_seed=mapping_seed, observation="index")
        env.reset(seed=reset_seed)
        mdp = FiniteMDP.from_env(env)
        assert mdp.optimal_value == pytest.approx(0.99)
        assert min(mdp.regret([action] * 401) for action in (0, 1)) > 0.98
        return mdp.solve().policy.tolist()

    assert best_policy(0, 1) == best_policy(0, 2) != best_policy(1, 1)
    with pytest.warns(UserWarning, match="constant policy"):
        gym.make(DEEP_SEA, randomize_actions=False)


def test_dqn_takes_the_grid():
    model = DQN("MlpPolicy", gym.make(DEEP_SEA, size=50), buffer_size=200, learning_starts=60, seed=0).learn(100)
    assert [episode["l"] for episode in model.ep_info_buffer] == [50, 50]


@pytest.mark.parametrize("kwargs", [{"size": 0}, {"size": 10**6}, {"observation": "pixels"}, {"mapping_seed": None}])
def test_bad_keywords_are_refused_by_name(kwargs):
    with pytest.raises(UsageError, match=next(iter(kwargs))):
        gym.make(DEEP_SEA, **kwargs)
