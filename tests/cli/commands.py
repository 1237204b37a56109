"""Small pieces that the tests of several commands use."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from sb3_explore.experiments import Settings
from sb3_explore.experiments.runs.checkpoint import load_checkpoint
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard

ROOT = Path(__file__).parents[2]
# Episodes of ten steps, and little training.
QUICK = ("--set", "env_kwargs.max_episode_steps=10", "learning_starts=50", "gradient_steps=1")


def rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def episodes(folder):
    return rows(Path(folder) / "episodes.csv")


def as_the_agents(stored):
    """Return rows that name no player as a resumed run writes them."""
    return [row | {"player": "agent"} for row in stored]


def column(folder, name):
    return np.array([float(row[name]) for row in episodes(folder)])


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def checkpoint_of(path):
    folder, board = RunFolder(path), Scoreboard()
    model, figures = load_checkpoint(folder, Settings.resolve(folder.read_config()), board)
    return model, board, figures


def start(*arguments, **options):
    """Start the command in a process of its own."""
    command = [sys.executable, "-m", "sb3_explore", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    # A test run in the background or under nohup ignores these, and its children would too.
    options["preexec_fn"] = lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(command, env=environment, text=True, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
