"""What a run keeps after a signal, an exception, a NaN or a full disk, and what keeping it costs."""

import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_explore import CountBonus
from sb3_explore.experiments.figures.live import LiveFigure
from sb3_explore.experiments.runs import checkpoint, training
from sb3_explore.experiments.runs.folder import EpisodeWriter, RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard
from tests.cli.commands import checkpoint_of, column, episodes, summary
from tests.cli.tasks import SCRIPTED

TRAIN = ("train", *SCRIPTED, "--exploration", "tabular", "--out", "run", "--set", "policy_kwargs.net_arch=[4]")
NO_LEARNING = ("learning_starts=1e9", "buffer_size=1e4")
RESUME = ("train", "--resume", "--out", "run")


def crash():
    raise ConnectionResetError("The simulator has gone.")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_step_that_it_came_in(cli, at_step, no_figures, number):
    before = signal.signal(number, signal.SIG_DFL)  # the tests may be running under nohup
    at_step[23] = lambda: signal.raise_signal(number)
    status, out, err = cli(*TRAIN)

    assert signal.signal(number, before) == signal.SIG_DFL
    assert (status, "--resume --out run" in out, number.name in err) == (128 + number, True, True)
    assert (checkpoint_of("run")[0].num_timesteps, len(episodes("run")), summary("run")["episodes"]) == (23, 4, 4)


def test_under_nohup_a_run_goes_on(cli, at_step, no_figures):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step[3] = lambda: signal.raise_signal(signal.SIGHUP)
    status = cli(*TRAIN, "--episodes", 2)[0]
    signal.signal(signal.SIGHUP, before)
    assert (status, len(episodes("run"))) == (0, 2)


@pytest.mark.parametrize("algorithm", ["DQN", "PPO", "QRDQN"])
def test_an_exception_in_an_endless_episode_saves_every_step(cli, at_step, no_figures, algorithm):
    at_step[31] = crash
    status, _, err = cli(*TRAIN, "env_kwargs.length=0", "--algorithm", algorithm)
    assert (status, "simulator" in err, checkpoint_of("run")[0].num_timesteps) == (1, True, 30)


@pytest.mark.parametrize("settings", [NO_LEARNING, ("algorithm=A2C", "n_steps=1000")])
def test_kill_9_costs_less_than_a_minute_even_within_one_rollout(cli, at_step, no_figures, monkeypatch, settings):
    seconds, losses = [0], []
    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"monotonic": lambda: seconds[0]}))

    def a_slow_step():
        seconds[0] += 1
        losses.append(seconds[0] - (summary("run")["timesteps"] if Path("run/checkpoint.zip").exists() else 0))

    at_step.update(dict.fromkeys(range(200), a_slow_step) | {200: crash})
    cli(*TRAIN, *settings, "env_kwargs.length=0")
    assert 30 <= max(losses) < 60


def test_checkpoints_go_by_steps_too(cli, at_step, no_figures):
    at_step[2100] = lambda: shutil.copytree("run", "killed") and None
    cli(*TRAIN, *NO_LEARNING, "env_kwargs.length=0", "--timesteps", 2100)
    assert checkpoint_of("killed")[0].replay_buffer.size() == 2000


def test_checkpoints_write_each_row_once_however_many_there_are(cli, no_figures, monkeypatch):
    sizes, save = {}, training.save_checkpoint

    def measure(*arguments):
        save(*arguments)
        sizes.update({path.name: path.stat().st_size for path in Path("run").glob("checkpoint-replay-*")})
        sizes[len(sizes)] = Path("run/checkpoint.zip").stat().st_size

    monkeypatch.setattr(training, "save_checkpoint", measure)
    monkeypatch.setattr(checkpoint.CheckpointSchedule, "is_due", lambda _, episodes, steps: steps % 40 == 36)
    cli(*TRAIN, *NO_LEARNING, "env_kwargs.size=500", "--exploration", "none", "--timesteps", 400)
    parts = [size for name, size in sizes.items() if isinstance(name, str)]
    assert len(parts) == 10
    assert sum(parts) == pytest.approx(400 * 2 * 500 * 4, rel=0.1)
    assert not list(Path("run").glob("checkpoint-*"))


def test_a_fast_run_writes_few_checkpoints():
    schedule, count = checkpoint.CheckpointSchedule(0, 0), 0
    for episode in range(0, 100_000, 10):
        if schedule.is_due(episode, 10 * episode):
            schedule.restart(episode, 10 * episode)
            count += 1
    assert 10 < count < 20


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("step", "change", "settings"),
    [
        (22, {"observation": np.float32([0, np.nan])}, ["normalize=true"]),
        (22, {"observation": np.float32([np.inf, 0])}, ["algorithm=A2C"]),
        (25, {"observation": np.float32([np.nan, 0])}, ["frame_stack=2"]),  # an episode's last
        (22, {"reward": -np.inf}, []),
    ],
)
def test_a_step_that_is_not_finite_reaches_nothing_that_is_saved(cli, at_step, no_figures, step, change, settings):
    at_step[step] = lambda: change
    status, _, err = cli(*TRAIN, *settings, "--episodes", 8)
    assert (status, "not finite" in err, summary("run")["timesteps"]) == (1, True, step - 1)
    at_step.clear()
    assert (cli(*RESUME)[0], len(episodes("run"))) == (0, 8)


def spoil_policy(learner):
    with th.no_grad():
        next(learner.model.policy.parameters()).fill_(np.nan)


def spoil_normalizer(learner):
    learner.model.get_vec_normalize_env().ret_rms.var = np.inf


def spoil_bonus(learner):
    learner.bonus.__class__ = Spoilt


class Spoilt(CountBonus):
    def score(self, batch):
        return np.full(len(batch), np.nan)


@pytest.mark.filterwarnings("ignore:Saving failed")
@pytest.mark.parametrize("spoil", [spoil_policy, spoil_normalizer, spoil_bonus])
def test_a_spoilt_agent_never_replaces_a_sound_one(cli, at_step, no_figures, monkeypatch, spoil):
    cli(*TRAIN, *NO_LEARNING, "normalize=true", "--episodes", 2)
    sound = {name: Path("run", name).read_bytes() for name in ("checkpoint.zip", "model.zip", "vecnormalize.pkl")}
    learners, make = [], training.Learner
    monkeypatch.setattr(training, "Learner", lambda *arguments: learners.append(make(*arguments)) or learners[0])
    at_step[3] = lambda: spoil(learners[0])

    assert cli(*RESUME, "--episodes", 3)[0] == 1
    assert sound == {name: Path("run", name).read_bytes() for name in sound}


def test_a_full_disk_does_not_end_training_and_keeps_what_fits(cli, no_figures, monkeypatch):
    def dump(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pickle.dump", dump)  # replay and the checkpoint
    with pytest.warns(UserWarning, match="checkpoint-replay-1"):
        status, _, err = cli(*TRAIN, *NO_LEARNING, "--episodes", 110)
    assert (status, "No space left on device: 'run/checkpoint.zip'" in err) == (1, True)
    assert (len(episodes("run")), list(Path("run").glob(".*"))) == (110, [])
    assert cli("evaluate", "run", "--last", "--episodes", 1)[0] == 0


def test_a_row_that_does_not_fit_is_left_out_whole_and_written_later(cli):
    resource = pytest.importorskip("resource")
    board, before = Scoreboard(), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer = EpisodeWriter(Path("episodes.csv"), board)
    writer.catch_up()
    board.add(1.5, 5, 12345)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("episodes.csv").stat().st_size + 10, before[1]))
    try:
        with pytest.raises(OSError, match=r"episodes\.csv"):
            writer.catch_up()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert episodes(".") == []
    writer.catch_up()
    assert column(".", "timesteps").tolist() == [12345]


def test_a_failed_figure_is_a_warning(cli, monkeypatch):
    monkeypatch.setattr(LiveFigure, "draw", lambda _: 1 / 0)
    with pytest.warns(UserWarning, match=r"\.png failed"):
        assert cli(*TRAIN, "--episodes", 2)[0] == 0
    assert summary("run")["episodes"] == 2


def test_a_second_writer_changes_nothing(cli, no_figures):
    cli(*TRAIN, "--episodes", 2)
    with RunFolder("run").locked():
        before = {path: path.read_bytes() for path in Path("run").iterdir()}
        for command in (TRAIN, (*RESUME, "--episodes", 3)):
            status, _, err = cli(*command)
            assert (status, "Another process" in err) == (2, True)
        assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_a_run_whose_budget_changed_on_the_way_is_another_experiment(cli, no_figures):
    cli(*TRAIN, "--episodes", 2)
    cli(*RESUME, "--episodes", 4)
    cli(*TRAIN, "--episodes", 4, "--seed", 1, "--out", "straight")
    out = cli("plot", "run", "straight")[1]
    assert (out.count("DQN"), "resumed from=2 episodes" in out) == (2, True)
