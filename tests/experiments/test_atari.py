import numpy as np
import pytest

from sb3_explore import UsageError, from_preset
from sb3_explore.experiments import Settings, train
from sb3_explore.experiments.environments import make_envs

pytestmark = pytest.mark.slow
pytest.importorskip("ale_py")


def in_either(vec_env, **settings):
    if vec_env == "envpool":
        pytest.importorskip("envpool")
    return Settings.resolve(settings, vec_env=vec_env, live=False)


@pytest.mark.parametrize("vec_env", ["dummy", "envpool"])
@pytest.mark.parametrize("game", ["ALE/SpaceInvaders-v5", "spaceinvadersnoframeskip-v4"])
def test_the_agent_gets_clipped_rewards_and_the_report_a_whole_games_score(game, vec_env):
    venv = make_envs(in_either(vec_env, env=game, n_envs=1))
    venv.seed(0)
    assert sorted(venv.reset().shape) == [1, 4, 84, 84]
    rewards, done, rng = [], False, np.random.default_rng(0)
    while not done:
        _, (reward,), (done,), (info,) = venv.step(rng.integers(6, size=1))
        rewards.append(reward)
    # An invader is worth 5 to 30 points, and one life is over within about 250 steps.
    assert set(rewards) == {0, 1}
    assert info["episode"]["r"] >= 5 * sum(rewards)
    assert 250 < len(rewards) == pytest.approx(info["episode"]["l"] / 4, abs=1)


@pytest.mark.parametrize("vec_env", ["dummy", "envpool"])
def test_a_run_of_the_preset_keeps_a_small_model(vec_env, tmp_path):
    train(in_either(vec_env, env="ALE/Venture-v5", n_envs=2, timesteps=256, batch_size=256, n_epochs=1), tmp_path)
    assert 30e6 < (tmp_path / "model.zip").stat().st_size < 80e6


@pytest.mark.parametrize(
    "settings", [{"wrappers": []}, {"env_kwargs": {"frameskip": 4}}, {"env_kwargs": {"obs_type": "ram"}}]
)
def test_envpool_refuses_what_it_would_not_do(settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        make_envs(in_either("envpool", env="ALE/Venture-v5", **settings))


@pytest.mark.parametrize(
    ("env_kwargs", "shape", "frames"),
    [
        ({"obs_type": "ram"}, (512,), 4),
        ({"obs_type": "grayscale"}, (4, 84, 84), 4),
        ({"frameskip": 4}, (4, 84, 84), 4),
        ({"frameskip": 2, "obs_type": "ram"}, (512,), 2),
    ],
)
def test_the_presets_wrappers_follow_what_is_asked_of_the_game(env_kwargs, shape, frames):
    model = from_preset(env="ALE/Pong-v5", env_kwargs=env_kwargs, n_envs=1, n_steps=4, batch_size=4, n_epochs=1).learn(
        4
    )
    assert model.observation_space.shape == shape
    assert model.env.step(np.zeros(1, int))[3][0]["episode_frame_number"] == 5 * frames
