import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_explore import RND, CountBonus, GridExtractor, UsageError, from_preset
from sb3_explore.experiments import Settings, train
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.runs.build import torch_threads


@pytest.mark.parametrize("env", ["MountainCar-v0", "sb3_explore/SparseMountainCar-v0"])
@pytest.mark.parametrize(("algorithm", "budget"), [("DQN", 3000), ("PPO", 6000)])
@pytest.mark.parametrize(("exploration", "kind"), [("none", type(None)), ("tabular", CountBonus), ("rnd", RND)])
def test_the_six_experiments_have_presets(env, algorithm, budget, exploration, kind):
    settings = Settings.resolve(algorithm=algorithm, exploration=exploration, env=env)
    assert type(from_preset(algorithm, exploration, env).bonus) is kind
    assert settings.episodes == budget
    assert (settings.target_return, settings.target_length) == ((None, 110) if "Sparse" in env else (-110, None))
    assert Settings.resolve(settings.to_table()) == settings


@pytest.mark.slow
def test_ppo_with_a_bonus_really_learns():
    model = from_preset("PPO", "rnd", seed=0).learn(30_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer][-30:]) > -160


def test_a_bonus_with_no_preset_gets_the_learner_but_not_another_bonuss_scale():
    usual, other = Settings.resolve(), Settings.resolve(exploration="episodic_count")
    assert other.algorithm_kwargs == usual.algorithm_kwargs
    assert (other.bonus_coef, other.bonus_kwargs) == ("auto", {})


def test_neighbouring_seeds_share_no_environment_stream():
    first, second = (from_preset("PPO", "none", seed=seed, n_envs=4).env.reset()[:, 0] for seed in (0, 1))
    assert not set(first) & set(second)


def test_from_preset_refuses_an_algorithm_that_would_lose_its_bonus():
    with pytest.raises(UsageError, match="A2C"):
        from_preset("A2C", "rnd")


@pytest.mark.parametrize(
    ("settings", "expected"), [({}, 1), ({"policy_kwargs": {"net_arch": [512]}}, 2), ({"threads": 3}, 3)]
)
def test_small_networks_get_one_thread(settings, expected):
    settings = Settings.resolve(settings)
    th.set_num_threads(2)
    try:
        with torch_threads(settings, make_envs(settings)):
            assert th.get_num_threads() == expected
        assert th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)


def test_sparse_mountain_car_moves_as_the_original_and_rewards_only_the_goal():
    sparse, dense = gym.make("sb3_explore/SparseMountainCar-v0"), gym.make("MountainCar-v0")
    observation, _ = sparse.reset(seed=0)
    dense.reset(seed=0)
    rewards, terminated = [], False
    while not terminated:
        action = 2 * int(observation[1] >= 0)
        observation, reward, terminated, _, _ = sparse.step(action)
        np.testing.assert_array_equal(observation, dense.step(action)[0])
        rewards.append(reward)
    assert rewards == [0] * (len(rewards) - 1) + [1]
    assert sparse.spec.max_episode_steps == 200


def test_the_first_weights_do_not_depend_on_the_machines_cores():
    weights = []
    for threads in (2, 1):
        th.set_num_threads(threads)
        weights.append(from_preset("DQN", "rnd").bonus.networks.state_dict())
    th.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "budget"),
    [
        ("MountainCarContinuous-v0", "PPO", 50_000),
        ("MountainCarContinuous-v0", "SAC", 15_000),
        ("MiniGrid-DoorKey-8x8-v0", "PPO", 150_000),
        ("MiniGrid-MultiRoom-N6-v0", "PPO", 500_000),
        ("MiniGrid-KeyCorridorS6R3-v0", "PPO", 3_000_000),
        ("MiniGrid-ObstructedMaze-2Dlh-v0", "PPO", 3_000_000),
        ("dm_control/cartpole-swingup_sparse-v0", "SAC", 37_500),
    ],
)
def test_a_hard_task_has_a_preset_and_a_control_that_run(env, algorithm, budget, tmp_path):
    if env.startswith("dm_control"):
        pytest.importorskip("dm_control")
    settings = Settings.resolve(env=env, algorithm=algorithm)
    assert budget in (settings.episodes, settings.timesteps)
    assert isinstance(settings.bonus_coef, float)
    short = {"timesteps": 120, "live": False} | ({"n_steps": 16} if algorithm == "PPO" else {})
    for index, exploration in enumerate((settings.exploration, "none")):
        run = Settings.resolve(short, env=env, algorithm=algorithm, exploration=exploration)
        assert train(run, tmp_path / str(index))["timesteps"] >= 120


def test_one_tasks_changes_to_a_preset_reach_neither_other_tasks_nor_other_bonuses():
    maze, other = ({"env": f"MiniGrid-{name}-v0", "algorithm": "PPO"} for name in ("DoorKey-8x8", "Empty-5x5"))
    assert Settings.resolve(maze).bonus_kwargs == Settings.resolve(other).bonus_kwargs | {"memory_size": 64}
    assert "memory_size" not in Settings.resolve(other).bonus_kwargs
    other_bonus = Settings.resolve(maze, exploration="rnd")
    assert (other_bonus.bonus_coef, other_bonus.bonus_kwargs) == ("auto", {})


@pytest.mark.parametrize(("extractor", "is_kept"), [(GridExtractor, True), (FlattenExtractor, False)])
def test_a_presets_keywords_go_only_to_its_own_extractor(extractor, is_kept):
    own = {"features_extractor_class": extractor}
    model = from_preset(env="MiniGrid-Empty-5x5-v0", policy_kwargs=own)
    assert bool(model.policy.features_extractor_kwargs) == bool(model.bonus.features_extractor_kwargs) == is_kept


def test_only_ppo_takes_a_schedule_for_its_entropy():
    settings = {
        "env": "CartPole-v1",
        "ent_coef": {"start": 2.0, "end": 0.0},
        "n_envs": 1,
        "n_steps": 256,
        "n_epochs": 1,
    }
    seen = from_preset("PPO", "none", **settings).learn(512).logger.name_to_value
    # The last rollout trains with no entropy in its loss.
    assert seen["train/loss"] == pytest.approx(seen["train/policy_gradient_loss"] + seen["train/value_loss"] / 2)
    with pytest.raises(UsageError, match="schedule for ent_coef"):
        Settings.resolve(algorithm="A2C", ent_coef=settings["ent_coef"])


def test_minigrid_agents_and_bonuses_see_the_partial_view_alone():
    model = from_preset("PPO", env="MiniGrid-DoorKey-8x8-v0")
    assert model.observation_space.shape == model.bonus.observation_space.shape == (3, 7, 7)


@pytest.mark.slow
def test_the_minigrid_preset_really_opens_the_door():
    model = from_preset(env="MiniGrid-DoorKey-6x6-v0", n_steps=64).learn(30_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.7


@pytest.mark.parametrize(
    ("env", "given", "algorithm"),
    [
        ("CartPole-v1", {}, "PPO"),
        ("CartPole-v1", {"timesteps": 20_000}, "DQN"),
        ("CartPole-v1", {"episodes": 200}, "DQN"),
        ("CartPole-v1", {"buffer_size": 500}, "DQN"),
        ("CartPole-v1", {"timesteps": 20_000, "clip_range": 0.1}, "PPO"),
        ("Pendulum-v1", {"timesteps": 1e7}, "PPO"),
        ("Pendulum-v1", {"timesteps": 1e6}, "SAC"),
        ("Pendulum-v1", {"timesteps": 20_000, "policy": "MlpGruPolicy"}, "PPO"),
        ("sb3_explore/BitFlipping-v0", {"timesteps": 1e7}, "DQN"),
        ("Pendulum-v1", {"timesteps": 20_000}, "SAC"),
        ("sb3_explore/Vault-v0", {"timesteps": 20_000}, "DQN"),
        ("sb3_explore/Reach-v0", {"timesteps": 20_000}, "SAC"),
        ("Blackjack-v1", {}, "PPO"),
        ("MiniGrid-Empty-5x5-v0", {"preset": "general", "timesteps": 20_000}, "DQN"),
        ("tests.cli.tasks:Own-v0", {"env_kwargs": {"kind": "tiny"}}, "PPO"),
    ],
)
def test_the_general_preset_follows_the_spaces_and_the_budget(env, given, algorithm):
    settings = Settings.resolve(given, env=env)
    assert (settings.algorithm, settings.exploration, settings.bonus_coef) == (algorithm, "tile_count", "auto")
    assert Settings.resolve(settings.to_table()) == settings
    model = from_preset(env=env, **given).learn(1100)
    assert model.action_space.contains(model.predict(model.env.reset())[0][0])


def test_the_general_preset_goes_by_no_name_and_gives_way_to_the_user():
    general, other = (Settings.resolve(env=env, preset="general") for env in ("MountainCar-v0", "Acrobot-v1"))
    assert general.algorithm_kwargs == other.algorithm_kwargs != Settings.resolve(algorithm="PPO").algorithm_kwargs
    scaled = {"features_extractor_class": "sb3_explore.ScaledExtractor"}
    assert not from_preset(env="CartPole-v1", bonus_coef=0.1, policy_kwargs=scaled).normalize_reward
    assert Settings.resolve(env="CartPole-v1", preset=False).algorithm_kwargs == {}
