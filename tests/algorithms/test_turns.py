"""The rule that shares the steps between the agent and the explorer."""

import numpy as np
import pytest

from sb3_explore.algorithms.turns import Turns, explorer_share


def share_of(returns):
    return explorer_share(np.arange(1.0, len(returns) + 1), np.asarray(returns, float))


def test_the_share_by_hand():
    # The windows are episodes 8 to 11 and 12 to 16. Their deviation is √(20/81), and the range of all returns is 100.
    returns = [-99] * 7 + [0, 1, 0, 1] + [0, 1, 0, 1, 1]
    error = (20 / 81 * (1 / 4 + 1 / 5)) ** 0.5
    assert share_of(returns) == pytest.approx(0.75 / 3 ** (0.1 / 10 + error / 100 / 0.02))


@pytest.mark.parametrize(
    ("returns", "share"),
    [
        ([5] * 7, 0.25),
        ([-200] * 8, 0.9),
        ([0, 0, 0.05] + [0.1] * 50, 0.75),
        (range(40), 0.75 / 9),
        ([-10, -10, *np.linspace(0, 0.04, 4000)], 0.75 / 3**0.01),
        ([*range(1000), *[1000] * 1001], 0.75),
    ],
    ids=["too few", "flat", "on a lure", "improving", "creeping", "stuck late"],
)
def test_the_share_in_plain_cases(returns, share):
    assert share_of(list(returns)) == pytest.approx(share, rel=0.005)


@pytest.mark.parametrize("luck", [1e6, -1e6])
@pytest.mark.parametrize("where", [3, 70, 99])
def test_one_lucky_episode_changes_nothing(luck, where):
    stuck, improving = [0, 0] + [1.0] * 98, list(np.minimum(np.arange(100.0), 97))
    for returns in stuck, improving:
        before, returns[where] = share_of(returns), luck
        assert share_of(returns) == pytest.approx(before, rel=0.25)


def test_the_share_has_no_unit():
    returns = np.random.default_rng(0).normal(size=300) + np.arange(300) / 400
    assert share_of(returns * 1e-9 + 1e-7) == pytest.approx(share_of(returns))


def test_noise_hides_a_stuck_agent_only_for_a_while():
    shares = [[share_of(np.random.default_rng(seed).normal(size=n)) for seed in range(21)] for n in (20, 2000)]
    assert np.median(shares[0]) <= 0.25 < 0.35 < np.median(shares[1])


def play(turns, steps, lengths, reward=lambda explores: 0.0, infos=({"episode": {}},) * 16):
    """Return who acted at each step. ``lengths`` has that of the agent's episodes, and that of the explorer's."""
    ages, acted = np.zeros(len(turns.acting), int), []
    for _ in range(steps):
        acted.append(turns.acting)
        ages += 1
        is_done = ages >= np.take(lengths, turns.acting.astype(int))
        turns.step(np.array(list(map(reward, turns.acting))) * is_done, is_done.nonzero()[0].tolist(), infos)
        turns.end_long_turns()
        ages[is_done] = 0
    return np.array(acted)


def started(n_envs):
    (turns := Turns()).start(n_envs)
    return turns


@pytest.mark.parametrize("n_envs", [1, 2, 16])
@pytest.mark.parametrize("lengths", [(20, 20), (3, 40), (40, 3)])
def test_the_explorer_gets_its_share_of_the_steps_whatever_the_episodes_lengths(n_envs, lengths):
    assert play(started(n_envs), 6000, lengths)[3000:].mean() == pytest.approx(0.9, abs=0.02)


def test_episodes_that_start_together_are_split():
    assert set(play(started(16), 400, (20, 20))[200:].sum(axis=1)) == {14, 15}


def test_a_task_with_no_end_has_both_players_and_no_episode_of_the_agents():
    acted = play(turns := started(1), 8000, (10**9, 10**9))
    assert acted.mean() == pytest.approx(0.25, abs=0.01)
    assert turns.exploring[0]


def test_after_a_find_the_agent_gets_the_steps_for_a_while():
    play(turns := started(1), 2000, (10, 10))
    while turns.share == 0.9:
        play(turns, 10, (10, 10), reward=float)
    found_at, shares = turns.agent_turns, set()
    while turns.agent_turns < found_at + 16:
        shares.add(turns.share)
        play(turns, 10, (10, 10))
    assert (shares, turns.share) == ({0.25}, 0.9)


def test_a_lost_life_ends_no_turn():
    play(turns := started(1), 5, (5, 5))
    assert turns.step(np.ones(1), [0], [{}]) == []
    assert [turn.total_reward for turn in turns.step(np.ones(1), [0], [{"episode": {}}])] == [2]


def test_the_history_stays_small_and_even():
    play(turns := started(16), 4000, (1, 1))
    assert len(turns.history) <= 2048 < turns.agent_turns / 2
    assert np.median([steps for steps, _ in turns.history]) == pytest.approx(turns.agent_steps / 2, rel=0.01)
