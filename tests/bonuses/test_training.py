"""Every bonus under real algorithms."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_explore import (
    E3B,
    RND,
    Bonus,
    BonusCallback,
    BonusDQN,
    BonusWrapper,
    DualCriticPPO,
    VecBonusWrapper,
    make_bonus,
)
from sb3_explore.bonuses import BONUSES
from tests.bonuses.steps import episode, steps

TINY = {"seed": 0, "device": "cpu"}
ON_POLICY = TINY | {"n_steps": 24, "batch_size": 48, "n_epochs": 1}
OFF_POLICY = TINY | {"learning_starts": 16, "train_freq": 12, "batch_size": 16, "buffer_size": 200}
NAMES = [*BONUSES, "e3b*rnd"]


def envs(env_id):
    return make_vec_env(lambda: gym.make(env_id, max_episode_steps=10), n_envs=2)


def with_callback(algorithm, env_id, settings):
    def train(bonus, coef):
        return algorithm("MlpPolicy", envs(env_id), policy_kwargs={"net_arch": [8]}, **settings).learn(
            96, callback=BonusCallback(bonus, coef)
        )

    return train


def with_keyword(algorithm, env_id, settings):
    return lambda bonus, coef: algorithm(
        "MlpPolicy", envs(env_id), bonus=bonus, bonus_coef=coef, policy_kwargs={"net_arch": [8]}, **settings
    ).learn(96)


def with_vec_wrapper(bonus, coef):
    return PPO("MlpPolicy", VecBonusWrapper(envs("CartPole-v1"), bonus, coef), **ON_POLICY).learn(96)


def with_wrapper(bonus, coef):
    env = BonusWrapper(gym.make("CartPole-v1", max_episode_steps=10), bonus, coef)
    return PPO("MlpPolicy", env, **ON_POLICY | {"n_steps": 48}).learn(96)


ATTACHMENTS = {
    "DualCriticPPO": with_keyword(DualCriticPPO, "CartPole-v1", ON_POLICY),
    "BonusDQN": with_keyword(BonusDQN, "CartPole-v1", OFF_POLICY),
    "PPO": with_callback(PPO, "Pendulum-v1", ON_POLICY),
    "SAC": with_callback(SAC, "Pendulum-v1", OFF_POLICY),
    "BonusWrapper": with_wrapper,
    "VecBonusWrapper": with_vec_wrapper,
}


def weights(attachment, bonus, coef):
    return ATTACHMENTS[attachment](bonus, coef).policy.parameters_to_vector()


@pytest.fixture(scope="module")
def unweighted():
    return {attachment: weights(attachment, "tabular", 0.0) for attachment in ATTACHMENTS}


class Sign(Bonus):
    """A constant factor, which counts the steps that it is taught."""

    def __init__(self, sign):
        self.sign, self.steps = sign, 0

    def score(self, batch):
        return np.full(len(batch), self.sign)

    def update(self, batch):
        self.steps += len(batch)


def mean_value(model):
    space = deepcopy(model.observation_space)
    space.seed(0)
    states = th.tensor(np.array([space.sample() for _ in range(32)])).clamp(-1, 1) / 10
    if isinstance(model, PPO):
        return model.policy.predict_values(states).mean().item()
    return (model.critic(states, th.zeros(32, 1))[0] if isinstance(model, SAC) else model.q_net(states)).mean().item()


@pytest.mark.parametrize("attachment", ["PPO", "BonusDQN", "SAC"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bonus_sees_every_step_and_raises_the_values_that_its_opposite_lowers(name, attachment):
    signs = Sign(1.0), Sign(-1.0)
    raised, lowered = (mean_value(ATTACHMENTS[attachment](make_bonus(name) * sign, 1e4)) for sign in signs)
    assert [sign.steps for sign in signs] == [96, 96]
    assert raised > lowered


@pytest.mark.parametrize("name", NAMES)
def test_a_bonus_with_no_weight_leaves_the_run_as_it_was(name, unweighted):
    np.testing.assert_array_equal(weights("DualCriticPPO", name, 0.0), unweighted["DualCriticPPO"])


@pytest.mark.parametrize("attachment", ATTACHMENTS)
def test_a_product_works_by_name_and_by_operator(attachment, unweighted):
    by_name = weights(attachment, "e3b*rnd", 10.0)
    np.testing.assert_array_equal(weights(attachment, E3B() * RND(), 10.0), by_name)
    assert not np.array_equal(by_name, unweighted[attachment])


@pytest.mark.parametrize("name", ["e3b", "noveld", "ride", "ngu"])
def test_replay_keeps_the_factors_of_the_episode(name):
    bonus = make_bonus(name, {"learning_rate": 0, "select": [0, 2]})
    buffer = ATTACHMENTS["BonusDQN"](bonus, 1.0).replay_buffer
    first_end = buffer.dones[:, 1].argmax()
    states = [buffer.observations[0, 1], *buffer.next_observations[: first_end + 1, 1]]
    assert buffer.episodic_factors[: first_end + 1, 1] == pytest.approx(episode(bonus, states).factors(), rel=1e-3)


@pytest.mark.parametrize("name", ["simhash", "re3", "coin_flip", "ngu", "e3b*rnd"])
def test_a_saved_model_carries_the_bonus(name, tmp_path):
    model = ATTACHMENTS["BonusDQN"](name, 1.0)
    model.save(tmp_path / "model")
    batch = steps(model.replay_buffer.observations[:40, 0])
    np.testing.assert_array_equal(BonusDQN.load(tmp_path / "model").bonus.score(batch), model.bonus.score(batch))
