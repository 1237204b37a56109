import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from torch import nn

from sb3_explore import BonusSAC, UsageError
from sb3_explore.algorithms.sac_noise import CollectingNoise
from tests.toys import PLANE, scripted_envs, tiny


def standard_normal_policy(model):
    """Leave the policy nothing but its noise, so that an action is tanh(ε)."""
    for layer in model.actor.mu, model.actor.log_std:
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    return model


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softsign], ids=["numpy", "autograd"])
def test_a_draw_of_noise_lasts_so_many_steps_and_never_outlives_its_episode(activation):
    env = scripted_envs([[(7, True)], [(4, False)]], actions=PLANE)
    layers = {"net_arch": [8], "activation_fn": activation}
    standard_normal_policy(tiny(BonusSAC, env, noise_repeat=3, gradient_steps=0, policy_kwargs=layers)).learn(32)
    changes = [np.diff([step.action[0] for step in steps]).nonzero()[0] + 1 for steps in env.get_attr("steps")]
    assert [each.tolist() for each in changes] == [[3, 6, 7, 10, 13, 14], [3, 4, 7, 8, 11, 12, 15]]


def test_a_row_begins_at_a_draw_and_sums_the_rewards_of_n_draws():
    env = scripted_envs([[(7, True)]], actions=PLANE)
    model = tiny(BonusSAC, env, noise_repeat=2, n_steps=2, gamma=0.5, gradient_steps=0).learn(8)
    steps = env.envs[0].steps
    rows = model.sample_replay(200).rows
    # The last step of each row, by its first. The episode ends at step 6, and step 7 is the newest.
    lasts = {0: 3, 2: 5, 4: 6, 6: 6, 7: 7}
    firsts = [[tuple(step.observation) for step in steps].index(tuple(row)) for row in rows.observations]
    assert set(firsts) == set(lasts)
    for first, reward, discount, following in zip(
        firsts, rows.rewards, rows.discounts, rows.next_observations, strict=True
    ):
        window = steps[first : lasts[first] + 1]
        assert reward == pytest.approx(sum(0.5**k * step.reward for k, step in enumerate(window)), abs=1e-6)
        assert discount == (0 if window[-1].terminated else 0.5 ** len(window))
        assert_allclose(following, window[-1].next_observation)


def test_the_explorers_noise_is_pink_and_the_agents_is_white():
    np.random.seed(0)
    noise, is_explorers = CollectingNoise(2, 64), np.array([False, True])
    white, pink = np.array([noise.draw(is_explorers).copy() for _ in range(2048)]).transpose(1, 2, 0)
    frequencies = np.arange(4, 400)
    for series, slope in (white, 0), (pink, -1):
        power = np.mean(abs(np.fft.rfft(series)) ** 2, axis=0)[frequencies]
        assert np.polyfit(np.log(frequencies), np.log(power), 1)[0] == pytest.approx(slope, abs=0.15)
        assert series.std() == pytest.approx(1, abs=0.05)


class Drift(gym.Env):
    """Three numbers, each of which keeps its share in ``kept`` of its value at each step."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, kept, is_dense):
        self._kept, self._is_dense = np.float32(kept), is_dense

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._place = np.zeros(3, np.float32)
        return self._place, {}

    def step(self, action):
        self._place = self._kept * self._place + action
        return self._place, float(self._place[0]) * self._is_dense, False, False, {}


@pytest.mark.parametrize(
    ("kept", "is_dense", "repeat"), [([0, 0, 1], False, 1), ([0, 1, 1], False, 4), ([1, 1, 1], True, 1)]
)
def test_noise_is_held_only_on_a_slow_task_with_a_rare_reward(kept, is_dense, repeat, tmp_path):
    model = tiny(BonusSAC, Drift(kept, is_dense), noise_repeat="auto", learning_starts=1000, buffer_size=2000)
    model.learn(1008).save(tmp_path / "model")
    assert model.measured_repeat == BonusSAC.load(tmp_path / "model").measured_repeat == repeat


@pytest.mark.parametrize(
    "setting", [{"noise_repeat": 0}, {"noise_repeat": "often"}, {"policy_delay": 1.5}, {"clipped_double_q": "yes"}]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises((UsageError, ValueError, TypeError), match=next(iter(setting))):
        tiny(BonusSAC, **setting)
