from copy import deepcopy
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper
from torch import nn

from sb3_explore import DualCriticPPO, GridExtractor, UsageError
from sb3_explore.algorithms.ppo_networks import AutogradActorCritic, FlatGruActorCritic, Outputs
from sb3_explore.algorithms.ppo_update import shuffled_sequences, update_ppo
from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.core.transitions import join
from sb3_explore.experiments import Settings, evaluate, train
from sb3_explore.experiments.runs.agents import inherited_settings
from sb3_explore.networks.gru import pack
from tests.toys import (
    CHOICES,
    FORCES,
    PLANE,
    AtRolloutEnd,
    Probe,
    TinyGrid,
    probe_scores,
    reference_gae,
    scripted_envs,
    tiny,
    weights,
)

SMALL = {"net_arch": [8], "encoder_arch": [6], "gru_hidden_size": 4}
STANDARD_GRID = {"features_extractor_class": GridExtractor, "features_extractor_kwargs": {"standardize": True}}


def recurrent(env=None, layers=None, through_autograd=False, **kwargs):
    settings = {"policy": "MlpGruPolicy", "bonus": Probe(), "bonus_coef": 0.5} | kwargs
    model = tiny(DualCriticPPO, env, policy_kwargs=SMALL | (layers or {}), **settings)
    # The critics start at zero, which would hide a wrong bootstrap.
    for head in model.policy.value_net, model.bonus_critic.value_net[-1]:
        nn.init.normal_(head.weight)
    if through_autograd:
        model.policy.trunk.gru.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("env", "layers", "settings"),
    [
        ({}, {}, {}),
        ({"actions": FORCES}, {"layer_norm": True, "activation_fn": nn.ReLU}, {"value_learning_rate": 0.02}),
        ({"space": spaces.Dict(place=PLANE, room=CHOICES)}, {"net_arch": []}, {"policy": "MultiInputGruPolicy"}),
        ({"cls": TinyGrid}, STANDARD_GRID, {"n_steps": 32, "batch_size": 64}),
        ({"space": spaces.Discrete(200)}, {"encoder_arch": [6, 5]}, {"normalize_reward": True}),
        ({}, {}, {"bptt_steps": 5}),
        ({"actions": FORCES}, {"layer_norm": True}, {"bptt_steps": 100, "bonus_coef": None}),
        ({"cls": TinyGrid}, STANDARD_GRID, {"n_steps": 32, "batch_size": 64, "bptt_steps": 8}),
    ],
)
def test_numpy_takes_the_steps_that_autograd_takes(env, layers, settings):
    flat, autograd = (
        recurrent(scripted_envs(**env), layers, through_autograd, learning_rate=0.003, **settings).learn(100)
        for through_autograd in (False, True)
    )
    assert (type(flat._actor_critic(explores=False)), type(autograd._actor_critic(explores=False))) == (
        FlatGruActorCritic,
        AutogradActorCritic,
    )
    assert_allclose(weights(flat.policy), weights(autograd.policy), atol=1e-4)
    assert_allclose(weights(flat.bonus_critic), weights(autograd.bonus_critic), atol=1e-4)


@pytest.mark.parametrize("through_autograd", [False, True])
@pytest.mark.parametrize("starts", ["100100000110", "000000000000", "111111111111", "1"])
def test_gradients_are_those_of_torchs_gru_on_each_sequence(starts, through_autograd):
    model, rng = recurrent(through_autograd=through_autograd), np.random.default_rng(0)
    observations, states, targets = (rng.normal(size=(len(starts), n)).astype(np.float32) for n in (2, 4, 1))
    starts, policy, gru = np.array(list(starts)) == "1", deepcopy(model.policy), nn.GRU(6, 4)
    gru.load_state_dict({f"{name}_l0": value for name, value in policy.trunk.gru.state_dict().items()})
    encoded, cuts = policy.trunk.encoder(th.tensor(observations)), np.flatnonzero(starts[1:]) + 1
    memories = [gru(encoded[rows], th.tensor(states[rows[:1]]))[0] for rows in np.split(np.arange(len(starts)), cuts)]
    values = policy.value_net(policy.mlp_extractor.value_net(th.cat([encoded, th.cat(memories)], dim=1)))
    values.backward(th.tensor(targets))

    network, zeros = model._actor_critic(explores=False), np.zeros(len(starts), np.float32)
    found = network.forward(network.encode((observations, states, starts), zeros))
    network.backward(Outputs(zeros, 0.0, targets.ravel(), zeros))
    assert_allclose(found.values, values.detach().ravel(), atol=1e-5)
    expected = [*policy.trunk.encoder.parameters(), *gru.parameters()]
    for own, theirs in zip(model.policy.trunk.parameters(), expected, strict=True):
        assert theirs.grad.any()
        assert_allclose(own.grad, theirs.grad, atol=1e-5)


@pytest.mark.parametrize("bonus_coef", [0.5, None], ids=["one policy", "two"])
def test_training_rebuilds_the_states_that_each_player_had(bonus_coef, monkeypatch):
    def check(network, batch, settings):
        _, encoded, states, starts = batch.inputs
        assert_allclose(network._trunk.forward(batch.inputs[1:]), network._trunk.forward((encoded, states)), atol=1e-6)
        lengths.append(len(pack(starts).steps))
        return update_ppo(network, batch, settings)

    monkeypatch.setattr("sb3_explore.algorithms.ppo.update_ppo", check)
    env, lengths = scripted_envs([[(3, True), (13, False)], [(20, True)], [(7, False)]]), []
    model = recurrent(env, bonus_coef=bonus_coef, bptt_steps=5, learning_rate=0.0)
    if bonus_coef is None:  # the players' states must differ, or a row could pass for the other's
        model.explorer = model._make_explorer()
        nn.init.normal_(model.explorer.trunk.gru.weight_hh)
    model.learn(480)
    assert max(lengths) == 5


def test_an_epoch_has_each_step_once_and_the_cuts_move():
    steps = np.arange(20)
    rows = {"inputs": (steps, steps), "actions": steps, "sequence_starts": np.isin(steps, [0, 7])}
    epochs = [join(list(shuffled_sequences(rows, 4, size=8)))["inputs"] for _ in range(100)]
    assert all(sorted(order) == list(steps) for order, _, _ in epochs)
    assert set.intersection(*(set(order[starts]) for order, _, starts in epochs)) == {0, 7}
    assert len({order[0] for order, _, _ in epochs}) > 10


@pytest.mark.parametrize("through_autograd", [False, True])
def test_advantages_follow_each_episodes_own_history(through_autograd):
    def check(model):
        for env, history in enumerate(model.env.get_attr("steps")):
            latents, state = {}, th.zeros(1, 4)
            for step in history:
                latents[step.observation.tobytes()] = now = model.policy.latent(
                    (th.tensor(step.observation)[None], state)
                )
                following = model.policy.latent((th.tensor(step.next_observation)[None], now[:, -4:]))
                latents[step.next_observation.tobytes()] = following
                state = now[:, -4:] * (not step.done)
            steps, expected = history[-8:], 0
            task = nn.Sequential(model.policy.mlp_extractor.value_net, model.policy.value_net)
            for critic, rewards in (
                (task, [s.reward for s in steps]),
                (model.bonus_critic.value_net, 0.5 * probe_scores(steps)),
            ):
                values = {key: critic(latent).item() for key, latent in latents.items()}
                expected += reference_gae(steps, rewards, lambda x, values=values: values[x.tobytes()], 0.9, 0.8)
            assert_allclose(model.rollout_buffer.advantages[:, env], expected, atol=1e-4)

    model = recurrent(through_autograd=through_autograd, gamma=0.9, gae_lambda=0.8, learning_rate=0.0)
    model.learn(32, callback=(callback := AtRolloutEnd(check)))
    model.learn(16, callback=callback, reset_num_timesteps=False)
    assert len(callback.seen) == 3


def test_predict_carries_and_resets_states_as_sb3_contrib_does():
    model, observations = recurrent(scripted_envs(actions=FORCES)), np.float32([[0.5, -0.5], [0.1, 0.9]])
    first, state = model.predict(observations, deterministic=True)
    assert (first.shape, [part.shape for part in state]) == ((2, 2), [(1, 2, 4)])
    assert all(map(FORCES.contains, first))
    kept = deepcopy(state)
    _, later = model.predict(observations, state, episode_start=np.array([True, False]))
    assert_array_equal(state, kept)
    assert np.isclose(later[0], state[0]).all(axis=2).tolist() == [[True, False]]
    action, alone = model.predict(observations[1], (state[0][:, 1:],))
    assert action.shape == (2,)
    assert_allclose(alone[0], later[0][:, 1:], atol=1e-6)
    with pytest.raises(UsageError, match="shape"):
        model.predict(observations, alone)


@pytest.mark.parametrize(
    ("policy", "space"), [("MlpGruPolicy", PLANE), ("CnnGruPolicy", spaces.Box(0, 255, (36, 36, 1), np.uint8))]
)
def test_a_saved_model_and_its_policy_predict_alike_and_train_on(policy, space, tmp_path):
    model = recurrent(scripted_envs(space=space), policy=policy, bonus="rnd", bptt_steps=4).learn(16)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = DualCriticPPO.load(tmp_path / "model", scripted_envs([[(3, True)]], space=space))
    observation, state = space.sample(), (np.ones((1, 1, 4)),)
    for agent in loaded, type(model.policy).load(tmp_path / "policy", "cpu"):
        assert_allclose(agent.predict(observation, state)[1], model.predict(observation, state)[1], atol=1e-6)
    assert loaded.bptt_steps == 4
    assert not np.allclose(weights(loaded.learn(8).policy.trunk), weights(model.policy.trunk))


class Recall(gym.Env):
    """Shows one of two cues, hides it, and then rewards naming it."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(2)), 0
        return self._cue, {}

    def step(self, action):
        self._steps += 1
        return 2, float(self._steps == 2 and action == self._cue), self._steps == 2, False, {}


@pytest.mark.parametrize(("policy", "low", "high"), [("MlpGruPolicy", 0.95, 1), ("MlpPolicy", 0.4, 0.75)])
def test_it_learns_a_task_that_needs_memory(policy, low, high):
    returns = AtRolloutEnd(lambda model: np.mean([episode["r"] for episode in model.ep_info_buffer]))
    DualCriticPPO(policy, make_vec_env(Recall, 8), n_steps=32, learning_rate=1e-3, seed=0).learn(4000, returns)
    assert low <= max(returns.seen) <= high


class Repeat(gym.Env):
    """Shows a stream of symbols, and rewards naming the one from three steps ago."""

    observation_space = action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._symbols, self._step = self.np_random.integers(4, size=24).tolist(), 0
        return self._symbols[0], {}

    def step(self, action):
        is_right = self._step >= 3 and action == self._symbols[self._step - 3]
        self._step += 1
        return self._symbols[self._step], is_right / 20, self._step == 23, False, {}


@pytest.mark.parametrize(("bptt_steps", "low", "high"), [(16, 0.65, 1), (1, 0.2, 0.45)])
def test_only_gradients_through_time_teach_it_what_to_keep(bptt_steps, low, high):
    settings = {"n_steps": 32, "batch_size": 128, "n_epochs": 4, "learning_rate": 5e-3, "gamma": 0.0, "seed": 0}
    settings["policy_kwargs"] = {"net_arch": [], "encoder_arch": [16], "gru_hidden_size": 24}
    model = DualCriticPPO("MlpGruPolicy", make_vec_env(Repeat, 16), bptt_steps=bptt_steps, **settings).learn(25_000)
    assert low <= np.mean([episode["r"] for episode in model.ep_info_buffer]) <= high


class ByteDones(VecEnvWrapper):
    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards, dones.astype(np.uint8), infos


def test_dones_may_be_integers():
    plain, as_bytes = (recurrent(wrap(scripted_envs())).learn(64) for wrap in (lambda venv: venv, ByteDones))
    assert_array_equal(weights(as_bytes.policy), weights(plain.policy))


def test_a_run_resumes_and_is_evaluated(tmp_path):
    settings = {"env": "CartPole-v1", "algorithm": "PPO", "policy": "MlpGruPolicy", "n_steps": 8, "live": False}
    train(Settings.resolve(settings, timesteps=256), tmp_path)
    assert train(Settings.resolve(settings, timesteps=512), tmp_path, resume=True)["timesteps"] == 512
    assert len(evaluate(tmp_path, 3)[0]) == 3
    assert inherited_settings({"init": tmp_path})["bptt_steps"] == 32


def test_popgyms_ids_need_no_module():
    if find_spec("popgym") is None:
        pytest.skip("popgym is not installed.")
    assert Settings.resolve(env="popgym-RepeatPreviousEasy").env == "popgym-RepeatPreviousEasy-v0"


@pytest.mark.parametrize("layers", [{"gru_hidden_size": 0}, {"encoder_arch": 8}, {"share_features_extractor": False}])
def test_a_bad_setting_is_named(layers):
    with pytest.raises(UsageError, match=next(iter(layers))):
        recurrent(layers=layers)


@pytest.mark.parametrize(("policy", "bptt_steps"), [("MlpGruPolicy", 0), ("MlpGruPolicy", 2.5), ("MlpPolicy", 8)])
def test_bptt_steps_are_a_count_for_a_policy_with_a_memory(policy, bptt_steps):
    with pytest.raises(UsageError, match="bptt_steps"):
        tiny(DualCriticPPO, policy=policy, bptt_steps=bptt_steps)


def test_stock_ppo_is_told_that_it_keeps_no_states():
    with pytest.raises(UsageError, match="DualCriticPPO"):
        PPO(MlpGruPolicy, "CartPole-v1").learn(1)
