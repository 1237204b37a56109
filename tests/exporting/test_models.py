"""Exports of models in memory act as ``predict`` does, on observations that the export never saw."""

import json
import zipfile
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_explore import (
    BonusDQN,
    BonusSAC,
    DualCriticPPO,
    GridExtractor,
    LayerNormReLU,
    StandardizedExtractor,
    UsageError,
)
from sb3_explore.experiments import export
from sb3_explore.experiments.exporting import onnx_file
from sb3_explore.experiments.runs.stock import with_scaled_actions
from tests.exporting.files import ONNX, Doors, batch_of, needs_onnx, run_graph, shaken
from tests.toys import CHOICES, FORCES, PLANE, AtRolloutEnd, Masked, Scripted, TinyGrid, scripted_envs, tiny, weights

STANDARDIZED = {"features_extractor_class": StandardizedExtractor, "net_arch": [16]}
UNIX_TIME = spaces.Box(1.7e9, 1.7e9 + 10, (2,), np.float64)
MIXED = spaces.Dict(
    flags=spaces.MultiBinary(2),
    image=spaces.Box(0, 255, (4, 5, 3), np.uint8),
    levels=spaces.MultiDiscrete([2, 3]),
    time=UNIX_TIME,
    view=spaces.Discrete(3),  # which is also torch's name for a value in the graph
)


def made(algorithm, space=PLANE, actions=CHOICES, normalize=False, cls=Scripted, **kwargs):
    env = scripted_envs(cls=cls, space=space, actions=actions)
    return tiny(algorithm, VecMonitor(VecNormalize(env, clip_obs=1.0)) if normalize else env, **kwargs)


# Each is a model, the class that loads its zip, and the formats to try. Converting to ONNX takes a second.
CASES = {
    "far from zero": (lambda: made(DualCriticPPO, UNIX_TIME, FORCES, policy_kwargs=STANDARDIZED), PPO, ".pt2 .zip"),
    "layer norm and deep exploration": (
        lambda: made(BonusDQN, deep_exploration=True, policy_kwargs=STANDARDIZED | {"layer_norm": True}),
        DQN,
        ".pt2 .zip",
    ),
    "normalised": (lambda: made(BonusSAC, spaces.Box(50, 90, (2,)), FORCES, normalize=True), SAC, ".onnx .zip"),
    "our activation": (
        lambda: made(BonusSAC, actions=FORCES, policy_kwargs={"net_arch": [16], "activation_fn": LayerNormReLU}),
        SAC,
        ".onnx .zip",
    ),
    "pictures": (
        lambda: made(BonusDQN, spaces.Box(0, 255, (36, 40, 3), np.uint8), policy="CnnPolicy"),
        DQN,
        ".onnx .zip",
    ),
    "grid": (
        lambda: tiny(
            DualCriticPPO, scripted_envs(cls=TinyGrid), policy_kwargs={"features_extractor_class": GridExtractor}
        ),
        PPO,
        ".onnx .zip",
    ),
    "binary": (lambda: made(DualCriticPPO, actions=spaces.MultiBinary(3)), PPO, ".pt2 .zip"),
    "squashed gSDE": (
        lambda: made(PPO, actions=FORCES, use_sde=True, policy_kwargs={"squash_output": True}),
        PPO,
        ".pt2 .zip",
    ),
    "scaled": (lambda: made(A2C, actions=FORCES, policy=with_scaled_actions(ActorCriticPolicy, FORCES)), A2C, ".zip"),
    "QRDQN": (lambda: made(QRDQN, policy_kwargs={"n_quantiles": 3, "net_arch": []}), QRDQN, ".pt2 .zip"),
    "TD3": (lambda: made(TD3, actions=FORCES), TD3, ".pt2 .zip"),
    "TQC": (lambda: made(TQC, actions=FORCES, use_sde=True), TQC, ".pt2 .zip"),
    "CrossQ": (lambda: made(CrossQ, actions=FORCES), CrossQ, ".pt2 .zip"),
}


@pytest.mark.parametrize(
    ("case", "suffix"),
    [
        pytest.param(case, suffix, marks=[needs_onnx] if suffix == ".onnx" else [])
        for case, (_, _, suffixes) in CASES.items()
        for suffix in suffixes.split()
    ],
)
def test_a_file_gives_the_greedy_actions(case, suffix, tmp_path):
    make, stock, _ = CASES[case]
    model = shaken(make().learn(16))
    path, task = export(model, tmp_path / f"agent{suffix}"), model.env.unwrapped
    raw = np.array([task.envs[0].draw() for _ in range(40)])
    normalizer = model.get_vec_normalize_env()
    expected = model.predict(normalizer.normalize_obs(raw) if normalizer else raw, deterministic=True)[0]
    if suffix == ".zip":
        actions = stock.load(path, task).predict(raw, deterministic=True)[0]
    else:
        (actions,) = run_graph(path, raw)
    assert len(np.unique(expected, axis=0)) > 1
    assert actions.shape == expected.shape
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize("suffix", [ONNX, ".pt2", ".zip"])
def test_a_gru_carries_its_state_over_a_dict_of_every_space(suffix, tmp_path):
    kwargs = STANDARDIZED | {"normalize_images": False, "gru_hidden_size": 6}
    model = shaken(made(DualCriticPPO, MIXED, cls=Masked, policy="MultiInputGruPolicy", policy_kwargs=kwargs).learn(16))
    path, raw, starts = export(model, tmp_path / f"agent{suffix}"), batch_of(MIXED), np.arange(40) < 10
    masks = ~np.eye(3, dtype=bool)[np.arange(40) % 3]
    state = model.predict(raw, action_masks=masks)[1]
    expected, (next_state,) = model.predict(raw, state, starts, deterministic=True, action_masks=masks)
    if suffix == ".zip":
        actions, ((found,),) = PPO.load(path).policy.predict(raw, state, starts, True, masks)
    else:
        memory = state[0][0] * ~starts[:, None]
        actions, found = run_graph(path, raw, action_masks=masks, gru_state=memory)
    assert not np.allclose(next_state, state[0], atol=0.01)
    np.testing.assert_allclose(found, next_state[0], atol=1e-5)
    np.testing.assert_array_equal(actions, expected)


@pytest.mark.parametrize(("suffix", "choices"), [pytest.param(".onnx", [3, 2], marks=needs_onnx), (".pt2", None)])
def test_masks_work_as_maskable_ppos_do(suffix, choices, tmp_path):
    model = shaken(tiny(MaskablePPO, DummyVecEnv([lambda: Doors(choices)])))
    raw, task = batch_of(model.observation_space), Doors(choices)
    masks = np.array([task.reset(seed=seed) and task.action_masks() for seed in range(40)])
    (actions,) = run_graph(export(model, tmp_path / f"agent{suffix}"), raw, action_masks=masks)
    np.testing.assert_array_equal(actions, model.predict(raw, deterministic=True, action_masks=masks)[0])
    assert (actions != model.predict(raw, deterministic=True)[0]).any()


@pytest.mark.parametrize("suffix", [pytest.param(".onnx", marks=needs_onnx), ".pt2", ".zip"])
def test_a_bit_that_has_one_choice_takes_it(suffix, tmp_path):
    model = shaken(made(DualCriticPPO, actions=spaces.MultiBinary(2), cls=Masked))
    path, raw = export(model, tmp_path / f"agent{suffix}"), batch_of(PLANE)
    bits = np.random.default_rng(0).integers(2, size=(40, 2))
    masks = np.eye(2, dtype=bool)[bits].reshape(40, 4)
    if suffix == ".zip":
        actions = PPO.load(path).policy.predict(raw, action_masks=masks)[0]
    else:
        (actions,) = run_graph(path, raw, action_masks=masks)
    np.testing.assert_array_equal(actions, bits)


@pytest.mark.parametrize(("algorithm", "stock"), [(DualCriticPPO, PPO), (BonusDQN, DQN), (QRDQN, QRDQN)])
def test_a_zips_policy_takes_masks_where_the_stock_one_does_not(algorithm, stock, tmp_path):
    policy = stock.load(export(made(algorithm, cls=Masked), tmp_path / "agent.zip")).policy
    only = np.arange(40) % 3
    actions, _ = policy.predict(batch_of(PLANE), action_masks=np.eye(3, dtype=bool)[only])
    np.testing.assert_array_equal(actions, only)


def test_a_vec_env_with_stubs_is_exported_without_masks(tmp_path):
    model = tiny(BonusDQN, gym.vector.SyncVectorEnv([Scripted]))
    vars(model.env).update(has_attr=lambda _: True, env_method=lambda *_: [None])
    raw = batch_of(PLANE)
    actions, _ = DQN.load(export(model, tmp_path / "agent.zip")).predict(raw, deterministic=True)
    np.testing.assert_array_equal(actions, model.predict(raw, deterministic=True)[0])


def test_a_zip_samples_as_the_agent_does_and_holds_no_bonus(tmp_path):
    model = made(DualCriticPPO, actions=FORCES, bonus="rnd", policy_kwargs=STANDARDIZED).learn(32)
    model.explorer_state = "weights"
    path, draws = export(model, tmp_path / "agent.zip"), []
    for agent in model, PPO.load(path):
        th.manual_seed(0)
        draws.append(agent.predict(batch_of(PLANE))[0])
    np.testing.assert_allclose(*draws, atol=1e-5)
    data = json.loads(zipfile.ZipFile(path).read("data"))
    assert not [name for name in data if "bonus" in name or "explorer" in name]


def test_a_zip_brings_our_activation_with_it(tmp_path):
    model = made(BonusSAC, actions=FORCES, policy_kwargs={"net_arch": [16], "activation_fn": LayerNormReLU})
    SAC.load(export(model, tmp_path / "agent.zip")).save(tmp_path / "again.zip")
    activation = type(SAC.load(tmp_path / "again.zip").actor.latent_pi[-1])
    assert (activation.__module__, activation.__name__) == ("exported_policy", "LayerNormReLU")


def test_exporting_meanwhile_leaves_the_training_as_it_was(tmp_path):
    plain = made(DualCriticPPO, normalize=True).learn(48)
    model = made(DualCriticPPO, normalize=True)
    model.learn(48, AtRolloutEnd(lambda *_: export(model, tmp_path / "agent.pt2")))
    assert (tmp_path / "agent.pt2").exists()
    np.testing.assert_array_equal(weights(model.policy), weights(plain.policy))


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return (super()._predict(observation, deterministic) + 1) % 3


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: made(PPO, policy=Contrary), "differs from the agent's predict on 256 of 256"),
        (lambda: made(PPO, policy_kwargs={"features_extractor_class": Branching}), "Cannot export this ActorCritic"),
        (lambda: made(RecurrentPPO), "LSTM cannot be exported"),
        (lambda: tiny(PPO, VecFrameStack(VecNormalize(scripted_envs()), 2)), "VecFrameStack on top of VecNormalize"),
        (lambda: made(PPO).policy, "a run folder or an SB3 model"),
    ],
)
def test_a_failure_leaves_the_old_file_whole(make, message, tmp_path):
    (path := tmp_path / "agent.pt2").write_text("old")
    with pytest.raises(UsageError, match=message):
        export(make(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_model_without_its_task_is_refused(tmp_path):
    made(PPO).save(tmp_path / "model.zip")
    with pytest.raises(UsageError, match=r"PPO.load\(path, env\)"):
        export(PPO.load(tmp_path / "model.zip"), tmp_path / "agent.pt2")


@needs_onnx
def test_a_key_may_not_have_the_name_of_an_output(tmp_path):
    with pytest.raises(UsageError, match="needs the name 'actions'"):
        export(made(PPO, spaces.Dict(actions=deepcopy(PLANE))), tmp_path / "agent.onnx")


def test_a_missing_extra_is_named_before_anything_is_loaded(monkeypatch):
    monkeypatch.setattr(onnx_file, "find_spec", lambda name: None if name == "onnxruntime" else name)
    with pytest.raises(UsageError, match=r"needs onnxruntime: install the onnx extra"):
        export("no-such-run", "agent.onnx")
