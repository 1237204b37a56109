import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli
from stable_baselines3 import HerReplayBuffer

from sb3_explore.experiments import Settings, evaluate, train
from tests.cli.commands import ROOT, column, episodes
from tests.cli.tasks import LEARN, OWN

TRAIN = ("train", *OWN, "--out", "run")
HER = ("env_kwargs.kind=goal", "replay_buffer_class=stable_baselines3.HerReplayBuffer")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "keys"), [("mixed", ["place"]), ("image", None)])
def test_normalize_leaves_categories_and_images_alone(cli, kind, keys):
    assert cli(*TRAIN, "--set", *LEARN, f"env_kwargs.kind={kind}", "normalize=true")[0] == 0
    assert cli("train", "--resume", "--out", "run", "--episodes", 5)[0] == 0
    normalizer = pickle.loads(Path("run/vecnormalize.pkl").read_bytes())
    assert (normalizer.norm_obs, normalizer.norm_obs_keys) == (keys is not None, keys)
    assert evaluate("run", 1)[0].tolist() == [5]


class OwnHer(HerReplayBuffer):
    pass


def test_her_may_start_before_an_episode_ends_unless_it_is_the_users_own(cli):
    early = "learning_starts=1", "train_freq=1", "buffer_size=100"
    status, _, err = cli(*TRAIN, "--set", *HER, *early, f"replay_buffer_class={__name__}.OwnHer")
    assert (status, "learning_starts" in err, Path("run").exists()) == (2, True, False)
    assert cli(*TRAIN, "--set", *HER, *early)[0] == 0


def test_a_run_that_fails_at_once_leaves_the_users_folder_as_it_was(cli):
    Path("run").mkdir()
    assert cli(*TRAIN, "--set", "env_kwargs.nan_at=1")[0] == 1
    assert list(Path("run").iterdir()) == []


@pytest.mark.parametrize("algorithm", ["QRDQN", "A2C"])
def test_a_nan_reward_stops_a_stock_algorithm_with_no_bonus(cli, algorithm):
    status, _, err = cli(*TRAIN, "--algorithm", algorithm, "--exploration", "none", "--set", "env_kwargs.nan_at=7")
    assert (status, "reward that is not finite" in err) == (1, True)
    assert column("run", "return").tolist() == [5]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("algorithm", "settings"), [("QRDQN", LEARN), ("A2C", ())])
def test_a_stock_algorithm_that_diverges_exits_1_and_saves_no_agent(cli, algorithm, settings):
    flags = ("--algorithm", algorithm, "--exploration", "none", "--set", "learning_rate=1e30", *settings)
    status, _, err = cli(*TRAIN, *flags)
    assert (status, "diverged" in err, Path("run/checkpoint.zip").exists()) == (1, True, False)


def test_a_wrapper_that_records_episodes_of_its_own(cli):
    assert cli(*TRAIN, "--set", 'wrappers=["gymnasium.wrappers.RecordEpisodeStatistics"]')[0] == 0
    assert column("run", "return").tolist() == [5] * 4


def test_none_numpy_numbers_and_paths_from_python_survive_the_config(tmp_path):
    given = {"env_kwargs": {"option": None}, "seed": np.int64(3), "tensorboard_log": tmp_path / "logs"}
    train(Settings.resolve(given, env=OWN[1], episodes=1), tmp_path / "run")
    config = tomli.loads((tmp_path / "run/config.toml").read_text())
    assert (config["seed"], config["tensorboard_log"]) == (3, str(tmp_path / "logs"))
    assert evaluate(tmp_path / "run", 1)[0].tolist() == column(tmp_path / "run", "return").tolist() == [10]


def test_a_budget_from_set_goes_on_past_the_target_as_one_from_a_flag_does(cli):
    flags = ("--exploration", "none", "--episodes", 200, "--target-return", 5, "--stop-when-solved")
    cli(*TRAIN, *flags, "--set", "learning_starts=9999")
    assert len(episodes("run")) == 100
    assert cli("train", "--resume", "--out", "run", "--set", "episodes=102")[0] == 0
    assert len(episodes("run")) == 102


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["env_kwargs.kind=mixed", "frame_stack=2"], "frame_stack"),
        (["env_kwargs.kind=tiny", "preset=false"], "'view'"),
        (["tensorboard_log=true"], "tensorboard_log"),
        (["figure_dimensions=[0, [1]]"], "dimension"),
        (["policy=os.path"], "os.path"),
        (["policy_kwargs.net_arch=64,64"], "net_arch"),
        (["policy_kwargs.net_arch=[0]"], "net_arch"),
        (["bonus_kwargs=none"], "bonus_kwargs"),
        (['wrappers=[{class = "gymnasium.wrappers.FrameStackObservation", stack_size = 0}]'], "stack_size"),
        (["n_envs=2", 'train_freq=[1, "episode"]'], "train_freq"),
        (["seed=1", "--config", ""], "Cannot read"),
    ],
)
def test_a_wrong_setting_exits_2_with_its_cause(cli, arguments, named):
    status, _, err = cli(*TRAIN, "--set", *arguments)
    assert (status, named in err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("name", "text", "named"),
    [
        ("summary.json", '{"format_version": "1"}', "format_version"),
        ("summary.json", '"text"', "format_version"),
        ("config.toml", 'algorithm = "DQN"\nexploration = "rnd"\nenv = "a"\ntarget_return = "high"', "'high'"),
        ("episodes.csv", "episode,return,length,timesteps\n1,nan,5,5", "Line 2"),
        ("episodes.csv", "episode;return;length;timesteps\n1;5;5;5", "comma-separated"),
    ],
)
def test_plot_names_what_is_wrong_in_an_edited_file(cli, name, text, named):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    Path("run", name).write_text(text)
    status, _, err = cli("plot", "run")
    assert (status, name in err, named in err) == (2, True, True)


def test_plot_groups_seeds_that_ran_on_different_devices(cli):
    for name in ("one", "two"):
        shutil.copytree(ROOT / "tests/fixtures/run-format-1", name)
    config = Path("two/config.toml")
    config.write_text('device = "cuda"\n' + config.read_text())
    assert cli("plot", "one", "two")[1].count("DQN") == 1
