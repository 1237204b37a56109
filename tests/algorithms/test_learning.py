"""Agents really learn from a bonus."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_explore import BonusDQN, CountBonus, DualCriticPPO
from tests.toys import train


class Lock(gym.Env):
    """Gives 10 for six right digits in a row. A wrong one ends the episode, and as the first it gives 1."""

    CODE = (2, 0, 3, 1, 0, 2)

    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(len(self.CODE) + 1), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.digits = 0
        return 0, {}

    def step(self, action):
        is_right = action == self.CODE[self.digits]
        self.digits += int(is_right)
        is_open = self.digits == len(self.CODE)
        return self.digits, 1.0 if self.digits == 0 else 10.0 * is_open, is_open or not is_right, False, {}


OFF = {"train_freq": 2, "gradient_steps": 1, "buffer_size": 4000, "target_update_interval": 32}
ON = {"n_steps": 8, "ent_coef": 0.05}


def opening_rate(algorithm, bonus_coef, **settings):
    """Return the share of the last 100 training episodes that opened the lock."""
    settings |= {"learning_rate": 0.01, "batch_size": 64, "gamma": 0.9, "policy_kwargs": {"net_arch": [32]}}
    bonus = CountBonus(on="next_state")
    model = train(algorithm, bonus, make_vec_env(Lock, 8), 4000, bonus_coef=bonus_coef, **settings)
    return np.mean([episode["r"] == 10 for episode in model.ep_info_buffer])


@pytest.mark.parametrize("algorithm", [PPO, DualCriticPPO])
def test_counts_lead_ppo_past_the_small_reward_to_the_large_one(algorithm):
    assert opening_rate(algorithm, 5, **ON) > 0.5
    assert opening_rate(algorithm, 0, **ON) == 0


@pytest.mark.parametrize("algorithm", [DQN, BonusDQN])
def test_counts_alone_teach_dqn_the_code(algorithm):
    # With no task reward: the small one spreads to every Q-value, and that optimism can open the lock by itself.
    settings = OFF | {"reward_coef": 0, "exploration_final_eps": 0.2}
    assert opening_rate(algorithm, 5, **settings) > 0.15
    assert opening_rate(algorithm, 0, **settings) < 0.1
