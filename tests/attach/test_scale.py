"""The promises of the automatic scale, whatever its constants."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3 import A2C, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore import Bonus, BonusCallback, BonusDQN, DualCriticPPO, VecBonusWrapper
from sb3_explore.attach.scale import AutoScale
from tests.toys import scripted_envs, tiny


class Dial(Bonus):
    level = 1.0

    def score(self, batch):
        return np.full(len(batch), self.level)

    def update(self, batch):
        pass


def bonus_of(scale, level, reward=-1.0):
    """Show the scale 256 steps whose scores are ``level``, and return the intrinsic reward of a step."""
    for _ in range(32):
        scale.see_outcomes([reward] * 8, [False] * 8)
    scale.see_rewards([[reward] * 8] * 32, reward_coef=1.0)
    scale.see_scores(level)
    return scale.coef * level


def calibrated(level=1.0, reward=-1.0):
    scale = AutoScale()
    for _ in range(400):
        bonus_of(scale, level, reward)
        if scale.is_calibrated:
            return scale
    raise AssertionError("The scale never calibrated.")


@pytest.mark.parametrize("reward", [-1.0, 0.0, 1.0])
def test_the_intrinsic_reward_does_not_depend_on_the_scores_unit(reward):
    small, large = (bonus_of(calibrated(level, reward), level, reward) for level in (1e-4, 1e4))
    assert 0 < small == pytest.approx(large)


def test_once_calibrated_it_never_rises():
    scale, rng = calibrated(), np.random.default_rng(0)
    coefs = [scale.coef]
    for _ in range(60):
        bonus_of(scale, level=10 ** rng.uniform(-4, 2), reward=rng.choice([-100.0, 0.0, 100.0]))
        coefs.append(scale.coef)
    assert (np.diff(coefs) <= 0).all()


def test_the_bonus_fades_with_the_score():
    scale = calibrated()
    first = bonus_of(scale, 1.0)
    assert max(bonus_of(scale, 0.01) for _ in range(100)) <= first / 99


def test_scores_of_zero_do_not_break_it():
    scale = AutoScale()
    assert [bonus_of(scale, 0.0) for _ in range(40)] == [0] * 40
    assert 0 < bonus_of(scale, 1.0) < np.inf


def test_a_saved_scale_is_not_calibrated_again_on_a_faded_bonus():
    scale, loaded = calibrated(), AutoScale()
    loaded.load_state_dict(scale.state_dict())
    assert_allclose([bonus_of(loaded, 0.01) for _ in range(40)], [bonus_of(scale, 0.01) for _ in range(40)], rtol=0.05)


def played(env_id, n_envs=1, normalize=False):
    """Return the intrinsic reward of a wrapper after some random steps."""
    venv = make_vec_env(env_id, n_envs, seed=0)
    venv = VecBonusWrapper(VecNormalize(venv) if normalize else venv, Dial())
    venv.reset()
    venv.action_space.seed(0)
    for _ in range(120 // n_envs):
        venv.step(np.array([venv.action_space.sample() for _ in range(n_envs)]))
    return venv.intrinsic_reward


@pytest.mark.parametrize(("n_envs", "normalize"), [(1, False), (8, False), (1, True)])
@pytest.mark.parametrize(
    ("env_id", "kind"),
    [
        ("Pendulum-v1", "dense"),
        ("MountainCarContinuous-v0", "effort"),
        ("sb3_explore/DeepSea-v0", "effort"),
        ("MountainCar-v0", "plain"),
        ("CartPole-v1", "dense"),
        ("sb3_explore/SparseMountainCar-v0", "plain"),
    ],
)
def test_the_first_rewards_tell_the_kind_of_task(env_id, kind, n_envs, normalize):
    assert played(env_id, n_envs, normalize).scale.kind == kind


@pytest.mark.parametrize(
    ("usual", "burst", "kind"), [(0.0, -0.1, "effort"), (0.0, 1.0, "plain"), (-1.0, -1000.0, "plain")]
)
def test_a_short_burst_does_not_make_a_task_dense_or_its_steps_free(usual, burst, kind):
    scale = AutoScale()
    for step in range(101):
        scale.see_outcomes([burst if 40 <= step < 46 else usual], [False])
    assert scale.kind == kind


def test_a_callback_judges_the_rewards_beneath_vec_normalize():
    callback = BonusCallback(Dial())
    A2C("MlpPolicy", VecNormalize(make_vec_env("MountainCar-v0")), device="cpu").learn(110, callback=callback)
    assert callback.intrinsic_reward.scale.kind == "plain"


STREAMS = {
    "smooth costs": -2 - np.sin(np.arange(5000) / 10),
    "costs of effort": -np.random.default_rng(0).integers(2, size=5000),
    "a cost of time with some effort": -1 - np.random.default_rng(0).random(5000),
    "a reward for each step": np.ones(5000),
    "rare rewards": 1.0 * (np.arange(5000) % 1000 == 0),
}


def bonus_beside(rewards, scale=None, reward_coef=1.0, ends=()):
    """Return the intrinsic reward of a score of 1 after these rewards. Episodes terminate at the steps in ``ends``."""
    scale = scale or AutoScale()
    for step, reward in enumerate(map(float, rewards)):
        scale.see_outcomes([reward], [step in ends])
        scale.see_rewards([[reward]], reward_coef)
        if step % 50 == 49:
            scale.see_scores(1.0)
    return scale.coef


@pytest.mark.parametrize("rewards", STREAMS.values(), ids=STREAMS)
def test_the_bonus_is_in_the_tasks_unit(rewards):
    assert bonus_beside(100 * rewards) == pytest.approx(100 * bonus_beside(rewards))


def test_the_bonus_drowns_effort_but_not_dense_or_rare_rewards():
    share = {name: bonus_beside(rewards) / np.abs(rewards).mean() for name, rewards in STREAMS.items()}
    assert max(share["smooth costs"], share["a reward for each step"]) < 0.05
    # At γ = 0.99, putting off a reward of 1 for a step costs 0.01.
    assert 0.001 < bonus_beside(STREAMS["rare rewards"]) < 0.01
    assert 1 < share["a cost of time with some effort"] < 5 < share["costs of effort"]


def test_pure_exploration_gets_a_bonus_on_a_dense_task():
    assert bonus_beside(STREAMS["smooth costs"], reward_coef=0.0) > 0


def test_the_kind_of_task_is_saved():
    scale, loaded = AutoScale(), AutoScale()
    bonus = bonus_beside(STREAMS["costs of effort"], scale)
    loaded.load_state_dict(scale.state_dict())
    assert bonus_beside(STREAMS["smooth costs"], loaded) == pytest.approx(bonus)


def steps_with(rewards):
    """Return 5,000 steps that cost 1, apart from those given by their number."""
    return [rewards.get(step, -1.0) for step in range(5000)]


@pytest.mark.parametrize(
    ("rewards", "ends"),
    [
        (steps_with(dict.fromkeys(range(4, 5000, 5), 0.0)), range(4, 5000, 5)),
        (steps_with(dict.fromkeys([40, 41, 42], 0.0)), ()),
        (steps_with({}), [4500]),
        (steps_with(dict.fromkeys(range(0, 5000, 10), -100.0)), [4501]),
    ],
    ids=["a free last step", "a goal that does not end it", "a late end", "penalties on the way"],
)
@pytest.mark.parametrize("unit", [1, 1000])
def test_once_a_goal_is_reached_the_bonus_is_far_below_the_cost_of_a_step(rewards, ends, unit):
    scale, loaded = AutoScale(), AutoScale()
    assert 0 < bonus_beside(unit * np.array(rewards), scale, ends=ends) <= 0.1 * unit
    loaded.load_state_dict(scale.state_dict())
    assert bonus_beside(unit * np.array(steps_with({})), loaded) == pytest.approx(scale.coef, rel=0.2)


def test_an_end_that_is_punished_is_no_goal():
    assert bonus_beside(steps_with({4500: -1.5}), ends=[4500]) > 1


@pytest.mark.parametrize(("name", "gives_way"), [("costs of effort", True), ("rare rewards", False), (None, False)])
def test_the_bonus_gives_way_late_in_a_learn_where_costs_are_all_there_is(name, gives_way):
    scale, coefs = AutoScale(), []
    bonus_beside(rewards := STREAMS.get(name, steps_with({})), scale)
    for progress_remaining in (0.9, 0.7, 0.1):
        scale.see_rewards([[float(reward)] for reward in rewards], 1.0)
        scale.see_scores(1.0, progress_remaining)
        coefs.append(scale.coef)
    assert coefs == pytest.approx([coefs[0], coefs[0], coefs[0] / (1000 if gives_way else 1)])
    scale.begin_learn()
    for progress_remaining in (0.5, 0.0):
        scale.see_rewards([[-1.0]] * 100, 1.0)
        scale.see_scores(1.0, progress_remaining)
    assert scale.coef == coefs[0]


def bit_flipping_success(model, steps):
    return np.mean(model.learn(steps).ep_success_buffer)


@pytest.mark.slow
def test_the_default_does_not_keep_ppo_from_a_goal():
    env = make_vec_env(lambda: BitFlippingEnv(4), 8)
    model = DualCriticPPO("MultiInputPolicy", env, bonus="noveld", n_steps=256, seed=0, device="cpu")
    assert bit_flipping_success(model, 24_000) >= 0.8


@pytest.mark.slow
def test_the_default_does_not_keep_her_from_a_goal():
    settings = {"learning_rate": 2e-3, "train_freq": 1, "target_update_interval": 100, "buffer_size": 5000}
    settings |= {"replay_buffer_class": HerReplayBuffer, "bonus": "noveld", "seed": 0, "device": "cpu"}
    assert bit_flipping_success(BonusDQN("MultiInputPolicy", BitFlippingEnv(10), **settings), 3000) >= 0.8


def test_goals_in_quick_succession_do_not_raise_the_bonus():
    callback = BonusCallback(Dial())
    tiny(A2C, scripted_envs([[(1, True)]], reward=1.0)).learn(64, callback=callback)
    assert callback.intrinsic_reward.coef == pytest.approx(0.5 * 0.01)
