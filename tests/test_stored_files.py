"""Files that a release wrote must open, whole, in every later one. The fixtures are never made again."""

import gzip
import json
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from minigrid.wrappers import ImgObsWrapper
from stable_baselines3 import A2C
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_explore import Bonus, BonusCallback, BonusDQN, BonusSAC, DualCriticPPO, Transitions
from sb3_explore.attach.saving import saved_bonus
from sb3_explore.core import archive
from sb3_explore.core.transitions import take

FOLDER = Path(__file__).parent / "fixtures" / "models-format-1"
#: What each saved object gave for STEPS just before it was saved.
THEN = json.loads((FOLDER / "scores.json").read_text())
STATES = np.float32([[-0.5, 0.0], [-0.45, 0.004], [0.3, -0.05]])
STEPS = Transitions(STATES, np.array([0, 1, 2]), STATES[::-1].copy())


@pytest.mark.parametrize("name", THEN["bonuses"])
def test_a_bonus_file_scores_as_it_did(name):
    np.testing.assert_allclose(Bonus.load(FOLDER / f"{name}.bonus").score(STEPS), THEN["bonuses"][name], rtol=1e-3)


def test_dual_critic_ppo_keeps_its_bonus_and_critic_and_goes_on_learning():
    model = DualCriticPPO.load(FOLDER / "ppo.zip", env=gym.make("MountainCar-v0"), device="cpu")
    np.testing.assert_allclose(model.bonus.score(STEPS), THEN["ppo"]["scores"], rtol=1e-3)
    np.testing.assert_allclose(model.bonus_critic(th.tensor(STATES)).detach().ravel(), THEN["ppo"]["values"], rtol=1e-3)
    model.learn(64, reset_num_timesteps=False)
    assert model.bonus.score(STEPS)[0] < THEN["ppo"]["scores"][0]


def test_a_new_callback_picks_up_a_stock_models_counts():
    callback = BonusCallback("tabular")
    A2C.load(FOLDER / "a2c.zip", env=gym.make("MountainCar-v0")).learn(10, callback)
    assert callback.bonus.counts.total() == 50 + 10


#: What each of these gave for STEPS as it was saved, and again after it had learned from LESSON.
MORE = json.loads((FOLDER / "more-scores.json").read_text())
SEEN = np.float32(np.random.default_rng(0).uniform(-0.07, 0.07, (64, 2)))
LESSON = Transitions(SEEN, np.arange(64) % 3, SEEN[::-1].copy())
MODELS = {
    "ppo-own-times-rnd": DualCriticPPO,
    "ppo-own-extractor": DualCriticPPO,
    "a2c-own-times-all": A2C,
    "dqn": BonusDQN,
}


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_models_bonus_scores_and_learns_as_it_did(name, is_saved_again, tmp_path):
    model = MODELS[name].load(FOLDER / f"{name}.zip", device="cpu")
    if is_saved_again:
        model.save(tmp_path / "again")
        model = MODELS[name].load(tmp_path / "again", device="cpu")
    bonus = saved_bonus(model)
    np.testing.assert_allclose(bonus.score(STEPS), MORE[name]["scores"], rtol=1e-3)
    bonus.update(LESSON)
    np.testing.assert_allclose(bonus.score(STEPS), MORE[name]["scores_after_learning"], rtol=2e-3)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", ["ppo-own-times-rnd", "ppo-own-extractor"])
def test_each_of_ppos_parameters_keeps_its_own_moments(name, is_saved_again, tmp_path):
    model, then = DualCriticPPO.load(FOLDER / f"{name}.zip", device="cpu"), MORE[name]
    if is_saved_again:
        model.save(tmp_path / "again")
        model = DualCriticPPO.load(tmp_path / "again", device="cpu")
    for critic, key in (model.policy.predict_values, "values"), (model.bonus_critic, "bonus_values"):
        np.testing.assert_allclose(critic(th.tensor(STATES)).detach().ravel(), then[key], rtol=1e-4)
    moments = {
        f"{owner}.{key}": network.optimizer.state[parameter]["exp_avg"].sum().item()
        for owner, network in {"policy": model.policy, "bonus_critic": model.bonus_critic}.items()
        for key, parameter in network.named_parameters()
    }
    assert moments == pytest.approx(then["moments"], rel=1e-4, abs=1e-7)
    model.set_env(gym.make("MountainCar-v0"))
    model.learn(1000, reset_num_timesteps=False)
    assert model.bonus_critic(th.tensor(STATES))[0].item() != pytest.approx(then["bonus_values"][0])


def test_dqn_goes_on_with_its_replay_and_the_factors_in_it():
    model = BonusDQN.load(FOLDER / "dqn.zip", gym.make("MountainCar-v0"), device="cpu")
    np.testing.assert_allclose(model.q_net(th.tensor(STATES)).detach().ravel(), MORE["dqn"]["q_values"], rtol=1e-4)
    model.load_replay_buffer(FOLDER / "dqn-replay.pkl")
    buffer = model.learn(20, reset_num_timesteps=False).replay_buffer
    assert (buffer.pos, buffer.episodic_factors[:240].sum()) == (260, MORE["dqn"]["factors"])


@pytest.mark.parametrize("name", ["tabular", "simhash", "rnd"])
def test_a_bonus_that_took_a_wide_grid_for_a_picture_goes_on_doing_so(name, tmp_path):
    grids = (np.arange(3 * 3 * 14 * 14).reshape(3, 3, 14, 14) ** 2 % 11).astype(np.uint8)
    Bonus.load(FOLDER / f"wide-grid-{name}.bonus").save(tmp_path / "again")
    scores = Bonus.load(tmp_path / "again").score(Transitions(grids, np.arange(3), grids[::-1]))
    np.testing.assert_allclose(scores, MORE[f"wide-grid-{name}"]["scores"], rtol=1e-3)


@pytest.mark.parametrize(("name", "algorithm"), [("ppo", DualCriticPPO), ("sac", BonusSAC)])
def test_a_model_of_the_general_preset_opens_in_the_middle_of_its_search(name, algorithm):
    folder = FOLDER.with_name("models-0.3")
    then = json.loads((folder / "then.json").read_text())[name]
    model = algorithm.load(folder / name, gym.make("MountainCarContinuous-v0"), device="cpu")
    now = {
        "scores": model.bonus.score(Transitions(STATES, np.zeros((3, 1)), STATES)),
        "actions": model.predict(STATES, deterministic=True)[0].ravel(),
        "weight": model.intrinsic_reward.scale.weight,
        "deviation": model.reward_moments.deviation,
        "bonus_critic": sum(parameter.sum().item() for parameter in model.bonus_critic.parameters()),
    }
    for key, value in now.items():
        np.testing.assert_allclose(value, then[key], rtol=1e-3, err_msg=key)
    assert model.explorer is None
    model.learn(64, reset_num_timesteps=False)
    assert (type(model.explorer), model.intrinsic_reward.weight) == (type(model.policy), 10)


@pytest.mark.parametrize("name", ["rnd", "icm", "re3"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_bonus_that_read_whole_stacks_scores_and_learns_as_it_did(name, is_saved_again, tmp_path):
    folder = Path(__file__).parent / "fixtures" / "pictures-format-1"
    frames = (np.arange(12 * 4 * 16 * 16).reshape(12, 4, 16, 16) ** 2 % 251).astype(np.uint8)
    batch, bonus = Transitions(frames[:-1], np.arange(11) % 2, frames[1:]), Bonus.load(folder / f"{name}.bonus")
    if is_saved_again:
        bonus.save(tmp_path / "bonus")
        bonus = Bonus.load(tmp_path / "bonus")
    for expected in json.loads((folder / "scores.json").read_text())[name]:
        np.testing.assert_allclose(bonus.score(batch[:4]), expected, rtol=1e-3)
        bonus.update(batch)


FORMAT_2 = FOLDER.with_name("models-format-2")
FORMAT_2_MODELS = {
    "gru-etd": (DualCriticPPO, "MiniGrid-DoorKey-5x5-v0"),
    "deep-exploration": (BonusDQN, "MountainCar-v0"),
    "ppo": (DualCriticPPO, "Pendulum-v1"),
    "ppo-discrete": (DualCriticPPO, "CartPole-v1"),
    "dqn": (BonusDQN, "MountainCar-v0"),
    "sac": (BonusSAC, "Pendulum-v1"),
}


def what_it_computes(model, observations, taken):
    found = {"actions": model.predict(observations, deterministic=True)[0]}
    inputs, has_memory = model.policy.obs_to_tensor(observations)[0], hasattr(model.policy, "gru_hidden_size")
    with th.no_grad():
        if isinstance(model, DualCriticPPO):
            inputs = (inputs, th.zeros(len(observations), 8)) if has_memory else inputs
            found |= {"values": model.policy.predict_values(inputs), "bonus_values": model.bonus_critic(inputs)}
        elif isinstance(model, BonusDQN):
            found["values"] = model.q_net(inputs)
        else:
            found["values"] = model.critic(inputs, th.zeros(len(observations), 1))[0]
    if model.bonus is not None:
        steps = Transitions(observations[:-1], taken, observations[1:], np.ones(len(taken)) if has_memory else None)
        tensors = [leaf for leaf in th.utils._pytree.tree_leaves(model.bonus.state_dict()) if th.is_tensor(leaf)]
        found |= {
            "scores": model.bonus.score(steps),
            "bonus_weights": sum(float(tensor.double().abs().sum()) for tensor in tensors),
            "weight": model.intrinsic_reward.scale.weight,
            "deviation": model.reward_moments.deviation,
        }
    return found


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_a_format_2_model_computes_what_it_did_and_goes_on_learning(name, is_saved_again, tmp_path):
    (algorithm, env_id), then = FORMAT_2_MODELS[name], json.loads((FORMAT_2 / "then.json").read_text())[name]
    env = ImgObsWrapper(gym.make(env_id)) if name == "gru-etd" else gym.make(env_id)
    model = algorithm.load(FORMAT_2 / name, device="cpu")
    if is_saved_again:
        model.save(tmp_path / "again")
    venv = DummyVecEnv([lambda: deepcopy(env)] * model.n_envs)
    model = algorithm.load(tmp_path / "again" if is_saved_again else FORMAT_2 / name, venv, device="cpu")
    seen = np.array(then.pop("observations"), model.observation_space.dtype), np.array(then.pop("taken"))
    now = what_it_computes(model, *seen)
    assert now.keys() == then.keys()
    for key, value in now.items():
        np.testing.assert_allclose(np.ravel(value), then[key], rtol=1e-3, atol=1e-5, err_msg=key)
    if (replay := FORMAT_2 / f"{name}-replay.pkl").exists():
        model.load_replay_buffer(replay)
    later = what_it_computes(model.learn(128, reset_num_timesteps=False), *seen)
    learned = "bonus_values" if name == "gru-etd" else "values"  # that agent has found no reward yet
    assert not np.allclose(later[learned], now[learned])


def lesson_of(states):
    return Transitions(take(states, slice(-1)), np.arange(1, 97) % 3, take(states, slice(1, None)))


@pytest.mark.parametrize("name", ["subclasses", "many-states"])
def test_a_format_2_bonus_keeps_its_coding_and_scores_and_learns_as_it_did(name):
    folder, n = FOLDER.with_name("bonuses-format-2"), np.arange(97)
    if name == "subclasses":  # pickled with their internals, as in a model's zip
        bonus = archive.unpickle(gzip.decompress((folder / "subclasses.pkl.gz").read_bytes()))
        camera = (np.arange(97 * 169).reshape(97, 1, 13, 13) ** 2 % 251).astype(np.uint8)
        lesson = lesson_of({"speed": np.float32([3 + np.sin(n / 5), n / 40 - 2]).T, "camera": camera})
    else:
        bonus, lesson = Bonus.load(folder / "many-states.bonus"), lesson_of(n * n * 7 % 10_001)
    for expected in json.loads((folder / "scores.json").read_text())[name]:
        np.testing.assert_allclose(bonus.score(lesson[:4]), expected, rtol=5e-3)
        bonus.update(lesson)
