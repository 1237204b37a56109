from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from sb3_explore.experiments import evaluate
from sb3_explore.experiments.runs import evaluation
from tests.cli.tasks import SCRIPTED

pytestmark = pytest.mark.usefixtures("no_figures")
TRAIN = ("train", "--algorithm", "A2C", "--exploration", "none", "--episodes", 1, "--out", "run")
SEA = ("--env", "sb3_explore/DeepSea-v0", "--set", "env_kwargs.size=10")


def agents_rows(path):
    """Return the row of DeepSea's one white cell in each frame, or None once it has gone."""
    with Image.open(path) as film:
        frames = [np.asarray(frame.convert("L"))[::30, ::30] > 200 for frame in ImageSequence.Iterator(film)]
    return [int(frame.any(axis=1).argmax()) if frame.any() else None for frame in frames]


def test_the_video_shows_one_episode_from_first_to_last_and_changes_no_result(cli):
    cli(*TRAIN, *SEA, "frame_stack=2")
    status, out, _ = cli("evaluate", "run", "--episodes", 3, "--video", "films/v.gif")
    assert (status, agents_rows("films/v.gif")) == (0, [*range(10), None])
    assert out == cli("evaluate", "run", "--episodes", 3)[1] + "Video: films/v.gif\n"


def test_a_long_episode_is_thinned_evenly(cli, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_FRAMES", 4)
    cli(*TRAIN, *SEA)
    evaluate("run", 1, video="v.gif")
    assert agents_rows("v.gif") == [0, 4, 8, None]


@pytest.mark.parametrize(("task", "file", "named"), [(SEA, "v.mp4", ".gif"), (SCRIPTED, "v.gif", "rgb_array")])
def test_a_video_that_cannot_be_made_is_refused(cli, task, file, named):
    cli(*TRAIN, *task)
    status, _, err = cli("evaluate", "run", "--video", file)
    assert (status, named in err, Path(file).exists()) == (2, True, False)
