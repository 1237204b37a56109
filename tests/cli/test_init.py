import shutil
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_explore import Transitions
from sb3_explore.attach.saving import saved_bonus
from sb3_explore.experiments import Settings
from sb3_explore.experiments.runs.agents import inherited_settings
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.learning import Learner
from tests.cli.commands import ROOT, checkpoint_of, episodes, summary
from tests.cli.tasks import SCRIPTED

pytestmark = pytest.mark.usefixtures("no_figures")
FIRST = ("train", *SCRIPTED, "--timesteps", 64, "--out", "first", "--set", "policy_kwargs.net_arch=[4]")
SECOND = ("train", "--init", "first", "--timesteps", 20, "--out", "second", "--set", "preset=false")
POINTS = np.float32([[0.1, 0.2], [-0.5, 0.9]])


@pytest.mark.parametrize(
    ("algorithm", "bonus", "more"),
    [("PPO", "rnd", "n_steps=16"), ("DQN", "noveld", "learning_starts=8"), ("A2C", "episodic_count*rnd", "n_steps=8")],
)
def test_the_new_agent_and_its_bonus_start_where_the_others_ended(cli, algorithm, bonus, more):
    cli(*FIRST, more, "normalize=true", "--algorithm", algorithm, "--exploration", bonus)
    old, given = checkpoint_of("first")[0], {"init": "first", "seed": 1}
    with Learner(Settings.resolve(inherited_settings(given), given)) as learner:
        new, steps = learner.model, Transitions(POINTS, np.arange(2), POINTS[::-1].copy())

    assert new.num_timesteps == 0
    np.testing.assert_array_equal(new.policy.parameters_to_vector(), old.policy.parameters_to_vector())
    np.testing.assert_array_equal(learner.bonus.score(steps), saved_bonus(old).score(steps))
    np.testing.assert_array_equal(new.env.normalize_obs(POINTS), old.env.normalize_obs(POINTS))
    if algorithm == "PPO":
        assert new.bonus_critic(th.tensor(POINTS)).tolist() == old.bonus_critic(th.tensor(POINTS)).tolist() != [[0]] * 2
        assert new.intrinsic_reward.scale.steps == 0 < old.intrinsic_reward.scale.steps  # a new task, a new search


def test_exploring_first_and_learning_the_task_later(cli):
    cli(*FIRST, "reward_coef=0", "bonus_kwargs.bins=3", "--exploration", "tabular")
    before = {path: path.read_bytes() for path in Path("first").iterdir()}
    assert cli(*SECOND)[0] == 0
    assert (summary("second")["timesteps"], len(episodes("second"))) == (20, 4)
    assert (RunFolder("second").read_config()["reward_coef"], checkpoint_of("second")[0].bonus.counts.total()) == (
        1,
        84,
    )
    assert cli(*SECOND, "--exploration", "simhash", "--out", "other")[0] == 0
    assert checkpoint_of("other")[0].bonus.counts.total() == 20
    assert before == {path: path.read_bytes() for path in Path("first").iterdir()}

    shutil.rmtree("first")
    assert cli("train", "--resume", "--out", "second", "--timesteps", 28)[0] == 0
    assert checkpoint_of("second")[0].bonus.counts.total() == 92


def test_the_seed_is_the_new_runs_own(cli):
    cli(*FIRST)
    for seed, out in (1, "a"), (1, "b"), (2, "c"):
        cli(*SECOND, "--seed", seed, "--out", out)
    a, b, c = (checkpoint_of(out)[0].replay_buffer.observations[:20].tolist() for out in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["env_kwargs.size=3"], "observation space is Box(-1.0, 1.0, (2,)"),
        (["--env", "CartPole-v1"], "observation space"),
        (["--algorithm", "A2C"], "algorithm was DQN"),
        (["policy_kwargs.activation_fn=Tanh"], "activation_fn"),
        (["deep_exploration=true"], "deep_exploration"),
        (["bonus_kwargs.bins=7"], "bonus_kwargs.bins"),
        (["--init", "nowhere"], "nowhere is not a run folder"),
    ],
)
def test_what_does_not_match_is_named_and_nothing_is_written(cli, change, named):
    cli(*FIRST, "--exploration", "tabular")
    status, _, err = cli(*SECOND, *change)
    assert (status, named in err, Path("second").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["format-1", "ppo-normalized-0.1", "sac-callback-0.1", "stopped-format-2", "format-2"])
def test_a_stored_run_can_be_started_from(cli, name):
    shutil.copytree(ROOT / f"tests/fixtures/run-{name}", "first")
    given = {"init": "first"}
    with Learner(Settings.resolve(inherited_settings(given), given)) as learner:
        weights = learner.model.policy.parameters_to_vector()
    np.testing.assert_array_equal(weights, checkpoint_of("first")[0].policy.parameters_to_vector())


@pytest.mark.parametrize(
    ("env", "algorithm", "setting", "change"),
    [
        ("Pendulum-v1", "SAC", "use_sde=true", "use_sde=false"),
        ("Pendulum-v1", "A2C", "use_sde=true", "use_sde=false"),
        ("CartPole-v1", "DQN", "deep_exploration=true", "prior_scale=2"),
        ("CartPole-v1", "A2C", "vec_wrappers=[{class='stable_baselines3.common.vec_env.VecFrameStack',n_stack=2}]", ""),
    ],
)
def test_whatever_shapes_the_network_carries_over_and_a_change_is_named(cli, env, algorithm, setting, change):
    cli("train", "--env", env, "--algorithm", algorithm, "--timesteps", 8, "--out", "first", "--set", setting)
    second = ("train", "--init", "first", "--timesteps", 8)
    assert cli(*second, "--out", "second")[0] == 0
    if change:
        status, _, err = cli(*second, "--out", "third", "--set", change)
        assert (status, change.partition("=")[0] in err, "damaged" in err) == (2, True, False)


@pytest.mark.parametrize(("n_envs", "env"), [(1, "MountainCar-v0"), (2, "CartPole-v1")])
def test_the_number_of_environments_carries_over(cli, n_envs, env):
    cli(
        "train",
        "--env",
        "CartPole-v1",
        "--algorithm",
        "PPO",
        "--timesteps",
        8,
        "--out",
        "a",
        "--set",
        f"n_envs={n_envs}",
    )
    assert inherited_settings({"init": "a", "env": env})["n_envs"] == n_envs


def test_a_task_that_needs_keywords_and_a_weight_in_its_units_carry_over(cli):
    flags = ("--env", "tests.cli.tasks:sized-v0", "--timesteps", 8, "--set", "env_kwargs.size=3", "bonus_coef=0.1")
    assert (
        cli("train", *flags, "--out", "first")[0]
        == cli("train", "--init", "first", "--timesteps", 8, "--out", "b")[0]
        == 0
    )
    assert [checkpoint_of(name)[0].normalize_reward for name in ("first", "b")] == [False, False]
