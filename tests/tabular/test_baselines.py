import numpy as np
import pytest

from sb3_explore.errors import UsageError
from sb3_explore.tabular import UCBVI, EpsilonGreedy, FiniteMDP, PolicyUCB, PosteriorSampling
from tests.tabular.tasks import RIVER


def two_states(horizon):
    return FiniteMDP(np.full((2, 2, 2), 0.5), [[0, 1], [0, 1]], horizon, [0.5, 0.5])


def test_epsilon_greedy_has_regret_for_its_random_actions_and_predicts_without_them():
    mdp = two_states(5)
    agent = EpsilonGreedy(mdp.make_env(), epsilon=0.4, rewards=mdp.rewards, seed=0).learn(1000)
    assert agent.regret.mean() == pytest.approx(5 * 0.4 / 2, abs=0.08)
    steps = np.repeat(np.arange(5), 2)
    assert agent.predict([0, 1] * 5, state=(steps,), deterministic=True)[0].tolist() == [1] * 10


def how_often_action_1_is_drawn(agent):
    rng = np.random.default_rng(0)
    return np.mean([agent._make_plan(rng, explore=True).act(0, 0) for _ in range(2000)])


def test_posterior_sampling_draws_rewards_from_their_normal_posterior():
    agent = PosteriorSampling(FiniteMDP(np.ones((1, 2, 1)), [[0, 1]], 1).make_env())
    agent.counts.add(0, 0, 1, 1.0, 0, times=3)
    # Normal(3/4, 1/4) beats Normal(0, 1) with probability Φ(0.75/√1.25).
    assert how_often_action_1_is_drawn(agent) == pytest.approx(0.7488, abs=0.03)


def test_posterior_sampling_draws_transitions_from_their_dirichlet_posterior():
    mdp = FiniteMDP(np.full((2, 2, 2), 0.5), [[0, 0], [1, 1]], 2)
    agent = PosteriorSampling(mdp.make_env(), rewards=mdp.rewards)
    agent.counts.add(0, 0, 1, 0.0, 1, times=3)
    # The chance of reaching the rewarding state is Beta(4, 1) against Beta(1, 1), which it beats with probability 4/5.
    assert how_often_action_1_is_drawn(agent) == pytest.approx(0.8, abs=0.03)


def test_posterior_sampling_learns_riverswim():
    assert PosteriorSampling(RIVER, seed=200).learn(500).regret[-100:].mean() < 0.2


def test_policy_ucb_plays_each_policy_once_before_any_twice():
    agent = PolicyUCB(two_states(2).make_env(), seed=0).learn(16)
    assert agent.pulls.tolist() == [1] * 16
    # Each of the four decisions costs 1/2 when it is wrong.
    assert np.bincount((2 * agent.regret).round().astype(int)).tolist() == [1, 4, 6, 4, 1]


def test_policy_ucb_learns_but_far_more_slowly_than_ucbvi():
    arms, ucbvi = (agent(two_states(2).make_env(), seed=0).learn(1500).regret for agent in (PolicyUCB, UCBVI))
    assert arms[-300:].sum() < arms[:300].sum() / 3
    assert arms.sum() > 20 * ucbvi.sum()


def test_policy_ucb_refuses_too_many_policies():
    with pytest.raises(UsageError, match=r"2\^120 policies"):
        PolicyUCB(RIVER)
