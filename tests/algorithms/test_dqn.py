from copy import deepcopy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_explore import BonusDQN, CountBonus, ScaledExtractor, Transitions, UsageError
from sb3_explore.algorithms import dqn
from sb3_explore.algorithms.dqn_update import update_dqn
from tests.toys import (
    PLANE,
    AtRolloutEnd,
    Probe,
    reference_reward,
    reference_window,
    scripted_envs,
    scripts,
    tiny,
    train,
    weights,
)

ONE_ENV = [[(3, True), (4, False)]]


def next_batch(model, size):
    """Return what a gradient step would be given, without taking it."""
    with mock.patch.object(dqn, "update_dqn", return_value=0.0) as update:
        model.train(1, size)
    return update.call_args.args[1]


@given(scripts, st.integers(1, 5), st.sampled_from([0, 0.3, 1]), st.sampled_from([11, 100]), st.booleans())
def test_targets(script, n_steps, reward_coef, rows_kept, double_q):
    settings = {"n_steps": n_steps, "reward_coef": reward_coef, "double_q": double_q, "gamma": 0.9}
    settings |= {"buffer_size": rows_kept * len(script), "learning_rate": 0.1}
    model = train(BonusDQN, Probe(), scripted_envs(script), 16 * len(script), **settings)
    batch, expected = next_batch(model, 24), []
    for observation in batch.inputs:
        window = reference_window(model.env, observation, n_steps)
        last = th.tensor(window[-1].next_observation)[None]
        values = model.q_net_target(last)[0].tolist()
        value = values[model.q_net(last).argmax()] if double_q else max(values)
        bootstrap = 0 if window[-1].terminated else 0.9 ** len(window) * value
        expected.append(reference_reward(window, 0.9, 0.5, reward_coef) + bootstrap)
    assert_allclose(batch.targets, expected, atol=1e-4)


def test_an_old_transitions_target_falls_as_its_state_gets_familiar():
    env = scripted_envs([[(1, True)]], space=spaces.Discrete(1), reward=-1.0)
    model = train(BonusDQN, CountBonus(), env, steps=8, learning_starts=99)
    first_rows = deepcopy(model.replay_buffer)
    assert_allclose(next_batch(model, 4).targets, -1 + 0.5 / 8**0.5)
    model.learn(24).replay_buffer = first_rows
    assert_allclose(next_batch(model, 4).targets, -1 + 0.5 / 32**0.5)


class Recent(ReplayBuffer):
    def sample(self, batch_size, env=None):
        return self._get_samples(self.pos - 1 - np.random.permutation(self.pos)[:batch_size], env)


class OwnPolicy(DQNPolicy):
    def make_q_net(self):
        q_net = super().make_q_net()
        q_net.q_net.insert(1, th.nn.BatchNorm1d(8))
        q_net.q_net[0].bias = None  # batch norm cancels its gradient, and Adam would magnify what rounding leaves
        return q_net


def policy(**kwargs):
    return {"policy_kwargs": {"net_arch": [8]} | kwargs}


VARIANTS = {
    "defaults": {},
    "n_steps": {"n_steps": 3},
    "soft target": {"tau": 0.3, "target_update_interval": 3, "gamma": 0.5},
    "schedule": {"learning_rate": lambda progress: 0.01 * progress, "gradient_steps": -1},
    "episodes": {"train_freq": (1, "episode"), "learning_starts": 10},
    "clipping": {"max_grad_norm": 0.01},
    "lean": {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    "buffer": {"replay_buffer_class": Recent},
    "policy": {"policy": OwnPolicy},
    "extractor": policy(features_extractor_class=ScaledExtractor, activation_fn=th.nn.ELU),
    "rmsprop": policy(optimizer_class=th.optim.RMSprop),
    "adamw": policy(optimizer_class=th.optim.AdamW, optimizer_kwargs={"weight_decay": 0.5}),
    "discrete": {"space": spaces.Discrete(4)},
    "dict": {"space": spaces.Dict(a=PLANE, b=spaces.Discrete(4))},
    "cnn": {"space": spaces.Box(0, 255, (36, 36, 1), np.uint8), "policy": "CnnPolicy"}
    | policy(features_extractor_kwargs={"features_dim": 8}, optimizer_class=th.optim.SGD),
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_updates_match_stock_dqn(variant):
    def run(algorithm, steps=40, **kwargs):
        settings = {"learning_rate": 0.01, "target_update_interval": 10, "exploration_final_eps": 0.5} | variant
        env = scripted_envs(ONE_ENV, space=settings.pop("space", PLANE))
        return tiny(algorithm, env, **deepcopy(settings), **kwargs).learn(steps, log_interval=None)

    stock = run(DQN)
    assert np.abs(weights(stock.policy) - weights(run(DQN, 0).policy)).max() > 1e-3
    for ours in (run(BonusDQN), run(BonusDQN, bonus="rnd", bonus_coef=0)):
        assert_allclose(weights(ours.policy), weights(stock.policy), atol=1e-5)
        for name, value in stock.logger.name_to_value.items():
            assert ours.logger.name_to_value[name] == pytest.approx(value, rel=1e-4), name


@pytest.mark.parametrize(("loss", "expected"), [("huber", 4.5), ("MSE", 25)])
def test_the_loss(loss, expected):
    model = tiny(BonusDQN, scripted_envs([[(1, True)]], reward=10.0), loss=loss, reward_coef=0.5, gradient_steps=1)
    th.nn.utils.vector_to_parameters(th.zeros(len(weights(model.q_net))), model.q_net.parameters())
    assert model.learn(8).logger.name_to_value["train/loss"] == pytest.approx(expected)


def first_row(buffer, size, env):
    """Stand in for ``sample``, so that two models get the same batches however many they draw at once."""
    flags = buffer.dones[..., None], buffer.rewards[..., None]
    columns = buffer.observations, buffer.actions, buffer.next_observations, *flags
    return ReplayBufferSamples(*(th.tensor(column[0, [0] * size]) for column in columns))


def test_the_target_can_follow_each_gradient_step_whatever_the_number_of_environments():
    settings = {"target_update_unit": "gradient_step", "target_update_interval": 3, "tau": 0.25, "learning_rate": 0.1}
    together, apart = (tiny(BonusDQN, gradient_steps=0, **settings).learn(16) for _ in range(2))
    for model in (together, apart):
        model.replay_buffer.sample = partial(first_row, model.replay_buffer)
    expected = weights(apart.q_net_target)
    for step in range(1, 8):
        apart.train(1, 8)
        if step % 3 == 0:
            expected = 0.25 * weights(apart.q_net) + 0.75 * expected
        assert_allclose(weights(apart.q_net_target), expected, atol=1e-6)
    together.train(7, 8)
    assert_allclose(weights(together.policy), weights(apart.policy), atol=1e-5)


def test_each_environment_tosses_its_own_coin():
    model = tiny(BonusDQN, scripted_envs(ONE_ENV * 200, space=spaces.Discrete(1))).learn(0)
    model.exploration_rate = 0.5
    greedy = model.predict(0, deterministic=True)[0]
    assert np.mean(model._sample_action(0, n_envs=200)[0] == greedy) == pytest.approx(0.5 + 0.5 / 3, abs=0.1)


def test_a_bonus_leaves_epsilons_schedule_as_it_is():
    rates = AtRolloutEnd(lambda model: model.exploration_rate)
    settings = {"exploration_fraction": 1, "exploration_final_eps": 0, "target_update_unit": "gradient_step"}
    train(BonusDQN, "counts", None, 64, [rates], **settings)
    assert_allclose(rates.seen, [0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize("reward", [np.nan, np.inf])
def test_the_control_does_not_train_on_rewards_that_are_not_finite(reward):
    with pytest.raises(FloatingPointError, match="environment"):
        tiny(BonusDQN, scripted_envs(reward=reward)).learn(16)


def test_layer_norm_acts_as_it_trains_and_is_saved_with_the_policy(tmp_path):
    model, observations = train(BonusDQN, "counts", **policy(layer_norm=True)), th.linspace(-1, 1, 40).reshape(20, 2)
    model.policy.save(tmp_path / "policy")
    loaded = type(model.policy).load(tmp_path / "policy", device="cpu")
    assert isinstance(loaded.q_net.q_net[1], th.nn.LayerNorm)
    assert_array_equal(loaded.predict(observations.numpy())[0], model.q_net(observations).argmax(dim=1))


@pytest.mark.filterwarnings("ignore")
def test_a_traced_network_follows_its_input():
    q_net = tiny(BonusDQN).q_net
    with th.no_grad():
        assert_allclose(th.jit.trace(q_net, th.zeros(1, 2))(th.ones(1, 2)), q_net(th.ones(1, 2)), atol=1e-6)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"target_update_unit": "epoch"}, "target_update_unit"),
        ({"target_update_unit": "gradient_step", "target_update_interval": 0}, "target_update_interval"),
        ({"gamma": 1.5}, "gamma"),
        ({"bonus_kwargs": {"bins": 3}}, "no bonus"),
    ],
)
def test_bad_settings(kwargs, message):
    with pytest.raises(UsageError, match=message):
        tiny(BonusDQN, **kwargs)


@pytest.mark.parametrize("disturb", [False, True], ids=["alone", "with a callback that moves the target"])
def test_batches_prepared_ahead_have_the_targets_of_their_own_moment(disturb, monkeypatch):
    def descend(online, batch, *settings):
        (inputs, actions, targets, _), buffer = batch, model.replay_buffer
        rows = [np.flatnonzero((buffer.observations[:, 0] == row).all(axis=1))[0] for row in inputs]
        steps = Transitions(inputs, actions, buffer.next_observations[rows, 0])
        values = model.q_net_target(th.tensor(steps.next_observations)).amax(dim=1).detach().numpy()
        goes_on = 1 - buffer.dones[rows, 0] + buffer.timeouts[rows, 0]
        expected = buffer.rewards[rows, 0] + 0.5 * model.bonus.score(steps) + 0.99 * goes_on * values
        assert_allclose(targets, expected, atol=1e-4)
        drawn_together.append(targets.size if targets.base is None else targets.base.size)
        return update_dqn(online, batch, *settings)

    settings = {"buffer_size": 2000, "learning_starts": 1030, "train_freq": 4, "gradient_steps": 1}
    model = tiny(BonusDQN, scripted_envs(ONE_ENV), bonus="rnd", bonus_coef=0.5, target_update_interval=50, **settings)
    drawn_together = []
    monkeypatch.setattr(dqn, "update_dqn", descend)
    move = AtRolloutEnd(lambda model: model._n_updates % 7 or model.q_net_target.q_net[-1].bias.data.add_(1))
    model.learn(1300, callback=move if disturb else None)
    assert max(drawn_together) >= 5 * model.batch_size
