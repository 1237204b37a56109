import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3 import SAC
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_explore import ETD, BonusSAC, DualCriticPPO, GridExtractor, StandardizedExtractor, UsageError
from tests.toys import OWN, TinyGrid, envs_for, scripted_envs, tiny, train, true_steps

WITH_SINES = {"features_extractor_class": StandardizedExtractor, "features_extractor_kwargs": {"n_frequencies": 4}}
SPACE = spaces.Dict(flag=spaces.Box(0, 1, (1,)), place=spaces.Box(-np.inf, np.inf, (2,)), room=spaces.Discrete(3))


def observations(rows=300):
    place = np.column_stack([1000 + np.arange(rows), np.random.default_rng(0).normal(0, 0.01, rows)])
    return {"flag": np.float32(np.arange(rows) == 5)[:, None], "place": np.float32(place), "room": np.arange(rows) % 3}


def test_numbers_are_standardised_and_flags_stay_and_noise_gets_no_sine():
    extractor, seen = StandardizedExtractor(SPACE, n_frequencies=4), observations()
    extractor.update(seen, n_envs=1)
    features = extractor.encoding()(seen)
    place = seen["place"].astype(float)
    expected = np.hstack([seen["flag"], (place - place.mean(0)) / place.std(0), np.eye(3)[seen["room"]]])
    assert_allclose(features[:, :6], expected, atol=1e-4)
    assert extractor.projection.any(dim=1).tolist() == [False, True, False, False, False, False]
    assert_allclose(extractor(preprocess_obs(obs_as_tensor(seen, th.device("cpu")), SPACE)), features, atol=1e-5)


@pytest.mark.parametrize("algorithm", [*OWN, BonusSAC])
def test_our_algorithms_keep_every_copy_up_to_date_and_save_it(algorithm, tmp_path):
    space = spaces.Box(100, 200, (2,))
    model = tiny(algorithm, envs_for(algorithm, space=space), policy_kwargs=dict(WITH_SINES)).learn(400)
    model.save(tmp_path / "model")
    loaded = (SAC if algorithm is BonusSAC else algorithm).load(tmp_path / "model")
    centres = [part.centre for part in loaded.policy.modules() if isinstance(part, StandardizedExtractor)]
    assert_allclose(centres, [np.mean([step.observation for step in true_steps(model.env)], 0)] * len(centres), 0.02)
    assert len({tuple(centre.tolist()) for centre in centres}) == 1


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
    settings = {"features_extractor_class": GridExtractor, "features_extractor_kwargs": {"standardize": True}}
    model = train(DualCriticPPO, bonus := ETD(batch_size=16, **settings), scripted_envs(cls=TinyGrid))
    assert bonus.encoder.extractor.counts[-1] == model.num_timesteps
