"""Which agent ``evaluate`` plays, how it acts, and what counts as an episode."""

import numpy as np
import pytest

from sb3_explore.experiments import Settings, evaluate
from sb3_explore.experiments.runs.build import make_model
from sb3_explore.experiments.runs.evaluation import evaluation_envs, play
from sb3_explore.tuning.objective import run_cost
from tests.cli.commands import column, summary
from tests.cli.tasks import SCRIPTED

pytestmark = pytest.mark.usefixtures("no_figures")
SMALL = ("--exploration", "none", "--out", "run", "--set", "policy_kwargs.net_arch=[4]")


@pytest.mark.parametrize(
    ("algorithm", "usual", "asked_to_sample"),
    [
        ("DQN", "acted greedily", "epsilon-greedily"),
        ("QRDQN", "acted greedily", "epsilon-greedily"),
        ("TD3", "acted greedily", "acted greedily"),
        ("PPO", "sampled its actions", "sampled its actions"),
        ("SAC", "sampled its actions", "sampled its actions"),
    ],
)
def test_each_family_acts_as_it_was_trained_to_and_says_so(cli, algorithm, usual, asked_to_sample):
    env = "Pendulum-v1" if algorithm in ("TD3", "SAC") else "CartPole-v1"
    cli("train", *SMALL, "env_kwargs.max_episode_steps=20", "--env", env, "--algorithm", algorithm, "--episodes", 1)
    default, greedy, sampled = (
        cli("evaluate", "run", "--episodes", 5, *flag)[1] for flag in ([], ["--greedy"], ["--stochastic"])
    )
    assert (usual in default, "acted greedily" in greedy, asked_to_sample in sampled) == (True, True, True)
    assert default == (greedy if usual == "acted greedily" else sampled)


def test_an_untrained_policy_samples_by_the_seed_unless_it_is_told_to_be_greedy(cli):
    cli("train", *SCRIPTED, *SMALL, "env_kwargs.length=200", "--algorithm", "PPO", "--episodes", 1)
    first, again, other = (evaluate("run", 3, seed)[0].tolist() for seed in (0, 0, 1))
    assert first == again != other
    assert np.mean(first) == pytest.approx(100, abs=20)
    assert evaluate("run", 3, deterministic=True)[0].tolist() != first


@pytest.mark.parametrize(("algorithm", "more"), [("PPO", {"sde_sample_freq": 4}), ("SAC", {"train_freq": 4})])
def test_gsde_draws_its_noise_as_often_as_in_training(algorithm, more, monkeypatch):
    settings = Settings.resolve(
        more, algorithm=algorithm, env="Pendulum-v1", use_sde=True, n_envs=2, env_kwargs={"max_episode_steps": 12}
    )
    model, draws = make_model(settings), []
    actor = model.policy if algorithm == "PPO" else model.actor
    reset_noise = actor.reset_noise
    monkeypatch.setattr(actor, "reset_noise", lambda count: draws.append(count) or reset_noise(count))
    play(model, settings, episodes=2, seed=0, deterministic=False)
    assert draws == [2] * 3


@pytest.mark.parametrize("env", ["CartPole-v1", "MiniGrid-Empty-5x5-v0"])
def test_a_small_network_plays_without_torch(env, monkeypatch):
    settings = Settings.resolve(env=env, algorithm="PPO", n_envs=2)
    model = make_model(settings)
    monkeypatch.setattr(type(model.policy), "predict", None)
    assert len(play(model, settings, episodes=2, seed=0, deterministic=False)[0]) == 2


def test_an_episode_as_long_as_those_of_training_is_not_cut_short(monkeypatch):
    monkeypatch.setattr("sb3_explore.experiments.runs.evaluation.STEP_LIMIT", 10)
    settings = Settings.resolve(env=SCRIPTED[1], env_kwargs={"length": 30})
    model = make_model(settings)
    assert play(model, settings, 1, 0, True)[1].tolist() == [10]
    assert play(model.learn(32), settings, 1, 0, True)[1].tolist() == [30]


@pytest.mark.parametrize("more", [[], ["gymnasium.wrappers.RecordEpisodeStatistics"]])
@pytest.mark.parametrize("length", [5, 6])  # in the longer game, the last step is taken by the wrapper's reset
def test_a_game_of_several_lives_is_one_episode_in_train_evaluate_and_tune(cli, at_step, length, more):
    at_step.update(dict.fromkeys(range(100), lambda: {"reward": 1.0}))
    wrappers = ["tests.cli.tasks.Lives", *more]
    cli("train", *SCRIPTED, *SMALL, f"wrappers={wrappers}", f"env_kwargs.length={length}", "n_envs=2", "--episodes", 4)
    assert column("run", "return").tolist() == column("run", "length").tolist() == [length] * 4
    assert evaluate("run", 3)[0].tolist() == [length] * 3
    settings = Settings.resolve(env=SCRIPTED[1], wrappers=wrappers, env_kwargs={"length": length}, episodes=2)
    assert run_cost(settings, seed=0) == pytest.approx(-length)


def test_a_simulator_that_allows_one_copy_is_trained_judged_evaluated_and_started_from(cli):
    task = ("--env", "tests.cli.tasks:Licensed-v0", "--algorithm", "PPO", "--timesteps", 400)
    assert cli("train", *task, *SMALL, "n_envs=1", "n_steps=16", "batch_size=16", "n_epochs=1")[0] == 0
    assert summary("run")["best_agent"]["judging_steps"] > 0
    assert len(evaluate("run", 12)[0]) == 12
    assert cli("train", "--init", "run", "--timesteps", 8, "--out", "refused", "--set", "normalize=true")[0] == 2
    assert cli("train", "--init", "run", "--timesteps", 8, "--out", "next")[0] == 0


@pytest.mark.parametrize(("vec_env", "n_envs", "copies"), [("dummy", 3, 3), ("dummy", 16, 10), ("subprocess", 4, 1)])
def test_no_more_copies_are_played_than_the_run_had_in_one_process(vec_env, n_envs, copies):
    assert evaluation_envs(Settings.resolve(vec_env=vec_env, n_envs=n_envs), episodes=100).num_envs == copies


def test_tiny_returns_are_printed_as_they_are(cli, at_step):
    at_step.update(dict.fromkeys(range(1000), lambda: {"reward": 1e-9}))
    _, out, err = cli("train", *SCRIPTED, *SMALL, "learning_starts=1e9", "--episodes", 100)
    assert column("run", "return") == pytest.approx([5e-9] * 100, rel=1e-6, abs=0)
    assert "running average 5.00e-09" in out
    assert "running average 5.00e-09" in err
    assert "mean return of 5.00e-09" in out
    assert "Mean return 5.00e-09" in cli("evaluate", "run", "--episodes", 2)[1]
