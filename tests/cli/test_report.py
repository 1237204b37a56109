import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_explore.experiments import Settings
from sb3_explore.experiments.runs.explaining import write_report
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import make_board
from tests.cli.commands import episodes, summary

pytestmark = pytest.mark.usefixtures("no_figures")


class Lock(gym.Env):
    """Pressing 1 five times opens it. Anything else ends the episode, and 0 pays a consolation."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def __init__(self, prize=1.0, consolation=0.0, ends=True):
        self.prize, self.consolation, self.ends = prize, consolation, ends

    def reset(self, seed=None, options=None):
        self.presses = 0
        return 0, {}

    def step(self, action):
        self.presses += int(action and self.ends)
        reward = self.prize * (self.presses == 5) if action else self.consolation * (self.presses == 0)
        return self.presses, reward, self.ends and (not action or self.presses == 5), False, {}


def trained(cli, steps, *settings):
    """Return the report of a real run, and the words of its command."""
    flags = ("--env", f"{__name__}:Lock", "--algorithm", "PPO", "--timesteps", steps, "--out", "my run")
    status, out, _ = cli("train", *flags, "--set", "n_envs=1", "n_steps=32", "n_epochs=1", *settings)
    report = Path("my run/report.txt").read_text()
    assert (status, out.endswith(report)) == (0, True)
    return report, shlex.split(report.partition("sb3-explore ")[2])


def test_a_run_that_is_too_short_claims_no_trend_and_goes_on(cli):
    report, command = trained(cli, 32, "env_kwargs.consolation=0.1")
    first = next(row for row in episodes("my run") if float(row["return"]))
    assert (
        f"reward came in episode {first['episode']}, the {first['player']}'s, by step {first['timesteps']}." in report
    )
    assert "too few to show a trend" in report
    assert (cli(*command)[0], summary("my run")["timesteps"]) == (0, 96)


def test_a_run_with_no_reward_ever_tries_other_bonuses(cli):
    report, command = trained(cli, 512, "env_kwargs.prize=0", "bonus_coef=0.01")
    assert ("No reward was found" in report, "levelled off" in report, "first" in report) == (True, True, False)
    assert (command[0], cli(*command, "--timesteps", 8, "--seeds", 1, "--evaluate", 1)[0]) == ("compare", 0)


def test_a_run_that_is_stuck_on_a_small_reward_tries_a_bonus(cli):
    stuck = ("exploration=none", "env_kwargs.consolation=0.3", "gamma=0.3", "ent_coef=0")
    report, command = trained(cli, 4096, *stuck, "n_envs=16", "n_steps=16", "n_epochs=8")
    assert "not clearly changing" in report
    assert "More is possible: the agent had a return of 1.00" in report
    assert cli(*command, "--timesteps", 8, "--out", "next")[0] == 0
    config = RunFolder("next").read_config()
    assert (config["exploration"], config["env_kwargs"]) == ("tile_count", {"consolation": 0.3})


def test_a_run_whose_episode_never_ends_gets_a_time_limit(cli):
    report, command = trained(cli, 1024, "exploration=none", "env_kwargs.ends=false")
    assert "No episode ended in 1,024 steps" in report
    assert (cli(*command, "--timesteps", 500, "--out", "next")[0], episodes("next")[0]["length"]) == (0, "500")


NOISE = np.random.default_rng(0).normal(size=200)
RISING, LEVEL = [(0, 0), (750, 50), (1000, 80)], [(0, 0), (750, 80), (1000, 80)]


@pytest.mark.parametrize(
    ("returns", "coverage", "given", "said"),
    [
        (np.arange(200) / 10 + NOISE, LEVEL, {}, ["return was still rising", "--timesteps 3000"]),
        (20 - np.arange(200) / 10 + NOISE, LEVEL, {}, ["return was falling", "sb3-explore evaluate"]),
        ([1] * 100 + [0] * 100, LEVEL, {}, ["worse since its best running average, 1.00", "sb3-explore evaluate"]),
        (5 + NOISE, LEVEL, {}, ["not clearly changing", "sb3-explore evaluate"]),
        (5 + NOISE, LEVEL, {"target_return": 9}, ["0 of its 80 cells", "sb3-explore compare"]),
        (5 + NOISE, LEVEL, {"target_return": 4}, ["sb3-explore export"]),
        ([0] * 200, RISING, {}, ["still rising: 30 of its 80 cells", "--resume"]),
        ([0] * 200, [(0, 0), (1000, 900)], {}, ["says little", "sb3-explore compare"]),
        ([-5] * 199 + [-4], LEVEL, {}, ["first return above -5.00 came in episode 200"]),
        ([-1, 0] * 100, LEVEL, {"info_keywords": ["cost"]}, ["more than 0.00", "'cost', so that is not logged"]),
        ([1] * 200, [], {"target_success": 1}, ["had is_success or success"]),
        (5 + NOISE, LEVEL, {"algorithm": "DQN"}, ["untrained, since learning_starts is 1,000", "--timesteps 3000"]),
    ],
)
def test_the_lines_follow_what_was_measured(tmp_path, returns, coverage, given, said):
    settings = Settings.resolve({"algorithm": "PPO"} | given, env=Lock, timesteps=1000)
    board = make_board(settings.to_table())
    for number, value in enumerate(returns, start=1):
        board.add(value, 5, 5 * number)
    write_report(folder := RunFolder(tmp_path), settings, board, 1000, coverage)
    report = folder.report.read_text()
    assert [words for words in [*said, "More is possible"] if words in report] == said, report


def test_the_first_reward_may_be_the_explorers_and_the_trend_is_the_agents(tmp_path):
    settings = Settings.resolve(env=Lock, algorithm="PPO")
    board = make_board(settings.to_table())
    for number in range(1, 201):
        board.add(*((0, 5, 5 * number) if number % 2 else (number, 5, 5 * number, "explorer")))
    write_report(folder := RunFolder(tmp_path), settings, board, 1000, LEVEL)
    report = folder.report.read_text()
    assert ("episode 2, the explorer's, by step 10" in report, "not clearly changing" in report) == (True, True)
