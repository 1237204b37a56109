from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_explore import BonusDQN, UsageError, from_preset
from sb3_explore.experience.sampler import DistinctPairs
from sb3_explore.experiments import Settings, train
from sb3_explore.experiments.runs.agents import inherited_settings
from sb3_explore.formulas.randomized_values import optimistic_values, prior_spreads, regression_targets
from tests.toys import PLANE, AtRolloutEnd, Goals, Probe, probe_scores, scripted_envs, tiny, weights


def test_known_values():
    # Two actions, whose priors point along (3, 4) and (0, 1).
    prior = prior_spreads(np.array([[3.0, 0, 4, 7]]), index_dim=2, scale=2)
    assert_allclose(prior, [[[1.2, 0], [1.6, 2]]])
    # The first is untried, so σ = (1.2, 1.6). The second has σ = (0, 0.5), which shrinks by 0.5/2.
    outputs, indices = np.array([[1.0, 3, 0, 0, 0, -1.5]]), np.array([[1.0, 1], [-1, 2]])
    for own in indices, indices[None]:
        assert_allclose(optimistic_values(outputs, prior, 2, own), [[1 + 2.8, 3 + 0.25]])
    assert_allclose(regression_targets(np.array([9.0]), prior, np.array([0])), [[9, -1.2, -1.6]])


@pytest.mark.parametrize("double_q", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softsign], ids=["numpy", "autograd"])
def test_a_steps_gradient_is_that_of_the_loss_over_many_indices(activation, double_q):
    settings = {"deep_exploration": True, "prior_scale": 0.7, "n_indices": 3, "double_q": double_q, "loss": "mse"}
    settings |= {"policy_kwargs": {"net_arch": [8], "index_dim": 2, "activation_fn": activation}, "gamma": 0.9}
    model = tiny(BonusDQN, bonus=Probe(), bonus_coef=0.5, normalize_reward=False, gradient_steps=0, **settings).learn(
        16
    )
    nn.init.normal_(model.q_net_target.q_net[-1].weight)
    policy = deepcopy(model.policy)
    model.set_random_seed(1)
    model.train(1, 8)

    def q_values(network, observations, indices, is_shrunk):
        """[indices, rows, actions]"""
        outputs, prior = (x.all_outputs(observations).unflatten(1, (-1, 3)) for x in (network, policy.prior))
        spreads = outputs[:, 1:] + 0.7 * nn.functional.normalize(prior, dim=1)
        spreads = spreads * spreads.norm(dim=1, keepdim=True) / 0.7 if is_shrunk else spreads
        return outputs[:, 0] + th.einsum("kd,rda->kra", indices, spreads)

    model.set_random_seed(1)
    rows, indices = model.replay_buffer.sample(8), th.tensor(np.random.standard_normal((3, 2))).float()
    steps = {tuple(step.observation): step for env in model.env.get_attr("steps") for step in env}
    rewards = rows.rewards[:, 0] + 0.5 * th.tensor(
        probe_scores([steps[tuple(row)] for row in rows.observations.numpy()])
    )
    online, target = (
        q_values(x, rows.next_observations, indices, True).amax(0) for x in (policy.q_net, policy.q_net_target)
    )
    following = target.gather(1, (online if double_q else target).argmax(1, keepdim=True))
    targets = (rewards + 0.9 * ((1 - rows.dones) * following)[:, 0]).detach()
    # These four have the mean and the covariance of a standard normal, which are all that a squared error sees.
    corners = th.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    guesses = q_values(policy.q_net, rows.observations, corners, False)[:, th.arange(8), rows.actions[:, 0]]
    policy.zero_grad()
    ((guesses - targets).square().mean() / 3).backward()
    for own, expected in zip(model.q_net.parameters(), policy.q_net.parameters(), strict=True):
        assert_allclose(own.grad, expected.grad, atol=1e-5)


def test_each_environment_keeps_its_indices_for_one_episode():
    model = tiny(BonusDQN, scripted_envs([[(2, True)], [(3, False)]]), deep_exploration=True, train_freq=1)
    model.learn(12, callback=(callback := AtRolloutEnd(lambda model: model.episode_indices.copy())))
    changes = np.diff(callback.seen, axis=0).any(axis=(2, 3))
    assert changes.T.tolist() == [[True, False, True, False, True], [False, True, False, False, True]]
    assert model.exploration_rate == 0


def test_an_epsilon_that_is_given_is_used():
    def actions(**epsilon):
        env = scripted_envs([[(300, True)]], space=spaces.Discrete(1))
        model = tiny(BonusDQN, env, deep_exploration=True, gradient_steps=0, **epsilon).learn(296)
        return Counter(int(step.action) for step in model.env.get_attr("steps")[0])

    assert len(actions()) == 1
    assert max(actions(exploration_final_eps=0.3).values()) == pytest.approx(296 * (0.7 + 0.3 / 3), abs=20)


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", PLANE),
        ("CnnPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8)),
        ("MultiInputPolicy", spaces.Dict(room=spaces.Discrete(200), place=PLANE)),
    ],
)
def test_the_prior_stays_as_it_was_drawn_and_is_saved(policy, space, tmp_path):
    model = tiny(BonusDQN, scripted_envs(space=space), policy=policy, deep_exploration=True, distinct_replay=True)
    prior = weights(model.policy.prior)
    model.learn(32).save(tmp_path / "model")
    loaded, observation = BonusDQN.load(tmp_path / "model", scripted_envs(space=space)), space.sample()
    assert loaded.predict(observation)[0] == model.predict(observation)[0] < 3
    assert not np.allclose(weights(loaded.learn(32).q_net), weights(model.q_net))
    assert_array_equal(weights(loaded.policy.prior), prior)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 1)), min_size=1, max_size=5), min_size=1, max_size=8)
)
def test_distinct_pairs_are_the_latest_rows_that_are_still_stored(additions):
    buffer = ReplayBuffer(6, spaces.Discrete(4), spaces.Discrete(2), "cpu")
    pairs, history = DistinctPairs(buffer), []
    for steps in additions:
        for state, action in steps:
            buffer.add(np.array([state]), np.array([0]), np.array([action]), np.zeros(1), np.zeros(1), [{}])
            history.append((state, action))
        latest = {pair: index % 6 for index, pair in list(enumerate(history))[-6:]}
        assert set(pairs.draw(400).tolist()) == set(latest.values())


def test_a_pair_that_was_tried_once_is_replayed_as_often_as_one_that_was_tried_often():
    env = scripted_envs(space=spaces.Discrete(2), actions=spaces.Discrete(1))
    for copy in env.envs:
        copy.draw = iter([1, *[0] * 500]).__next__
    model = tiny(BonusDQN, env, distinct_replay=True).learn(160)
    counts = Counter(model.sample_replay(2000).rows.observations.tolist())
    assert counts[1] == pytest.approx(1000, abs=100)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"deep_exploration": "yes"}, "deep_exploration"),
        ({"deep_exploration": True, "policy": DQNPolicy}, "BonusDQN's policies"),
        ({"policy_kwargs": {"index_dim": 2}}, "index_dim"),
        ({"prior_scale": 0}, "prior_scale"),
        ({"n_indices": 0}, "n_indices"),
        ({"distinct_replay": True, "replay_buffer_class": HerReplayBuffer}, "distinct_replay"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(UsageError, match=cause):
        tiny(BonusDQN, scripted_envs(cls=Goals) if "replay_buffer_class" in settings else None, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("exploration", ["none", "tabular"])
def test_it_really_finds_the_treasure(exploration):
    model = from_preset("DQN", exploration, "sb3_explore/DeepSea-v0", env_kwargs={"size": 16}).learn(16 * 400)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("was_deep", [True, False])
def test_a_run_starts_from_another_whatever_the_preset_says_of_deep_exploration(was_deep, tmp_path):
    short = {"env": "sb3_explore/DeepSea-v0", "episodes": 1, "live": False}
    train(Settings.resolve(short, deep_exploration=was_deep), tmp_path / "first")
    given = short | {"init": str(tmp_path / "first")}
    train(Settings.resolve(inherited_settings(given), given), tmp_path / "second")
    assert BonusDQN.load(tmp_path / "second" / "model").deep_exploration == was_deep
