"""Named columns travel with their rows, and sampling and scoring change nothing."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stable_baselines3 import HerReplayBuffer

from sb3_explore import BonusDQN, BonusSAC, DualCriticPPO
from sb3_explore.attach.reward import Weighting
from sb3_explore.experience.columns import read_columns, write_columns
from tests.toys import AtRolloutEnd, Goals, envs_for, tiny, weights


@pytest.mark.parametrize("buffer_class", [None, HerReplayBuffer])
def test_a_column_is_sampled_and_saved_with_its_rows_of_replay(buffer_class):
    model = tiny(BonusDQN, envs_for(BonusDQN, cls=Goals), replay_buffer_class=buffer_class).learn(32)
    buffer = model.replay_buffer
    for row in range(16):
        write_columns(buffer, row, {"mask": buffer.observations["observation"][row] > 0})
    rows = model.sampler.draw(50, 0.99, None)
    for each in buffer, pickle.loads(pickle.dumps(buffer)):
        columns = read_columns(each, rows.windows.indices, ["mask", "absent"])
        assert list(columns) == ["mask"]
        assert_array_equal(columns["mask"], np.asarray(rows.observations["observation"]) > 0)


def test_a_column_is_shuffled_with_its_rows_of_a_rollout_and_goes_with_them():
    def sample(model):
        buffer = model.rollout_buffer
        was_there = hasattr(buffer, "is_success")
        write_columns(buffer, slice(None), {"is_success": buffer.observations[..., 0] > 0})
        observations = next(buffer.get(12)).observations.numpy()
        assert_array_equal(buffer.sampled_columns("is_success")["is_success"], observations[:, 0] > 0)
        return was_there

    tiny(DualCriticPPO).learn(32, look := AtRolloutEnd(sample))
    assert look.seen == [False, False]


def all_statistics(model):
    reward = model.intrinsic_reward
    return reward.scale.state_dict(), vars(model.reward_moments).copy(), reward.metrics()


@pytest.mark.parametrize("algorithm", [BonusDQN, BonusSAC])
def test_sampling_changes_no_statistics_and_training_does(algorithm):
    model = tiny(algorithm, bonus="noveld").learn(32)
    before = all_statistics(model)
    assert model.sample_replay(64).rewards.bonus.any()
    assert all_statistics(model) == before
    model.train(1, 8)
    assert all_statistics(model) != before


def test_scoring_a_rollout_again_does_not_change_the_run():
    def score(model):
        reward = model.intrinsic_reward
        return reward.weigh(np.zeros(16), reward.score_rollout(), Weighting(None)).bonus

    look = AtRolloutEnd(score)
    runs = [tiny(DualCriticPPO, bonus="noveld").learn(48, callback) for callback in (None, look)]
    assert_array_equal(*(weights(model.policy) for model in runs))
    assert np.all(look.seen)
