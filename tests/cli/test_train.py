import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tomli
from matplotlib.image import imread
from tqdm import tqdm

from sb3_explore import BonusDQN
from sb3_explore.attach.saving import saved_bonus
from sb3_explore.experiments.algorithms import ALGORITHMS, algorithm_class
from sb3_explore.experiments.runs import progress
from tests.cli.commands import QUICK, ROOT, column, episodes, summary


@pytest.mark.slow
def test_bare_train_solves_mountain_car(cli):
    status, out, err = cli("train")
    (folder,) = Path("runs").iterdir()
    returns, result = column(folder, "return"), summary(folder)
    averages = np.convolve(returns, np.ones(100), "valid") / 100

    assert status == 0
    assert averages[-1] >= -110 > averages[:-1].max(initial=-200)
    assert result["solved_at_episode"] == result["episodes"] == len(returns)
    assert result["best_running_average"] == pytest.approx(averages[-1])
    assert result["score"] == 1
    assert result["versions"].keys() >= {"stable-baselines3", "gymnasium", "torch"}
    np.testing.assert_array_equal(returns, -column(folder, "length"))  # no bonus and no scaling
    assert f"solved at episode {len(returns)}" in out
    assert str(folder) in out
    assert "running average" in err
    assert all(imread(folder / name).std() > 0.05 for name in ("return.png", "bonus.png"))

    status, out, _ = cli("evaluate", folder, "--episodes", 20)
    assert status == 0
    assert float(out.split()[2]) > -130


@pytest.mark.slow
def test_the_seed_decides_the_run_and_its_config_repeats_it(cli):
    flags = ("--env", "CartPole-v1", "--episodes", 15)
    cli("train", *flags, "--seed", 3, "--out", "first")
    cli("train", "--config", "first/config.toml", "--out", "again")
    cli("train", *flags, "--seed", 4, "--out", "other")
    first, again = (BonusDQN.load(f"{name}/model.zip").policy.parameters_to_vector() for name in ("first", "again"))

    assert episodes("first") == episodes("again") != episodes("other")
    np.testing.assert_array_equal(first, again)
    assert summary("first")["score"] is summary("first")["best_running_average"] is None


def test_exactly_the_episodes_asked_for_though_sixteen_end_together(cli):
    flags = ("--algorithm", "ppo", "--exploration", "TABULAR", "--episodes", 21, "--figure", "a $b$")
    assert cli("train", *flags, "--set", "n_envs=16", "env_kwargs.max_episode_steps=10", "--out", "run")[0] == 0
    assert column("run", "episode").tolist() == list(range(1, 22))
    assert column("run", "timesteps").tolist() == [160] * 16 + [320] * 5
    assert {path.name for path in Path("run").glob("*.png")} == {"a $b$-return.png", "a $b$-bonus.png"}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_trains_resumes_and_evaluates(cli, algorithm):
    is_continuous = algorithm in ("SAC", "TD3", "DDPG", "TQC", "CrossQ")
    small = (
        ["n_steps=8"] if ALGORITHMS[algorithm].on_policy else ["learning_starts=12", "batch_size=4", "buffer_size=100"]
    )
    small += ["batch_size=8", "n_epochs=1"] if "PPO" in algorithm else ["batch_size=8"] * (algorithm == "TRPO")
    flags = ["--algorithm", algorithm, "--env", "Pendulum-v1" if is_continuous else "CartPole-v1", "--out", "run"]
    flags += [
        "--exploration",
        "tabular",
        "--set",
        *small,
        "n_envs=1",
        "policy_kwargs.net_arch=[4]",
        "env_kwargs.max_episode_steps=4",
    ]

    assert cli("train", *flags, "--episodes", 4)[0] == 0
    assert cli("train", "--out", "run", "--resume", "--episodes", 6)[0] == 0
    assert cli("evaluate", "run", "--episodes", 2)[0] == 0
    assert column("run", "timesteps").tolist() == [4, 8, 12, 16, 20, 24]
    assert saved_bonus(algorithm_class(algorithm).load("run/model.zip")).counts.total() == 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("FrozenLake-v1", []),
        ("Blackjack-v1", []),
        ("sb3_explore/DeepSea-v0", ["env_kwargs.size=4"]),
        ("Acrobot-v1", ["normalize=true", "figure_dimensions=[4, 5]", "env_kwargs.max_episode_steps=9"]),
        ("mountaincar", ["frame_stack=2", "env_kwargs.max_episode_steps=9"]),
        ("MiniGrid-Empty-5x5-v0", ["env_kwargs.max_steps=9", "buffer_size=100", "algorithm=DQN"]),
    ],
)
def test_other_kinds_of_environment(cli, env, settings):
    assert cli("train", "--env", env, "--episodes", 3, "--out", "run", "--set", "learning_starts=4", *settings)[0] == 0
    assert cli("train", "--resume", "--episodes", 4, "--out", "run")[0] == 0
    assert cli("evaluate", "run", "--episodes", 1)[0] == 0
    assert len(episodes("run")) == 4
    assert imread("run/bonus.png").std() > 0.05


def test_a_users_module_and_wrappers_leave_the_environments_own_return(cli):
    Path("my_tasks.py").write_text(
        textwrap.dedent("""
            import gymnasium as gym
            gym.register("Mine-v0", "gymnasium.envs.classic_control:MountainCarEnv")
            class Loud(gym.RewardWrapper):
                def reward(self, reward):
                    return 1000 * reward
        """)
    )
    wrappers = 'wrappers=["my_tasks.Loud", {class = "gymnasium.wrappers.TimeLimit", max_episode_steps = 7}]'
    assert cli("train", "--env", "my_tasks:Mine-v0", "--episodes", 3, "--set", wrappers, "--out", "run")[0] == 0
    assert column("run", "return").tolist() == [-7] * 3


def test_flags_override_the_file_and_the_file_the_preset(cli):
    text = "Seed = 5\r\nepisodes = 9\r\n\r\n  gamma = 0.5\r\ntau = 0.5\r\nexploration = ' None '\r\n"
    Path("mine.toml").write_bytes(text.encode("utf-8-sig"))
    assert cli("train", "--config", "mine.toml", "--timesteps", 40, *QUICK, "tau=.75", "--out", "run")[0] == 0
    config = tomli.loads(Path("run/config.toml").read_text())

    assert (config["seed"], config["gamma"], config["tau"], config["exploration"]) == (5, 0.5, 0.75, "none")
    assert config["policy_kwargs"]["features_extractor_class"].endswith("ScaledExtractor")
    assert config["timesteps"] == 40
    assert "episodes" not in config
    assert not config["stop_when_solved"]


def test_schedules_follow_the_episodes_and_reach_tensorboard(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    schedule = "{start = 0.5, end = 0}"
    flags = ("--algorithm", "PPO", "--episodes", 8, "--set", "env_kwargs.max_episode_steps=4", "n_envs=1", "n_steps=8")
    cli("train", *flags, "batch_size=8", f"bonus_coef={schedule}", f"clip_range={schedule}", "tensorboard_log=logs")
    events = EventAccumulator(str(next(Path("logs").iterdir()))).Reload()
    assert [event.value for event in events.Scalars("bonus/coef")] == [0.375, 0.25, 0.125]
    assert [event.value for event in events.Scalars("train/clip_range")] == [0.375, 0.25]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--env", "MountainCra-v0"], "MountainCar-v0"),
        (["--env", "no_such_module:Task-v0"], "no_such_module"),
        (["--algorithm", "DQM"], "'DQN'"),
        (["--exploration", "rdn"], "'rnd'"),
        (["--set", "learning_rat=0.1"], "'learning_rate'"),
        (["--set", "bonus_kwargs.output_dims=4"], "'output_dim'"),
        (["--set", "policy_kwargs.net_arc=[4]"], "'net_arch'"),
        (["--set", "env_kwargs.colour=1"], "colour"),
        (["--set", "gamma=1.5"], "1.5"),
        (["--set", "learning_rate=-1"], "learning_rate"),
        (["--set", "learning_rate=nan"], "learning_rate"),
        (["--set", "batch_size=0"], "batch_size"),
        (["--set", "batch_size=large"], "large"),
        (["--set", "double_q=3"], "double_q"),
        (["--set", "bonus_coef=-1"], "bonus_coef"),
        (["--set", "figure_dimensions=[0, 2]"], "dimension"),
        (["--set", "gamma"], "KEY=VALUE"),
        (["--episodes", "0"], "episodes"),
        (["--episodes", "many"], "many"),
        (["--episodes", "5", "--timesteps", "5"], "--timesteps"),
        (["--seed", "-1"], "seed"),
        (["--figure", "../up"], "../up"),
        (["--env", "Pendulum-v1", "--algorithm", "DQN"], "Box"),
        (["--algorithm", "SAC"], "Discrete"),
        (["--algorithm", "SAC", "--env", "Pendulum-v1", "--stop-when-solved"], "--target-return"),
        (["--algorithm", "A2C", "--exploration", "tabular", "--set", "bonus_kwargs.select=[5]"], "select"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--resume"], "config.toml"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_writes_nothing(cli, arguments, named):
    status, _, err = cli("train", "--out", "run", *arguments)
    assert status == 2
    assert named in err
    assert len(err.splitlines()) <= 2
    assert not Path("run").exists()


@pytest.mark.parametrize("content", [b"gamma = = 1", "gamma = 0.9".encode("utf-16"), b"gamma = 0.9\nGamma = 0.8"])
def test_a_damaged_settings_file_is_named(cli, content):
    Path("mine.toml").write_bytes(content)
    status, _, err = cli("train", "--config", "mine.toml")
    assert (status, "mine.toml" in err) == (2, True)


def test_another_runs_folder_is_never_overwritten(cli):
    for _ in range(2):
        cli("train", "--episodes", 1, *QUICK)
    first, second = sorted(Path("runs").iterdir())
    before = {file: file.read_bytes() for file in first.iterdir()}

    assert second.name == f"{first.name}-2"
    assert cli("train", "--episodes", 2, *QUICK, "--out", first)[0] == 2
    status, _, err = cli("train", "--resume", "--seed", 1, "--out", first)
    assert (status, "seed was 0" in err) == (2, True)
    assert before == {file: file.read_bytes() for file in first.iterdir()}


@pytest.mark.slow
def test_help_and_the_script_start_without_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", str(ROOT / "scripts" / "explore.py"), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--exploration" in result.stdout
    assert "sb3_explore" in imported
    assert not imported & {"torch", "matplotlib", "optuna"}


@pytest.mark.parametrize(
    ("flags", "choice"),
    [
        (("--env", "Pendulum-v1", "--timesteps", 8), "SAC with tile_count, on 4 environment(s), because replay makes"),
        (("--env", "CartPole-v1", "--timesteps", 8, "--set", "clip_range=0.1"), "because DQN takes no clip_range."),
        (("--env", "CartPole-v1", "--timesteps", 8, "--algorithm", "DQN"), "on 8 environment(s). All"),
    ],
)
def test_it_says_what_it_chose_and_why(cli, flags, choice):
    assert choice in cli("train", *flags)[1]


def test_it_says_once_how_long_the_budget_takes(cli, monkeypatch):
    for name in "_SECONDS_BETWEEN_REPORTS", "_SECONDS_OF_WARM_UP":
        monkeypatch.setattr(progress, name, 0)
    # By this clock, a step takes half a second.
    usual = tqdm.format_dict.fget
    monkeypatch.setattr(tqdm, "format_dict", property(lambda bar: usual(bar) | {"elapsed": bar.n / 2}))
    err = cli("train", "--env", "CartPole-v1", "--timesteps", 360)[2]
    assert re.findall("At this pace.*", err) == ["At this pace, the whole budget takes about 3 minutes."]
