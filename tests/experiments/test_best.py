import io
import zipfile

import numpy as np
import pytest

from sb3_explore.experiments.runs.agents import SavedAgent
from sb3_explore.experiments.runs.best import BestAgent
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard


def agent_after(episodes):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("episodes", str(episodes))
    return SavedAgent(file.getvalue(), None)


def best_of(folder, values, earlier=(), is_erratic=False, **target):
    """Return after how many episodes the best agent was taken. Each value is a return and a length."""
    board, files = Scoreboard(**target), RunFolder(folder).best
    for value in earlier:
        board.add(value, value, 0)
    best = BestAgent(files, board, lambda: agent_after(len(board)), is_erratic)
    for value in values:
        board.add(value, value, 0)
        best.update()
    best.finish(agent_after(len(board)))
    best.write(None)
    return int(zipfile.ZipFile(files.model).read("episodes"))


@pytest.mark.parametrize("stretch", [10, 100, 1000])
def test_the_best_is_from_within_the_good_stretch_and_not_from_its_end(tmp_path, stretch):
    assert stretch < best_of(tmp_path, [0] * stretch + [1] * stretch + [0] * stretch) < 2 * stretch - 2


@pytest.mark.parametrize("values", [range(2), range(40), range(500), [0.1] * 200])
@pytest.mark.parametrize("is_erratic", [False, True])
def test_in_a_run_that_never_gets_worse_the_last_is_the_best(tmp_path, values, is_erratic):
    assert best_of(tmp_path, values, is_erratic=is_erratic) == len(values)


def test_with_a_target_length_shorter_is_better(tmp_path):
    assert 50 < best_of(tmp_path, [9] * 50 + [5] * 50 + [20] * 50, target_length=1) < 100


def test_a_lucky_start_does_not_stand_even_across_a_resume(tmp_path):
    best_of(tmp_path, [1, 1])
    assert best_of(tmp_path, [0] * 100 + [0.6] * 100, earlier=[1, 1]) > 100


def test_a_best_agent_from_after_the_checkpoint_is_kept_until_it_is_beaten(tmp_path):
    assert best_of(tmp_path, [0] * 50 + [1] * 50) == 100
    assert best_of(tmp_path, [0.5] * 100, earlier=[0] * 50) == 100
    assert best_of(tmp_path, [2] * 100, earlier=[0] * 50) == 150


def test_an_erratic_agent_is_taken_between_two_good_episodes(tmp_path):
    for seed in range(10):
        values = [*(np.random.default_rng(seed).random(300) < 0.6), *[0] * 100]
        episodes = best_of(tmp_path / str(seed), values, is_erratic=True)
        assert values[episodes - 1] == values[episodes] == 1
