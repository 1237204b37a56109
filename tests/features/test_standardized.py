import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_explore import ETD, BonusSAC, DualCriticPPO, GridExtractor, StandardizedExtractor, UsageError, from_preset
from sb3_explore.features.extractors import standardizers
from tests.toys import OWN, Scripted, TinyGrid, envs_for, scripted_envs, tiny, train, true_steps

ALL = [*OWN, BonusSAC]
STANDARD_GRID = {"features_extractor_class": GridExtractor, "features_extractor_kwargs": {"standardize": True}}
WITH_SINES = {"features_extractor_class": StandardizedExtractor, "features_extractor_kwargs": {"n_frequencies": 4}}
SPACE = spaces.Dict(flag=spaces.Box(0, 1, (1,)), place=spaces.Box(-np.inf, np.inf, (2,)), room=spaces.Discrete(3))


def observations(rows=300):
    place = np.column_stack([1000 + np.arange(rows), np.random.default_rng(0).normal(0, 0.01, rows)])
    return {"flag": np.float32(np.arange(rows) == 5)[:, None], "place": np.float32(place), "room": np.arange(rows) % 3}


def test_numbers_are_standardised_and_flags_stay_and_noise_gets_no_sine():
    extractor, seen = StandardizedExtractor(SPACE, n_frequencies=4), observations()
    extractor.fit(seen)
    features = extractor.encoding()(seen)
    place = seen["place"].astype(float)
    # The first is a state, which is given room to grow, and the second is noise.
    expected = np.hstack([seen["flag"], (place - place.mean(0)) / place.std(0) / [2.5, 1], np.eye(3)[seen["room"]]])
    assert_allclose(features[:, :6], expected, atol=0.02)
    assert extractor.projection.any(dim=1).tolist() == [False, True, False, False, False, False]
    assert_allclose(extractor(preprocess_obs(obs_as_tensor(seen, th.device("cpu")), SPACE)), features, atol=1e-5)


def fitted(values, dtype=np.float64):
    extractor = StandardizedExtractor(spaces.Box(-np.inf, np.inf, (1,), dtype))
    extractor.fit(np.array(values, dtype)[:, None])
    return extractor


def features_of(extractor, values):
    rows = np.array(values, np.float64)[:, None]
    assert_allclose(extractor(th.tensor(rows)), features := extractor.encoding()(rows), rtol=1e-5)
    return features.ravel()


def test_far_values_grow_by_their_logarithm():
    assert_allclose(features_of(fitted([9, 11] * 9), [12, 16, 10 + 6 * np.e, 10 - 6 * np.e**2]), [2, 6, 12, -18], 1e-6)


@pytest.mark.parametrize(("bound", "deviation"), [(1, 1), (18, 3), (1e4, 1)])
def test_bounds_widen_the_deviation_halfway_unless_they_are_loose(bound, deviation):
    extractor = StandardizedExtractor(spaces.Box(-bound, bound, (1,)))
    extractor.fit(np.float32([[-1], [1]] * 9))
    assert 1 / extractor.gain.item() == pytest.approx(deviation)


def test_one_wild_reading_does_not_set_the_scale():
    assert_allclose(features_of(fitted([*[9, 11] * 500, 1e9]), [9, 11]), [-1, 1], atol=0.01)


@pytest.mark.parametrize(("reading", "feature"), [(2, 2), (-1e-6, -1)])
def test_a_constant_channel_finds_its_unit_when_it_first_moves(reading, feature):
    extractor = fitted([0.1] * 9)
    for seen in [0.1], [0.1 + reading, 0.1], [0.1 + 50 * reading]:
        extractor.scale_new_ranges(np.array(seen)[:, None])
    assert_allclose(features_of(extractor, [0.1, 0.1 + reading]), [0, feature], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("first", [[0.0] * 9, [-1e-4, 1e-4] * 9], ids=["constant", "jitter"])
def test_a_later_range_gets_a_scale_of_its_own_and_the_first_keeps_its_features(first):
    extractor = fitted(first)
    before = features_of(extractor, first)
    for seen in [-9999.0], [-9999.0] * 50, [298, 302] * 8, [1e4, 2e4] * 8:
        extractor.scale_new_ranges(np.array([*first, *seen])[:, None])
    assert_array_equal(features_of(extractor, first), before)
    assert_allclose(features_of(extractor, [298, 304]), [5 - 1, 5 + 2], rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
def test_the_general_preset_measures_its_first_steps_even_after_a_change_to_the_head(algorithm):
    model = from_preset(algorithm, env="CartPole-v1")
    (model.q_net.q_net[-1] if algorithm == "DQN" else model.policy.action_net).bias.data[0] += 0.01
    (extractor, *_) = standardizers(model.learn(1100).policy)
    assert 1 < 1 / extractor.gain[1] < 2  # 2.5 times the cart's 0.55 under random play; at a reset that is 0.03


def standardizing(algorithm, env, **settings):
    return tiny(algorithm, env, policy_kwargs=WITH_SINES | {"net_arch": [8]}, **settings)


def outputs(model, observations):
    """Return what the policy's networks make of these observations, by the way that ``predict`` takes."""
    policy, seen = model.policy, []
    head = policy.q_net if isinstance(model, DQN) else policy.actor.mu if isinstance(model, SAC) else policy.action_net
    with head.register_forward_hook(lambda _, __, output: seen.append(output)):
        model.predict(observations, deterministic=True)
    return seen[0].numpy()


@pytest.mark.parametrize("algorithm", ALL)
def test_every_network_of_a_model_has_the_same_statistics_and_stock_loads_them(algorithm, tmp_path):
    model = standardizing(algorithm, envs_for(algorithm, space=spaces.Box(100, 200, (2,)))).learn(64)
    model.save(tmp_path / "model")
    loaded = (SAC if algorithm is BonusSAC else algorithm).load(tmp_path / "model")
    centres = [part.centre[0] for part in loaded.policy.modules() if isinstance(part, StandardizedExtractor)]
    first_rollout = [step.observation for step in true_steps(model.env)[:16]]
    assert_allclose(centres, [np.mean(first_rollout, 0)] * len(centres), 1e-6)


class Drifting(Scripted):
    """Its first channel moves away and widens, and its second is quiet for 100 steps."""

    def draw(self):
        age = len(self.steps)
        return np.float32([age * self._rng.normal(1), 2 * (age > 100)])


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("how", ["trained", "cloned"])
@pytest.mark.parametrize("task", [Drifting, TinyGrid])
def test_new_observations_never_change_what_a_trained_network_computes(algorithm, how, task):
    layers = WITH_SINES if task is Drifting else STANDARD_GRID
    env = envs_for(algorithm, cls=task)
    model = tiny(algorithm, env, policy_kwargs=layers | {"net_arch": [8]}, learning_rate=0.01)
    if how == "trained":
        model.learn(32)
    else:
        nn.init.normal_(next(model.policy.parameters()))
    probes = np.array([env.envs[0].draw() for _ in range(5)]) if task is TinyGrid else np.float32([[1, 0], [90, 2]])
    before, model.lr_schedule = outputs(model, probes), lambda _: 0.0
    assert_array_equal(outputs(model.learn(600, reset_num_timesteps=False), probes), before)


class Shifted(Scripted):
    def __init__(self, offset, dtype, **kwargs):
        super().__init__(space=spaces.Box(-(2**62), 2**62, (2,), dtype), **kwargs)
        self.offset = np.array(offset, dtype)

    def draw(self):
        return self.offset + self._rng.integers(9, size=2)


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softsign], ids=["numpy", "autograd"])
def test_an_offset_beyond_float32_changes_nothing(algorithm, dtype, activation, tmp_path):
    found = []
    for offset in 0, 1_700_000_000_123:
        env = envs_for(algorithm, cls=partial(Shifted, offset, dtype))
        layers = WITH_SINES | {"net_arch": [8], "activation_fn": activation}
        tiny(algorithm, env, policy_kwargs=layers, learning_rate=0.01).learn(64).save(tmp_path / "model")
        found.append(
            outputs(pickle.loads(pickle.dumps(algorithm.load(tmp_path / "model"))), offset + np.arange(8).reshape(4, 2))
        )
    assert np.ptp(found[0], axis=0).max() > 0.02
    assert_allclose(*found, atol=2e-3)


@pytest.mark.parametrize("algorithm", ALL)
def test_no_float64_reaches_the_device_of_a_model_with_float32_observations(algorithm, monkeypatch):
    layers, sent, as_tensor = WITH_SINES | {"net_arch": [8], "activation_fn": nn.Softsign}, set(), th.as_tensor
    model = tiny(algorithm, policy_kwargs=layers, bonus="coin_flip", bonus_kwargs={"batch_size": 8})
    monkeypatch.setattr(th, "as_tensor", lambda *args, **kwargs: sent.add((x := as_tensor(*args, **kwargs)).dtype) or x)
    model.learn(32)
    assert th.float32 in sent
    assert th.float64 not in sent | {tensor.dtype for tensor in model.policy.state_dict().values()}


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
def test_the_general_preset_stays_small_on_a_huge_category(algorithm, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Huge-v0", lambda: Scripted(space=spaces.Discrete(100_000)))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    model = from_preset(algorithm, env=spec.id).learn(1024)
    assert sum(parameter.numel() for parameter in model.policy.parameters()) < 100_000
    assert model.predict(99_999)[0] in range(3)


def test_a_huge_category_is_two_digits_on_both_back_ends():
    space = spaces.Dict(item=spaces.MultiDiscrete([100_000, 3]), room=spaces.Discrete(2))
    extractor = StandardizedExtractor(space, max_categories=1000)
    seen = {"item": np.array([[99_999, 0], [317, 2]]), "room": np.array([1, 0])}
    features = extractor.encoding()(seen)
    # The base is 317, and 99,999 is 315·317 + 144.
    columns = [[315, 317, 634 + 144, 951, 1269], [1, 317, 634, 951 + 2, 1268]]
    assert [row.nonzero()[0].tolist() for row in features] == columns
    assert_array_equal(extractor(preprocess_obs(obs_as_tensor(seen, th.device("cpu")), space)), features)


def test_an_image_that_sb3_would_divide_is_refused():
    with pytest.raises(UsageError, match="normalize_images"):
        tiny(DualCriticPPO, scripted_envs(cls=TinyGrid), policy_kwargs=dict(WITH_SINES)).learn(16)


def test_a_grids_flags_are_standardised_by_their_frequencies():
    views = np.zeros((100, 3, 7, 7), np.uint8)
    views[:20, 0, 0, 0], views[20, 0, 0, 0] = 1, 2
    extractor = GridExtractor(spaces.Box(0, 255, (3, 7, 7), np.uint8), standardize=True)
    extractor.update(views)
    flags = extractor(th.tensor(views).float()).numpy()
    # Code 1 is up in a fifth of the views. Code 2 is too rare to be centred.
    assert_allclose(flags[[0, 50], 49], np.array([0.8, -0.2]) * 0.5 / 0.17**0.5, rtol=1e-5)
    assert_allclose(flags[[20, 50], 98], [0.5 / 0.0199**0.5, 0], rtol=1e-5)
    used = extractor.encode(views)
    assert_allclose(used, flags[:, used.columns], rtol=1e-5)
    assert not np.delete(flags, used.columns, axis=1).any()


def test_a_bonus_keeps_its_own_grid_extractor_up_to_date():
    model = train(DualCriticPPO, bonus := ETD(batch_size=16, **STANDARD_GRID), scripted_envs(cls=TinyGrid))
    assert bonus.encoder.extractor.counts[-1] == model.num_timesteps


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_relative_goal_is_its_difference_from_the_achieved_one_on_both_back_ends(dtype):
    place = spaces.Box(0, 9, (2,), dtype)
    space = spaces.Dict(achieved_goal=place, desired_goal=place, observation=spaces.Discrete(2))
    extractor = StandardizedExtractor(space, relative_goal=True)
    seen = {"achieved_goal": dtype([[3, 1]]), "desired_goal": dtype([[2, 5]]), "observation": np.array([1])}
    assert_array_equal(extractor.encoding()(seen), [[3, 1, -1, 4, 0, 1]])
    assert_array_equal(extractor(preprocess_obs(obs_as_tensor(seen, th.device("cpu")), space)), [[3, 1, -1, 4, 0, 1]])
    assert_array_equal(seen["desired_goal"], [[2, 5]])
    with pytest.raises(UsageError, match="relative_goal needs"):
        StandardizedExtractor(SPACE, relative_goal=True)
