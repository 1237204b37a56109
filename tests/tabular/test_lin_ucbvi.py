import gymnasium as gym
import numpy as np
import pytest

from sb3_explore.errors import UsageError
from sb3_explore.tabular import FiniteMDP, LinUCBVI, linear_lock, random_linear_mdp, random_mdp
from sb3_explore.tabular.agents.episodic import Episode
from tests.tabular.tasks import RIVER, Opaque, Signpost, one_hot


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("regularization", [1, 0.3])
def test_one_hot_features_match_their_closed_form(known, regularization):
    mdp = random_mdp(3, 2, 4, seed=0)
    env, rewards = Opaque(mdp.make_env()), mdp.rewards if known else None
    features = np.eye(6).reshape(3, 2, 6)
    agent = LinUCBVI(env, features, 4, bonus_scale=0.02, rewards=rewards, regularization=regularization, seed=0).learn(
        50
    )

    beta, values = 0.02 * 6 * 4, np.zeros((5, 3))
    for h in reversed(range(4)):
        q_values = np.zeros((3, 2))
        for s, a in np.ndindex(3, 2):
            targets = [values[h + 1, to] + (0 if known else r) for *at, r, to, _ in env.steps if at == [h, s, a]]
            weight = len(targets) + regularization
            q_values[s, a] = (mdp.rewards[s, a] if known else 0) + sum(targets) / weight + beta / weight**0.5
        values[h] = q_values.max(axis=1)
    assert values.max() < 4, "clipping hides the bonus"
    np.testing.assert_allclose(agent.optimistic_values, values)
    np.testing.assert_allclose(agent.q_values(1), q_values[1])


@pytest.mark.parametrize("hidden", [False, True])
def test_the_defaults_swim_upstream(hidden):
    mdp = FiniteMDP.from_env(gym.make(RIVER))
    env = Opaque(mdp.make_env()) if hidden else mdp.make_env()
    agent = LinUCBVI(env, one_hot(mdp), 20, seed=200).learn(400)
    assert agent.per_step == hidden
    assert mdp.regret(agent.policy) < 0.2 * mdp.optimal_value


@pytest.mark.parametrize(
    ("n_states", "horizon", "mix", "regularization"),
    [(4, 10, 1e-3 * np.eye(8), None), (6, 20, np.tri(12, 15), None), (8, 40, np.eye(16), None), (6, 20, np.eye(12), 1)],
    ids=["tiny features", "collinear features", "long horizon", "strong ridge"],
)
def test_other_rivers_and_features_are_learned_too(n_states, horizon, mix, regularization):
    env = gym.make(RIVER, n_states=n_states, max_episode_steps=horizon)
    features = one_hot(FiniteMDP.from_env(env)) @ mix
    agent = LinUCBVI(env, features, regularization=regularization, seed=200).learn(300)
    assert agent.regret[-100:].mean() < 0.1 * agent.mdp.optimal_value


def test_steps_are_pooled_only_for_a_model_known_to_allow_it():
    lock, mdp = linear_lock(4, 2, 3, seed=0), random_linear_mdp(4, 2, 3, 3, seed=0)
    assert LinUCBVI(lock.make_env(), lock.features).per_step
    assert not LinUCBVI(mdp.make_env(), mdp.features).per_step


def test_pooling_gives_the_same_q_whether_states_are_listed_or_met():
    mdp = random_linear_mdp(3, 2, 2, 3, concentration=5, seed=0)
    unlisted = Opaque(mdp.make_env())
    unlisted.observation_space = gym.spaces.Discrete(10**9)
    settings = {"rewards": mdp.rewards.__getitem__, "per_step": False, "dimension": 2}
    listed, met = (LinUCBVI(env, mdp.features.__getitem__, 3, **settings) for env in (mdp.make_env(), unlisted))
    for agent in (listed, met):
        for states in [[0, 1, 2, 0], [2, 2, 1, 1]] * 20:
            agent._update(Episode([agent._encode(state) for state in states], [0, 1, 0], [0.0] * 3))
    assert listed.q_values(1).max() < 3, "clipping hides the regression"
    np.testing.assert_allclose(met.q_values(1), listed.q_values(1), rtol=1e-5)  # Their λ differ slightly.


def test_continuous_states_match_least_squares_on_the_raw_samples():
    env = Opaque(Signpost())
    agent = LinUCBVI(env, Signpost.features, 3, bonus_scale=0.1, seed=0).learn(30)

    def fit(h):
        if h == 3:
            return lambda _: np.zeros(2)
        following, samples = fit(h + 1), [step[1:5] for step in env.steps if step[0] == h]
        inputs = np.array([Signpost.features(s)[a] for s, a, _, _ in samples])
        gram = np.eye(2) + inputs.T @ inputs
        weights = np.linalg.solve(gram, inputs.T @ [r + following(to).max() for _, _, r, to in samples])
        return lambda s: np.array(
            [x @ weights + 0.6 * (x @ np.linalg.solve(gram, x)) ** 0.5 for x in Signpost.features(s)]
        )

    np.testing.assert_allclose(agent.q_values([0.2]), fit(0)([0.2]))


@pytest.mark.parametrize("rewards", [None, Signpost.rewards])
def test_continuous_states_are_learned(rewards):
    agent = LinUCBVI(Signpost(), Signpost.features, 3, rewards=rewards, seed=0).learn(200)
    assert agent.predict([[0.1], [0.9]])[0].tolist() == [0, 1]
    assert np.mean(agent.episode_returns[-100:]) > 2.1  # the best is 2.25, and guessing earns 1.5
    assert agent.regret is None


def test_a_feature_function_and_its_table_learn_alike():
    mdp = random_linear_mdp(8, 3, 4, 5, seed=0)
    table, function = (
        LinUCBVI(mdp.make_env(), each, seed=0).learn(30) for each in (mdp.features, mdp.features.__getitem__)
    )
    np.testing.assert_array_equal(table.regret, function.regret)


def test_what_is_kept_stops_growing_once_every_state_is_met():
    mdp = random_linear_mdp(3, 2, 2, 3, concentration=5, seed=0)
    env = Opaque(mdp.make_env())
    env.observation_space = gym.spaces.Discrete(10**9)  # too many to list
    agent, sizes = LinUCBVI(env, lambda state: mdp.features[state % 3], 3, seed=0), []
    for _ in range(2):
        sizes.append(sum(array.size for array in agent.learn(100)._state_dict().values()))
    assert sizes[0] == sizes[1]


def test_values_are_clipped_to_the_horizon():
    agent = LinUCBVI(RIVER, np.eye(12).reshape(6, 2, 12), bonus_scale=1, seed=0).learn(2)
    assert (agent.optimistic_values[:-1] == 20).all()


def test_steps_after_termination_give_zero():
    mdp = FiniteMDP.from_outcomes([[[(1, 0, -1, False)], [(1, 0, -2, True)]]], 4)
    agent = LinUCBVI(mdp.make_env(), [np.eye(2)], bonus_scale=0.05, regularization=1e-3, seed=0).learn(300)
    assert agent.q_values(0)[1] == pytest.approx(-2, abs=0.1)


@pytest.mark.parametrize("n_states", [10, 400])
def test_regret_flattens_on_a_lock_that_the_greedy_learner_never_opens(n_states):
    lock = linear_lock(n_states, 4, 5, seed=200)
    assert LinUCBVI(lock.make_env(), lock.features, seed=200).learn(600).regret[-200:].mean() < 0.08
    assert LinUCBVI(lock.make_env(), lock.features, bonus_scale=0, seed=200).learn(100).regret[-50:].mean() > 0.8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LinUCBVI(RIVER, np.ones((2, 6, 3))), r"features must have shape \[S, A, d\] = \(6, 2, d\)"),
        (lambda: LinUCBVI(RIVER, np.full((6, 2, 3), np.inf)), "finite"),
        (lambda: LinUCBVI(RIVER, np.ones((6, 2, 5000))), "past the limit"),
        (lambda: LinUCBVI(RIVER, np.ones((6, 2, 3)), regularization=0), "regularization"),
        (lambda: LinUCBVI(Signpost(), np.ones((6, 2, 3)), 3), "must be functions"),
        (lambda: LinUCBVI(Signpost(), lambda _: np.ones(3), 3), r"features must return shape \[A, d\]"),
        (lambda: LinUCBVI(Signpost(), Signpost.features, 3, rewards=lambda _: [0, 5]), "reward_range"),
        (lambda: LinUCBVI(Signpost(), Signpost.features, 3).optimistic_values, "q_values"),
        (lambda: LinUCBVI("Pendulum-v1", Signpost.features), "needs Discrete actions"),
    ],
)
def test_bad_settings_are_refused_by_name(build, message):
    with pytest.raises(UsageError, match=message):
        build()
