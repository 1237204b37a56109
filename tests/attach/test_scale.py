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
from sb3_explore.algorithms.ppo import Fallback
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


def weights_of_call(scale, steps, chunks=10, flat_chunks=0):
    """Return the weight after each of the equal parts of one call of ``learn``."""
    scale.is_new_call, seen = True, []
    for chunk in range(chunks):
        scale.see(np.array([0.0, chunk >= flat_chunks]), np.full(2, 0.99), np.array([0.0, 1.0]), np.ones(2))
        scale.advance(steps // chunks, steps - (chunk + 1) * steps // chunks)
        seen.append(scale.weight)
    return seen


def test_the_weight_falls_from_ten_to_zero_over_two_fifths_of_a_call():
    assert weights_of_call(AutoScale(), 1000) == pytest.approx([7.5, 5, 2.5] + [0] * 7)


def test_it_waits_for_the_first_reward_and_then_plans_for_what_is_left():
    assert weights_of_call(AutoScale(), 1000, flat_chunks=5) == pytest.approx([10] * 5 + [2.5] + [0] * 4)


def test_a_later_call_explores_by_its_share_of_all_steps():
    weights_of_call(scale := AutoScale(), 30_000)
    assert weights_of_call(scale, 10_000) == pytest.approx(np.array([7.5, 5, 2.5] + [0] * 7) / 4)


@pytest.mark.parametrize(("total", "steps"), [(None, 150_000), (30_000, 30_000)])
def test_short_calls_anneal_as_one(total, steps):
    scale = AutoScale(total_timesteps=total)
    seen = [weights_of_call(scale, 1500, chunks=1)[0] for _ in range(steps // 1500)]
    assert seen[1:] == pytest.approx(np.maximum(10 - 25 * np.arange(3000, steps + 1, 1500) / steps, 0))


def test_a_saved_scale_goes_on_where_it_was():
    scale = AutoScale()
    scale.see(np.array([0.0, 1.0]), np.full(2, 0.99), np.array([0.0, 1.0]), np.ones(2))
    scale.advance(100, 900)
    assert weights_of_call(AutoScale.from_state_dict(scale.state_dict()), 900, 9) == pytest.approx([5, 2.5] + [0] * 7)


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
def test_a_stock_learners_bonus_is_in_the_tasks_unit_and_ends_at_zero(algorithm):
    coefs = []
    for unit in 1, 1000:
        model, (callback,) = attach(algorithm, Probe(), scaled_envs(algorithm, unit), None, learning_rate=0.0)
        watch = AtRolloutEnd(lambda _, callback=callback: callback.intrinsic_reward.coef)
        model.learn(160, callback=[callback, watch])
        coefs.append(np.array(watch.seen[1:]))
    assert coefs[0][0] > 0 == coefs[0][-1]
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
        return buffer.bonus_advantages.std() / (buffer.advantages - buffer.bonus_advantages).std()

    tiny(DualCriticPPO, bonus=Probe()).learn(160, watch := AtRolloutEnd(look))
    assert watch.seen == pytest.approx([7.5, 5, 2.5] + [0] * 7, abs=1e-5)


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


@pytest.mark.parametrize(("last_return", "kept"), [(0, 2), (9, 4)])
def test_when_the_task_takes_the_lead_the_best_policy_comes_back(last_return, kept):
    fallback, policy, moments = Fallback(), nn.Linear(1, 1), RewardMoments()
    for number, episode_return in enumerate([1, 5, 3, last_return], start=1):
        nn.init.constant_(policy.bias, number)
        moments.value = number
        has_come_back = fallback.restores_best(policy, moments, [{"r": episode_return}] * 20, bonus_leads=number < 4)
    assert (policy.bias.item(), moments.value, has_come_back, fallback) == (kept, kept, kept == 2, Fallback())


def test_ppos_annealing_survives_a_save(tmp_path):
    model = from_preset("PPO", env="CartPole-v1", timesteps=50_000).learn(2048)
    model.save(tmp_path / "model")
    loaded = DualCriticPPO.load(tmp_path / "model", make_vec_env("CartPole-v1", 16))
    assert (loaded._fallback.mean_return, loaded.reward_moments) == (model._fallback.mean_return, model.reward_moments)
    assert loaded._fallback.weights.keys() == model.policy.state_dict().keys()
    loaded.learn(1024, reset_num_timesteps=False)
    assert loaded.intrinsic_reward.weight == pytest.approx(10 - 25 * 3072 / 50_000)


@pytest.mark.slow
def test_in_pieces_and_in_disguise_ppo_leaves_the_lure_for_the_goal():
    disguise = {"class": "sb3_explore.envs.disguise:Disguise", "scale": 50, "noise_channels": 2, "reward_scale": 1000}
    model = from_preset(env="sb3_explore/RoomsLure-v0", timesteps=300_000, wrappers=[disguise])
    for _ in range(8):
        model.learn(20_000, reset_num_timesteps=False)
    assert evaluate_policy(model, model.get_env(), 16, deterministic=False)[0] > 0.8


def test_a_callback_takes_a_time_limit_for_no_end():
    callback = BonusCallback(Probe())
    tiny(A2C, scripted_envs([[(3, False)]], reward=-1.0)).learn(16, callback)
    assert callback.intrinsic_reward.scale.weight == 2
    tiny(A2C, scripted_envs([[(3, True)]], reward=-1.0)).learn(16, callback := BonusCallback(Probe()))
    assert callback.intrinsic_reward.scale.weight == 0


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


@pytest.mark.parametrize("calls", [(20_000, 5000), (1000, 1000, 40_000), (30_000, 8000, 100)])
def test_any_call_but_a_loop_of_short_ones_ends_on_the_task_alone(calls):
    scale = AutoScale()
    assert [weights_of_call(scale, steps)[-1] for steps in calls][-1] == 0


def test_a_cost_at_every_step_is_flat_with_no_discount_too():
    model = tiny(DualCriticPPO, scripted_envs([[(3, False)]], reward=-1.0), bonus=Probe(), gamma=1.0).learn(32)
    assert model.intrinsic_reward.weight == 10


def test_hers_rewards_are_scaled_and_not_shifted():
    env = scripted_envs([[(4, True)]], Goals, reward=7.0)
    model = tiny(BonusDQN, env, normalize_reward=True, gamma=0.8, replay_buffer_class=HerReplayBuffer).learn(16)
    assert_allclose(model.sample_replay(32).rewards.task, 0.6)
