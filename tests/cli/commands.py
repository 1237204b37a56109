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

ROOT = Path(__file__).parents[2]
# Episodes of ten steps, and little training.
QUICK = ("--set", "env_kwargs.max_episode_steps=10", "learning_starts=50", "gradient_steps=1")


def episodes(folder):
    with (Path(folder) / "episodes.csv").open() as file:
        return list(csv.DictReader(file))


def column(folder, name):
    return np.array([float(row[name]) for row in episodes(folder)])


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def start(*arguments, **options):
    """Start the command in a process of its own."""
    command = [sys.executable, "-m", "sb3_explore", *map(str, arguments)]
    environment = os.environ | options.pop("env", {})
    # A test run in the background ignores Ctrl-C, and its children would too.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
