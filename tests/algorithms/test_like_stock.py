"""What works on a stock SB3 model works on ours."""

from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import base_class
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sb3_explore import RND, BonusDQN, BonusSAC, CountBonus, DualCriticPPO, GridExtractor, UsageError, make_bonus
from sb3_explore.algorithms.ppo_networks import FlatActorCritic, FlatPPOActor
from sb3_explore.bonuses.models import trainable
from sb3_explore.networks import FlatNetwork
from tests.toys import FORCES, OWN, PLANE, AtRolloutEnd, TinyGrid, envs_for, scripted_envs, tiny, train, weights

POINTS = th.linspace(-1, 1, 40).reshape(20, 2)
ONE_ENV = [[(3, True), (4, False)]]
each_pair = pytest.mark.parametrize(("ours", "stock"), [(BonusDQN, DQN), (DualCriticPPO, PPO)])


class AtStep(BaseCallback):
    def __init__(self, step, change):
        super().__init__()
        self.step, self.change = step, change

    def _on_step(self):
        if self.n_calls == self.step:
            self.change(self.model)
        return True


def hidden_layers(model):
    return model.q_net.q_net if isinstance(model, DQN) else model.policy.mlp_extractor.policy_net


def new_head(model):
    head = nn.Linear(8, 3).requires_grad_(False)
    head.weight.zero_()
    head.bias[:] = th.tensor([-9.0, -9.0, 9.0])
    if isinstance(model, DQN):
        model.q_net.q_net[-1] = head
    else:
        model.policy.action_net = head


CHANGES = {
    "new head": new_head,
    "new activation": lambda model: hidden_layers(model).__setitem__(1, nn.Softsign()),
    "norm after the activation": lambda model: hidden_layers(model).insert(
        2, nn.LayerNorm(8, elementwise_affine=False)
    ),
    "hook": lambda model: hidden_layers(model)[0].register_forward_hook(lambda layer, x, y: -3 * y),
    "frozen": lambda model: hidden_layers(model)[0].requires_grad_(False),
    "shrunk": lambda model: hidden_layers(model)[0].weight.data.mul_(0.5),
    "new optimiser": lambda model: setattr(model.policy, "optimizer", th.optim.SGD(model.policy.parameters(), 0.01)),
}


@each_pair
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_network_altered_in_the_middle_of_a_rollout_acts_and_trains_as_stock(ours, stock, change):
    settings = {"learning_rate": 0.01, "max_grad_norm": 1e9}
    models = [tiny(stock, scripted_envs(ONE_ENV), **settings).learn(32, AtStep(11, change))]
    models.append(
        tiny(ours, scripted_envs(ONE_ENV), bonus="rnd", bonus_coef=0, **settings).learn(32, AtStep(11, change))
    )
    assert_array_equal(*([step.action for step in model.env.get_attr("steps")[0]] for model in models))
    assert_allclose(*(weights(model.policy) for model in models), atol=5e-5)


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize("space", [PLANE, spaces.Discrete(4), spaces.Dict(a=PLANE, b=spaces.MultiDiscrete([2, 3]))])
def test_small_plain_networks_run_in_numpy(algorithm, space):
    model = train(algorithm, "noveld", scripted_envs(space=space))
    if algorithm is BonusDQN:
        networks = model._networks[0].greedy(model.policy), model._online(explores=False)
    else:
        networks = model._actor(explores=False), model._actor_critic(explores=False)
    assert all(isinstance(network, FlatNetwork | FlatPPOActor | FlatActorCritic) for network in networks)
    assert isinstance(trainable(model.bonus.distillation.predictor), FlatNetwork)


@each_pair
@pytest.mark.parametrize("cls", [GridExtractor, FlattenExtractor])
def test_grids_are_encoded_as_torch_encodes_them(ours, stock, cls):
    policy_kwargs = {"net_arch": [8], "features_extractor_class": cls, "optimizer_kwargs": {"eps": 1e-3}}
    trained = (
        tiny(each, scripted_envs(ONE_ENV, TinyGrid), policy_kwargs=dict(policy_kwargs), max_grad_norm=1e9).learn(24)
        for each in (ours, stock)
    )
    assert_allclose(*(weights(model.policy) for model in trained), atol=1e-5)


@each_pair
def test_updates_match_under_vec_normalize(ours, stock):
    trained = (tiny(each, VecNormalize(scripted_envs(ONE_ENV)), max_grad_norm=1e9).learn(32) for each in (ours, stock))
    assert_allclose(*(weights(model.policy) for model in trained), atol=1e-5)


class Curious(BaseCallback):
    """Reads all of its locals, and keeps each step's."""

    def _on_training_start(self):
        self.seen = []

    def _on_step(self):
        self.seen.append(dict(self.locals) | {"rewards": self.locals["rewards"].copy()})  # SB3 writes to those later
        return True


@pytest.mark.parametrize(("algorithm", "steps"), [(BonusDQN, 1400), (BonusSAC, 1400), (DualCriticPPO, 64)])
@pytest.mark.parametrize("bonus", ["noveld", "tile_count"])
def test_a_callback_that_only_looks_does_not_change_the_run(algorithm, steps, bonus):
    settings = {} if algorithm is DualCriticPPO else {"buffer_size": 2000, "learning_starts": 1000, "train_freq": 1}
    runs = (tiny(algorithm, bonus=bonus, **settings).learn(steps, callback) for callback in (None, Curious()))
    assert_array_equal(*(weights(model.policy) for model in runs))


@each_pair
@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softsign], ids=["numpy", "autograd"])
def test_a_callback_sees_the_locals_that_stock_shows(ours, stock, activation):
    found = []
    for algorithm in ours, stock:
        layers = {"net_arch": [8], "activation_fn": activation}
        tiny(algorithm, scripted_envs(ONE_ENV), policy_kwargs=layers, max_grad_norm=1e9).learn(16, curious := Curious())
        found.append(curious.seen)
    names = ["actions", "new_obs", "rewards", "dones", *(["obs_tensor", "values", "log_probs"] * (stock is PPO))]
    for own, expected in zip(*found, strict=True):
        for name in names:
            assert type(own[name]) is type(expected[name])
            assert_allclose(np.asarray(own[name], float), np.asarray(expected[name], float), atol=1e-5, err_msg=name)


def test_after_a_rollout_a_callback_still_sees_the_last_steps_tensors():
    def tensors(algorithm):
        callback = AtRolloutEnd(lambda _: [callback.locals[name] for name in ("obs_tensor", "values", "log_probs")])
        tiny(algorithm, scripted_envs(ONE_ENV)).learn(1, callback)
        return callback.seen[0]

    for own, expected in zip(tensors(DualCriticPPO), tensors(PPO), strict=True):
        assert_allclose(own, expected, atol=1e-5)


@pytest.mark.parametrize(("activation", "runs"), [(nn.Tanh, 1), (nn.Softsign, 0)], ids=["numpy", "autograd"])
def test_the_critic_runs_for_a_callback_only_if_acting_gave_no_values(activation, runs):
    model, counts = tiny(DualCriticPPO, policy_kwargs={"net_arch": [8], "activation_fn": activation}), []
    with patch.object(DualCriticPPO, "_values", side_effect=model._values) as values:
        for callback in None, Curious():
            model.learn(1, callback)
            counts.append(values.call_count - sum(counts))
    assert counts[1] - counts[0] == runs * model.n_steps


@pytest.mark.parametrize("algorithm", [*OWN, BonusSAC])
@pytest.mark.parametrize("register", [register_optimizer_step_pre_hook, register_optimizer_step_post_hook])
def test_a_hook_for_all_optimisers_runs_from_the_moment_of_its_registration(algorithm, register):
    model, stepped = tiny(algorithm, bonus="rnd", bonus_kwargs={"batch_size": 8}).learn(16), set()
    with register(lambda optimizer, *_: stepped.add(optimizer)):
        model.learn(16)
    owners = [model.actor, model.critic] if algorithm is BonusSAC else [model.policy]
    assert {owner.optimizer for owner in [*owners, model.bonus.predictor]} <= stepped


@pytest.mark.parametrize("algorithm", [*OWN, BonusSAC])
def test_beside_a_gpu_only_large_networks_go_there_unless_a_device_is_named(algorithm, monkeypatch, tmp_path):
    monkeypatch.setattr(base_class, "get_device", lambda name="auto": th.device("meta" if name == "auto" else name))
    tiny(algorithm, device="auto").learn(16).save(tmp_path / "small")
    assert algorithm.load(tmp_path / "small").policy.device.type == "cpu"
    for settings in {"device": "auto", "policy_kwargs": {"net_arch": [512]}}, {"device": "meta"}:
        assert tiny(algorithm, **settings).policy.device.type == "meta"


@pytest.mark.parametrize("algorithm", OWN)
def test_gradients_can_be_read_after_training(algorithm):
    policy = train(algorithm, "rnd").policy
    assert all(p.grad.any() for p in (policy.q_net if algorithm is BonusDQN else policy).parameters())


class Penalty(BaseCallback):
    def _on_step(self):
        self.locals["rewards"] -= 10
        return True


def test_a_reward_that_a_callback_edits_is_the_one_that_is_weighed():
    env = scripted_envs([[(1, True)]], reward=1.0)
    assert_allclose(train(DualCriticPPO, "counts", env, 8, [Penalty()], reward_coef=0.5).rollout_buffer.rewards, -4.5)


def test_a_callback_can_edit_the_rollouts_rewards_and_run_gae_again():
    class Again(Penalty):
        def _on_rollout_end(self):
            buffer = self.model.rollout_buffer
            before = buffer.advantages.copy()
            buffer.rewards += 2
            buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])
            self.change = buffer.advantages - before

    train(DualCriticPPO, "counts", scripted_envs([[(1, True)]]), 8, [again := Again()])
    assert_allclose(again.change, 2, atol=1e-5)


@each_pair
def test_weights_and_optimisers_move_both_ways_between_ours_and_stock(ours, stock, tmp_path):
    source = train(ours, "rnd")
    source.save(tmp_path / "ours")
    as_stock = stock.load(tmp_path / "ours", envs_for(stock), device="cpu")
    assert_array_equal(weights(as_stock.policy), weights(source.policy))
    as_stock.learn(16).save(tmp_path / "stock")
    warmed = tiny(ours, bonus="counts")
    warmed.set_parameters(str(tmp_path / "stock"), exact_match=False)
    for model in warmed, ours.load(tmp_path / "stock", envs_for(ours), device="cpu", bonus="counts"):
        assert_array_equal(weights(model.policy), weights(as_stock.policy))
        assert (weights(model.learn(16).policy) != weights(as_stock.policy)).any()


def test_a_callback_that_narrows_the_policy_leaves_earlier_steps_their_probabilities():
    found = []
    for algorithm in DualCriticPPO, PPO:
        narrow = AtStep(3, lambda model: model.policy.log_std.data.sub_(2))
        look = AtRolloutEnd(lambda model: model.rollout_buffer.log_probs.copy())
        tiny(algorithm, scripted_envs(actions=FORCES)).learn(16, [narrow, look])
        found.append(look.seen)
    assert_allclose(*found, atol=1e-5)


@pytest.mark.parametrize("algorithm", OWN)
def test_a_callback_can_replace_the_bonus_and_save_at_once(algorithm, tmp_path):
    change = AtStep(3, lambda model: setattr(model, "bonus", CountBonus()) or model.save(tmp_path / "model"))
    assert train(algorithm, "rnd", None, 48, [change]).bonus.counts.total() == 32


def test_a_stock_policy_can_be_assigned():
    model, policy = train(DualCriticPPO, "rnd"), tiny(PPO, seed=1).policy
    before, model.policy = weights(policy), policy
    assert (weights(model.learn(16).policy) != before).any()


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize("during", [False, True], ids=["after", "during"])
def test_a_deep_copy_goes_on_by_itself(algorithm, during):
    copies = []
    also = [AtStep(9, lambda model: copies.append(deepcopy(model)))] if during else []
    model = train(algorithm, CountBonus(1) * RND(batch_size=8), None, 32, also)
    twin, before = copies[0] if during else deepcopy(model), weights(model.policy)
    twin_before = weights(twin.policy)
    twin.learn(16, reset_num_timesteps=False)
    assert (model.bonus.first.counts.total(), twin.bonus.first.counts.total()) == (32, 32 if during else 48)
    assert_array_equal(weights(model.policy), before)
    assert (weights(twin.policy) != twin_before).any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compile_export_and_script():
    model = train(DualCriticPPO, "rnd")
    plain, model.policy = model.policy, th.compile(model.policy, backend="eager")
    before = weights(plain)
    assert (weights(model.learn(16).policy) != before).any()
    network = train(BonusDQN, "rnd").q_net
    with th.no_grad():
        assert_allclose(th.export.export(network, (POINTS,)).module()(POINTS), network(POINTS), atol=1e-6)
        assert_allclose(th.jit.script(network.q_net)(POINTS), network(POINTS), atol=1e-6)


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space, encoder):
        super().__init__(space, 8)
        self.encoder = encoder

    def forward(self, observations):
        return self.encoder(observations)


@pytest.mark.parametrize("algorithm", [PPO, *OWN])
@pytest.mark.parametrize("name", ["rnd", "noveld", "icm", "disagreement", "re3", "coin_flip", "e3b", "ngu", "ride"])
def test_a_frozen_encoder_keeps_its_weights_in_the_policy_and_the_bonus(algorithm, name):
    encoder = nn.Linear(2, 8).requires_grad_(False)
    before = weights(encoder)
    extractor = {"features_extractor_class": Pretrained, "features_extractor_kwargs": {"encoder": encoder}}
    bonus = make_bonus(name, extractor | {"net_arch": [8]} | ({} if name == "re3" else {"batch_size": 8}))
    policy_kwargs = extractor | {"net_arch": [8]} | ({} if algorithm is BonusDQN else {"ortho_init": False})
    train(
        algorithm, bonus, policy_kwargs=policy_kwargs, **{"target_update_interval": 4} if algorithm is BonusDQN else {}
    )
    for each in encoder, *(module for module in bonus.networks.modules() if isinstance(module, Pretrained)):
        assert_array_equal(weights(each), before)


def test_a_bonus_fine_tunes_a_copy_of_an_encoder_that_is_not_frozen():
    encoder = nn.Linear(2, 8)
    before = weights(encoder)
    bonus = RND(features_extractor_class=Pretrained, features_extractor_kwargs={"encoder": encoder}, batch_size=8)
    train(PPO, bonus)
    assert encoder.weight.requires_grad
    assert_array_equal([weights(encoder), weights(bonus.target.extractor)], [before, before])
    assert 0 < np.abs(weights(bonus.predictor.extractor) - before).max() < 0.01


def test_a_nan_action_never_reaches_the_environment():
    model = tiny(DualCriticPPO, scripted_envs(actions=FORCES))
    model.policy.action_net.bias.data[1] = np.nan
    with pytest.raises(FloatingPointError, match="action that is NaN"):
        model.learn(16)
    assert model.env.get_attr("steps") == [[], []]


def test_a_replaced_action_distribution_is_used():
    class NeverFirst(CategoricalDistribution):
        def proba_distribution(self, action_logits):
            return super().proba_distribution(action_logits - th.tensor([1e9, 0, 0]))

    model = train(DualCriticPPO, "counts")
    model.policy.action_dist = NeverFirst(3)
    assert model.learn(16).rollout_buffer.actions.min() == 1


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize("bonus", [None, "counts"])
def test_a_callback_can_change_the_bonus_in_the_middle_of_a_rollout(algorithm, bonus):
    model = train(algorithm, "rnd", None, 48, [AtStep(3, lambda model: setattr(model, "bonus", bonus))])
    assert model.bonus is None if bonus is None else model.bonus.counts.total() == 32


def test_the_bonus_critic_trains_on_the_features_that_it_is_scored_on():
    class Magnifying(ActorCriticPolicy):
        def extract_features(self, obs, features_extractor=None):
            return super().extract_features(10 * obs, features_extractor)

    model, sizes = tiny(DualCriticPPO, policy=Magnifying, bonus="counts"), []
    model.bonus_critic.value_net.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].abs().max()))
    model.learn(16)
    assert 0.5 < max(sizes) <= 1


def test_a_bonus_takes_an_encoder_whose_weights_are_computed():
    encoder = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 8))
    bonus = RND(features_extractor_class=Pretrained, features_extractor_kwargs={"encoder": encoder}, batch_size=8)
    assert train(PPO, bonus).logger.name_to_value["bonus/loss"] > 0


def test_dqn_refuses_actions_that_do_not_start_at_zero():
    with pytest.raises(UsageError, match="from 0"):
        tiny(BonusDQN, scripted_envs(actions=spaces.Discrete(3, start=-1)))
