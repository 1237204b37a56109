import tracemalloc
from copy import deepcopy

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore import DualCriticPPO, FigureCallback, SimHash
from sb3_explore.experience import recorder as recorder_module
from sb3_explore.experience.recorder import Recorder
from tests.toys import (
    ATTACHED,
    PLANE,
    AtRolloutEnd,
    Probe,
    Scripted,
    attach,
    scripted_envs,
    table,
    tiny,
    train,
    true_steps,
)


@pytest.mark.parametrize("algorithm", [PPO, DualCriticPPO])
@pytest.mark.parametrize("space", [PLANE, spaces.Discrete(9), spaces.Dict(place=PLANE, room=spaces.Discrete(9))])
@pytest.mark.parametrize("values_in_a_part", [1, 12])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_a_rollout_in_parts_reaches_the_bonus_as_it_happened(
    algorithm, space, values_in_a_part, is_normalized, monkeypatch
):
    monkeypatch.setattr(recorder_module, "_VALUES_IN_A_PART", values_in_a_part)
    env = scripted_envs(space=space)
    if is_normalized and not isinstance(space, spaces.Discrete):
        env = VecNormalize(env, norm_obs_keys=None if space is PLANE else ["place"])
    train(algorithm, probe := Probe(), env, steps=64, n_steps=16)
    for method in "score", "update":
        assert_array_equal(probe.seen(method), table(true_steps(env)))


class Forgetful(Scripted):
    def step(self, action):
        self.steps.clear()
        return super().step(action)


@pytest.mark.parametrize("algorithm", [PPO, DualCriticPPO])
def test_a_rollout_of_pictures_is_held_once(algorithm, monkeypatch):
    monkeypatch.setattr(recorder_module, "_VALUES_IN_A_PART", 2**16)
    env = scripted_envs([[(50, True)]], Forgetful, space=spaces.Box(0, 255, (1, 64, 64), np.uint8))
    model, callbacks = attach(algorithm, SimHash(), env, n_steps=1024, batch_size=1024, n_epochs=1)
    peaks = AtRolloutEnd(lambda model: tracemalloc.get_traced_memory()[0] / model.rollout_buffer.observations.nbytes)
    tracemalloc.start()
    try:
        model.learn(1024, callback=[peaks, *callbacks])
    finally:
        tracemalloc.stop()
    assert 1 < peaks.seen[0] < 1.6


class Corner(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=2)

    def forward(self, observations):
        return observations[:, 0, 0, :2]


def test_two_policies_train_with_two_copies_of_a_rollout_of_pictures(monkeypatch):
    monkeypatch.setattr(recorder_module, "_VALUES_IN_A_PART", 2**16)
    env = scripted_envs([[(50, True)]], Forgetful, space=spaces.Box(0, 255, (1, 128, 128), np.uint8))
    network = {"features_extractor_class": Corner}
    model = DualCriticPPO("MlpPolicy", env, bonus=SimHash(), n_steps=2048, n_epochs=1, policy_kwargs=network)
    try:
        model.learn(1, AtRolloutEnd(lambda _: tracemalloc.start()))
        copies = tracemalloc.get_traced_memory()[1] / model.rollout_buffer.observations.nbytes
    finally:
        tracemalloc.stop()
    assert model.explorer is not None and 1 < copies < 2.5, copies


@pytest.mark.parametrize("algorithm", ATTACHED)
def test_the_figures_count_every_step_from_the_bonuss_recorder(algorithm, tmp_path, monkeypatch):
    recorders, record = set(), Recorder.record
    monkeypatch.setattr(Recorder, "record", lambda self, *step: recorders.add(self) or record(self, *step))
    figures = FigureCallback(tmp_path, live=False)
    monkeypatch.setattr(figures, "save", lambda **_: None)
    model = train(algorithm, "e3b", scripted_envs(space=spaces.Discrete(10_000)), steps=48, also=[figures])
    states = {state for step in true_steps(model.env) for state in (step.observation, step.next_observation)}
    assert (len(recorders), figures.counter.count_cells().cells, figures.counter.count_visits().counts.sum()) == (
        1,
        len(states),
        48,
    )


def test_normalize_bonus_divides_by_the_deviation_of_running_sums(tmp_path):
    model = tiny(DualCriticPPO, bonus=(probe := Probe()), bonus_coef=0.5, bonus_gamma=0.9, normalize_bonus=True)
    model.learn(32)
    numbers = probe.seen("update")
    scores = (2 + np.sin(numbers @ np.linspace(0.5, 1.5, 5))).reshape(16, 2)
    sums = [sum(0.9 ** (now - then) * scores[then] for then in range(now + 1)) for now in range(16)]
    assert_allclose(model.rollout_buffer.bonus_rewards, 0.5 * scores[8:] / np.std(sums))
    model.save(tmp_path / "model")
    loaded = DualCriticPPO.load(tmp_path / "model", scripted_envs([[(3, True)]]))
    assert loaded.intrinsic_reward.return_scale.moments.variance == pytest.approx(np.var(sums))
    assert loaded.learn(8).intrinsic_reward.return_scale.moments.count == 40


def test_the_figures_go_on_counting_when_a_callback_copies_the_model_and_replaces_its_bonus(tmp_path):
    figures = FigureCallback(tmp_path, live=False)
    meddler = AtRolloutEnd(lambda model: setattr(model, "bonus", deepcopy(model) and SimHash()))
    train(DualCriticPPO, "rnd", steps=48, also=[figures, meddler])
    assert figures.counter.count_visits().counts.sum() == 48
