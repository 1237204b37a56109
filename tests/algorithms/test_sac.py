from copy import deepcopy

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise
from torch import nn

from sb3_explore import BonusSAC, LayerNormReLU
from sb3_explore.algorithms.sac_update import AutogradCritics, AutogradSACActor, FlatCritics, FlatSACActor
from tests.toys import FORCES, Goals, Probe, envs_for, probe_scores, scripted_envs, tiny, weights

SMALL = {"net_arch": [8]}


@pytest.mark.parametrize(
    ("settings", "actor", "critics"),
    [
        ({}, FlatSACActor, FlatCritics),
        ({"n_steps": 3, "ent_coef": 0.3, "target_update_interval": 2}, FlatSACActor, FlatCritics),
        ({"action_noise": NormalActionNoise(np.zeros(2), np.ones(2))}, FlatSACActor, FlatCritics),
        ({"use_sde": True, "sde_sample_freq": 3}, AutogradSACActor, FlatCritics),
        ({"policy_kwargs": SMALL | {"activation_fn": nn.Softsign, "n_critics": 3}}, AutogradSACActor, AutogradCritics),
    ],
)
def test_with_no_bonus_it_learns_what_stock_sac_learns(settings, actor, critics):
    stock, ours = (tiny(cls, learning_rate=0.01, **settings).learn(64) for cls in (SAC, BonusSAC))
    assert tuple(map(type, ours._networks[0].training(ours, None)[:2])) == (actor, critics)
    assert_allclose(weights(ours.policy), weights(stock.policy), atol=2e-5)
    for name, value in stock.logger.name_to_value.items():
        assert ours.logger.name_to_value[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


@pytest.mark.parametrize("activation", [nn.ReLU, LayerNormReLU, nn.Softsign])
def test_a_step_with_a_bonus_is_that_of_the_formula_in_torch(activation):
    settings = {"ent_coef": 0.2, "gamma": 0.9, "policy_kwargs": SMALL | {"activation_fn": activation}}
    model = tiny(BonusSAC, bonus=Probe(), bonus_coef=0.5, gradient_steps=0, learning_rate=0.0, **settings).learn(16)
    for network in model.bonus_critic.q_net, model.bonus_critic.q_net_target:
        nn.init.normal_(network[-1].weight)
    actor, bonus = deepcopy(model.actor), deepcopy(model.bonus_critic)
    model.set_random_seed(1)
    model.train(1, 8)

    model.set_random_seed(1)
    rows = model.replay_buffer.sample(8)
    steps = {tuple(step.observation): step for env in model.env.get_attr("steps") for step in env}
    scores = th.tensor(probe_scores([steps[tuple(row)] for row in rows.observations.numpy()]))[:, None]
    actions, log_probs = actor.action_log_prob(rows.observations)
    following = th.cat([rows.next_observations, actor.action_log_prob(rows.next_observations)[0]], dim=1)
    targets = (0.5 * scores + 0.9 * (1 - rows.dones) * bonus.q_net_target(following)).detach()
    bonus_loss = 0.5 * (bonus.q_net(th.cat([rows.observations, rows.actions], dim=1)) - targets).square().mean()
    values = th.min(*model.critic(rows.observations, actions)) + bonus.q_net(th.cat([rows.observations, actions], 1))
    actor_loss = (0.2 * log_probs - values.flatten()).mean()
    for loss, expected, found in (actor_loss, actor, model.actor), (bonus_loss, bonus.q_net, model.bonus_critic.q_net):
        gradients = th.autograd.grad(loss, list(expected.parameters()))
        for gradient, parameter in zip(gradients, found.parameters(), strict=True):
            # Adam's first moment is a tenth of the first gradient.
            optimizer = model.actor.optimizer if found is model.actor else model.bonus_critic.optimizer
            assert_allclose(10 * optimizer.state[parameter]["exp_avg"], gradient, atol=1e-5)


def test_hers_new_goals_reach_the_task_and_not_the_bonus():
    env = scripted_envs([[(4, True)]], Goals, actions=FORCES)
    model = tiny(BonusSAC, env, bonus=(probe := Probe()), replay_buffer_class=HerReplayBuffer).learn(32)
    assert {tuple(row.round(4)) for row in probe.seen("score")} <= {tuple(row.round(4)) for row in probe.seen("update")}
    assert model.reward_moments.r > 3  # a relabelled step has 7, and a real one about 0


def test_a_saved_model_keeps_its_bonus_critic_and_opens_as_stock_sac(tmp_path):
    model = tiny(BonusSAC, bonus="tile_count", bonus_coef=1.0).learn(32)
    model.save(tmp_path / "model")
    loaded = BonusSAC.load(tmp_path / "model", envs_for(SAC), device="cpu")
    assert_array_equal(weights(loaded.bonus_critic), weights(model.bonus_critic))
    assert loaded.log_ent_coef.item() == model.log_ent_coef.item() != 0
    assert_array_equal(weights(SAC.load(tmp_path / "model", device="cpu").policy), weights(model.policy))
    assert (weights(loaded.learn(16).bonus_critic) != weights(model.bonus_critic)).any()


def test_a_delayed_actor_learns_in_one_of_so_many_gradient_steps():
    model = tiny(BonusSAC, policy_delay=3, gradient_steps=0).learn(16)
    for _ in range(7):
        model.train(1, 8)
    optimizers = model.actor.optimizer, model.ent_coef_optimizer, model.critic.optimizer
    assert [int(next(iter(each.state.values()))["step"]) for each in optimizers] == [3, 3, 7]


@pytest.mark.parametrize(
    ("clipped", "terminates", "value"), [(True, False, 1), (False, True, 2), ("auto", False, 2), ("auto", True, 1)]
)
def test_the_critics_value_is_their_lower_one_or_their_mean(clipped, terminates, value):
    env = scripted_envs([[(4, terminates)]], actions=FORCES, reward=0.0)
    settings = {"ent_coef": 0.0, "learning_rate": 0.0, "gamma": 1.0, "gradient_steps": 0}
    model = tiny(BonusSAC, env, clipped_double_q=clipped, **settings).learn(16)
    for critic in model.critic, model.critic_target:
        for network, constant in zip(critic.q_networks, (1, 3), strict=True):
            nn.init.zeros_(network[-1].weight)
            nn.init.constant_(network[-1].bias, constant)
    model.train(1, 64)
    assert model.logger.name_to_value["train/actor_loss"] == pytest.approx(-value)
    if not terminates:
        assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(
            ((1 - value) ** 2 + (3 - value) ** 2) / 2
        )
