import math

import gymnasium as gym
import numpy as np
import pytest

from sb3_explore.errors import UsageError
from sb3_explore.tabular import UCBVI, EpsilonGreedy, FiniteMDP, combination_lock, random_mdp
from tests.tabular.tasks import RIVER, Opaque, toy_text


def values_by_the_table(steps, shape, confidence, scale, episodes, per_step, known):
    """Work Ṽ out from the raw steps, one number at a time, as docs/tabular.md writes it. δ is 0.1."""
    H, S, A = shape
    values = np.zeros((H + 1, S))
    for h in reversed(range(H)):
        for s in range(S):
            q_values = []
            for a in range(A):
                seen = [step for step in steps if step[1:3] == (s, a) and (step[0] == h or not per_step)]
                n = len(seen)
                following = [0.0 if ended else values[h + 1, to] for *_, to, ended in seen] or [0.0]
                reward = sum(step[3] for step in seen) / max(n, 1) if known is None else known[s, a]
                q = reward + np.mean(following)
                if confidence == "l1":
                    q = min(q + scale * 4 * H * math.sqrt(S * math.log(10) / (n + 1)), H)
                elif confidence == "hoeffding":
                    q = min(q + scale * H * math.sqrt(math.log(S * A * H * episodes / 0.1) / n), H) if n else H
                elif confidence == "bernstein":
                    q = min(q + scale * (math.sqrt(np.var(following) / n) + (H - h) / n), H - h) if n else H - h
                else:
                    q += scale * math.sqrt(math.log(2 * episodes * A * S / 0.1) / (2 * n))
                q_values.append(q)
            values[h, s] = max(q_values)
    return values


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize(
    ("confidence", "horizon", "scale"),
    [("l1", 4, 0.01), ("hoeffding", 4, 0.05), ("bernstein", 4, 0.7), ("bandit", 1, 1)],
)
def test_each_confidence_form_is_as_written(confidence, horizon, scale, known, per_step):
    mdp = random_mdp(3, 2, horizon, seed=2)
    env, rewards = Opaque(mdp.make_env()), mdp.rewards if known else None
    agent = UCBVI(env, horizon, confidence, bonus_scale=scale, rewards=rewards, per_step=per_step, seed=0)
    agent.learn(15).learn(25)  # K counts both calls
    expected = values_by_the_table(env.steps, (horizon, 3, 2), confidence, scale, 40, per_step, rewards)
    np.testing.assert_allclose(agent.optimistic_values, expected, atol=1e-7)
    assert confidence == "bandit" or expected[0].min() < horizon, "clipping hides the bonus"


@pytest.mark.parametrize("confidence", ["l1", "hoeffding", "bernstein"])
def test_termination_and_unvisited_pairs_are_as_written(confidence):
    env = Opaque(gym.make("FrozenLake-v1", desc=["SFF", "HFG"]))
    agent = UCBVI(env, 5, confidence, bonus_scale=0.01, seed=0).learn(40)
    expected = values_by_the_table(env.steps, (5, 6, 4), confidence, 0.01, 40, False, None)
    np.testing.assert_allclose(agent.optimistic_values, expected, atol=1e-7)


def test_l1_acts_on_the_unclipped_q():
    agent = UCBVI(FiniteMDP(np.ones((1, 3, 1)), [[0, 0, 0]], 2).make_env(), confidence="l1", seed=0)
    for action, times in enumerate([3, 1, 2]):
        agent.counts.add(0, 0, action, 0.0, 0, times)
    assert agent.optimistic_values[:2].tolist() == [[2], [2]]
    assert agent.policy.tolist() == [[1], [1]]


def test_the_bandit_form_tries_every_arm_first():
    env = Opaque(FiniteMDP(np.ones((1, 9, 1)), np.ones((1, 9)), 1).make_env())
    UCBVI(env, 1, "Bandit", seed=0).learn(9)
    assert sorted(step[2] for step in env.steps) == list(range(9))


def well_sampled(seed, known_rewards):
    """Return an MDP and an "l1" agent with 10^8 samples of each pair, and that agent's P̂, R̂ and b."""
    mdp, rng, n = random_mdp(4, 3, 5, concentration=0.5, seed=seed), np.random.default_rng(seed), 10**8
    counts, reward_means = rng.multinomial(n, mdp.transitions), rng.binomial(n, mdp.rewards) / n
    agent = UCBVI(mdp.make_env(), confidence="l1", rewards=mdp.rewards if known_rewards else None, seed=seed)
    for (state, action, to), times in np.ndenumerate(counts):
        agent.counts.add(0, state, action, reward_means[state, action], to, times)
    assert agent.optimistic_values.max() < 5, "at the ceiling, none of the bounds could fail"
    return mdp, agent, counts / n, reward_means, 4 * 5 * math.sqrt(4 * math.log(10) / (n + 1))


@pytest.mark.parametrize("seed", range(10))
def test_values_lie_between_the_optimum_and_the_played_policy_under_twice_the_bonus(seed):
    mdp, agent, transitions, rewards, bonus = well_sampled(seed, known_rewards=False)
    assert (np.abs(rewards - mdp.rewards) + 5 * np.abs(transitions - mdp.transitions).sum(axis=2) <= bonus).all()
    assert (agent.optimistic_values >= mdp.solve().values).all()
    assert (
        agent.optimistic_values <= FiniteMDP(mdp.transitions, mdp.rewards + 2 * bonus, 5).evaluate(agent.policy)
    ).all()


@pytest.mark.parametrize("seed", range(10))
def test_the_simulation_lemma(seed):
    mdp, agent, transitions, _, bonus = well_sampled(seed, known_rewards=True)
    errors = bonus + np.einsum("sat,ht->hsa", transitions - mdp.transitions, agent.optimistic_values[1:])
    bound = FiniteMDP(mdp.transitions, errors, 5).evaluate(agent.policy)[0]
    # With nothing clipped, the lemma's inequality is an equality.
    np.testing.assert_allclose(agent.optimistic_values[0] - mdp.evaluate(agent.policy)[0], bound)


def test_regret_is_that_of_the_policy_played():
    mdp = random_mdp(4, 3, 5, seed=0)
    agent, expected = UCBVI(mdp.make_env(), seed=0), []
    for _ in range(60):
        expected.append(mdp.optimal_value - mdp.initial @ mdp.evaluate(agent.policy)[0])
        agent.learn(1)
    np.testing.assert_allclose(agent.regret, expected, atol=1e-12)
    assert expected[0] > 0.1


def test_the_true_model_changes_nothing_but_regret():
    exposed = UCBVI(RIVER, seed=3).learn(50)
    hidden = UCBVI(Opaque(gym.make(RIVER)), 20, seed=3).learn(50)
    told = UCBVI(Opaque(gym.make(RIVER)), 20, mdp=exposed.mdp, seed=3).learn(50)
    assert exposed.episode_returns == hidden.episode_returns
    np.testing.assert_array_equal(exposed.optimistic_values, hidden.optimistic_values)
    np.testing.assert_array_equal(exposed.regret, told.regret)
    assert hidden.regret is None


def test_other_reward_ranges_are_mapped():
    unit = random_mdp(4, 2, 5, seed=0)
    wide = FiniteMDP(unit.transitions, 64 * unit.rewards - 96, 5, unit.initial, reward_range=(-96, -32))
    agents = [UCBVI(mdp.make_env(), seed=0).learn(40) for mdp in (unit, wide)]
    np.testing.assert_allclose(agents[1].regret, 64 * agents[0].regret, atol=1e-9)
    steps_left = np.arange(5, -1, -1)[:, None]
    np.testing.assert_allclose(agents[1].optimistic_values, 64 * agents[0].optimistic_values - 96 * steps_left)


@pytest.mark.parametrize(("stay", "leave", "best"), [(-1, -2, -2), (1, 2, 5)])
@pytest.mark.parametrize("state_the_range", [False, True])
def test_steps_after_termination_give_zero_whatever_the_range(stay, leave, best, state_the_range):
    mdp = FiniteMDP.from_outcomes([[[(1, 0, stay, False)], [(1, 0, leave, True)]]], 4)
    reward_range = sorted([stay, leave]) if state_the_range else None
    agent = UCBVI(mdp.make_env(), reward_range=reward_range, seed=0).learn(100)
    assert agent.episode_returns[-1] == best
    assert best <= agent.optimistic_values[0, 0] < best + 0.1


def test_a_time_limit_is_not_termination():
    with pytest.warns(UserWarning, match="cuts episodes off after 2"):
        agent = UCBVI(FiniteMDP([[[1]]], [[0.5]], 2).make_env(), horizon=6, bonus_scale=0).learn(3)
    assert agent.episode_lengths == [2, 2, 2]
    assert agent.optimistic_values[0, 0] == 3


@pytest.mark.filterwarnings("ignore:The same transition")
def test_a_model_that_depends_on_the_step_gets_counts_for_each_step():
    mdp = FiniteMDP(np.ones((1, 2, 1)), [[[1, 0]], [[0, 1]]], 2)
    assert UCBVI(mdp.make_env(), seed=0).learn(30).regret[10:].sum() == 0
    assert UCBVI(mdp.make_env(), per_step=False, seed=0).learn(30).regret[10:].sum() > 10


@pytest.mark.parametrize(
    ("make_env", "episodes"),
    [
        (lambda: gym.make(RIVER), 200),
        (lambda: gym.make("sb3_explore/DeepSea-v0", size=12, observation="index"), 300),
        (lambda: combination_lock(10, 4, seed=0).make_env(), 200),
    ],
    ids=["RiverSwim", "DeepSea", "lock"],
)
def test_the_defaults_learn_where_epsilon_greedy_does_not(make_env, episodes):
    optimist, ditherer = (agent(make_env(), seed=200).learn(episodes) for agent in (UCBVI, EpsilonGreedy))
    assert optimist.regret[-50:].mean() < 0.05 * optimist.mdp.optimal_value
    assert ditherer.regret[-50:].mean() > 0.8 * ditherer.mdp.optimal_value


def test_the_defaults_walk_along_the_cliff():
    agent = UCBVI(toy_text("CliffWalking"), horizon=15, seed=0).learn(1000)
    assert -13 in agent.episode_returns


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: UCBVI("MountainCar-v0"), "needs discrete observations, not Box"),
        (lambda: UCBVI("sb3_explore/DeepSea-v0"), 'observation="index"'),
        (lambda: UCBVI(RIVER, confidence="bernstien"), "Did you mean 'bernstein'"),
        (lambda: UCBVI(RIVER, confidence="bandit"), "needs horizon=1"),
        (lambda: UCBVI(RIVER, bonus_scale=-1), "bonus_scale"),
        (lambda: UCBVI(RIVER, delta=0), "delta"),
        (lambda: UCBVI(RIVER, per_step="no"), "per_step"),
        (lambda: UCBVI(RIVER, rewards=np.zeros((2, 6))), "rewards must have shape"),
        (lambda: UCBVI(RIVER, rewards=np.full((6, 2), 2)), "reward_range"),
        (lambda: UCBVI(RIVER, reward_range=(1, 1)), "high end of reward_range"),
        (lambda: UCBVI(RIVER, mdp=random_mdp(3, 2, 20)), "mdp has 3 states"),
        (lambda: UCBVI(RIVER).learn(2.5), "total_episodes"),
        (lambda: UCBVI(random_mdp(2, 2, 2)), "make_env"),
        (lambda: UCBVI(Opaque(toy_text("Taxi")), 10).learn(1), r"reward of -10?.0, outside reward_range=\(0.0, 1.0\)"),
        (lambda: UCBVI(Opaque(toy_text("Taxi")), 10**5), "100,000 × 500 × 6, past the limit"),
    ],
)
def test_bad_settings_are_refused_by_name(build, message):
    with pytest.raises(UsageError, match=message):
        build()
