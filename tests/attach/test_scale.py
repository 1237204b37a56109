"""The automatic scale: its sums by hand, and its promises on real learners."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3 import A2C, DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

from sb3_explore import BonusCallback, BonusDQN, BonusSAC, DualCriticPPO, VecBonusWrapper, from_preset
from sb3_explore.attach.scale import AutoScale, RewardMoments
from tests.toys import (
    OWN,
    AtRolloutEnd,
    Goals,
    Probe,
    attach,
    envs_for,
    probe_scores,
    scripted_envs,
    tiny,
    true_steps,
    value_of,
    weights,
)


def test_rewards_are_centred_by_the_best_constant_value():
    # Three steps of reward 1 at γ = 0.5, the last terminal: V = 3/(0.5 + 0.5 + 1), and the errors are ¼, ¼ and −½.
    moments = RewardMoments()
    moments.update(np.ones(3), np.array([0.5, 0.5, 1]))
    standard = moments.standardize(np.ones(3), np.array([0.5, 0.5, 0]), gamma=0.5)
    assert (moments.value, moments.deviation) == pytest.approx((1.5, 0.125**0.5))
    assert_allclose(standard, np.array([0.25, 0.25, -0.5]) * (0.75 / 0.125) ** 0.5)


def test_the_moments_do_not_depend_on_the_batches():
    rng, whole, parts = np.random.default_rng(0), RewardMoments(), RewardMoments()
    rewards, k = rng.normal(3, 2, 100), rng.choice([0.01, 1], 100)
    whole.update(rewards, k)
    for rows in np.split(np.arange(100), [1, 30]):
        parts.update(rewards[rows], k[rows])
    assert (parts.value, parts.deviation) == pytest.approx((whole.value, (rewards - whole.value * k).std()))


@pytest.mark.parametrize("reward", [0, -1, 1e-3, 1000.1])
def test_the_same_reward_at_every_step_is_flat(reward):
    (moments := RewardMoments()).update(rewards := np.full(999, np.float32(reward)), np.full(999, 0.01))
    assert not moments.standardize(rewards, np.full(999, 0.99), 0.99).any()


def weights_every_10_000_steps(scale, rewards, is_for_explorer=False):
    seen = []
    for reward in rewards:
        scale.see(np.array([0.0, reward]), np.full(2, 0.99), np.array([0.0, 1.0]), np.ones(2))
        scale.advance(10_000, is_for_explorer)
        seen.append(scale.weight)
    return seen


def test_a_stock_learners_weight_falls_from_the_first_reward_on():
    # The reward comes at 30,000, so the weight is 2·(40/40)², then 2·(40/50)² and 2·(40/60)².
    assert weights_every_10_000_steps(AutoScale(), [0, 0, 1, 0, 0]) == pytest.approx([2, 2, 2, 1.28, 8 / 9])


def test_an_explorers_weight_stays():
    assert weights_every_10_000_steps(AutoScale(), [0, 1, 0, 1], is_for_explorer=True) == [10] * 4


def test_a_saved_scale_goes_on_where_it_was():
    weights_every_10_000_steps(scale := AutoScale(), [0, 0, 1, 0])
    assert weights_every_10_000_steps(AutoScale.from_state_dict(scale.state_dict()), [0]) == pytest.approx([8 / 9])


def test_a_callbacks_weight_follows_neither_the_budget_nor_the_calls():
    seen = []
    for calls in [160], [16] * 10, [1600]:
        model, callback = tiny(A2C), BonusCallback(Probe())
        watch = AtRolloutEnd(lambda _, callback=callback: callback.intrinsic_reward.weight)
        for steps in calls:
            model.learn(steps, [callback, watch], reset_num_timesteps=False)
        seen.append(watch.seen[:10])
    assert seen[0] == seen[1] == seen[2] == pytest.approx(2 * (10_016 / (10_000 + 16 * np.arange(1, 11))) ** 2)


def test_a_short_off_policy_run_still_has_its_whole_bonus_when_learning_starts():
    callback = BonusCallback(Probe())
    tiny(DQN, learning_starts=150).learn(160, callback)
    assert callback.intrinsic_reward.weight == 2


def scaled_envs(algorithm, unit):
    venv = envs_for(algorithm)
    venv.envs = [gym.wrappers.TransformReward(env, lambda reward: unit * reward) for env in venv.envs]
    return venv


@pytest.mark.parametrize("algorithm", [*OWN, BonusSAC])
def test_the_rewards_unit_changes_nothing_that_our_algorithms_learn(algorithm):
    fresh = weights(tiny(algorithm, bonus=Probe()).policy)
    small, large = (
        weights(tiny(algorithm, scaled_envs(algorithm, unit), bonus=Probe()).learn(160).policy) for unit in (1e-3, 1e3)
    )
    assert np.abs(small - large).max() < 1e-5 < 1e-4 < np.abs(small - fresh).max()


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_a_stock_learners_bonus_is_in_the_tasks_unit(algorithm):
    coefs = []
    for unit in 1, 1000:
        model, (callback,) = attach(algorithm, Probe(), scaled_envs(algorithm, unit), None, learning_rate=0.0)
        watch = AtRolloutEnd(lambda _, callback=callback: callback.intrinsic_reward.coef)
        model.learn(160, callback=[callback, watch])
        coefs.append(np.array(watch.seen[1:]))
    assert coefs[0].all()
    assert_allclose(coefs[1], 1000 * coefs[0], rtol=1e-4)


def test_a_wrappers_bonus_is_centred_and_twice_as_large_as_the_rewards():
    venv = VecBonusWrapper(scripted_envs([[(9, False)]] * 64), Probe())
    venv.reset()
    added = [info["intrinsic_reward"] for info in venv.step(np.zeros(64, int))[3]]
    steps = true_steps(venv)
    scores, deviation = probe_scores(steps), np.std([step.reward for step in steps])
    assert_allclose(added, 2 * deviation * (scores - scores.mean()) / scores.std(), rtol=2e-3)


def test_ppo_gives_the_bonuss_advantages_the_weight_times_the_tasks_deviation():
    def look(model):
        buffer = model.rollout_buffer
        of_bonus, of_task = buffer.bonus_advantages, buffer.advantages - buffer.bonus_advantages
        assert not of_bonus[~buffer.exploring].any()
        return of_bonus[buffer.exploring].std() / of_task[buffer.exploring].std()

    tiny(DualCriticPPO, bonus=Probe(), n_steps=64).learn(384, watch := AtRolloutEnd(look))
    assert watch.seen == pytest.approx([10] * 3, rel=1e-5)


def test_ppos_critic_keeps_its_values_when_their_units_change():
    def in_the_tasks_units(model):
        moments = model.reward_moments
        return value_of(model.policy.predict_values)(np.float32([0.3, -0.2])) / moments.gain(0.6) + moments.value

    model = tiny(DualCriticPPO, normalize_reward=True, gamma=0.8, learning_rate=0.0).learn(16)
    nn.init.normal_(model.policy.value_net.weight)
    before, deviation = in_the_tasks_units(model), model.reward_moments.deviation
    model.env.set_attr("_reward", 50.0)
    assert in_the_tasks_units(model.learn(16)) == pytest.approx(before, rel=1e-4)
    assert model.reward_moments.deviation > 10 * deviation


@pytest.mark.slow
def test_in_pieces_and_in_disguise_ppo_leaves_the_lure_for_the_goal():
    disguise = {"class": "sb3_explore.envs.disguise:Disguise", "scale": 50, "noise_channels": 2, "reward_scale": 1000}
    model = from_preset(env="sb3_explore/RoomsLure-v0", wrappers=[disguise])
    for _ in range(8):
        model.learn(20_000, reset_num_timesteps=False)
    assert evaluate_policy(model, model.get_env(), 16, deterministic=False)[0] > 0.8


def test_a_callback_takes_a_time_limit_for_no_end():
    callback = BonusCallback(Probe())
    tiny(A2C, scripted_envs([[(3, False)]], reward=-1.0)).learn(16, callback)
    assert callback.intrinsic_reward.scale.weight == 2
    tiny(A2C, scripted_envs([[(3, True)]], reward=-1.0)).learn(16, callback := BonusCallback(Probe()))
    assert callback.intrinsic_reward.scale.weight < 2


def bit_flipping_success(model, steps):
    return np.mean(model.learn(steps).ep_success_buffer)


@pytest.mark.slow
def test_the_default_does_not_keep_ppo_from_a_goal():
    env = make_vec_env(lambda: BitFlippingEnv(4), 8)
    model = DualCriticPPO("MultiInputPolicy", env, bonus="tile_count", n_steps=256, seed=0, device="cpu")
    assert bit_flipping_success(model, 32_000) >= 0.8


@pytest.mark.slow
def test_the_default_does_not_keep_her_from_a_goal():
    settings = {"learning_rate": 2e-3, "train_freq": 1, "target_update_interval": 100, "buffer_size": 5000}
    settings |= {"replay_buffer_class": HerReplayBuffer, "bonus": "tile_count", "seed": 0, "device": "cpu"}
    assert bit_flipping_success(BonusDQN("MultiInputPolicy", BitFlippingEnv(10), **settings), 8000) >= 0.8


def test_a_cost_at_every_step_is_flat_with_no_discount_too():
    model = tiny(DualCriticPPO, scripted_envs([[(3, False)]], reward=-1.0), bonus=Probe(), gamma=1.0).learn(32)
    assert model.intrinsic_reward.scale.task.deviation == 0


def test_hers_rewards_are_scaled_and_not_shifted():
    env = scripted_envs([[(4, True)]], Goals, reward=7.0)
    model = tiny(BonusDQN, env, normalize_reward=True, gamma=0.8, replay_buffer_class=HerReplayBuffer).learn(16)
    assert_allclose(model.sample_replay(32).rewards.task, 0.6)
