"""Files that a release wrote must open, whole, in every later one. The fixtures are never made again."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import A2C

from sb3_explore import Bonus, BonusCallback, BonusDQN, BonusSAC, DualCriticPPO, Transitions
from sb3_explore.attach.saving import saved_bonus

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
    model.learn(100, reset_num_timesteps=False)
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
    assert 0 < model.learn(64, reset_num_timesteps=False).intrinsic_reward.weight < then["weight"]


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
