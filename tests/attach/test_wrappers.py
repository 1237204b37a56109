from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env as sb3_check
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_explore import RND, BonusWrapper, CountBonus, EpisodicCount, UsageError, VecBonusWrapper
from tests.toys import (
    ATTACHED,
    FORCES,
    AtRolloutEnd,
    Probe,
    Scripted,
    probe_scores,
    scripted_envs,
    table,
    tiny,
    train,
    true_steps,
)

ONE_CELL = spaces.Discrete(1)


def single(bonus, *args, env=None, **kwargs):
    return DummyVecEnv([lambda: BonusWrapper(env or Scripted(), bonus, *args, **kwargs)])


def vectorised(bonus, *args, env=None, **kwargs):
    return VecBonusWrapper(DummyVecEnv([lambda: env or Scripted()]), bonus, *args, **kwargs)


both_wrappers = pytest.mark.parametrize("wrap", [single, vectorised])


def play(venv, steps):
    """Return the rewards and infos of some steps."""
    venv.reset()
    results = [venv.step(np.full(venv.num_envs, step % 3)) for step in range(steps)]
    return np.concatenate([result[1] for result in results]), [info for result in results for info in result[3]]


@both_wrappers
@pytest.mark.parametrize("reward_coef", [0, 0.3, 1])
def test_the_reward_and_its_two_parts(wrap, reward_coef):
    bonus, env = Probe(), Scripted()
    rewards, infos = play(wrap(bonus, 0.5, reward_coef, env=env), 9)
    task, weighted = np.array([step.reward for step in env.steps]), 0.5 * probe_scores(env.steps)
    assert_allclose(rewards, reward_coef * task + weighted, atol=1e-6)
    assert_allclose([info["extrinsic_reward"] for info in infos], task, atol=1e-6)
    assert_allclose([info["intrinsic_reward"] for info in infos], weighted)
    assert_array_equal(bonus.seen("update"), table(env.steps))


@both_wrappers
@pytest.mark.parametrize(("training", "visits"), [(True, [1, 1, 2, 3]), (False, [1, 1, 1, 1])])
def test_a_step_is_scored_before_it_is_counted_and_a_frozen_wrapper_counts_nothing(wrap, training, visits):
    rewards, _ = play(wrap("counts", 1.0, training=training, env=Scripted(space=ONE_CELL, reward=0)), 4)
    assert_allclose(rewards, 1 / np.sqrt(visits), rtol=1e-6)


def test_freezing_holds_the_automatic_scale_too():
    env = vectorised(CountBonus(), env=Scripted(space=ONE_CELL, reward=-1.0))
    play(env, 20)
    coef, env.training = env.intrinsic_reward.coef, False
    assert_allclose(play(env, 20)[0], -1 + coef * (20**-0.5 - env.intrinsic_reward.scale.scores.value), rtol=1e-6)
    assert coef > 0


@both_wrappers
@pytest.mark.parametrize("training", [True, False])
def test_episodic_counts_start_again_with_each_episode(wrap, training):
    env = wrap(EpisodicCount(first_visit_only=False), 1.0, training=training, env=Scripted(space=ONE_CELL, reward=0))
    assert_allclose(play(env, 8)[0], 1 / np.sqrt([2, 3, 4, 2, 3, 4, 5, 2]), rtol=1e-6)


FIVE_STEPS = partial(Scripted, episodes=[(5, True)], reward=1.0)
WITH_COUNTS = {"bonus": "counts", "bonus_coef": 100}


@pytest.mark.parametrize(
    "make",
    [
        lambda: BonusWrapper(FIVE_STEPS(), **WITH_COUNTS),
        lambda: make_vec_env(FIVE_STEPS, 2, wrapper_class=BonusWrapper, wrapper_kwargs=WITH_COUNTS),
        lambda: VecBonusWrapper(make_vec_env(FIVE_STEPS, 2), **WITH_COUNTS),
        lambda: VecBonusWrapper(DummyVecEnv([FIVE_STEPS]), **WITH_COUNTS),
        lambda: VecBonusWrapper(VecNormalize(DummyVecEnv([FIVE_STEPS])), **WITH_COUNTS),
    ],
    ids=["single", "wrapper_class", "monitored", "unmonitored", "normalised"],
)
def test_the_logged_return_is_the_tasks(make):
    assert {episode["r"] for episode in tiny(PPO, make()).learn(16).ep_info_buffer} == {5}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("check", [sb3_check, partial(gymnasium_check, skip_render_check=True)], ids=["sb3", "gym"])
@pytest.mark.parametrize("bonus", ["counts", "rnd", "episodic_count"])
def test_a_frozen_wrapper_passes_the_checkers(check, bonus):
    env = BonusWrapper(gym.make("MountainCar-v0"), bonus, training=False)
    check(env)
    env.reset(seed=0)
    assert env.step(0)[4]["intrinsic_reward"] >= 0


def test_gymnasium_can_make_the_wrapper_again_from_its_spec():
    again = gym.make(BonusWrapper(gym.make("MountainCar-v0"), "counts", 0.25).spec)
    again.reset(seed=0)
    assert again.step(0)[1] == -0.75


def test_vec_normalize_beneath_is_seen_through_and_scales_the_task_alone():
    bonus = Probe()
    env = VecBonusWrapper(
        VecNormalize(scripted_envs(space=FORCES, reward=9.0), clip_obs=0.1, clip_reward=0.01), bonus, 1
    )
    rewards, _ = play(env, 9)
    assert_array_equal(bonus.seen("update"), table(true_steps(env)))
    assert_allclose(rewards, 0.01 + probe_scores(true_steps(env)), rtol=1e-6)


def test_vec_normalize_above_leaves_the_bonus_its_own_space():
    space, bonus = spaces.Dict(picture=spaces.Box(0, 255, (1, 16, 16), np.uint8)), CountBonus()
    play(VecNormalize(VecBonusWrapper(scripted_envs(space=space), bonus)), 1)
    assert bonus.observation_space == space


@pytest.mark.filterwarnings("ignore:.*fork")
def test_subprocesses_share_one_count_and_integer_rewards_keep_the_bonus(subprocess_method):
    env = SubprocVecEnv([partial(Scripted, space=ONE_CELL, reward=1)] * 2, subprocess_method)
    try:
        rewards, _ = play(VecBonusWrapper(env, "counts", 0.5), 3)
    finally:
        env.close()
    assert_allclose(rewards, 1 + 0.5 / np.sqrt([1, 1, 2, 2, 4, 4]), rtol=1e-6)


@both_wrappers
def test_the_bonus_takes_its_seed_from_the_models(wrap):
    bonuses = [RND(), RND(), RND()]
    for bonus, seed in zip(bonuses, (1, 1, 2), strict=True):
        tiny(PPO, wrap(bonus), seed=seed).env.reset()
    assert bonuses[0].seed == bonuses[1].seed != bonuses[2].seed


@both_wrappers
@pytest.mark.parametrize("algorithm", ATTACHED)
def test_other_attachments_refuse_a_wrapped_environment(wrap, algorithm):
    with pytest.raises(UsageError, match="Remove the wrapper"):
        train(algorithm, "rnd", wrap("counts"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BonusWrapper(BonusWrapper(Scripted(), "rnd"), "rnd"), "already"),
        (lambda: VecBonusWrapper(single("rnd"), "rnd"), "already"),
        (lambda: BonusWrapper(gym.make_vec("MountainCar-v0", 2), "rnd"), "use VecBonusWrapper"),
        (lambda: VecBonusWrapper(Scripted(), "rnd"), "a vector environment"),
        (lambda: single("rnd", lambda progress: progress), "schedule"),
        (lambda: single("rnd", bonus_kwargs={"sed": 1}), "Did you mean 'seed'"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def counted(**kwargs):
    return BonusWrapper(Scripted(), "counts", **kwargs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda method: Monitor(counted()),
        lambda method: gym.wrappers.RecordEpisodeStatistics(counted()),
        lambda method: make_vec_env(counted),
        lambda method: VecMonitor(DummyVecEnv([counted])),
        lambda method: VecMonitor(VecNormalize(vectorised("counts"))),
        lambda method: SubprocVecEnv([lambda: Monitor(counted())], method),
        lambda method: VecMonitor(SubprocVecEnv([counted], method)),
    ],
)
def test_a_monitor_outside_a_wrapper_is_refused(make, subprocess_method):
    with closing(make(subprocess_method)) as env, pytest.raises(UsageError, match="wrapper_class=BonusWrapper"):
        env.reset()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
@pytest.mark.parametrize("how", ["single", "vectorised", "subprocess"])
def test_an_off_policy_algorithm_is_refused_before_its_first_step(algorithm, how, subprocess_method):
    wrap = {"single": single, "vectorised": vectorised}.get(how)
    with closing(wrap("counts") if wrap else SubprocVecEnv([counted], subprocess_method)) as env:
        model = tiny(algorithm, env)
        with pytest.raises(UsageError, match=f"{algorithm.__name__} would store.*BonusCallback"):
            model.learn(16)
        assert model.num_timesteps == 0
        assert tiny(PPO, env).learn(8).num_timesteps == 8


@both_wrappers
@pytest.mark.parametrize("kwargs", [{"training": False}, {"allow_replay": True}])
def test_replay_may_hold_a_bonus_that_is_frozen_or_that_the_user_wants_there(wrap, kwargs):
    env = wrap("counts", 1.0, env=Scripted(space=ONE_CELL, reward=0), **kwargs)
    assert tiny(DQN, env).learn(8).replay_buffer.rewards[0] == 1


def test_an_off_policy_algorithm_may_be_evaluated_on_a_wrapped_environment():
    evaluation = EvalCallback(single("counts", env=Scripted(reward=1.0)), n_eval_episodes=2, eval_freq=8, verbose=0)
    tiny(DQN).learn(16, callback=evaluation)
    assert evaluation.last_mean_reward == 3.5


def test_closing_the_wrapper_leaves_vec_normalize_as_it_was():
    normalizer = VecNormalize(base := scripted_envs())
    play(env := VecBonusWrapper(normalizer, "counts"), 1)
    env.close()
    assert normalizer.venv is base
    assert "step_wait" not in vars(base)


def test_a_callback_may_play_a_wrapped_environment_between_rollouts():
    env = vectorised("counts", env=Scripted(reward=1.0))
    tiny(DQN).learn(16, callback=(returns := AtRolloutEnd(lambda model: evaluate_policy(model, env, 2)[0])))
    assert returns.seen == [3.5]


def test_an_off_policy_algorithm_is_refused_when_a_frozen_wrapper_starts_to_learn():
    model = tiny(DQN, env := vectorised("counts", training=False)).learn(8)
    env.training = True
    with pytest.raises(UsageError, match="would store"):
        model.learn(8, reset_num_timesteps=False)


def test_a_time_limit_outside_the_wrapper_is_refused():
    with pytest.raises(UsageError, match=r"BonusWrapper\(TimeLimit"):
        gym.wrappers.TimeLimit(counted(), 2).reset()
