from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_explore import DualCriticPPO, ScaledExtractor, UsageError
from tests.toys import (
    CHOICES,
    FORCES,
    PLANE,
    AtRolloutEnd,
    Probe,
    probe_scores,
    reference_gae,
    scripted_envs,
    scripts,
    tiny,
    train,
    value_of,
    weights,
)


def with_a_lively_critic(env=None, **kwargs):
    """The bonus critic starts at zero, which would hide a wrong bootstrap."""
    model = tiny(DualCriticPPO, env, bonus=Probe(), bonus_coef=0.5, gamma=0.9, gae_lambda=0.8, **kwargs)
    th.nn.init.normal_(model.bonus_critic.value_net[-1].weight)
    return model


optional_fractions = st.sampled_from([None, 0, 0.6])


@given(scripts, st.sampled_from([0, 0.3, 1]), optional_fractions, st.booleans(), optional_fractions)
def test_advantages_and_both_critics_targets(script, reward_coef, bonus_gamma, episodic, value_gae_lambda):
    def check(model):
        buffer, value, bonus_value = model.rollout_buffer, *map(value_of, (model.policy.predict_values, critic))
        for env, history in enumerate(model.env.get_attr("steps")):
            steps, next_start = history[-8:], None if episodic else model._last_obs[env]
            task = partial(reference_gae, steps, [reward_coef * step.reward for step in steps], value, 0.9)
            gamma = 0.9 if bonus_gamma is None else bonus_gamma
            bonus = partial(reference_gae, steps, 0.5 * probe_scores(steps), bonus_value, gamma)
            assert_allclose(buffer.advantages[:, env], task(0.8) + bonus(0.8, next_start), atol=1e-4)
            of_targets = 0.8 if value_gae_lambda is None else value_gae_lambda
            returns = task(of_targets) + [value(step.observation) for step in steps]
            bonus_returns = bonus(of_targets, next_start) + [bonus_value(step.observation) for step in steps]
            assert_allclose(buffer.returns[:, env], returns, atol=1e-4)
            assert_allclose(buffer.bonus_returns[:, env], bonus_returns, atol=1e-4)

    settings = {"reward_coef": reward_coef, "bonus_gamma": bonus_gamma, "episodic_bonus": episodic}
    model = with_a_lively_critic(scripted_envs(script), value_gae_lambda=value_gae_lambda, **settings)
    checks = AtRolloutEnd(check)
    critic = model.bonus_critic
    model.learn(16 * len(script), callback=checks)
    assert len(checks.seen) == 2


class IntegerRewards(VecEnvWrapper):
    """Rewards as ``SubprocVecEnv`` hands them over."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards.astype(int), dones, infos


@pytest.mark.parametrize("wrap", [lambda env: env, IntegerRewards], ids=["floats", "integers"])
def test_the_two_advantages_sum_to_one_gae_of_the_summed_streams(wrap):
    def both_ways(model):
        value = value_of(lambda obs: model.policy.predict_values(obs) + model.bonus_critic(obs))
        histories = model.env.get_attr("steps")
        expected = [reference_gae(steps, 2 + 0.5 * probe_scores(steps), value, 0.9, 0.8) for steps in histories]
        return model.rollout_buffer.advantages.T.copy(), expected

    look = AtRolloutEnd(both_ways)
    with_a_lively_critic(wrap(scripted_envs(reward=2))).learn(16, callback=look)
    assert_allclose(*look.seen[0], atol=1e-4)


def test_the_bonus_critic_descends_on_squared_error_to_each_rows_own_target():
    settings = {"batch_size": 6, "n_epochs": 1, "max_grad_norm": 1e9, "bonus_value_learning_rate": 0.1, "vf_coef": 0.3}
    with pytest.warns(UserWarning, match="mini-batch"):
        model = with_a_lively_critic(**settings, **policy(optimizer_class=th.optim.SGD))
    critic, batches = deepcopy(model.bonus_critic), []
    look = AtRolloutEnd(lambda model: deepcopy(model.rollout_buffer))
    model.bonus_critic.register_forward_pre_hook(lambda module, args: batches.append(args[0]))
    model.learn(16, callback=look)
    (buffer,) = look.seen
    targets = dict(zip(map(bytes, buffer.observations.reshape(16, 2)), buffer.bonus_returns.ravel(), strict=True))
    optimizer = th.optim.SGD(critic.parameters(), 0.1)
    for batch in batches[-3:]:
        optimizer.zero_grad()
        errors = critic(batch).flatten() - th.tensor([targets[bytes(row)] for row in batch.numpy()])
        (0.3 * errors.square().mean()).backward()
        optimizer.step()
    assert_allclose(weights(model.bonus_critic), weights(critic), atol=1e-5)


class Halved(RolloutBuffer):
    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(returns=samples.returns / 2)


class OwnPolicy(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_prob, _ = super().evaluate_actions(obs, actions)
        return values.flatten(), log_prob, None


def policy(**kwargs):
    return {"policy_kwargs": {"net_arch": [8]} | kwargs}


VARIANTS = {
    "defaults": {},
    "raw advantages": {"normalize_advantage": False, "vf_coef": 0.2, "gamma": 0.5, "gae_lambda": 0.3},
    "clip ranges": {"clip_range": lambda progress: 0.01 + 0.02 * progress, "clip_range_vf": 0.01},
    "schedule": {"learning_rate": lambda progress: 0.002 + 0.01 * progress},
    "target_kl": {"target_kl": 1e-5, "n_epochs": 5},
    "last batch of one": {"batch_size": 5},
    "last batch of four": {"batch_size": 6},
    "buffer": {"rollout_buffer_class": Halved},
    "policy": {"policy": OwnPolicy},
    "extractors": policy(features_extractor_class=ScaledExtractor, share_features_extractor=False),
    "towers": policy(net_arch={"pi": [], "vf": [4, 4]}, activation_fn=th.nn.ReLU, ortho_init=False),
    "rmsprop": policy(optimizer_class=th.optim.RMSprop, optimizer_kwargs={"eps": 1e-3}),
    "continuous": {"actions": FORCES} | policy(log_std_init=-0.5),
    "gsde": {"actions": FORCES, "use_sde": True, "sde_sample_freq": 3},
    "squashed gsde": {"actions": FORCES, "use_sde": True} | policy(squash_output=True),
    "multi-discrete": {"actions": spaces.MultiDiscrete([2, 3])},
    "multi-binary": {"actions": spaces.MultiBinary(2)},
    "dict": {"space": spaces.Dict(a=PLANE, b=spaces.Discrete(4))},
    "cnn": {"space": spaces.Box(0, 255, (36, 36, 1), np.uint8), "policy": "CnnPolicy"}
    | policy(features_extractor_kwargs={"features_dim": 8}, optimizer_class=th.optim.SGD),
}


@pytest.mark.filterwarnings("ignore:You have specified a mini-batch")
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_updates_match_stock_ppo(variant):
    def run(algorithm, steps=32, **kwargs):
        settings = {"learning_rate": 0.01, "max_grad_norm": 1e9, "ent_coef": 0.1} | variant
        env = scripted_envs(space=settings.pop("space", PLANE), actions=settings.pop("actions", CHOICES))
        return tiny(algorithm, env, **deepcopy(settings), **kwargs).learn(steps)

    stock = run(PPO)
    assert np.abs(weights(stock.policy) - weights(run(PPO, 0).policy)).max() > 1e-3
    for ours in (run(DualCriticPPO), run(DualCriticPPO, bonus="counts", bonus_coef=0)):
        assert_allclose(weights(ours.policy), weights(stock.policy), atol=5e-5)
        # We log means over rows and SB3 logs means of minibatch means, which differ if the last one is short.
        if "batch_size" not in variant:
            for name, value in stock.logger.name_to_value.items():
                assert ours.logger.name_to_value[name] == pytest.approx(value, rel=1e-3, abs=1e-4), name


def networks(model):
    towers = model.policy.mlp_extractor
    return {
        "learning_rate": th.nn.ModuleList(
            [model.policy.features_extractor, towers.policy_net, model.policy.action_net]
        ),
        "value_learning_rate": th.nn.ModuleList([towers.value_net, model.policy.value_net]),
        "bonus_value_learning_rate": model.bonus_critic,
    }


@pytest.mark.parametrize("moving", ["learning_rate", "value_learning_rate", "bonus_value_learning_rate"])
def test_each_learning_rate_moves_its_own_network_alone(moving):
    rates = {"learning_rate": 0, "value_learning_rate": 0, "bonus_value_learning_rate": 0} | {moving: lambda _: 0.01}
    model = tiny(DualCriticPPO, bonus="counts", bonus_coef=1.0, **rates)
    before = {name: weights(network) for name, network in networks(model).items()}
    model.learn(32)
    assert [name for name, network in networks(model).items() if (weights(network) != before[name]).any()] == [moving]
    assert model.logger.name_to_value[f"train/{moving}"] == 0.01


def test_a_shared_extractor_follows_the_policys_rate():
    env = scripted_envs(space=VARIANTS["cnn"]["space"])
    model = tiny(DualCriticPPO, env, policy="CnnPolicy", bonus="counts", learning_rate=0, value_learning_rate=0.1)
    before = weights(model.policy.features_extractor)
    assert_array_equal(weights(model.learn(16).policy.features_extractor), before)


def test_large_critic_errors_do_not_starve_the_actor():
    def actor(vf_coef):
        model = train(DualCriticPPO, "counts", steps=16, vf_coef=vf_coef, **policy(optimizer_class=th.optim.SGD))
        return weights(networks(model)["learning_rate"])

    assert_array_equal(actor(1e6), actor(0))


def test_each_network_is_clipped_to_max_grad_norm():
    settings = {"learning_rate": 1, "max_grad_norm": 0.01, "n_epochs": 1, "batch_size": 16}
    model = tiny(DualCriticPPO, bonus="counts", bonus_coef=1, **settings, **policy(optimizer_class=th.optim.SGD))
    before = [weights(network) for network in networks(model).values()]
    after = [weights(network) for network in networks(model.learn(16)).values()]
    assert_allclose([np.linalg.norm(new - old) for new, old in zip(after, before, strict=True)], 0.01, rtol=1e-3)


def groups(model):
    return [*model.policy.optimizer.param_groups, *model.bonus_critic.optimizer.param_groups]


def test_every_network_keeps_sb3s_adam_epsilon():
    assert [group["eps"] for group in groups(tiny(DualCriticPPO, bonus="rnd"))] == [1e-5] * 2


def test_a_linear_schedule_stops_at_zero_when_the_last_rollout_overshoots():
    model = train(DualCriticPPO, "counts", steps=20, learning_rate=lambda progress: 0.01 * progress)
    assert [group["lr"] for group in groups(model)] == [0] * 2


def test_the_bonus_critic_is_logged():
    logged = train(DualCriticPPO, "counts").logger.name_to_value
    assert logged["train/bonus_value_loss"] > 0
    assert logged["train/bonus_explained_variance"] <= 1


@pytest.mark.parametrize("actions", [CHOICES, FORCES])
def test_the_policy_still_offers_torchs_distribution(actions):
    observations = th.linspace(-1, 1, 6).reshape(3, 2)
    ours, stock = (tiny(cls, scripted_envs(actions=actions)).policy for cls in (DualCriticPPO, PPO))
    mode = stock.get_distribution(observations).mode()
    log_probs = [policy.get_distribution(observations).distribution.log_prob(mode).detach() for policy in (ours, stock)]
    assert_allclose(*log_probs, atol=1e-6)
    assert_allclose(
        ours.predict(observations.numpy(), deterministic=True)[0],
        stock.predict(observations.numpy(), deterministic=True)[0],
    )


def test_the_control_does_not_train_on_nan():
    with pytest.raises(FloatingPointError, match="environment"):
        tiny(DualCriticPPO, scripted_envs(reward=np.nan)).learn(16)


@pytest.mark.parametrize(
    "kwargs",
    [{"bonus_gamma": 2}, {"value_gae_lambda": 2}, {"value_learning_rate": -1}, {"bonus_value_learning_rate": "x"}],
)
def test_bad_settings(kwargs):
    with pytest.raises(UsageError, match=next(iter(kwargs))):
        tiny(DualCriticPPO, bonus="rnd", **kwargs)


def test_a_bonus_added_later_gets_a_critic():
    model = tiny(DualCriticPPO)
    model.bonus = Probe()
    assert model.learn(64).bonus_critic.value_net[-1].weight.any()
