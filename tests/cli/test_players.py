"""What a run reports when an agent and an explorer share its episodes."""

import pytest

from sb3_explore.experiments.algorithms import algorithm_class
from sb3_explore.experiments.runs import learning
from sb3_explore.experiments.runs.folder import RunFolder
from tests.cli.commands import checkpoint_of, episodes, summary
from tests.cli.tasks import SCRIPTED

pytestmark = pytest.mark.usefixtures("no_figures")
TRAIN = ("train", "--out", "run", "--exploration", "tabular")
IDLE = (*SCRIPTED, "learning_starts=1e9", "buffer_size=1000")


@pytest.mark.parametrize("algorithm", ["DQN", "PPO"])
def test_each_episode_is_written_under_its_player_and_a_resume_keeps_that(cli, algorithm):
    _, out, _ = cli(*TRAIN, "--env", "CartPole-v1", "--algorithm", algorithm, "--timesteps", 1024, "--set", "n_envs=4")
    rows, result = episodes("run"), summary("run")
    agents, explorers = ([row for row in rows if row["player"] == player] for player in ("agent", "explorer"))
    logged = algorithm_class(algorithm).load("run/model.zip").ep_info_buffer
    share = sum(int(row["length"]) for row in explorers) / sum(int(row["length"]) for row in rows)

    assert list(rows[0]) == ["episode", "return", "length", "timesteps", "player"]
    assert [float(row["return"]) for row in agents] == [episode["r"] for episode in logged]
    assert 0 < len(explorers) == result["explorer_episodes"] == result["episodes"] - len(agents) < len(rows)
    assert result["explorer_share"] == pytest.approx(share)
    assert f"The explorer played {len(explorers)} of the {len(rows)} episodes, and {share:.0%} of the steps." in out
    assert checkpoint_of("run")[1].episodes == RunFolder("run").read_episodes().episodes

    assert cli("train", "--resume", "--out", "run", "--episodes", len(rows) + 3)[0] == 0
    assert episodes("run")[:-3] == rows


@pytest.mark.parametrize("setting", ["bonus_coef=0.1", "algorithm=QRDQN"])
def test_one_policy_is_the_agent(cli, setting):
    _, out, _ = cli(*TRAIN, "--episodes", 6, *IDLE, setting)
    assert [row["player"] for row in episodes("run")] == ["agent"] * 6
    assert (summary("run")["explorer_episodes"], summary("run")["explorer_share"], "explorer" in out) == (0, 0, False)


@pytest.fixture
def agent_plays(monkeypatch):
    """Credit the agent with the episodes that end at the steps in this set, each with a return of -7."""
    steps, ended = set(), learning.ended_episodes

    def credited(step, timesteps, info_keywords):
        changes = {"player": "agent", "total_reward": -7} if timesteps in steps else {"player": "explorer"}
        return [episode._replace(**changes) for episode in ended(step, timesteps, info_keywords)]

    monkeypatch.setattr(learning, "ended_episodes", credited)
    return steps


def test_a_run_goes_on_from_no_episode_of_the_agent_to_a_few(cli, agent_plays):
    status, out, err = cli(*TRAIN, "--episodes", 110, "--target-return", -1, *IDLE)
    result = summary("run")
    assert (status, result["episodes"], result["explorer_share"]) == (0, 110, 1)
    assert result["solved_at_episode"] is result["best_running_average"] is None
    assert ("100 of the agent's episodes" in out, "running average" in err) == (True, False)
    assert cli("evaluate", "run", "--episodes", 1)[0] == cli("plot", "run")[0] == 0

    agent_plays.add(560)
    status, _, err = cli("train", "--resume", "--out", "run", "--episodes", 115)
    assert (status, "running average -7.00" in err, summary("run")["explorer_episodes"]) == (0, True, 114)


def test_a_run_stops_where_the_agent_solves_it_and_says_so_without_a_running_average(cli, agent_plays):
    agent_plays.update([20, 45])
    _, out, _ = cli(*TRAIN, "--episodes", 50, "--target-return", -7, "--stop-when-solved", *IDLE, "target_window=2")
    assert "solved at episode 9 (9 episodes, 45 steps)." in out
