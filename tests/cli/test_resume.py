import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sb3_explore import BonusDQN
from sb3_explore.experiments import Settings
from sb3_explore.experiments.checkpoint import load_checkpoint
from sb3_explore.experiments.folder import RunFolder
from sb3_explore.experiments.scores import Scoreboard
from tests.cli.commands import QUICK, ROOT, column, episodes, start, summary, wait_for

ENDLESS = ("train", "--exploration", "tabular", "--episodes", 10**6, "--out", "run", *QUICK)


def lines(path):
    return path.read_text().count("\n") if path.exists() else 0


def checkpoint_of(path):
    folder, board = RunFolder(path), Scoreboard()
    model, figures = load_checkpoint(folder, Settings.resolve(folder.read_config()), board)
    return model, board, figures


def test_after_kill_9_the_run_goes_on_from_its_checkpoint(cli):
    process = start(*ENDLESS)
    wait_for(lambda: lines(Path("run/episodes.csv")) > 130, process)
    process.kill()
    process.communicate()
    written = episodes("run")
    model, board, figures = checkpoint_of("run")

    assert len(board) % 100 < 10
    assert model.replay_buffer.size() == model.bonus.counts.total() == figures["counts"].sum() == model.num_timesteps
    assert Path("run/return.png").exists()

    total = len(written) + 5
    assert cli("train", "--resume", "--out", "run", "--episodes", total)[0] == 0
    assert column("run", "episode").tolist() == list(range(1, total + 1))
    assert episodes("run")[: len(board)] == written[: len(board)]
    assert np.all(np.diff(column("run", "timesteps")) > 0)
    resumed, _, _ = checkpoint_of("run")
    assert resumed.bonus.counts.total() == resumed.num_timesteps == summary("run")["timesteps"]
    kept = model.num_timesteps
    np.testing.assert_array_equal(resumed.replay_buffer.observations[:kept], model.replay_buffer.observations[:kept])
    assert np.any(resumed.replay_buffer.observations[kept] != model.replay_buffer.observations[0])


def test_ctrl_c_saves_every_episode(cli):
    process = start(*ENDLESS)
    wait_for(lambda: lines(Path("run/episodes.csv")) > 10, process)
    process.send_signal(signal.SIGINT)
    out = process.communicate()[0]

    assert process.returncode == 130
    assert "--resume --out run" in out
    assert "Traceback" not in out
    assert len(checkpoint_of("run")[1]) == len(episodes("run")) == summary("run")["episodes"]


def test_a_run_killed_before_its_first_checkpoint_starts_again(cli):
    cli("train", "--episodes", 3, *QUICK, "--out", "run")
    whole = episodes("run")
    Path("run/checkpoint.zip").unlink()
    assert cli("train", "--resume", "--out", "run")[0] == 2  # it has results, which a fresh start would destroy

    Path("run/summary.json").unlink()
    assert cli("train", "--resume", "--out", "run")[0] == 0
    assert episodes("run") == whole


def test_resuming_a_finished_run_adds_nothing(cli):
    cli("train", "--episodes", 3, *QUICK, "--out", "run")
    before = episodes("run"), summary("run")
    assert cli("train", "--episodes", 3, *QUICK, "--out", "run", "--resume")[0] == 0
    assert (episodes("run"), summary("run")) == before


def test_a_checkpoint_holds_only_the_filled_part_of_replay(cli):
    cli("train", "--episodes", 3, *QUICK, "buffer_size=1000000", "--out", "run")
    assert zipfile.ZipFile("run/checkpoint.zip").getinfo("state.pkl").file_size < 100_000


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("checkpoint.zip", ["train", "--resume", "--out"]),
        ("model.zip", ["evaluate"]),
        ("summary.json", ["evaluate"]),
        ("episodes.csv", ["plot"]),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(cli, name, command):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    path = Path("run", name)
    path.write_bytes(path.read_bytes()[:40])
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    status, _, err = cli(*command, "run")
    assert (status, name in err) == (2, True)
    assert before == {file: file.read_bytes() for file in Path("run").iterdir()}


def test_a_run_folder_of_format_1_opens_whole(cli):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    stored = episodes("run")
    assert BonusDQN.load("run/model.zip").bonus.counts.total() == summary("run")["timesteps"] == 120
    assert cli("evaluate", "run", "--episodes", 1)[0] == 0
    assert cli("plot", "run")[0] == 0
    assert cli("train", "--resume", "--out", "run", "--episodes", 14)[0] == 0
    assert episodes("run")[:12] == stored
    assert checkpoint_of("run")[0].bonus.counts.total() == 140


def test_a_run_folder_from_a_later_release_is_refused(cli):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    Path("run/summary.json").write_text('{"format_version": 99}')
    status, _, err = cli("evaluate", "run")
    assert (status, "Upgrade" in err) == (2, True)
