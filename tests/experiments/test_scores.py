import pytest

from sb3_explore.experiments.runs.scores import Scoreboard, ended_episodes, make_board, mountain_car_score


def filled(returns, **targets):
    board = Scoreboard(**targets)
    for value in returns:
        board.add(value, abs(value), 0)
    return board


@pytest.mark.parametrize(
    ("best", "episodes", "expected"),
    [(-200, 3000, 0), (-155, 3000, 0.5), (-110, 3000, 1), (-98, 150, 1), (-155, 12000, 0.125), (None, 99, 0)],
)
def test_score(best, episodes, expected):
    assert mountain_car_score(best, episodes, budget=3000) == expected


def test_only_full_windows_count():
    board = filled([-90] * 99, target_return=-110)
    assert (board.best_return, board.solved_at, board.agent.mean_return) == (None, None, -90)


def test_solved_at_the_first_episode_that_reaches_the_target_exactly():
    returns = [-200] * 30 + [-100] * 100 + [-200] * 50
    for board in (filled(returns, target_return=-110), filled(returns, target_length=110)):
        assert (board.solved_at, board.best_return, board.best_length) == (120, -100, 100)
    assert filled(returns).solved_at is None


def test_a_share_of_all_episodes_or_a_short_window_as_the_target():
    treasure, window = (make_board({"target_return": 0.5} | x) for x in ({"target_share": 0.1}, {"target_window": 2}))
    for episode_return in [-0.01] * 18 + [0.99, 0.99, 0.99]:
        treasure.add(episode_return, 1, 0)
        window.add(episode_return, 1, 0)
    # Two of 20 is not yet more than a tenth.
    assert (treasure.solved_at, window.solved_at) == (21, 20)


@pytest.mark.parametrize("target", [{"target_return": -110}, {"target_length": 110}])
@pytest.mark.parametrize("explorers_return", [-1, -900])
def test_the_agent_alone_solves_a_run_and_both_players_count_toward_when(target, explorers_return):
    board = Scoreboard(**target)
    for value, player in [(explorers_return, "explorer"), (explorers_return, "explorer"), (-100, "agent")] * 110:
        board.add(value, -value, 10 * (len(board) + 1), player)
    assert (len(board), board.solved_at, board.solved_at_step) == (330, 300, 3000)
    assert (board.best_return, board.best_length, board.agent.mean_return) == (-100, 100, -100)
    assert (board.agent.numbers[:2], board.explorer.numbers[:3]) == ([3, 6], [1, 2, 4])
    assert board.explorer_share == pytest.approx({-1: 2 / 102, -900: 18 / 19}[explorers_return])


def test_with_no_episode_of_the_agent_only_a_share_can_solve_a_run():
    by_mean, by_share = Scoreboard(0.5), Scoreboard(0.5, target_share=0.1)
    assert by_mean.explorer_share is None
    for board in by_mean, by_share:
        for value in [0] * 18 + [1] * 200:
            board.add(value, 1, 0, "explorer")
        assert (board.best_return, board.agent.mean_return, board.explorer_share) == (None, None, 1)
    assert (by_mean.solved_at, by_share.solved_at) == (None, 21)


def test_each_ended_episode_is_its_own_environments_players():
    infos = [{"episode": {"r": 1, "l": 2}}, {}, {"episode": {"r": 3, "l": 4}}]
    step = {"infos": infos, "dones": [True] * 3}  # the second has only lost a life
    assert [episode.player for episode in ended_episodes(step, 9)] == ["agent"] * 2
    ended = ended_episodes(step | {"exploring": [False, False, True]}, 9)
    assert [episode[:4] for episode in ended] == [(1, 2, 9, "agent"), (3, 4, 9, "explorer")]
