import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore import BonusCallback, BonusDQN, CountBonus, EpisodicCount, UsageError
from sb3_explore.core.transitions import map_arrays
from tests.toys import (
    OFF_POLICY,
    PLANE,
    Goals,
    Probe,
    attach,
    envs_for,
    probe_scores,
    reference_reward,
    reference_window,
    rows,
    scripted_envs,
    scripts,
    states,
    tiny,
    train,
    true_steps,
)

BOTH = [DQN, BonusDQN]
LEAN = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}


def on_each_sample(model, look):
    """Have ``look`` called with a sample like the learner's, in place of training. Return what it returned."""
    seen = []

    def sample():
        if isinstance(model, BonusDQN):
            rows, rewards, *_ = model.sample_replay(32)
            observations, totals = map_arrays(th.as_tensor, [rows.observations, rewards.task + rewards.intrinsic])
            return rows._replace(observations=observations, rewards=totals)
        return model.replay_buffer.sample(32, env=model._vec_normalize_env)

    def look_at_a_sample(**kwargs):
        seen.append(look(sample()))

    model.train = look_at_a_sample
    return seen


def check_rewards(model, n_steps=1, reward_coef=1.0):
    def check(samples):
        windows = [reference_window(model.env, row, n_steps) for row in rows(samples.observations)]
        expected = [reference_reward(window, model.gamma, 0.5, reward_coef) for window in windows]
        assert_allclose(samples.rewards.flatten(), expected, atol=1e-4)

    return on_each_sample(model, check)


@given(scripts, st.integers(1, 5), st.sampled_from([0, 0.3, 1]), st.sampled_from([11, 100]))
def test_sampled_rewards_are_n_step_sums_of_the_summed_reward(script, n_steps, reward_coef, rows_kept):
    settings = {"n_steps": n_steps, "reward_coef": reward_coef, "gamma": 0.9, "buffer_size": rows_kept * len(script)}
    model, callbacks = attach(DQN, Probe(), scripted_envs(script), **settings)
    checks = check_rewards(model, n_steps, reward_coef)
    model.learn(24 * len(script), callback=callbacks)
    assert len(checks) == 3


@pytest.mark.parametrize("algorithm", [*OFF_POLICY, BonusDQN])
def test_each_algorithm_samples_the_bonus_and_stores_none(algorithm):
    model, callbacks = attach(algorithm, Probe(), n_steps=3)
    checks = check_rewards(model, 3)
    model.learn(32, callback=callbacks)
    assert len(checks) == 2
    assert_array_equal(model.replay_buffer.rewards[:16].ravel(), np.float32([s.reward for s in true_steps(model.env)]))
    assert model.replay_buffer.sample(64).rewards.mean() < 1  # once training is over, it samples as it did before


@pytest.mark.parametrize("algorithm", BOTH)
def test_an_old_transitions_reward_falls_as_its_state_gets_familiar(algorithm):
    model, callbacks = attach(algorithm, CountBonus(), scripted_envs(space=spaces.Discrete(1), reward=-1.0))
    seen = on_each_sample(model, lambda samples: samples.rewards.unique().item())
    model.learn(64, callback=callbacks)
    assert_allclose(seen, -1 + 0.5 / np.sqrt([1, 16, 32, 48]), rtol=1e-6)


@pytest.mark.parametrize("algorithm", BOTH)
def test_dict_buffers(algorithm):
    model, callbacks = attach(algorithm, Probe(), scripted_envs(space=spaces.Dict(a=PLANE, b=spaces.Discrete(4))))
    checks = check_rewards(model)
    model.learn(32, callback=callbacks)
    assert len(checks) == 2


@pytest.mark.parametrize("algorithm", [SAC, *BOTH])
def test_her_keeps_its_new_rewards_and_the_bonus_sees_the_step_as_it_was_collected(algorithm):
    model, callbacks = attach(algorithm, Probe(), envs_for(algorithm, cls=Goals), replay_buffer_class=HerReplayBuffer)

    def task_parts(samples):
        by_start = {step.observation["observation"].tobytes(): step for step in true_steps(model.env)}
        steps = [by_start[row.numpy().tobytes()] for row in samples.observations["observation"]]
        return samples.rewards.flatten().numpy() - 0.5 * probe_scores(steps), [step.reward for step in steps]

    seen = on_each_sample(model, task_parts)
    model.learn(32, callback=callbacks)
    weighted, collected = seen[-1]
    is_relabelled = np.isclose(weighted, 7.0, atol=1e-4)
    assert 18 <= is_relabelled.sum() < 32
    assert_allclose(weighted[~is_relabelled], np.array(collected)[~is_relabelled], atol=1e-4)


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("algorithm", BOTH)
def test_optimize_memory_usage_loses_no_final_observation(algorithm):
    model, callbacks = attach(algorithm, Probe(), buffer_size=40, **LEAN)
    checks = check_rewards(model)
    model.learn(48, callback=callbacks).learn(32, callback=callbacks)
    assert len(checks) == 5


@pytest.mark.parametrize("algorithm", BOTH)
def test_the_bonus_is_added_after_reward_normalisation(algorithm):
    env = VecNormalize(scripted_envs(reward=100.0), norm_obs=False, clip_reward=0.01)
    model, callbacks = attach(algorithm, CountBonus(), env)
    seen = on_each_sample(model, lambda samples: samples.rewards)
    model.learn(16, callback=callbacks)
    assert_allclose(seen[0], 0.51)


@pytest.mark.parametrize("how", ["reset", "no reset", "set_env"])
@pytest.mark.parametrize("algorithm", BOTH)
def test_no_window_splices_the_episodes_of_two_learns(algorithm, how):
    model, callbacks = attach(algorithm, Probe(), scripted_envs([[(99, True)]] * 2), n_steps=4)
    checks = check_rewards(model, 4)
    model.learn(16, callback=callbacks)
    if how == "set_env":
        model.set_env(model.env)
    model.learn(16, callback=callbacks, reset_num_timesteps=how == "reset")
    assert len(checks) == 2
    assert model.replay_buffer.timeouts.sum() == model.replay_buffer.dones.sum() == (0 if how == "no reset" else 2)


def test_the_cut_between_two_learns_does_not_outlive_its_row():
    settings = {"n_steps": 2, "buffer_size": 8, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = tiny(BonusDQN, scripted_envs([[(99, True)]]), **settings).learn(8).learn(16)
    assert not model.replay_buffer.timeouts.any()


@pytest.mark.parametrize("algorithm", BOTH)
def test_saved_replay_carries_episodic_factors_and_no_bonus(algorithm, tmp_path):
    model = train(algorithm, EpisodicCount(), steps=48)
    model.save_replay_buffer(tmp_path / "replay")
    assert b"sb3_explore" not in (tmp_path / "replay.pkl").read_bytes()
    fresh = tiny(algorithm)
    fresh.load_replay_buffer(tmp_path / "replay")
    assert fresh.replay_buffer.episodic_factors[:24].mean() > 0.9


def test_ctrl_c_during_a_gradient_step_leaves_a_plain_model():
    model = tiny(DQN, scripted_envs(reward=0.0))

    def interrupt(**kwargs):
        raise KeyboardInterrupt

    model.train = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.learn(16, callback=BonusCallback("counts", 1.0))
    saved = pickle.dumps(model.replay_buffer)
    assert b"sb3_explore" not in saved
    assert not pickle.loads(saved).sample(8).rewards.any()
    seen = on_each_sample(model, lambda samples: samples.rewards.any().item())
    model.learn(16)
    assert seen == [False]


def test_steps_that_ctrl_c_left_behind_are_counted_by_the_next_learn():
    model, callback = tiny(DQN), BonusCallback(CountBonus(bins=1))
    model.train = lambda **kwargs: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.learn(16, callback=callback)
    del model.train
    model.learn(16, callback=callback)
    assert callback.bonus.visits(states([[0, 0]])) == [32]


def test_a_buffer_whose_rows_cannot_be_told_is_refused():
    class Slicing(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(batch_inds, env)._replace(rewards=self.to_torch(self.rewards[:1]))

    with pytest.raises(UsageError, match="which rows Slicing sampled"):
        train(DQN, Probe(), replay_buffer_class=Slicing)


def visit_factors(model):
    """Return 1/√n for the n-th visit of its episode to each step's s′, from what the environments wrote down."""
    columns = []
    for steps in model.env.get_attr("steps"):
        column, visited, last = [], [], None
        for step in steps:
            visited = visited if last and not last.done and last.next_observation is step.observation else [step[0]]
            visited.append(step.next_observation)
            column.append(sum(np.array_equal(seen, visited[-1]) for seen in visited) ** -0.5)
            last = step
        columns.append(column)
    return np.transpose(columns)


@pytest.mark.parametrize("algorithm", BOTH)
@pytest.mark.parametrize("before", [None, EpisodicCount(), "went on alone"], ids=["stock", "another bonus", "gap"])
def test_rows_collected_without_this_bonus_get_their_true_episodic_factors(algorithm, before, tmp_path):
    env = scripted_envs([[(9, True), (5, False)], [(30, True)]], space=spaces.MultiBinary(2))
    earlier = EpisodicCount(first_visit_only=False) if isinstance(before, str) else deepcopy(before)
    source = tiny(DQN, env).learn(32, callback=earlier and BonusCallback(earlier))
    source.learn(32, reset_num_timesteps=False).save_replay_buffer(tmp_path / "replay")
    fresh = scripted_envs(space=spaces.MultiBinary(2))
    model, callbacks = attach(algorithm, EpisodicCount(first_visit_only=False), fresh)
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(16, callback=callbacks)
    assert_allclose(model.replay_buffer.episodic_factors[:40], [*visit_factors(source), *visit_factors(model)], 1e-6)


def test_a_full_buffer_is_read_from_its_oldest_row():
    env = scripted_envs([[(4, True)]], space=spaces.Discrete(1))
    model = tiny(BonusDQN, env, buffer_size=10).learn(16)
    model.bonus = EpisodicCount(first_visit_only=False)
    model.train(1, 8)
    # The rows hold steps 10 to 15, then 6 to 9. The oldest episode counts from step 6.
    assert_allclose(model.replay_buffer.episodic_factors.ravel() ** -2, [4, 5, 2, 3, 4, 5, 2, 3, 2, 3], rtol=1e-5)


class Twice(ReplayBuffer):
    def add(self, *args):
        super().add(*args)
        super().add(*args)


@pytest.mark.parametrize("algorithm", BOTH)
def test_factors_stay_beside_their_rows_in_a_buffer_that_stores_more_than_it_is_given(algorithm):
    model, callbacks = attach(
        algorithm,
        EpisodicCount(first_visit_only=False),
        scripted_envs(space=spaces.MultiBinary(2)),
        replay_buffer_class=Twice,
    )
    model.learn(32, callback=callbacks).learn(16, callback=callbacks, reset_num_timesteps=False)
    assert_allclose(model.replay_buffer.episodic_factors[:48:2], visit_factors(model), rtol=1e-6)
