"""Which agent a run keeps. In ``Scripted-v0`` the reward is the action, and here the greedy action is by decree."""

import itertools
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_explore import BonusDQN, FigureCallback
from sb3_explore.cli import main
from sb3_explore.experiments import Settings, evaluate, train
from sb3_explore.experiments.comparing.jobs import is_trained
from sb3_explore.experiments.runs.best import LARGEST_SHARE, SHARE, Candidates, Judge, is_shown_better
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard
from tests.cli.tasks import SCRIPTED, Scripted

GREEDY = {
    "env": SCRIPTED[1],
    "algorithm": "DQN",
    "exploration": "none",
    "preset": False,
    "exploration_initial_eps": 0,
    "exploration_final_eps": 0,
    "learning_starts": 0,
    "buffer_size": 100,
    "policy_kwargs": {"net_arch": [4]},
}


@pytest.fixture(autouse=True)
def _in_a_temporary_folder_without_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FigureCallback, "_open", lambda *_, **__: None)


@pytest.fixture
def run(monkeypatch):
    """Train an agent that is good at the steps in ``good``. ``extra`` is paid by the step, over all environments."""

    def run(good, extra=lambda step: 0, resume=False, spoilt_at=np.inf, **settings):
        def decree(model, *_, **__):
            with th.no_grad():
                bias = 100 if model.num_timesteps in good else -100
                model.q_net.q_net[-1].bias[1] = bias if model.num_timesteps < spoilt_at else np.nan

        def step(env, action):
            observation, reward, *rest = plain_step(env, action)
            return observation, reward + (extra(next(steps)) or 0), *rest

        steps, plain_step = itertools.count(1), Scripted.step
        with monkeypatch.context() as patch:
            patch.setattr(BonusDQN, "train", decree)
            patch.setattr(Scripted, "step", step)
            return train(Settings.resolve(GREEDY, settings), "run", resume)

    return run


def best_and_last():
    return [evaluate("run", 2, last=last)[0].mean() for last in (False, True)]


def test_the_best_agent_outlasts_a_collapse_and_a_resume_with_its_own_normaliser(run, capsys):
    run(range(100, 200), normalize=True, episodes=50)
    verdict = run((), resume=True, normalize=True, episodes=70)["best_agent"]
    assert best_and_last() == [5, 0]
    assert 100 <= verdict["timesteps"] == BonusDQN.load("run/best_model.zip").num_timesteps < 200
    assert [(each["episodes"], each["mean_return"]) for each in verdict["candidates"]] == [(3, 0), (3, 5)]
    normalizer = pickle.loads(Path("run/best_vecnormalize.pkl").read_bytes())
    assert round(normalizer.obs_rms.count) == verdict["timesteps"] + 1
    assert not list(Path("run").glob("checkpoint-*"))

    main(["train", "--resume", "--out", "run"])
    assert f"the agent of step {verdict['timesteps']}, with a mean return of 5.00" in capsys.readouterr().out
    assert best_and_last() == [5, 0]


@pytest.mark.parametrize(
    "extra",
    [lambda step: -0.1 * step, lambda step: 0.1 * step, lambda step: 1e5 * (step % 97 == 0)],
    ids=["growing cost", "growing income", "jackpots"],
)
def test_rewards_that_no_action_earns_do_not_unseat_a_better_last_agent(run, extra):
    verdict = run(range(980, 2000), extra, timesteps=1000)["best_agent"]
    assert (verdict["timesteps"], best_and_last()) == (1000, [5, 5])
    assert 0 < verdict["judging_steps"] <= SHARE * 1000


def test_a_jackpot_in_training_does_not_hide_the_good_agent(run):
    run(range(400, 600), lambda step: 1e5 * (step == 150), timesteps=1000)
    assert best_and_last() == [5, 0]


def test_a_collapse_after_the_last_training_episode_is_found(run):
    run(range(1000), timesteps=1000)
    assert best_and_last() == [5, 0]


@pytest.mark.parametrize("settings", [{"timesteps": 40}, {"timesteps": 400, "env_kwargs": {"length": 0}}])
def test_with_too_few_episodes_to_pay_for_judging_the_last_is_kept(run, settings):
    verdict = run(range(20), **settings)["best_agent"]
    assert verdict == {"timesteps": settings["timesteps"], "judging_steps": 0, "candidates": []}
    assert Path("run/best_model.zip").read_bytes() == Path("run/model.zip").read_bytes()


def test_judging_ends_though_its_episodes_do_not(run, monkeypatch):
    reset, episodes = Scripted.reset, itertools.count()

    def ever_longer(env, **kwargs):
        env._length = 5 if next(episodes) < 100 else 0
        return reset(env, **kwargs)

    monkeypatch.setattr(Scripted, "reset", ever_longer)
    verdict = run(range(200), timesteps=500, env_kwargs={"max_episode_steps": 10**9})["best_agent"]
    assert (verdict["timesteps"], verdict["judging_steps"]) == (500, LARGEST_SHARE * 500 + 1)


@pytest.mark.parametrize("stop_at", [400, 505], ids=["in training", "in judging"])
def test_a_stopped_run_keeps_its_candidates_for_the_resume(run, stop_at):
    with pytest.raises(KeyboardInterrupt):
        run(range(100, 200), lambda step: step == stop_at and signal.raise_signal(signal.SIGTERM), timesteps=500)
    assert (RunFolder("run").read_summary()["best_agent"], best_and_last()) == (None, [0, 0])
    assert not is_trained(RunFolder("run"), Settings.resolve(GREEDY, timesteps=500))  # so a comparison resumes it
    run((), resume=True, timesteps=500)
    assert best_and_last() == [5, 0]


def test_a_run_that_diverges_keeps_its_best_agent(run):
    with pytest.raises(FloatingPointError):
        run(range(100, 200), spoilt_at=600, timesteps=700)
    assert best_and_last() == [5, 0]


def test_an_error_in_judging_is_a_warning_and_keeps_the_last(run):
    with pytest.warns(UserWarning, match="Judging the best agent failed"):
        assert run(range(200), lambda step: step > 500 and 1 / 0, timesteps=500)["best_agent"]["timesteps"] == 500


def test_all_play_the_same_seeds_and_training_is_as_it_is_with_no_judging(monkeypatch):
    reset, seeds = Scripted.reset, []
    monkeypatch.setattr(Scripted, "reset", lambda env, seed=None, options=None: seeds.append(seed) or reset(env, seed))
    small = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy": "MlpGruPolicy"}
    settings = Settings.resolve(small, env=SCRIPTED[1], algorithm="PPO", timesteps=320, preset=False)
    train(settings, "judged")
    first, *judging = [seed for seed in seeds if seed is not None]
    assert (len(set(judging)), judging[::2], first in judging) == (3, judging[1::2], False)

    monkeypatch.setattr(Candidates, "update", lambda *_: None)
    monkeypatch.setattr(Judge, "judge", lambda *_: None)
    train(settings, "plain")
    assert Path("judged/episodes.csv").read_text() == Path("plain/episodes.csv").read_text()


def test_the_players_are_loaded_without_the_bonus_and_the_winner_keeps_it(run, monkeypatch):
    race, bonuses = Judge._race, []

    def noting_bonuses(judge, models):
        bonuses.extend(model.bonus for model in models.values())
        race(judge, models)

    monkeypatch.setattr(Judge, "_race", noting_bonuses)
    verdict = run(range(100, 200), exploration="tabular", timesteps=500)["best_agent"]
    assert (bonuses, verdict["timesteps"] < 200) == ([None, None], True)
    assert BonusDQN.load("run/best_model.zip").bonus.is_set_up


OFF_POLICY = {"learning_starts": 10**6, "buffer_size": 400}
SWING = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}}
OWN = "tests.cli.tasks:Own-v0"


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Judging")
@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "RecurrentPPO", "n_steps": 64, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4}},
        {"algorithm": "MaskablePPO", "n_steps": 64, "n_epochs": 1},
        {"algorithm": "QRDQN", "exploration": "tabular", "wrappers": ["tests.cli.tasks.Lives"]} | OFF_POLICY,
        {"algorithm": "SAC", "use_sde": True, "normalize": True, "frame_stack": 2} | SWING | OFF_POLICY,
        {"algorithm": "CrossQ", "policy_kwargs": {"net_arch": [4]}} | SWING | OFF_POLICY,
        {"env": OWN, "env_kwargs": {"kind": "image"}, "normalize": True} | OFF_POLICY,
        {"env": OWN, "env_kwargs": {"kind": "goal"}, "replay_buffer_class": "stable_baselines3.HerReplayBuffer"}
        | OFF_POLICY,
    ],
)
def test_every_kind_of_agent_can_be_judged(settings):
    common = {"env": SCRIPTED[1], "algorithm": "DQN", "exploration": "none", "preset": False, "timesteps": 320}
    verdict = train(Settings.resolve(common, settings), "run")["best_agent"]
    assert [(each["episodes"], each["mean_length"]) for each in verdict["candidates"]] == [(3, 5)] * 2


def nominees(values, **target):
    """Return the episodes after which the nominees were copied, and how many copies were made."""
    board, copies = Scoreboard(**target), []
    candidates = Candidates(RunFolder("run"), None, board)
    for value in values:
        board.add(value, value, len(board) + 1)
        candidates.update(len(board), lambda: copies.append(None))
    return candidates.nominate(len(board) + 1), len(copies)


@pytest.mark.parametrize("stretch", [10, 100, 10_000])
def test_the_first_nominee_is_from_the_good_stretch_and_copies_are_few(stretch):
    (first, *_), copies = nominees([0] * stretch + [1] * stretch + [0] * stretch)
    assert stretch < first < 2 * stretch - 1
    assert copies < 90


def test_the_explorers_episodes_neither_nominate_a_copy_nor_cause_one():
    board = Scoreboard()
    candidates = Candidates(RunFolder("run"), None, board)
    for _ in range(50):
        board.add(0, 1, len(board) + 1, "explorer")
        candidates.update(len(board), lambda: None)
    assert candidates.nominate(len(board) + 1) == []
    for own, explorers in [(0, 9)] * 50 + [(1, -9)] * 50 + [(0, 9)] * 50:
        board.add(explorers, 1, len(board) + 1, "explorer")
        board.add(own, 7, len(board) + 1)
        candidates.update(len(board), lambda: None)
    first, *_ = candidates.nominate(len(board) + 1)
    assert 150 < first < 250
    assert set(candidates.lengths_around(first)) == {7}


def test_with_a_target_length_shorter_is_better():
    assert 50 < nominees([9] * 50 + [5] * 50 + [20] * 50, target_length=1)[0][0] < 100


def test_under_a_growing_cost_one_nominee_is_late():
    assert max(nominees(range(0, -1000, -1))[0]) >= 500


@pytest.mark.parametrize("rounds", [3, 10, 50])
def test_an_equal_agent_seldom_wins_by_luck_and_never_by_one_jackpot(rounds):
    noise = np.random.default_rng(0).normal(size=(1000, rounds))
    assert np.mean([is_shown_better(leads) for leads in noise.tolist()]) == pytest.approx(0.05, abs=0.02)
    assert not is_shown_better([1e9] + [0] * (rounds - 1))
    assert not is_shown_better([0] * rounds)
    assert is_shown_better([1e-12] * rounds)
