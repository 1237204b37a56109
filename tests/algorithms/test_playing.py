"""A flat player takes the very actions that ``predict`` takes, and is refused wherever it could not."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from sb3_contrib import QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_explore import BonusDQN, BonusSAC, DualCriticPPO
from sb3_explore.algorithms.playing import flat_player
from tests.toys import Goals, TinyGrid, scripted_envs, tiny

NARROW = spaces.Box(np.float32([[0, -0.5]]), np.float32([[3, 0.5]]))


def actions_of(agent, model, deterministic, **task):
    taken = []
    th.manual_seed(0)
    evaluate_policy(
        agent,
        model._wrap_env(scripted_envs(**task)),
        12,
        deterministic,
        callback=lambda step, _: taken.append(step["actions"]),
        warn=False,
    )
    return np.array(taken)


@pytest.mark.parametrize(
    ("algorithm", "settings", "task"),
    [
        (DualCriticPPO, {}, {}),
        (DualCriticPPO, {"policy": "MlpGruPolicy"}, {}),
        (DualCriticPPO, {"policy": "MlpGruPolicy"}, {"actions": NARROW}),
        (DualCriticPPO, {}, {"cls": TinyGrid}),
        (PPO, {}, {"actions": spaces.MultiDiscrete([2, 3]), "cls": Goals}),
        (A2C, {}, {"actions": spaces.MultiBinary(3), "space": spaces.Discrete(5)}),
        (DQN, {}, {}),
        (BonusDQN, {"deep_exploration": True}, {}),
        (BonusSAC, {}, {"actions": NARROW}),
    ],
)
def test_it_acts_as_predict_does(algorithm, settings, task):
    model, deterministic = tiny(algorithm, scripted_envs(**task), **settings), issubclass(algorithm, DQN)
    for parameter in model.policy.parameters():  # an untrained actor hardly heeds its inputs
        th.nn.init.normal_(parameter, std=0.5 if parameter.ndim > 1 else 0.01)
    player = flat_player(model, model.observation_space, deterministic)
    own, expected = (actions_of(agent, model, deterministic, **task) for agent in (player, model))
    assert len(np.unique(expected)) > 1
    assert_allclose(own, expected, atol=1e-4)


class OwnPredict(PPO):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize(
    ("algorithm", "settings", "deterministic"),
    [
        (PPO, {}, True),
        (SAC, {}, True),
        (DQN, {}, False),
        (OwnPredict, {}, False),
        (PPO, {"policy_kwargs": {"activation_fn": th.nn.SiLU}}, False),
        (DQN, {"policy_kwargs": {"activation_fn": th.nn.SiLU}}, True),
        (SAC, {"use_sde": True}, False),
        (TD3, {}, False),
        (QRDQN, {}, True),
        (MaskablePPO, {}, False),
        (RecurrentPPO, {}, False),
    ],
)
def test_there_is_none_for_another_way_of_acting(algorithm, settings, deterministic):
    model = tiny(algorithm, **settings)
    assert flat_player(model, model.observation_space, deterministic) is None


def test_there_is_none_for_pictures_that_predict_would_transpose():
    venv = scripted_envs(cls=TinyGrid)
    assert flat_player(tiny(PPO, venv), venv.observation_space, deterministic=False) is None
