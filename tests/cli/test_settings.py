"""Booleans, numbers and sizes, wherever a setting may stand."""

from pathlib import Path

import pytest
import tomli
from gymnasium import spaces

from sb3_explore import RND, UsageError
from sb3_explore.experiments import Settings
from sb3_explore.experiments.runs.build import check_arrays
from sb3_explore.experiments.settings.tables import parse_assignment
from tests.cli.commands import ROOT, summary

TRAIN = (
    "train",
    "--env",
    "CartPole-v1",
    "--timesteps",
    5,
    "--out",
    "run",
    "--set",
    "preset=false",
    "exploration=noveld",
)
UNTYPED, WITH_DEFAULTS = (f"tests.cli.tasks:{name}-v0" for name in ("untyped", "with_defaults"))
HER = "replay_buffer_class=stable_baselines3.HerReplayBuffer"


def assert_refused(result, named):
    status, _, err = result
    assert (status, named in err, Path("run").exists()) == (2, True, False), err


@pytest.mark.parametrize("word", ["no", "OFF", '"false"'])
@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ([], "double_q"),
        ([], "normalize"),
        ([], "preset"),
        ([], "bonus_kwargs.episodic"),
        (["--exploration", "episodic_count*rnd"], "bonus_kwargs.episodic_count.first_visit_only"),
        ([], "policy_kwargs.layer_norm"),
        (["--algorithm", "RecurrentPPO"], "policy_kwargs.lstm_kwargs.bias"),
        ([], "policy_kwargs.optimizer_kwargs.amsgrad"),
        ([HER], "replay_buffer_kwargs.copy_info_dict"),
        ([], "replay_buffer_kwargs.handle_timeout_termination"),
        (["--env", "FrozenLake-v1"], "env_kwargs.is_slippery"),
        (["--env", WITH_DEFAULTS], "env_kwargs.windy"),
        (["--env", UNTYPED], "env_kwargs.anything.nested"),
    ],
)
def test_text_never_passes_for_true(cli, flags, name, word):
    assert_refused(cli(*TRAIN, f"{name}={word}", *flags), name)


def test_a_wrappers_switch_and_a_misspelt_word_are_refused_too(cli):
    wrapper = '{class = "stable_baselines3.common.atari_wrappers.AtariWrapper", clip_reward = "no"}'
    assert_refused(cli(*TRAIN, f"wrappers=[{wrapper}]"), "wrappers[0].clip_reward")
    assert_refused(cli(*TRAIN, "env_kwargs.windy=flase", "--env", WITH_DEFAULTS), "env_kwargs.windy")


def test_a_keyword_that_takes_text_may_be_off():
    given = {"mode": "off", "windy": False}
    assert Settings.resolve(env=WITH_DEFAULTS, env_kwargs=given).env_kwargs == given


@pytest.mark.parametrize(("algorithm", "key"), [("A2C", "vff"), ("PPO", "qf"), ("SAC", "vf")])
def test_a_network_that_the_algorithm_does_not_have_is_refused(cli, algorithm, key):
    for form in ("{{pi = [8], {} = [8]}}", "[{{pi = [8], {} = [8]}}]"):
        assert_refused(cli(*TRAIN, f"policy_kwargs.net_arch={form.format(key)}", "--algorithm", algorithm), repr(key))


def test_whole_numbers_in_any_form_from_flags_files_and_set(cli, no_figures):
    Path("mine.toml").write_text("buffer_size = 1e3\nn_envs = 2.0\npolicy_kwargs.net_arch = [1e1]\nreward_coef = 1e1")
    flags = ("--timesteps", "1.6e1", "--seed", "1_000", "--target-return", "-1e2", "--config", "mine.toml")
    nested = ("bonus_kwargs.output_dim=4.0", "env_kwargs.max_episode_steps=5e0", 'train_freq=[2.0, "Step"]')
    assert cli(*TRAIN, *nested, *flags)[0] == 0
    assert cli("evaluate", "run", "--episodes", "1e0", "--seed", "1e3")[0] == 0
    config = tomli.loads(Path("run/config.toml").read_text())

    values = [config[key] for key in ("timesteps", "seed", "buffer_size", "n_envs", "train_freq", "reward_coef")]
    assert repr(values) == "[16, 1000, 1000, 2, [2, 'step'], 10.0]"
    assert repr([config["policy_kwargs"], config["bonus_kwargs"]["output_dim"]]) == "[{'net_arch': [10]}, 4]"
    assert (config["target_return"], summary("run")["timesteps"]) == (-100, 16)


def test_whole_numbers_from_python_and_where_no_type_is_known():
    settings = Settings.resolve(env=WITH_DEFAULTS, episodes=1e3, env_kwargs={"count": 1e2, "noise": 0.5})
    assert repr((settings.episodes, settings.env_kwargs)) == "(1000, {'count': 100, 'noise': 0.5})"
    assert repr(parse_assignment("N=[1e6, 2.5e3, 1e-3, 2.0, 1e30]")) == "{'N': [1000000, 2500, 0.001, 2.0, 1e+30]}"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["buffer_size=1.5"], "1.5"),
        (["env_kwargs.count=1,000", "--env", WITH_DEFAULTS], "env_kwargs.count"),
        (["seed=1", "--timesteps", "2.5"], "2.5"),
        (["seed=1", "--timesteps", "1e30"], "timesteps"),
        *(([f"{name}=1e9"], name) for name in ("batch_size", "n_steps", "frame_stack", "buffer_size", "threads")),
        *(([f"{name}=1e9"], name) for name in ("gradient_steps", "train_freq", "n_envs")),
        (["stats_window_size=1e30"], "stats_window_size"),
        (["n_epochs=1e9", "--algorithm", "PPO"], "n_epochs"),
        (["n_steps=1e6", "n_envs=200", "--algorithm", "A2C"], "n_steps × n_envs"),
        (["batch_size=1e4", "n_steps=1e6"], "batch_size × n_steps"),
        (["batch_size=1e6", "--algorithm", "QRDQN"], "n_quantiles"),
        (["policy_kwargs.net_arch=[1e9]"], "net_arch"),
        (["policy_kwargs.net_arch=[5e4, 5e4]"], "net_arch"),
        (["policy_kwargs.net_arch.vf=[5e4, 5e4]", "--algorithm", "PPO"], "net_arch.vf"),
        (["policy_kwargs.n_critics=1e9", "--algorithm", "SAC"], "n_critics"),
        (["policy_kwargs.lstm_hidden_size=1e6", "--algorithm", "RecurrentPPO"], "lstm_hidden_size"),
        (["env_kwargs.size=1e6", "frame_stack=1e3", "--env", "tests.cli.tasks:Scripted-v0"], "frame_stack"),
    ],
)
def test_a_wrong_count_or_an_absurd_size_exits_2_with_its_cause(cli, arguments, named):
    assert_refused(cli(*TRAIN, *arguments), named)


@pytest.mark.parametrize(
    ("large", "shape"),
    [
        ({"algorithm": "PPO", "n_envs": 1024, "n_steps": 2048, "batch_size": 131_072}, (400,)),
        ({"algorithm": "PPO", "n_envs": 128, "n_steps": 128, "batch_size": 16_384}, (4, 84, 84)),
        ({"buffer_size": 10**7, "batch_size": 8192, "n_steps": 10, "policy_kwargs": {"net_arch": [4096] * 8}}, (400,)),
    ],
)
def test_large_runs_of_a_size_that_people_do_are_within_the_limits(large, shape):
    assert check_arrays(Settings.resolve(large), spaces.Box(0, 1, shape)) is None


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
@pytest.mark.parametrize("method", ["__init__", "build"])
def test_what_a_bonus_refuses_exits_2_before_anything_is_written(cli, monkeypatch, algorithm, method):
    def refuse(self):
        raise UsageError("Too large.")

    monkeypatch.setattr(RND, method, refuse)
    assert_refused(cli(*TRAIN, "tensorboard_log=logs", "--exploration", "rnd", "--algorithm", algorithm), "Too large.")
    assert not list(Path().iterdir())


def test_plot_refuses_a_format_that_needs_tex(cli):
    assert_refused(cli("plot", ROOT / "tests/fixtures/run-format-1", "--out", "run/x.pgf"), "x.pgf")
