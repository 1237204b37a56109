"""What all the agents share: SB3's habits, spaces, and saving."""

import csv
import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from sb3_explore.errors import UsageError
from sb3_explore.tabular import (
    UCBVI,
    EpsilonGreedy,
    FiniteMDP,
    LinUCBVI,
    PolicyUCB,
    PosteriorSampling,
    combination_lock,
    linear_lock,
    problems,
    random_linear_mdp,
    random_mdp,
)
from tests.tabular.tasks import RIVER, Signpost, one_hot

SAVED = Path(__file__).parent / "saved"
SMALL = random_mdp(2, 2, 3, seed=0)
LAKE = partial(gym.make, "FrozenLake-v1", desc=["SF", "HG"], max_episode_steps=6)
SIGNPOST = {"features": Signpost.features, "rewards": Signpost.rewards}


@pytest.mark.parametrize(
    ("agent_class", "make_env", "settings", "functions"),
    [
        (UCBVI, LAKE, {"bonus_scale": 0.3}, {}),
        (UCBVI, LAKE, {}, {}),
        (UCBVI, SMALL.make_env, {"per_step": True, "rewards": SMALL.rewards}, {}),
        (EpsilonGreedy, LAKE, {"epsilon": 0.5}, {}),
        (PosteriorSampling, LAKE, {"prior_count": 0.001}, {}),
        (PolicyUCB, SMALL.make_env, {}, {}),
        (LinUCBVI, LAKE, {"features": np.eye(16).reshape(4, 4, 16), "reward_range": (-1, 1)}, {}),
        (LinUCBVI, Signpost, {"horizon": 3}, SIGNPOST),
        (LinUCBVI, Signpost, {"horizon": 3, "per_step": False}, {"features": Signpost.features}),
    ],
)
def test_stopping_to_predict_save_and_load_changes_nothing(agent_class, make_env, settings, functions, tmp_path):
    straight = agent_class(make_env(), **settings, **functions, seed=1).learn(60)
    paused = agent_class(make_env(), **settings, **functions, seed=1).learn(20)
    observation, _ = make_env().reset(seed=0)
    action, _ = paused.predict(observation)
    paused.save(tmp_path / "agent")

    assert agent_class.load(tmp_path / "agent.zip", **functions).predict(observation)[0] == action
    for agent in (paused, agent_class.load(tmp_path / "agent", make_env(), **functions)):
        agent.learn(40)
        assert agent.episode_returns == straight.episode_returns
        assert agent.num_timesteps == straight.num_timesteps
        np.testing.assert_array_equal(agent.regret, straight.regret)
    assert (
        agent_class(make_env(), **settings, **functions, seed=2).learn(60).episode_returns != straight.episode_returns
    )


@pytest.mark.parametrize(("agent_class", "name"), [(UCBVI, "ucbvi-v1"), (LinUCBVI, "lin-ucbvi-v1")])
def test_agents_saved_in_format_1_still_open(agent_class, name):
    expected = json.loads((SAVED / "expected.json").read_text())[name]
    agent = agent_class.load(SAVED / name, RIVER)
    assert agent.optimistic_values[0].tolist() == pytest.approx(expected["values"])
    assert agent.regret.sum() == pytest.approx(expected["regret"])
    assert len(agent.learn(5).regret) == 105


COINS = FiniteMDP.from_outcomes(
    [[[(0.5, 0, 0, False), (0.5, 0, 1, False)], [(0.3, 0, 0, False), (0.7, 0, 1, False)]]], 3
)
OLD_PLANS = json.loads((SAVED / "plans.json").read_text())


@pytest.mark.parametrize(
    ("agent_class", "name", "make_env"),
    [
        (UCBVI, "ucbvi-lake-v1", LAKE),
        (UCBVI, "ucbvi-noisy-v1", COINS.make_env),
        (UCBVI, "ucbvi-per-step-v1", LAKE),
        (EpsilonGreedy, "epsilon-greedy-v1", LAKE),
        (PosteriorSampling, "posterior-sampling-v1", LAKE),
        (PolicyUCB, "policy-ucb-v1", COINS.make_env),
        (LinUCBVI, "lin-ucbvi-lake-v1", LAKE),
    ],
)
def test_agents_saved_in_format_1_plan_and_learn_as_they_did(agent_class, name, make_env, tmp_path):
    expected = OLD_PLANS[name]
    agent_class.load(SAVED / name, make_env()).save(tmp_path / "again")
    for path in (SAVED / name, tmp_path / "again"):
        agent = agent_class.load(path, make_env())
        assert agent.policy.tolist() == expected["policy"]
        if "values" in expected:
            assert agent.optimistic_values[0].tolist() == pytest.approx(expected["values"])
        assert sum(agent.learn(20).episode_returns) == expected["return_after_20_more"]


def test_a_continuous_agent_saved_in_format_1_plans_as_it_did():
    agent = LinUCBVI.load(SAVED / "lin-ucbvi-continuous-v1", features=Signpost.features)
    assert agent.q_values([0.2]).tolist() == pytest.approx(OLD_PLANS["lin-ucbvi-continuous-v1"]["q_values"])


def test_an_agent_saved_in_format_1_can_take_up_the_adaptive_bonus():
    linear = LinUCBVI.load(SAVED / "lin-ucbvi-v1", RIVER, bonus_scale=None, regularization=None, seed=0).learn(400)
    assert linear.regret[-50:].mean() < 0.2 * linear.mdp.optimal_value

    # These rewards are 0 or 1, so the squares that the migration assumes are the true ones.
    saved = UCBVI.load(SAVED / "ucbvi-noisy-v1", bonus_scale=None)
    assert saved.bonus_scale is None
    np.testing.assert_array_equal(saved.counts.reward_square_sums, saved.counts.reward_sums)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("track_regret", lambda text: UCBVI(RIVER, track_regret=text)),
        ("per_step", lambda text: EpsilonGreedy(RIVER, per_step=text)),
        ("per_step", lambda text: LinUCBVI(RIVER, np.ones((6, 2, 1)), per_step=text)),
        ("verbose", lambda text: UCBVI(RIVER, verbose=text)),
        ("progress_bar", lambda text: UCBVI(RIVER).learn(1, progress_bar=text)),
        ("deterministic", lambda text: UCBVI(RIVER).predict(0, deterministic=text)),
        ("stationary", lambda text: random_mdp(2, 2, 2, stationary=text)),
        ("stationary", lambda text: random_linear_mdp(2, 2, 2, 2, stationary=text)),
    ],
)
def test_text_is_refused_for_a_boolean(name, call):
    with pytest.raises(UsageError, match=f"{name} must be"):
        call("no")


@pytest.mark.parametrize(
    ("generator", "sizes"),
    [(random_mdp, (4, 2, 3)), (combination_lock, (4, 2)), (random_linear_mdp, (4, 2, 2, 3)), (linear_lock, (4, 2, 3))],
)
def test_a_whole_float_serves_as_a_count(generator, sizes):
    def regret(number):
        mdp = generator(*map(number, sizes), seed=number(1)).with_horizon(number(2))
        agent = LinUCBVI(mdp.make_env(), one_hot(mdp), number(2), dimension=number(8), seed=number(1))
        agent.learn(number(10), log_interval=number(5)).q_values(0, number(1))
        assert FiniteMDP(SMALL.transitions, SMALL.rewards, number(2), number(1)).initial.tolist() == [0, 1]
        return agent.regret.tolist()

    assert regret(float) == regret(int)


def test_logging_survives_a_clock_that_stands_still(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 1.0)
    agent = UCBVI(RIVER, seed=0)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(2, log_interval=1).logger.close()
    assert len((tmp_path / "progress.csv").read_text().splitlines()) == 3


def test_problems_never_import_agents():
    sources = list(Path(problems.__file__).parent.glob("*.py"))
    assert len(sources) > 1
    assert not [source.name for source in sources if "tabular.agents" in source.read_text("utf-8")]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    agent = UCBVI(RIVER, seed=0).learn(3)
    agent.save(tmp_path / "agent")

    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        agent.learn(3).save(tmp_path / "agent")
    assert UCBVI.load(tmp_path / "agent").num_episodes == 3
    assert [path.name for path in tmp_path.iterdir()] == ["agent.zip"]


def test_load_names_what_is_wrong(tmp_path):
    saved = SAVED / "ucbvi-v1.zip"
    (tmp_path / "cut.zip").write_bytes(saved.read_bytes()[:200])
    np.savez(tmp_path / "pickled.npz", header=np.array([{"format_version": 1}], dtype=object))
    np.savez(tmp_path / "future.npz", header=json.dumps({"format_version": 3}))
    LinUCBVI(Signpost(), horizon=3, **SIGNPOST).save(tmp_path / "linear")
    for load, message in [
        (lambda: UCBVI.load(tmp_path / "cut.zip"), "damaged"),
        (lambda: UCBVI.load(tmp_path / "pickled.npz"), "allow_pickle"),
        (lambda: UCBVI.load(tmp_path / "future.npz"), "format version 3. Upgrade"),
        (lambda: EpsilonGreedy.load(saved), "holds a UCBVI"),
        (lambda: UCBVI.load(saved, "FrozenLake-v1"), r"saved for the spaces Discrete\(6\)"),
        (lambda: UCBVI.load(saved, horizon=5), "cannot change"),
        (lambda: UCBVI.load(saved).learn(1), "no environment"),
        (lambda: LinUCBVI.load(tmp_path / "linear"), "pass features= and rewards="),
    ]:
        with pytest.raises(UsageError, match=message):
            load()


def test_evaluate_policy_carries_the_step_index():
    alternating = FiniteMDP(np.ones((1, 2, 1)), [[[1, 0]], [[0, 1]], [[1, 0]]], 3)
    agent = UCBVI(Monitor(alternating.make_env()), seed=0).learn(30)
    assert evaluate_policy(agent, make_vec_env(alternating.make_env, n_envs=3), n_eval_episodes=9) == (3, 0)

    actions, (steps,) = agent.predict([0, 0, 0], state=(np.array([1, 1, 4]),), episode_start=[False, True, False])
    assert (actions.tolist(), steps.tolist()) == ([1, 0, 1], [2, 1, 2])
    assert agent.predict(0)[0].shape == ()
    with pytest.raises(UsageError, match="-1 is not in Discrete"):
        agent.predict(-1)


class Copying(gym.Env):
    """Shows a random observation, and rewards action 5 or 6 as its last component is even or odd."""

    action_space = gym.spaces.Discrete(2, start=5)

    def __init__(self, observation_space):
        self.observation_space = observation_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == 5 + np.ravel(self.shown)[-1] % 2), True, False, {}


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Discrete(3, start=-1),
        gym.spaces.MultiDiscrete([2, 3], start=[1, -2]),
        gym.spaces.MultiBinary(2),
        gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Discrete(3, start=4)]),
    ],
    ids=str,
)
def test_every_discrete_space_is_learned_saved_and_batched(space, tmp_path):
    def parity(observation):
        return np.roll(np.eye(2), np.ravel(observation)[-1] % 2, axis=0)

    UCBVI(Copying(space), 1, seed=0).learn(100).save(tmp_path / "agent")
    for agent in (UCBVI.load(tmp_path / "agent"), LinUCBVI(Copying(space), parity, 1, seed=0).learn(100)):
        assert evaluate_policy(agent, make_vec_env(lambda: Copying(space), n_envs=3), n_eval_episodes=30) == (1, 0)


def test_wrappers_that_may_change_the_task_are_not_trusted():
    class Doubling(gym.Wrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    assert UCBVI(gym.wrappers.ClipReward(gym.make(RIVER), 0, 0.5)).learn(1).regret is None
    with pytest.warns(UserWarning, match="beneath the Doubling wrapper"):
        UCBVI(Doubling(gym.make(RIVER)))


def test_the_logger_gets_returns_and_regret(tmp_path):
    agent = UCBVI(RIVER, seed=0)
    agent.set_logger(configure(str(tmp_path), ["csv"]))
    agent.learn(20, log_interval=10).logger.close()
    _, last = csv.DictReader((tmp_path / "progress.csv").read_text().splitlines())
    assert float(last["regret/cumulative"]) == pytest.approx(agent.regret.sum())
    assert float(last["rollout/ep_rew_mean"]) == pytest.approx(np.mean(agent.episode_returns))
    assert (last["time/episodes"], last["time/total_timesteps"]) == ("20", "400")


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_verbose_and_the_progress_bar_print(capsys):
    UCBVI(RIVER).learn(10, log_interval=5)
    assert capsys.readouterr().out == ""
    UCBVI(RIVER, verbose=1).learn(10, log_interval=5, progress_bar=True)
    printed = capsys.readouterr().out
    assert "ep_rew_mean" in printed
    assert "10/10" in printed


def test_learning_loads_no_heavy_library():
    script = (
        f"import sys; from sb3_explore.tabular import UCBVI; UCBVI({RIVER!r}).learn(1);"
        "print({'torch', 'stable_baselines3', 'matplotlib', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
