"""A run's environments give the same steps and the true return under every ``vec_env``, or are refused at once."""

import gc
import os
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_explore import BonusDQN, BonusSAC, DualCriticPPO, UsageError, as_vec_env, from_preset
from sb3_explore.experiments import Settings, train
from sb3_explore.experiments.environments import make_envs
from tests.toys import PLANE, Reusing

IN_PYTHON = ["dummy", pytest.param("subprocess", marks=pytest.mark.slow)]
CLIPPED = [{"class": "gymnasium.wrappers.ClipReward", "min_reward": 0, "max_reward": 0}]


class Licensed(Reusing):
    """One copy may be open at a time, in any process."""

    def __init__(self, licence):
        super().__init__()
        try:
            os.close(os.open(licence, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            raise RuntimeError("no licence left") from None
        self.licence = Path(licence)

    def close(self):
        self.licence.unlink(missing_ok=True)


class Spaced(gym.Env):
    def __init__(self, observation_space=PLANE, action_space=PLANE):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


gym.register("Reusing-v0", Reusing, disable_env_checker=True)
gym.register("LicensedByFile-v0", Licensed, disable_env_checker=True)


@pytest.fixture
def spaced(monkeypatch):
    def register(**both):
        spec = gym.envs.registration.EnvSpec("Spaced-v0", lambda: Spaced(**both), disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


@pytest.mark.parametrize("wrappers", [[], CLIPPED])
@pytest.mark.parametrize("vec_env", IN_PYTHON)
def test_reused_observations_and_infos_arrive_as_they_were_with_the_true_return(vec_env, wrappers):
    venv = make_envs(Settings.resolve(env="Reusing-v0", vec_env=vec_env, wrappers=wrappers, n_envs=1))
    Reusing.check(venv)
    venv.close()


@pytest.mark.parametrize("wrappers", [[], CLIPPED])
def test_an_endless_episode_takes_no_more_memory(spaced, wrappers):
    venv = make_envs(Settings.resolve(env=spaced(), wrappers=wrappers, n_envs=1))
    for env, action in (venv, np.zeros((1, 2))), (as_vec_env(Spaced()), np.zeros(2)):
        env.reset()
        tracemalloc.start()
        for _ in range(2000):
            env.step(action)
        gc.collect()  # which also empties Python's free lists
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert kept < 8000


def test_a_single_environment_given_to_our_classes_has_its_true_return_logged():
    model = BonusDQN("MultiInputPolicy", Reusing(), bonus="tile_count").learn(12)
    assert [episode["r"] for episode in model.ep_info_buffer] == [Reusing.RETURN] * 3  # the explorer played one


@pytest.mark.parametrize("vec_env", IN_PYTHON)
def test_a_second_copy_that_fails_names_n_envs_and_the_first_is_closed(vec_env, tmp_path):
    given = {"env": "LicensedByFile-v0", "vec_env": vec_env, "env_kwargs": {"licence": str(tmp_path / "licence")}}
    with pytest.raises(UsageError, match=r"no licence left.*n_envs"):
        make_envs(Settings.resolve(given, n_envs=2))
    make_envs(Settings.resolve(given, n_envs=1)).close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wrong", [{"wrappers": ["os.getcwd"]}, {"vec_wrappers": ["os.getcwd"]}])
def test_a_wrapper_that_fails_leaves_no_copy_open(wrong, tmp_path):
    with pytest.raises(UsageError, match="getcwd"):
        make_envs(
            Settings.resolve(wrong, env="LicensedByFile-v0", env_kwargs={"licence": str(tmp_path / "it")}, n_envs=1)
        )
    assert not list(tmp_path.iterdir())


UNBOUNDED = [spaces.Sequence(PLANE), spaces.Graph(PLANE, None)]
UNBOUNDED += [spaces.Dict(a=PLANE, b=UNBOUNDED[0]), spaces.Tuple([PLANE, spaces.Dict(a=UNBOUNDED[1])])]
FLATTENABLE = [spaces.Text(3), spaces.OneOf([PLANE, PLANE]), spaces.Tuple([PLANE]), spaces.Dict(a=spaces.Dict(b=PLANE))]


def named(space):
    return type(space).__name__


@pytest.mark.parametrize("space", UNBOUNDED + FLATTENABLE, ids=named)
@pytest.mark.parametrize(("kind", "cause"), [("observation_space", "cannot read"), ("action_space", "cannot act")])
def test_a_space_that_sb3_cannot_use_is_refused_by_name(spaced, tmp_path, kind, cause, space):
    env, message = spaced(**{kind: space}), f"{cause} .*{named(space)}"
    for cls in BonusDQN, BonusSAC, DualCriticPPO:
        with pytest.raises(UsageError, match=message):
            cls("MlpPolicy", gym.make(env), bonus="rnd")
    if kind == "action_space" or space in UNBOUNDED:
        with pytest.raises(UsageError, match=message):
            from_preset(env=env)
        with pytest.raises(UsageError, match=message):
            train(Settings.resolve(env=env, timesteps=10), tmp_path / "run")
        assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("space", FLATTENABLE, ids=named)
def test_a_run_flattens_observations_of_a_bounded_size(spaced, space):
    model = from_preset("PPO", env=spaced(observation_space=space), n_envs=1, n_steps=8, batch_size=8).learn(8)
    assert model.observation_space.shape == (spaces.flatdim(space),)


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"wrappers": ["gymnasium.wrappers.RecordEpisodeStatistics"], "frame_stack": 2},
        pytest.param({"vec_env": "subprocess", "wrappers": CLIPPED}, marks=pytest.mark.slow),
        pytest.param({"vec_env": "envpool", "frame_stack": 2}, marks=pytest.mark.slow),
    ],
)
def test_eval_callback_takes_the_usual_normalized_environment(given):
    if given.get("vec_env") == "envpool":
        pytest.importorskip("envpool")
    model = from_preset("PPO", env="CartPole-v1", normalize=True, n_envs=1, n_steps=16, batch_size=16, **given)
    judge = make_vec_env("CartPole-v1")
    judge = VecNormalize(VecFrameStack(judge, 2) if "frame_stack" in given else judge, training=False)
    callback = EvalCallback(judge, eval_freq=16, n_eval_episodes=1, verbose=0)
    model.learn(16, callback).env.close()
    assert callback.last_mean_reward > 0
    assert np.array_equal(judge.obs_rms.mean, model.env.obs_rms.mean)
