import itertools
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from gymnasium.utils.env_checker import check_env

from sb3_explore.errors import UsageError
from sb3_explore.tabular import (
    UCBVI,
    FiniteMDP,
    LinearMDP,
    combination_lock,
    linear_lock,
    random_linear_mdp,
    random_mdp,
)
from sb3_explore.tabular.problems.planning import greedy_policy
from tests.tabular.tasks import RIVER, toy_text

UNIFORM, REWARDS = np.full((2, 3, 2), 0.5), np.zeros((2, 3))


def forward_value(transitions, rewards, initial, policy):
    """Push the state distribution forward, where the product works backward."""
    occupancy, total, states = initial, 0.0, np.arange(len(initial))
    for step, actions in enumerate(policy):
        total += occupancy @ rewards[step][states, actions]
        occupancy = occupancy @ transitions[step][states, actions]
    return total


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("transition_steps", "reward_steps"), list(itertools.product([(), (3,)], repeat=2)))
def test_planning_matches_brute_force_over_all_policies(seed, transition_steps, reward_steps):
    rng = np.random.default_rng(seed)
    transitions, rewards = rng.dirichlet([1, 1], (*transition_steps, 2, 3)), rng.normal(0, 5, (*reward_steps, 2, 3))
    initial = rng.dirichlet([1, 1])
    mdp = FiniteMDP(transitions, rewards, 3, initial)
    model = np.broadcast_to(transitions, (3, 2, 3, 2)), np.broadcast_to(rewards, (3, 2, 3)), initial
    policies = np.reshape(list(itertools.product(range(3), repeat=6)), (-1, 3, 2))
    values = np.array([forward_value(*model, policy) for policy in policies])

    assert mdp.optimal_value == pytest.approx(values.max())
    assert forward_value(*model, mdp.solve().policy) == pytest.approx(values.max())
    assert [mdp.regret(policy) for policy in policies[::37]] == pytest.approx(values.max() - values[::37], abs=1e-9)
    # Acting uniformly at random is the even mixture of all deterministic policies.
    assert initial @ mdp.evaluate(np.full((2, 3), 1 / 3))[0] == pytest.approx(values.mean())


@pytest.mark.parametrize("successors", [2, 300], ids=["sparse", "dense in blocks"])
def test_large_models_are_evaluated_exactly(successors):
    rng = np.random.default_rng(0)
    weights = np.pad(rng.dirichlet(np.ones(successors), (300, 2)), [(0, 0), (0, 0), (0, 300 - successors)])
    transitions, rewards, policy = rng.permuted(weights, axis=2), rng.random((300, 2)), rng.integers(2, size=(4, 300))
    mdp = FiniteMDP(transitions, rewards, 4, 7)
    assert mdp.evaluate(policy)[0, 7] == pytest.approx(
        forward_value([transitions] * 4, [rewards] * 4, mdp.initial, policy)
    )
    np.testing.assert_allclose(mdp.transitions, transitions)


@pytest.mark.parametrize(
    ("name", "horizon", "value"),
    [("FrozenLake", 100, 0.744190), ("CliffWalking", 13, -13), ("CliffWalking", 50, -13), ("Taxi", 200, 7.93)],
)
def test_toy_text_values_treat_termination_as_absorbing(name, horizon, value):
    assert FiniteMDP.from_env(toy_text(name), horizon).optimal_value == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize(
    "mdp",
    [
        random_mdp(4, 2, 5, concentration=0.3, stationary=False, seed=0),
        random_linear_mdp(6, 2, 3, 5, stationary=False, seed=0),
        FiniteMDP.from_env(gym.make("FrozenLake-v1", desc=["SF", "HG"]), 8),
    ],
    ids=["dense", "linear", "terminating"],
)
def test_the_environment_plays_the_model(mdp):
    env, policy, returns = mdp.make_env(), mdp.solve().policy, np.zeros(2000)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    for episode in range(len(returns)):
        state, _ = env.reset()
        for step in itertools.count():
            state, reward, terminated, truncated, _ = env.step(policy[step, state])
            returns[episode] += reward
            if terminated or truncated:
                break
    assert returns.mean() == pytest.approx(mdp.optimal_value, abs=4 * returns.std() / len(returns) ** 0.5)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_the_default_reward_range_holds_every_reward_and_termination():
    assert FiniteMDP(UNIFORM, REWARDS + 0.3, 2).reward_range == (0, 1)
    assert FiniteMDP(UNIFORM, REWARDS + np.array([2, 3, 7]), 2).reward_range == (2, 7)
    assert FiniteMDP.from_env(toy_text("CliffWalking"), 20).reward_range == (-100, 0)


def test_another_horizon_is_solved_afresh():
    mdp = FiniteMDP(UNIFORM, REWARDS + 1, 3)
    assert [mdp.optimal_value, mdp.with_horizon(7).optimal_value, mdp.optimal_value] == [3, 7, 3]
    by_step = FiniteMDP(UNIFORM, REWARDS + np.array([1, 2, 4])[:, None, None], 3)
    assert by_step.with_horizon(2).optimal_value == 3
    with pytest.raises(UsageError, match="only 3 steps"):
        by_step.with_horizon(4)


@pytest.mark.parametrize("stationary", [True, False])
def test_planning_in_feature_space_matches_the_full_model(stationary):
    mdp = random_linear_mdp(7, 3, 4, 5, stationary=stationary, seed=1)
    transitions = np.einsum("sad,...td->...sat", mdp.features, mdp.measures)
    full = FiniteMDP(transitions, mdp.rewards, 5, mdp.initial)
    np.testing.assert_allclose(np.einsum("sad,hd->hsa", mdp.features, mdp.weights()), full.solve().q_values)
    policy = np.arange(7) % 3
    np.testing.assert_allclose(mdp.weights(policy) @ mdp.features[np.arange(7), policy].T, full.evaluate(policy)[:-1])


def test_locks_give_1_and_guessing_earns_little_more_than_the_decoy():
    for lock in (combination_lock(6, 4, seed=0), linear_lock(10, 4, 6, seed=0)):
        assert lock.optimal_value == pytest.approx(1)
        guessing = lock.initial @ lock.evaluate(np.full((lock.n_states, 4), 0.25))[0]
        assert guessing == pytest.approx(4**-6 + 0.1 * (1 - 4**-6))


def test_ties_are_broken_evenly_and_only_among_the_best():
    actions = greedy_policy(np.tile([1.0, 0.999999, 1.0], (4000, 1)), np.random.default_rng(0))
    assert np.bincount(actions) / 4000 == pytest.approx([0.5, 0, 0.5], abs=0.03)


def test_memory_follows_the_transitions_seen():
    lake = gym.make("FrozenLake-v1", desc=generate_random_map(60, p=0.98, seed=0))
    tracemalloc.start()
    try:
        UCBVI(lake, horizon=10, per_step=True, seed=0).learn(2)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3600 * 4 * 3600 * 8 / 10  # a tenth of one dense model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FiniteMDP(UNIFORM * [[[1]], [[0.9]]], REWARDS, 2), r"transitions\[1, 0\] sums to 0.9"),
        (lambda: FiniteMDP(UNIFORM + np.array([1, -1]), REWARDS, 2), "cannot be negative"),
        (lambda: FiniteMDP(UNIFORM * np.nan, REWARDS, 2), "finite"),
        (lambda: FiniteMDP(UNIFORM[0], REWARDS, 2), "transitions must have shape"),
        (lambda: FiniteMDP(UNIFORM.swapaxes(0, 1), REWARDS, 2), "transitions must have shape"),
        (lambda: FiniteMDP([UNIFORM] * 3, REWARDS, 2), "with the horizon first"),
        (lambda: FiniteMDP([[1], [1, 0]], REWARDS, 2), "rectangular"),
        (lambda: FiniteMDP(UNIFORM, REWARDS.T, 2), "rewards must have shape"),
        (lambda: FiniteMDP(UNIFORM, REWARDS + 2, 2, reward_range=(0, 1)), r"rewards\[0, 0\] is 2, but reward_range"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 0), "horizon"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 10**9), "at most 100,000"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 2, [0.5, 0.6]), "initial sums to 1.1"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 2, [1, 0, 0]), "initial must have shape"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 2, 2), "initial state"),
        (lambda: FiniteMDP(np.broadcast_to(1e-5, (10**5, 2, 10**5)), REWARDS, 2), "past the limit"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 2).evaluate([0, 3]), "actions run from 0 to 2"),
        (lambda: FiniteMDP(UNIFORM, REWARDS, 2).evaluate(np.full((2, 3), 0.5)), r"policy\[0\] sums to 1.5"),
        (lambda: FiniteMDP.from_outcomes([[[(0.5, 0, 0, False)]]], 2), r"outcomes\[0, 0\] sums to 0.5"),
        (lambda: FiniteMDP.from_outcomes([[[(1, 1, 0, False)]]], 2), "next state outside"),
        (lambda: FiniteMDP.from_outcomes([[[(1, 0)]]], 2), "must be a list of"),
        (lambda: FiniteMDP.from_env(gym.make("CartPole-v1")), "exposes no model"),
        (lambda: FiniteMDP.from_env(toy_text("CliffWalking")), "needs a horizon"),
        (lambda: FiniteMDP.from_env(gym.wrappers.ClipReward(gym.make(RIVER), 0, 0.5)), "ClipReward"),
        (lambda: LinearMDP(np.ones((2, 1, 1)), [[0.5], [0.6]], [0], 2), "sums to 1.1"),
        (lambda: LinearMDP(np.ones((2, 1, 1)), [[1.5], [-0.5]], [0], 2), "negative probability"),
        (lambda: random_mdp(10**6, 4, 5), "past the limit"),
    ],
)
def test_bad_models_are_refused_by_name(build, message):
    with pytest.raises(UsageError, match=message):
        build()
