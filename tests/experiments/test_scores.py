import pytest

from sb3_explore.experiments.runs.scores import Scoreboard, make_board, mountain_car_score, running_average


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
    assert (board.best_return, board.solved_at, board.mean_return) == (None, None, -90)
    assert running_average(board.returns).size == 0
    assert running_average(list(range(102))).tolist() == [49.5, 50.5, 51.5]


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
