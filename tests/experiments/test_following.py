"""A preset's other settings follow those that the user gives."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_explore import UsageError, from_preset
from sb3_explore.experiments import Settings, train
from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.build import make_model

HER = "stable_baselines3.HerReplayBuffer"


def keywords(**given):
    return Settings.resolve(given).algorithm_kwargs


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "MiniGrid-Empty-5x5-v0"])
@pytest.mark.parametrize("n_envs", [1, 3, 5, 32])
def test_a_rollout_and_its_minibatches_keep_their_size(env, n_envs):
    usual, own = Settings.resolve(env=env, algorithm="PPO"), keywords(env=env, algorithm="PPO", n_envs=n_envs)
    assert own["n_steps"] * n_envs == pytest.approx(usual.algorithm_kwargs["n_steps"] * usual.n_envs, rel=0.03)
    assert own["batch_size"] == pytest.approx(usual.algorithm_kwargs["batch_size"], rel=0.03)
    assert own["n_steps"] * n_envs % own["batch_size"] == 0


def test_the_users_own_sizes_stand():
    given = {"env": "CartPole-v1", "n_envs": 1}
    assert [keywords(**given, n_steps=100)[key] for key in ("n_steps", "batch_size")] == [100, 100]
    assert [keywords(**given, batch_size=32)[key] for key in ("n_steps", "batch_size")] == [1024, 32]
    assert keywords(env="CartPole-v1", n_envs=512)["n_steps"] == 16
    own = keywords(env="Pendulum-v1", algorithm="SAC", n_envs=1, gradient_steps=1)
    assert (own["gradient_steps"], own["train_freq"]) == (1, 2)


@pytest.mark.parametrize(
    ("env", "algorithm", "share"),
    [
        ("CartPole-v1", "DQN", 1 / 16),
        ("Pendulum-v1", "SAC", 1 / 2),
        ("MountainCar-v0", "DQN", 1 / 4),
        ("MountainCarContinuous-v0", "SAC", 1 / 4),
        ("sb3_explore/DeepSea-v0", "DQN", 1),
    ],
)
@pytest.mark.parametrize("n_envs", [1, 3, 7, 100])
def test_each_step_gets_as_many_gradient_steps(env, algorithm, share, n_envs):
    own = keywords(env=env, algorithm=algorithm, n_envs=n_envs)
    assert own.get("gradient_steps", 1) / (own["train_freq"] * n_envs) == pytest.approx(share, rel=0.1)


def test_deep_seas_target_still_moves_at_each_gradient_step():
    own = keywords(env="sb3_explore/DeepSea-v0", n_envs=4)
    assert (own["gradient_steps"], own["target_update_unit"], own["target_update_interval"]) == (4, "gradient_step", 1)


@pytest.mark.parametrize("name", ["n_envs", "n_steps", "frame_stack", "vec_wrappers", "wrappers", "train_freq"])
@pytest.mark.parametrize("value", ["none", "many", 0])
def test_what_a_preset_follows_is_checked_first(name, value):
    with pytest.raises(UsageError, match=name):
        Settings.resolve({name: value}, env="CartPole-v1", algorithm="DQN")


class EndlessBits(BitFlippingEnv):
    def step(self, action):
        return *super().step(action)[:2], False, False, {}


gym.register("EndlessBits-v0", EndlessBits, disable_env_checker=True)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "TD3"])
@pytest.mark.parametrize("env_kwargs", [{}, {"max_episode_steps": 30}])
def test_her_learns_before_an_episode_has_ended(algorithm, env_kwargs, tmp_path):
    given = {"env": "EndlessBits-v0", "env_kwargs": env_kwargs | {"continuous": algorithm != "DQN"}, "live": False}
    given |= {"replay_buffer_class": HER, "learning_starts": 8, "batch_size": 8, "buffer_size": 200, "train_freq": 4}
    train(settings := Settings.resolve(given, algorithm=algorithm, n_envs=2, timesteps=80), tmp_path)
    model = algorithm_class(algorithm).load(tmp_path / "model.zip", make_envs(settings))
    assert model.learning_starts == 8
    assert 9 <= model._n_updates / model.gradient_steps <= 10  # each of two policies may round its share up


def test_her_takes_an_open_episodes_goals_from_its_own_future():
    given = {"replay_buffer_class": HER, "learning_starts": 1000, "n_envs": 2, "train_freq": 1, "buffer_size": 200}
    buffer = from_preset("DQN", "none", "EndlessBits-v0", **given).learn(20).replay_buffer
    buffer.observations["observation"][..., 0] = buffer.next_observations["achieved_goal"][..., 0] = np.c_[:100]
    relabelled = {key: rows[40:, 0] for key, rows in buffer.sample(200).observations.items()}
    assert (relabelled["observation"] <= relabelled["desired_goal"]).all()
    assert relabelled["desired_goal"].max() == 9
    assert not buffer.ep_length.any()


def test_a_whole_schedule_replaces_the_presets_and_a_part_changes_it():
    env = "MiniGrid-DoorKey-16x16-v0"
    assert keywords(env=env, ent_coef={"start": 0.01, "end": 0})["ent_coef"] == {"start": 0.01, "end": 0}
    assert keywords(env=env, ent_coef={"end": 0})["ent_coef"] == {"start": 0.045, "end": 0, "fraction": 0.35}


def test_epsilon_is_the_users_or_none_under_deep_exploration_and_never_rises():
    assert not [key for key in keywords(env="CartPole-v1", deep_exploration=True) if key.startswith("exploration_")]
    assert keywords(env="CartPole-v1", exploration_final_eps=0.2)["exploration_initial_eps"] == 0.2
    assert keywords(env="CartPole-v1", exploration_initial_eps=0)["exploration_final_eps"] == 0


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"prior_scale": 2.0}, "prior_scale does nothing without deep_exploration"),
        ({"sde_sample_freq": 8}, "sde_sample_freq does nothing without use_sde"),
        ({"algorithm": "DQN", "n_steps": 3, "replay_buffer_class": HER}, "ignores n_steps"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(given, cause):
    with pytest.raises(UsageError, match=cause):
        Settings.resolve(given, env="CartPole-v1")


def test_naming_a_stock_policy_keeps_the_presets_inputs():
    assert keywords(env="CartPole-v1", policy="MlpGruPolicy") == keywords(env="CartPole-v1") | {"bptt_steps": 32}


def test_the_general_preset_sees_through_the_vec_wrappers():
    given = {"env": "sb3_explore/BitFlipping-v0", "algorithm": "DQN"}
    one_key = {"class": "stable_baselines3.common.vec_env.VecExtractDictObs", "key": "observation"}
    assert "replay_buffer_class" in keywords(**given)
    assert "replay_buffer_class" not in keywords(**given, vec_wrappers=[one_key])


class Dial(gym.Env):
    """One step, whose reward says how near the dial is to three quarters of its range."""

    observation_space, open_copies = spaces.Box(0, 1, (1,)), 0

    def __init__(self, low=-1.0, high=1.0):
        assert not Dial.open_copies
        self.action_space, Dial.open_copies = spaces.Box(low, high, (1,)), 1

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        low, high = self.action_space.low[0], self.action_space.high[0]
        return np.ones(1, np.float32), -abs(float((action[0] - low) / (high - low)) - 0.75), True, False, {}

    def close(self):
        Dial.open_copies = 0


gym.register("OneDial-v0", Dial, disable_env_checker=True)


@pytest.mark.parametrize("algorithm", ["A2C", "TRPO", "RecurrentPPO"])
def test_a_stock_gaussian_learns_alike_in_any_units(algorithm, tmp_path):
    shares = []
    for low, high in (-1.0, 1.0), (15.0, 30.0), (-0.01, 0.01):
        given = {"env_kwargs": {"low": low, "high": high}, "n_steps": 16, "n_envs": 1, "frame_stack": 2}
        given |= {} if algorithm == "A2C" else {"batch_size": 16}
        model = make_model(Settings.resolve(given, env="OneDial-v0", algorithm=algorithm, exploration="none"))
        model.learn(32).save(tmp_path / "model.zip")
        model.env.close()
        action = algorithm_class(algorithm).load(tmp_path / "model.zip").predict(np.ones(2), deterministic=True)[0]
        shares.append((action[0] - low) / (high - low))
    assert abs(shares[0] - 0.5) > 5e-4
    assert_allclose(shares, shares[0], atol=1e-4)


def test_weights_from_a_stock_policy_keep_their_meaning():
    model = make_model(Settings.resolve(env="Pendulum-v1", algorithm="A2C"))
    stock, state = algorithm_class("A2C")("MlpPolicy", "Pendulum-v1", device="cpu"), th.ones(1, 3)
    model.policy.load_state_dict(stock.policy.state_dict())
    th.testing.assert_close(model.policy(state, True), stock.policy(state, True))
