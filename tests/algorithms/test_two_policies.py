"""With no ``bonus_coef``, an agent serves the task and an explorer follows the bonus."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_explore import Bonus, BonusDQN, BonusSAC, DualCriticPPO, from_preset
from sb3_explore.algorithms.imitation import BetterEpisodes, as_agents_rows, imitation_weights
from sb3_explore.algorithms.turns import Turn, Turns
from tests.toys import FORCES, AtRolloutEnd, Probe, envs_for, scripted_envs, tiny, weights

ALL = {BonusDQN: DQN, DualCriticPPO: PPO, BonusSAC: SAC}


class Bandit(gym.Env):
    """The task pays for a low action."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, is_box):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if is_box else gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -float(np.sum(action)), True, False, {}


class ForHighActions(Bonus):
    def score(self, batch):
        return 1.0 + np.ravel(batch.actions)

    def update(self, batch):
        pass


class Steps(BaseCallback):
    """Notes each step's entries of these locals."""

    def __init__(self, *names):
        super().__init__()
        self.seen = {name: [] for name in names}

    def _on_step(self):
        for name, seen in self.seen.items():
            seen.append(deepcopy(self.locals[name]))
        return True


@pytest.mark.parametrize("n_envs", [1, 4])
@pytest.mark.parametrize("algorithm", ALL)
def test_the_agent_follows_the_task_and_the_explorer_the_bonus(algorithm, n_envs):
    env = make_vec_env(lambda: Bandit(algorithm is BonusSAC), n_envs)
    settings = {"ent_coef": "auto_0.01"} if algorithm is BonusSAC else {}
    model = tiny(algorithm, env, bonus=ForHighActions(), learning_rate=0.02, **settings).learn(1200)
    state = np.ones((1, 1), np.float32)
    assert model.predict(state, deterministic=True)[0].item() <= 0 < model.explorer.predict(state, None, None, True)[0]


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("settings", [{"bonus_coef": 0.5}, {"reward_coef": 0}, {"bonus": None}])
def test_otherwise_there_is_one_policy(algorithm, settings):
    model = tiny(algorithm, **{"bonus": Probe()} | settings).learn(64, steps := Steps("exploring"))
    assert model.explorer is None
    assert not np.any(steps.seen["exploring"])


def test_with_no_task_the_one_policy_explores():
    model = tiny(DualCriticPPO, Bandit(False), bonus=ForHighActions(), reward_coef=0, learning_rate=0.02).learn(200)
    assert model.predict(np.ones(1, np.float32), deterministic=True)[0] == 1


@pytest.mark.parametrize("algorithm", ALL)
def test_sb3s_log_has_the_agents_episodes_and_the_explorers_apart(algorithm):
    model = tiny(algorithm, make_vec_env(lambda: Bandit(algorithm is BonusSAC), 2), bonus=Probe())
    model.learn(96, steps := Steps("exploring", "rewards"), log_interval=None)
    exploring, rewards = np.ravel(steps.seen["exploring"]), np.ravel(steps.seen["rewards"])
    assert_allclose([episode["r"] for episode in model.ep_info_buffer], rewards[~exploring], atol=1e-6)
    model.logger.dump = lambda step: None
    model.dump_logs()
    assert model.logger.name_to_value["explorer/ep_rew_mean"] == pytest.approx(rewards[exploring].mean(), abs=1e-6)
    assert model.num_timesteps == len(rewards)


@pytest.mark.parametrize("policy_kwargs", [{}, {"activation_fn": th.nn.Mish}], ids=["numpy", "autograd"])
def test_each_row_of_a_rollout_has_its_own_players_estimates(policy_kwargs):
    def errors(model):
        buffer, found = model.rollout_buffer, []
        for policy, own in (model.policy, ~buffer.exploring), (model.explorer, buffer.exploring):
            values, log_probs, _ = policy.evaluate_actions(
                *map(th.tensor, (buffer.observations[own], buffer.actions[own]))
            )
            found += [
                values.numpy(force=True).ravel() - buffer.values[own],
                log_probs.numpy(force=True) - buffer.log_probs[own],
            ]
        return np.abs(np.concatenate(found)).max()

    settings = {"n_steps": 32, "learning_rate": 0.03, "normalize_reward": False, "policy_kwargs": policy_kwargs}
    model = tiny(DualCriticPPO, scripted_envs(actions=FORCES), bonus=Probe(), **settings)
    model.learn(512, watch := AtRolloutEnd(errors))
    assert max(watch.seen) < 1e-4 < 0.01 < np.abs(weights(model.policy) - weights(model.explorer)).max()


@pytest.mark.parametrize("algorithm", ALL)
def test_both_are_saved_and_stock_sb3_loads_the_agent(algorithm, tmp_path):
    model = tiny(algorithm, bonus="tile_count").learn(160)
    model.save(tmp_path / "model")
    algorithm.load(tmp_path / "model").save(tmp_path / "again")
    loaded = algorithm.load(tmp_path / "again", envs_for(algorithm))
    assert_array_equal(weights(loaded.explorer), weights(model.explorer))
    assert_array_equal(weights(ALL[algorithm].load(tmp_path / "again").policy), weights(model.policy))
    assert (loaded.turns.history, loaded.turns.share) == (model.turns.history, model.turns.share)
    assert getattr(loaded.explorer, "log_ent_coef", None) == getattr(model.explorer, "log_ent_coef", None) != 0
    optimizers = (getattr(own.explorer, "actor", own.explorer).optimizer for own in (model, loaded))
    first, second = (optimizer.state_dict()["state"][0]["exp_avg"] for optimizer in optimizers)
    assert first.any()
    assert_array_equal(first, second)
    assert (weights(loaded.learn(160, reset_num_timesteps=False).explorer) != weights(model.explorer)).any()


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC"])
def test_a_run_is_the_same_whatever_its_budget_and_however_many_calls_it_takes(algorithm):
    class Stop(BaseCallback):
        def _on_step(self):
            return self.num_timesteps <= steps

    steps, env = {"PPO": (4096, "CartPole-v1"), "DQN": (2048, "CartPole-v1"), "SAC": (1024, "Pendulum-v1")}[algorithm]
    usual, longer = (from_preset(algorithm, env=env).learn(budget, Stop()) for budget in (steps, 100 * steps))
    assert_array_equal(weights(longer.policy), weights(usual.policy))
    if algorithm == "PPO":  # replay's batches are drawn afresh in each call
        in_pieces = from_preset(algorithm, env=env)
        for _ in range(4):
            in_pieces.learn(steps // 4, reset_num_timesteps=False)
        assert_array_equal(weights(in_pieces.policy), weights(usual.policy))


@pytest.mark.parametrize("algorithm", ALL)
def test_a_bonus_coef_can_be_given_and_taken_away_in_training(algorithm):
    model = tiny(algorithm, bonus=Probe()).learn(64)
    model.bonus_coef, before = 0.5, weights(model.explorer.requires_grad_(True))
    model.learn(64, steps := Steps("exploring"), reset_num_timesteps=False)
    assert not np.any(steps.seen["exploring"])
    model.bonus_coef = None
    assert (weights(model.learn(128, reset_num_timesteps=False).explorer) != before).any()


@pytest.mark.parametrize("algorithm", [DualCriticPPO, BonusSAC])
def test_an_explorer_can_be_copied_from_a_policy_with_gsde(algorithm):
    model = tiny(algorithm, scripted_envs(actions=FORCES), use_sde=True).learn(32)
    model.bonus = Probe()
    assert (weights(model.learn(160).explorer) != weights(model.policy)).any()


def test_the_agents_n_step_return_stops_at_the_explorers_step():
    model = tiny(BonusDQN, scripted_envs([[(30, False)]], reward=1.0), bonus=Probe(), n_steps=3, gamma=0.5).learn(160)
    agents, explorers = (model.sample_replay(200, with_bonus=with_bonus).rows for with_bonus in (False, True))
    first = agents.windows.indices[np.r_[0, np.count_nonzero(agents.windows.weights, axis=1).cumsum()[:-1]]]
    is_explorers = model.replay_buffer.exploring.take(first)
    assert set(agents.rewards[is_explorers]) == {1}
    assert np.median(agents.rewards[~is_explorers]) == np.median(explorers.rewards) == 1.75


def test_imitation_weighs_each_step_by_how_far_its_return_beats_the_critic():
    # Two episodes at γ = 0.5. The first has δ = (−1, 3), and the second, which is cut short, δ = 1 + ½·4 − 4.
    rewards, discounts, values = np.array([0.0, 5, 1]), np.array([0.5, 0, 0.5]), np.array([2.0, 2, 4])
    found = imitation_weights(rewards, discounts, np.array([False, True, True]), values, gamma=0.5)
    assert_allclose(found, [-1 + 0.5 * 0.99 * 3, 3, 0])


def rollout(first):
    numbers = first + np.arange(8.0)
    return dict.fromkeys(("inputs", "actions", "task_rewards", "discounts"), numbers)


@pytest.mark.parametrize(
    ("total_reward", "has_found", "uses"),
    [(10, False, 16), (8, True, 4), (8, False, 0), (2, True, 0)],
    ids=["a find", "good", "good before any find", "poor"],
)
def test_an_explorers_episode_is_pieced_together_and_used_up(total_reward, has_found, uses):
    episodes, latest = BetterEpisodes(), [*range(6)] * 3 + [6, 7]  # whose mean is 2.9, and deviation 2
    turns = Turns(latest=latest, learns_until=has_found)
    episodes.add_rollout(rollout(0), 2, [(1, Turn(1, False, 0))], latest)
    episodes.add_rollout(rollout(10), 2, [(0, Turn(1, True, total_reward))], latest)
    used = [episode.rows["actions"].tolist() for _ in range(20) for episode in episodes.use(turns, only_fresh=True)]
    assert used == [[6, 7, 14]] * uses


@pytest.mark.parametrize(
    ("earlier", "latest", "is_used"),
    [
        ([12, 12], [0, 1, 5] * 6, False),
        ([12], [0, 1, 5] * 6, True),
        ([12, 12], [0, 0, 5] * 6, True),
        ([12, 12], [0, 4, 5] * 6, True),
    ],
    ids=["the agent has had such luck", "only once", "the reward is rare", "it fails from some starts"],
)
def test_the_agent_does_not_imitate_luck_that_it_has_had_itself(earlier, latest, is_used):
    episodes, turns = BetterEpisodes(), Turns(latest=latest, history=list(enumerate(earlier + latest)), learns_until=1)
    episodes.add_rollout(rollout(0), 2, [(1, Turn(1, True, 11))], latest)
    assert bool(episodes.use(turns, only_fresh=True)) == is_used


def test_the_agent_imitates_with_its_own_memory_and_a_lost_life_is_an_end():
    model = tiny(DualCriticPPO, policy="MlpGruPolicy", policy_kwargs={"gru_hidden_size": 3})
    observations, episodes = np.random.default_rng(0).uniform(-1, 1, (7, 2)).astype(np.float32), BetterEpisodes()
    rows = {"inputs": (observations, np.ones((7, 3), np.float32)), "actions": observations}
    rows["episode_starts"] = np.arange(7) == 4  # the first turn starts within an episode, and the second loses a life
    episodes.add_rollout(rows, 1, [(1, Turn(0, True, 1)), (6, Turn(0, True, 2))], [0.0])
    rows = as_agents_rows(episodes.use(Turns(), only_fresh=False), model._actor(explores=False))
    state = None
    for observation in observations[4:6]:
        state = model.predict(observation, state)[1]
    assert_allclose(rows["inputs"][1][[0, 2, 4, 6]], [*[[0] * 3] * 3, state[0].ravel()], atol=1e-6)
    assert np.flatnonzero(rows["ends"]).tolist() == [1, 3, 6]


def test_with_no_reward_to_learn_from_ppos_agent_keeps_what_it_can_do():
    model = tiny(DualCriticPPO, scripted_envs([[(5, False)]], reward=0.0), bonus=Probe(), ent_coef=0.1)
    before = weights(model.policy.action_net)
    assert_array_equal(weights(model.learn(320).policy.action_net), before)
    assert (weights(model.explorer.action_net) != before).any()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_the_agent_learns_a_reward_that_only_the_explorer_finds(algorithm):
    model = from_preset(algorithm, env="sb3_explore/SparseMountainCar-v0", preset="general", seed=1).learn(70_000)
    assert evaluate_policy(model, model.get_env(), 16, deterministic=algorithm == "DQN")[0] > 0.8


def test_the_explorer_acts_beside_a_users_own_predict():
    class AlwaysZero(BonusDQN):
        def predict(self, observation, *args, **kwargs):
            return np.zeros(len(observation), int), None

    tiny(AlwaysZero, bonus=Probe()).learn(160, steps := Steps("exploring", "actions"))
    exploring, actions = np.ravel(steps.seen["exploring"]), np.ravel(steps.seen["actions"])
    assert actions[exploring].any()
    assert not actions[~exploring].any()


def test_of_a_long_episode_in_large_observations_only_the_end_is_kept():
    episodes, rows = BetterEpisodes(), rollout(0) | {"inputs": np.broadcast_to(np.uint8(0), (8, 2**24))}
    for _ in range(5):
        episodes.add_rollout(rows, 2, [], [])
    assert len(episodes.running[0]) == 2
