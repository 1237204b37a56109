"""The default bonus of UCBVI and LinUCBVI: its formula, and that bad luck never rules an action out."""

import math

import gymnasium as gym
import numpy as np
import pytest

from sb3_explore.tabular import UCBVI, FiniteMDP, LinUCBVI, PolicyUCB, PosteriorSampling, combination_lock
from sb3_explore.tabular.agents.ucbvi import AdaptiveBonus
from tests.tabular.tasks import RIVER, Opaque, coin, fork, one_hot, toy_text


def linear(env, horizon=None, *, mdp, **kwargs):
    return LinUCBVI(env, one_hot(mdp), horizon, mdp=mdp, **kwargs)


def test_the_formula_on_worked_numbers():
    # With m = 40, n = 4 is neglected and n = 40 is not. Rewards have mean 0.5 and variance 0.25, and σ² = 1.
    bonus = AdaptiveBonus(np.array([1 / 4, 1 / 4, 1 / 40]), 40, (np.full(3, 0.5), np.full(3, 0.5)))
    got = bonus(8, np.array([0.0, 3.0]), np.array([1.0, 2.9, 1.0]), np.full(3, 0.75))
    # √((0.0025 + 2·ln 11)/4) = 1.09525, 0.05·8/4 = 0.1, and 2·ln(2)/4 = 0.34657 times a gain of 2 or 0.5.
    # √((0.0025 + 2·ln 2)/40) = 0.18633, and 0.05·8/40 = 0.01.
    assert got.tolist() == pytest.approx([1.88840, 1.36854, 0.19633], abs=1e-5)


def values_from_the_raw_steps(steps, shape, episodes, per_step, known):
    """Work Ṽ out one number at a time, as docs/tabular.md writes it, for rewards in [-1, 3]."""
    H, S, A = shape
    m = episodes / len({(h * per_step, s, a) for h, s, a, *_ in steps})
    values, retried = np.zeros((H + 1, S)), False
    for h in reversed(range(H)):
        after_end = (H - h - 1) / 4
        for s, a in np.ndindex(S, A):
            q, seen = H - h, [step for step in steps if step[1:3] == (s, a) and (step[0] == h or not per_step)]
            if n := len(seen):
                rewards = (np.array([step[3] for step in seen] if known is None else [known[s, a]]) + 1) / 4
                following = [after_end if ended else values[h + 1, to] for *_, to, ended in seen]
                better_reward = 1 - rewards.mean() if known is None else 0
                gain = max(better_reward, max(*values[h + 1], after_end) - np.mean(following))
                b = math.sqrt((0.05**2 + 2 * math.log(1 + m / n)) * (rewards.var() + np.var(following)) / n)
                b += 0.05 * (H - h) / n + 2 * max(math.log(m / (5 * n)), 0) * gain / n
                retried |= m > 5 * n
                q = min(q, rewards.mean() + np.mean(following) + b)
            values[h, s] = max(values[h, s], q)
    assert retried, "the last term is never used"
    return 4 * values - np.arange(H, -1, -1)[:, None]


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("is_linear", [False, True])
def test_both_agents_plan_as_written(is_linear, known, per_step):
    first = [[(0.5, 0, 3, False), (0.495, 0, 1, False), (0.005, 1, 2, False)], [(0.5, 0, -1, True), (0.5, 0, 0, False)]]
    mdp = FiniteMDP.from_outcomes([first, [[(0.5, 0, 0, False), (0.5, 1, 1, False)], [(1, 1, -1, True)]]], 3)
    env, rewards = Opaque(mdp.make_env()), mdp.rewards if known else None
    settings = {"mdp": mdp, "rewards": rewards, "per_step": per_step, "seed": 0}
    agent = linear(env, 3, regularization=1e-9, **settings) if is_linear else UCBVI(env, 3, **settings)
    agent.learn(600)
    expected = values_from_the_raw_steps(env.steps, (3, 2, 2), 600, per_step, rewards)
    np.testing.assert_allclose(agent.optimistic_values, expected, atol=1e-3 if is_linear else 1e-6)


class Unlucky(gym.Wrapper):
    """The first few times that action 1 is taken in ``state``, it has this (state, reward, terminated)."""

    def __init__(self, mdp, state, outcome, times):
        super().__init__(Opaque(mdp.make_env()))
        self.state, self.outcome, self.times = state, outcome, times

    def step(self, action):
        task = self.env._inner
        if (task._state, action) != (self.state, 1) or not self.times:
            return task.step(action)
        self.times -= 1
        task.step(action)
        task._state, reward, terminated = self.outcome
        return task._state, reward, terminated, False, {}


def corridor(length):
    """Leaving gives a sure 0.4. The only noise is in the terminating step at the far end, which is worth 0.6."""
    passage = [[[(1, state, 0.4, True)], [(1, state + 1, 0, False)]] for state in range(length)]
    return FiniteMDP.from_outcomes([*passage, [[(1, 0, 0, True)], coin(0.6)]], length + 1)


BAD_STARTS = {
    "transitions": (fork(0.4, 0.6, 2), 0, (2, 0, False), {}),
    "long horizon": (fork(0.4, 0.6, 8), 0, (2, 0, False), {}),
    "known rewards": (fork(0.4, 0.6, 2), 0, (2, 0, False), {"rewards": [[0, 0], [1, 1], [0, 0]]}),
    "per step": (fork(0.4, 0.6, 3), 0, (2, 0, False), {"per_step": True}),
    "bandit": (FiniteMDP.from_outcomes([[coin(0.7), coin(0.9)]], 1), 0, (0, 0, True), {}),
    "no noise seen": (FiniteMDP.from_outcomes([[[(1, 0, 0.4, True)], coin(0.6)]], 1), 0, (0, 0, True), {}),
    "last step": (corridor(3), 3, (0, 0, True), {}),
}


@pytest.mark.parametrize("make_agent", [UCBVI, linear])
@pytest.mark.parametrize("case", BAD_STARTS)
def test_the_better_action_is_found_after_failing_four_times(case, make_agent):
    mdp, state, outcome, settings = BAD_STARTS[case]

    def share_of_episodes_lost(**more):
        agent = make_agent(Unlucky(mdp, state, outcome, 4), mdp.horizon, mdp=mdp, seed=200, **settings, **more)
        return (agent.learn(1200).regret[-200:] > 1e-9).mean()

    assert share_of_episodes_lost() < 0.3
    if make_agent is UCBVI:
        assert share_of_episodes_lost(bonus_scale=0.05) == 1, "this start would trap no agent"


@pytest.mark.parametrize("agent_class", [PosteriorSampling, PolicyUCB])
def test_the_baselines_recover_too(agent_class):
    mdp, state, outcome, _ = BAD_STARTS["no noise seen"]
    agent = agent_class(Unlucky(mdp, state, outcome, 4), 1, mdp=mdp, seed=200).learn(1200)
    assert (agent.regret[-200:] > 1e-9).mean() < 0.3


@pytest.mark.parametrize("make_agent", [UCBVI, linear])
def test_a_deterministic_prediction_leaves_out_the_retries(make_agent):
    mdp = FiniteMDP(np.ones((1, 2, 1)), [[0, 1]], 1)
    agent = make_agent(mdp.make_env(), mdp=mdp, seed=0).learn(2)
    actions = [(agent.learn(1).predict(0)[0], agent.predict(0, deterministic=True)[0]) for _ in range(100)]
    assert np.min(actions, axis=0).tolist() == [0, 1]


@pytest.mark.slow
def test_no_seed_stays_on_the_worse_action():
    agents = (UCBVI(fork(0.4, 0.6, 2).make_env(), seed=seed).learn(1500) for seed in range(30))
    assert max((agent.regret[-300:] > 0.1).mean() for agent in agents) < 0.5


@pytest.mark.slow
def test_retrying_costs_little_on_riverswim():
    regrets = [UCBVI(RIVER, seed=seed).learn(2000).regret.sum() for seed in range(200, 205)]
    assert np.median(regrets) <= 43
    assert max(regrets) <= 150


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_env", "horizon", "episodes"),
    [
        (lambda: gym.make("sb3_explore/DeepSea-v0", size=20, observation="index"), 20, 600),
        (lambda: combination_lock(20, 4, seed=200).make_env(), 20, 1000),
        (lambda: gym.make("FrozenLake-v1"), 100, 1500),
        (lambda: toy_text("Taxi"), 25, 9000),
    ],
    ids=["DeepSea", "lock", "FrozenLake", "Taxi"],
)
def test_large_tasks_are_still_learned(make_env, horizon, episodes):
    agent = UCBVI(make_env(), horizon, seed=200).learn(episodes)
    assert agent.regret[-200:].mean() < 0.1 * agent.mdp.optimal_value
