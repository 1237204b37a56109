import os
import pickle
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

from sb3_explore import BonusDQN
from sb3_explore.attach.saving import saved_bonus
from sb3_explore.experiments import evaluate
from tests.cli.commands import QUICK, ROOT, as_the_agents, checkpoint_of, column, episodes, start, summary, wait_for

ENDLESS = ("train", "--exploration", "tabular", "--episodes", 10**6, "--out", "run", *QUICK)


def lines(path):
    return path.read_text().count("\n") if path.exists() else 0


@pytest.mark.slow
def test_a_live_run_is_left_alone_and_after_kill_9_it_goes_on_from_its_checkpoint(cli):
    process = start(*ENDLESS)
    wait_for(lambda: lines(Path("run/episodes.csv")) > 130, process)
    status, _, err = cli("train", "--resume", "--out", "run")
    assert (status, "Another process" in err, process.poll()) == (2, True, None)
    process.kill()
    process.communicate()
    written = episodes("run")
    model, board, figures = checkpoint_of("run")

    assert 100 <= len(board) <= len(written)
    assert model.replay_buffer.size() == model.bonus.counts.total() == figures["counts"].sum() == model.num_timesteps

    total = len(written) + 5
    Path("run/.draft-1-checkpoint.zip").touch()
    assert cli("train", "--resume", "--out", "run", "--episodes", total)[0] == 0
    assert column("run", "episode").tolist() == list(range(1, total + 1))
    assert episodes("run")[: len(board)] == written[: len(board)]
    assert np.all(np.diff(column("run", "timesteps")) > 0)
    assert not [*Path("run").glob(".*"), *Path("run").glob("checkpoint-*")]
    resumed, _, _ = checkpoint_of("run")
    assert resumed.bonus.counts.total() == resumed.num_timesteps == summary("run")["timesteps"]
    kept = model.num_timesteps
    np.testing.assert_array_equal(resumed.replay_buffer.observations[:kept], model.replay_buffer.observations[:kept])
    assert np.any(resumed.replay_buffer.observations[kept] != model.replay_buffer.observations[0])


@pytest.mark.slow
def test_a_closed_terminal_saves_every_episode(cli):
    terminal, device = os.openpty()
    process = start(*ENDLESS, "--set", "verbose=1", stdout=device, stderr=device)
    os.close(device)
    wait_for(lambda: os.read(terminal, 10_000) and lines(Path("run/episodes.csv")) > 10, process)
    for _ in range(2):  # one from the kernel, and one from the shell
        process.send_signal(signal.SIGHUP)
    os.close(terminal)

    assert process.wait(60) == 129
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
    assert episodes("run")[:12] == as_the_agents(stored)
    assert checkpoint_of("run")[0].bonus.counts.total() == 140


@pytest.mark.parametrize(
    "name", ["ppo-normalized-0.1", "dqn-episodic-0.1", "sac-callback-0.1", "stopped-format-2", "format-2"]
)
def test_a_stored_run_evaluates_and_resumes_whole(cli, name, no_figures):
    shutil.copytree(ROOT / f"tests/fixtures/run-{name}", "run")
    stored, steps = episodes("run"), summary("run")["timesteps"]
    model, board, figures = checkpoint_of("run")
    assert (model.num_timesteps, figures["counts"].sum(), len(board)) == (steps, steps, len(stored))
    assert saved_bonus(model).is_set_up
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        assert buffer.size() >= steps - 1
        assert buffer.observations[: buffer.size()].any(axis=-1).all()
        assert buffer.episodic_factors.any()
    assert cli("plot", "run")[0] == 0
    assert len(evaluate("run", 2)[0]) == 2

    assert cli("train", "--resume", "--out", "run", "--episodes", len(stored) + 4)[0] == 0
    assert episodes("run")[:-4] == as_the_agents(stored)
    assert summary("run")["best_agent"]["timesteps"] <= summary("run")["timesteps"]
    assert len(evaluate("run", 1)[0]) == 1
    if model.get_vec_normalize_env() is not None:
        count = pickle.loads(Path("run/vecnormalize.pkl").read_bytes()).obs_rms.count
        assert count > model.get_vec_normalize_env().obs_rms.count > steps


def test_a_stored_run_of_two_policies_resumes_with_both(cli, no_figures):
    shutil.copytree(ROOT / "tests/fixtures/run-format-3", "run")
    stored, (model, board, _) = episodes("run"), checkpoint_of("run")
    assert (len(board.agent), len(board.explorer), model.turns.agent_turns) == (60, 24, 60)
    assert model.explorer.parameters_to_vector().sum() == pytest.approx(4.911137)
    assert cli("train", "--resume", "--out", "run", "--timesteps", 2560)[0] == 0
    assert episodes("run")[:84] == stored
    assert len(evaluate("run", 1)[0]) == 1


def test_settings_added_since_a_run_was_stored_change_nothing(cli, added_settings, no_figures):
    for name in ("old", "new"):
        shutil.copytree(ROOT / "tests/fixtures/run-format-1", name)
    assert cli("train", "--resume", "--out", "new", "--episodes", 13)[0] == 0
    assert Path("new/config.toml").read_text().count("added") == 3
    assert cli("plot", "old", "new")[1].count("DQN") == 1
    assert "added was 0" in cli("train", "--resume", "--out", "old", "--set", "added=1")[2]


def test_a_run_folder_from_a_later_release_is_refused(cli):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", "run")
    Path("run/summary.json").write_text('{"format_version": 99}')
    status, _, err = cli("evaluate", "run")
    assert (status, "Upgrade" in err) == (2, True)


def test_a_resumed_run_goes_on_with_its_explorer_and_its_agents_record(cli, no_figures):
    cli("train", "--env", "CartPole-v1", "--algorithm", "PPO", "--timesteps", 2048, "--out", "run")
    before = checkpoint_of("run")[0].turns.history
    cli("train", "--resume", "--timesteps", 4096, "--out", "run")
    after = checkpoint_of("run")[0].turns.history
    assert after[: len(before)] == before != after
