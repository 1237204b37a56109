from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore.experiments import Settings, compare, evaluate
from sb3_explore.experiments.comparing.packing import PackedRun, pack, unpack
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import EXPLORER, Scoreboard
from sb3_explore.tuning.objective import cost
from tests.cli.commands import episodes, rows, summary

pytestmark = pytest.mark.usefixtures("no_figures")


class EveryFourth(gym.Env):
    """Each episode is one step. Every fourth succeeds, and the others say nothing of it."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, key="is_success"):
        self.key, self.count = key, 0

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.count += 1
        info = {self.key: np.float32(1), "note": "=1+1,\nor so"} if self.count % 4 == 0 else {}
        return 0, 2.0, True, False, info | {"count": np.int64(self.count)}


TASK = ("--env", f"{__name__}:EveryFourth", "--algorithm", "PPO", "--exploration", "none", "--set", "n_envs=1")


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_the_rate_is_in_the_bar_the_files_and_evaluate(cli, key):
    _, out, err = cli("train", *TASK, f"env_kwargs.key={key}", "--episodes", 8, "--out", "run")
    assert ("success 25%" in err, "success rate 25%" in out) == (True, True)
    assert "".join(row["success"] for row in episodes("run")) == "00010001"
    cli("train", "--resume", "--out", "run", "--episodes", 10)
    assert summary("run")["success_rate"] == 0.2
    assert "success rate 20%" in cli("evaluate", "run", "--episodes", 5)[1]
    assert evaluate("run", 4, return_successes=True)[2].tolist() == [False, False, False, True]


def test_keys_of_info_are_logged_as_text_or_numbers_and_may_change_at_a_resume(cli):
    cli("train", *TASK, "env_kwargs.key=other", "info_keywords=note", "--episodes", 4, "--out", "run")
    assert cli("train", "--resume", "--out", "run", "--episodes", 6, "--set", 'info_keywords=["count"]')[0] == 0
    assert [row["info.note"] for row in episodes("run")] == ["", "", "", "'=1+1,\nor so", "", ""]
    assert [row["info.count"] for row in episodes("run")] == ["", "", "", "", "1", "2"]
    assert (len(RunFolder("run").read_episodes()), summary("run")["success_rate"]) == (6, None)


def test_the_rate_can_be_the_target(cli):
    flags = ("target_window=3", "--episodes", 9, "--stop-when-solved", "--out", "run")
    assert "solved at episode 4 " in cli("train", *TASK, *flags, "--target-success", 0.3)[1]
    assert cli("train", "--target-success", 90)[0] == cli("train", "--target-success", 1, "--target-return", 1)[0] == 2
    assert Settings.resolve(target_success=0.5).target_return is None  # the preset's gives way


def test_the_explorers_successes_do_not_count():
    board = Scoreboard(target_success=1, target_window=1)
    board.add(0, 1, 1, success=False)
    board.add(1, 1, 2, EXPLORER, True)
    assert (board.success_rate, board.solved_at) == (0, None)


def test_a_trial_costs_by_its_successes_and_not_by_its_returns():
    settings, board = Settings.resolve(target_success=0.5, episodes=10), Scoreboard(target_success=0.5)
    board.add(9, 1, 1, success=False)
    assert (
        cost(settings, board, 0, lambda _: ([9], [1], [False]))
        > 10
        == cost(settings, board, 0, lambda _: ([0], [1], [True]))
    )


def test_a_comparison_has_the_rate_and_is_judged_by_it(tmp_path):
    given = {"env": EveryFourth, "algorithm": "PPO", "exploration": "none", "n_envs": 1, "episodes": 4}
    comparison = compare(given, target_success=0.5, seeds=1, evaluate=8, out=tmp_path)
    (row,) = rows(tmp_path / "results.csv")
    assert (row["success_rate"], row["solved"], "25%" in str(comparison)) == ("0.25", "False", True)
    pack([PackedRun.of(RunFolder(tmp_path / row["folder"]))], Path(tmp_path, "packed"))
    assert unpack(tmp_path / "packed")[0].board.success_rate == 0.25
