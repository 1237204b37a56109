"""What holds for ``BonusCallback``, on-policy and off, and for ``BonusDQN`` and ``DualCriticPPO`` alike."""

from functools import partial
from itertools import groupby

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_explore import RND, BonusDQN, CountBonus, DualCriticPPO, EpisodicCount, UsageError
from tests.toys import (
    ATTACHED,
    FORCES,
    PLANE,
    AtRolloutEnd,
    Probe,
    Scripted,
    StopAt,
    attach,
    envs_for,
    scripted_envs,
    table,
    tiny,
    train,
    true_steps,
    weights,
)

each_attachment = pytest.mark.parametrize("algorithm", ATTACHED)


def assert_sees_the_truth(bonus, truth):
    """Each step was learned from once, in order, and nothing else was scored."""
    assert_allclose(bonus.seen("update"), truth, atol=1e-6)
    assert np.abs(bonus.seen("score")[:, None] - truth).max(axis=2).min(axis=1).max() < 1e-5


class Fixed(Probe):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def score(self, batch):
        return self.answer(len(batch))


@pytest.mark.parametrize("algorithm", [*ATTACHED, SAC])
def test_the_bonus_sees_true_final_observations_and_learns_after_the_agent(algorithm):
    bonus = Probe()
    model = train(algorithm, bonus)
    assert_sees_the_truth(bonus, table(true_steps(model.env)))
    assert [name for name, _ in groupby(name for name, _ in bonus.calls)] == ["score", "update"] * 2


@pytest.mark.parametrize("algorithm", [PPO, DualCriticPPO])
def test_on_policy_actions_are_those_that_the_environment_got(algorithm):
    bonus = Probe()
    model = train(algorithm, bonus, scripted_envs(actions=FORCES))
    assert_sees_the_truth(bonus, table(true_steps(model.env)))


@each_attachment
@pytest.mark.parametrize("space", [FORCES, spaces.Dict(a=FORCES, b=PLANE)], ids=["box", "dict"])
def test_vec_normalize_is_seen_through(algorithm, space):
    bonus = Probe()
    model = train(algorithm, bonus, VecNormalize(scripted_envs(space=space), clip_obs=0.1), steps=48)
    assert_sees_the_truth(bonus, table(true_steps(model.env)))
    assert bonus.observation_space == space


@pytest.mark.parametrize("as_dict", [False, True])
def test_normalised_images_keep_their_own_space(as_dict):
    picture, bonus = spaces.Box(0, 255, (36, 36, 1), np.uint8), Probe()
    space = spaces.Dict(picture=picture) if as_dict else picture
    model = train(PPO, bonus, VecNormalize(scripted_envs(space=space)), steps=16)
    assert_sees_the_truth(bonus, table(true_steps(model.env)))
    assert bonus.observation_space == space


def test_frames_stacked_above_vec_normalize_are_seen_one_at_a_time():
    bonus = Probe()
    model = train(PPO, bonus, VecFrameStack(VecNormalize(scripted_envs()), 2))
    assert_sees_the_truth(bonus, table(true_steps(model.env)))


@each_attachment
def test_stacked_frames_get_bounds_in_the_order_of_their_data(algorithm):
    bonus = Probe()
    model = train(algorithm, bonus, VecFrameStack(scripted_envs(space=FORCES), 2))
    assert bonus.observation_space == spaces.Box(np.float32([2, -8, 2, -8]), np.float32([6, 0, 6, 0]))
    newest_frames = bonus.seen("update")[:, 2:][:, [0, 1, 2, 5, 6]]
    assert_array_equal(newest_frames, table(true_steps(model.env)))


@each_attachment
def test_images_are_channels_first_in_every_part_of_the_step(algorithm):
    bonus = Probe()
    model = train(algorithm, bonus, scripted_envs(space=spaces.Box(0, 255, (5, 4, 3), np.uint8)))
    first = partial(np.transpose, axes=(2, 0, 1))
    steps = true_steps(model.env)
    truth = [s._replace(observation=first(s.observation), next_observation=first(s.next_observation)) for s in steps]
    assert_sees_the_truth(bonus, table(truth))


@pytest.mark.filterwarnings("ignore:.*fork")
@each_attachment
def test_subprocesses_with_integer_rewards_train_as_one_process_does(algorithm, subprocess_method):
    makers = [partial(Scripted, episodes=[(3, True)], reward=1, seed=seed) for seed in range(2)]
    bonus, env = CountBonus(), SubprocVecEnv(makers, subprocess_method)
    try:
        model = train(algorithm, bonus, env)
    finally:
        env.close()
    assert sum(bonus.counts.values()) == 32
    reference = train(algorithm, CountBonus(), scripted_envs([[(3, True)]] * 2, reward=1.0))
    assert_allclose(weights(model.policy), weights(reference.policy), atol=1e-6)


@each_attachment
def test_episodic_counts_are_those_of_each_steps_own_episode(algorithm):
    class Noting(EpisodicCount):
        def score(self, batch):
            scored.update(zip(map(tuple, table(batch)), super().score(batch), strict=True))
            return super().score(batch)

    scored, space = {}, spaces.Dict(cell=spaces.Discrete(3), noise=PLANE)
    model = train(algorithm, Noting(select="cell"), scripted_envs(space=space), steps=64)
    expected = {}
    for steps in model.env.get_attr("steps"):
        visited = set()
        for step, key in zip(steps, map(tuple, table(steps)), strict=True):
            visited.add(step.observation["cell"])
            expected[key] = float(step.next_observation["cell"] not in visited)
            visited = set() if step.done else visited
    assert scored == {key: expected[key] for key in scored}
    assert len(scored) > 20
    assert set(scored.values()) == {0, 1}


@each_attachment
@pytest.mark.parametrize("reset", [True, False])
def test_each_step_is_learned_once_across_stops_and_further_learns(algorithm, reset):
    bonus = Probe()
    model, callbacks = attach(algorithm, bonus)
    model.learn(99, callback=[*callbacks, StopAt(22)])
    for _ in range(2):
        model.learn(16, callback=callbacks, reset_num_timesteps=reset)
    assert_array_equal(bonus.seen("update"), table(true_steps(model.env)))


@each_attachment
def test_an_episodes_memory_lasts_into_a_learn_that_goes_on(algorithm):
    bonus = EpisodicCount(first_visit_only=False)
    model, callbacks = attach(algorithm, bonus, scripted_envs([[(99, True)]], space=spaces.Discrete(1)))
    model.learn(8, callback=callbacks)
    factors = []
    bonus.update = lambda batch: factors.extend(batch.episodic_factors)
    model.learn(8, callback=callbacks, reset_num_timesteps=False)
    assert_allclose(factors, np.arange(10, 18) ** -0.5)


@each_attachment
def test_evaluation_neither_feeds_the_bonus_nor_earns_it(algorithm):
    def env():
        return VecNormalize(VecMonitor(scripted_envs([[(3, True)]], reward=1.0)))

    bonus, evaluation = Probe(), EvalCallback(env(), n_eval_episodes=1, eval_freq=5, verbose=0)
    model = train(algorithm, bonus, env(), 16, [evaluation])
    assert evaluation.last_mean_reward == 3
    assert {episode["r"] for episode in model.ep_info_buffer} == {3}
    assert_array_equal(bonus.seen("update"), table(true_steps(model.env)))


@each_attachment
def test_a_schedule_follows_progress_and_stops_at_zero(algorithm):
    coefs = AtRolloutEnd(lambda model: model.bonus_state.reward.coef)
    model = train(algorithm, Probe(), None, 40, [coefs], bonus_coef=lambda progress: 10 * progress)
    weighted = [coef for coef in coefs.seen if coef is not None] + [model.bonus_state.reward.coef]
    assert_allclose(weighted[:3], [6, 2, 0])


@each_attachment
def test_pure_exploration_ignores_the_tasks_reward(algorithm):
    low, high = (train(algorithm, CountBonus(), scripted_envs(reward=r), reward_coef=0) for r in (-1.0, 5.0))
    assert_allclose(weights(low.policy), weights(high.policy), atol=1e-6)


@each_attachment
def test_the_same_seed_gives_the_same_run(algorithm):
    first, second, other = (train(algorithm, RND(batch_size=8), bonus_coef=None, seed=seed) for seed in (1, 1, 2))
    assert_array_equal(weights(first.policy), weights(second.policy))
    assert first.bonus_state.reward.bonus.seed != other.bonus_state.reward.bonus.seed


@each_attachment
def test_logged_keys(algorithm):
    logged = train(algorithm, RND(batch_size=8) * CountBonus()).logger.name_to_value
    names = {"coef", "score_mean", "reward_mean", "loss", "cells", "new_cell_share"}
    assert {f"bonus/{name}" for name in names} <= logged.keys()
    assert logged["bonus/reward_mean"] == pytest.approx(0.5 * logged["bonus/score_mean"])


@each_attachment
def test_the_logged_share(algorithm):
    model, callbacks = attach(algorithm, Fixed(np.ones), scripted_envs([[(1, True)]], reward=-1.5))
    if algorithm is DualCriticPPO:
        model.policy.value_net.weight.data.zero_()
    model.learn(8, callback=callbacks, log_interval=None)
    assert model.logger.name_to_value["bonus/share"] == pytest.approx(0.25)


@pytest.mark.parametrize(("algorithm", "stock"), [(PPO, PPO), (DQN, DQN), (BonusDQN, DQN), (DualCriticPPO, PPO)])
def test_callbacks_see_the_locals_that_they_see_under_stock_sb3(algorithm, stock):
    class Locals(BaseCallback):
        def _on_training_start(self):
            self.seen = [set(self.locals)]

        def _on_step(self):
            self.seen.append({name: (type(x), getattr(x, "shape", None)) for name, x in self.locals.items()})
            del self.seen[-1]["self"], self.seen[-1]["callback"]
            return True

    ours, theirs = Locals(), Locals()
    train(algorithm, RND(), also=[ours])
    tiny(stock).learn(32, callback=theirs)
    assert ours.seen[0] == theirs.seen[0]
    # SB3's inner loops leave the first four behind, and our rollout buffer is a subclass.
    unlike = {"idx", "done", "terminal_obs", "terminal_value", "rollout_buffer"}
    assert {name: x for name, x in theirs.seen[-1].items() if name not in unlike}.items() <= ours.seen[-1].items()


@each_attachment
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_or_reward_that_is_not_finite_stops_training_and_names_its_source(algorithm, value):
    with pytest.raises(FloatingPointError, match="The bonus Fixed"):
        train(algorithm, Fixed(lambda rows: np.full(rows, value)))
    with pytest.raises(FloatingPointError, match="The environment"):
        train(algorithm, Probe(), envs_for(algorithm, reward=value))


@each_attachment
def test_a_score_of_the_wrong_shape_is_not_broadcast(algorithm):
    with pytest.raises(UsageError, match="one number a row"):
        train(algorithm, Fixed(lambda rows: np.ones((rows, 1))))


@each_attachment
@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"bonus": "rdn"}, "Did you mean 'rnd'"),
        ({"bonus": 3}, "must be a Bonus"),
        ({"bonus_coef": -1}, "bonus_coef"),
        ({"bonus_coef": np.nan}, "bonus_coef"),
        ({"bonus_coef": "0.1"}, "bonus_coef"),
        ({"reward_coef": None}, "reward_coef"),
    ],
)
def test_bad_settings_fail_before_training(algorithm, kwargs, message):
    with pytest.raises(UsageError, match=message):
        attach(algorithm, **{"bonus": "rnd"} | kwargs)


@each_attachment
def test_a_bonus_reused_on_another_space_fails_before_any_step(algorithm):
    bonus, env = CountBonus(), scripted_envs(space=FORCES)
    train(algorithm, bonus, steps=16)
    with pytest.raises(UsageError, match="observation space"):
        train(algorithm, bonus, env)
    assert not true_steps(env)


class WithoutFinals(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        step = self.venv.step_wait()
        for info in step[3]:
            info.pop("terminal_observation", None)
        return step


@each_attachment
@pytest.mark.parametrize("normalize", [False, True])
def test_with_no_final_observation_an_episode_ends_where_it_last_was(algorithm, normalize):
    bonus, env = Probe(), WithoutFinals(scripted_envs())
    train(algorithm, bonus, VecNormalize(env) if normalize else env)
    truth = [step._replace(next_observation=step.observation) if step.done else step for step in true_steps(env)]
    assert_sees_the_truth(bonus, table(truth))


@each_attachment
def test_learn_leaves_the_environment_as_it_found_it(algorithm):
    env = VecNormalize(scripted_envs())
    train(algorithm, "counts", env, also=[AtRolloutEnd(lambda model: None)])
    assert "step_wait" not in vars(env.venv)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_clock_that_stands_still_changes_nothing(algorithm, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 10**18)
    model, callbacks = attach(algorithm, CountBonus(1))
    for _ in range(3):
        model.learn(16, callback=callbacks, reset_num_timesteps=False)
    assert callbacks[0].bonus.counts.total() == 48
    with pytest.raises(UsageError, match="one BonusCallback"):
        model.learn(16, callback=callbacks * 2)
