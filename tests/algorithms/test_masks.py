"""A task with ``action_masks()`` never gets a forbidden action, and learning knows which actions there were."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize
from torch import nn

from sb3_explore import BonusDQN, DualCriticPPO, UsageError
from sb3_explore.algorithms.imitation import BetterEpisodes, as_agents_rows, imitate
from sb3_explore.algorithms.playing import MaskedPlayer, flat_player
from sb3_explore.algorithms.ppo_networks import FlatActorCritic
from sb3_explore.algorithms.turns import Turn, Turns
from sb3_explore.experiments import Settings, evaluate, train
from tests.toys import (
    CHOICES,
    FORCES,
    OWN,
    PLANE,
    Goals,
    Masked,
    Scripted,
    flat,
    scripted_envs,
    tiny,
    true_steps,
    weights,
)

SEVERAL, BITS = spaces.MultiDiscrete([3, 2]), spaces.MultiBinary(3)
POINTS = np.linspace(-1, 1, 1200, dtype=np.float32).reshape(600, 2)
each_back_end = pytest.mark.parametrize("activation", [nn.Tanh, nn.Softsign], ids=["numpy", "autograd"])
masked_envs = partial(scripted_envs, cls=Masked)


class MaskedGoals(Masked, Goals):
    pass


def layers(activation):
    return {"policy_kwargs": {"net_arch": [8], "activation_fn": activation}}


def actions_taken(model):
    return [step.action for step in true_steps(model.env)]


@each_back_end
@pytest.mark.parametrize(
    ("algorithm", "actions", "settings"),
    [
        (DualCriticPPO, CHOICES, {}),
        (DualCriticPPO, SEVERAL, {"policy": "MlpGruPolicy"}),
        (DualCriticPPO, BITS, {}),
        (BonusDQN, CHOICES, {"learning_starts": 24, "exploration_final_eps": 0.3, "n_steps": 3}),
        (BonusDQN, CHOICES, {"deep_exploration": True}),
    ],
)
def test_neither_the_agent_nor_the_explorer_takes_a_forbidden_action(algorithm, actions, settings, activation):
    model = tiny(algorithm, masked_envs(actions=actions), bonus="tile_count", **settings, **layers(activation))
    assert 0 < model.learn(128).turns.agent_steps < 128


@pytest.mark.parametrize("algorithm", OWN)
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TimeLimit(Masked(), 2),
        lambda: VecNormalize(VecMonitor(masked_envs())),
        lambda: gym.vector.SyncVectorEnv([Masked] * 2),
        pytest.param(lambda: SubprocVecEnv([Masked] * 2, "fork"), marks=pytest.mark.slow),
    ],
    ids=["wrapper", "vector wrappers", "gymnasium", "subprocess"],
)
def test_masks_are_found_beneath_anything(algorithm, make):
    model = algorithm("MlpPolicy", make(), **{"n_steps": 64} if algorithm is DualCriticPPO else {"buffer_size": 99})
    assert not np.all(model.learn(40).env.get_attr("masks")[0])
    model.env.close()


@pytest.mark.parametrize("answer", [lambda: None, lambda: [None], NotImplementedError])
def test_a_vec_env_with_stubs_has_no_masks(answer):
    def stub(*_):
        if answer is NotImplementedError:
            raise answer
        return answer()

    model = tiny(BonusDQN, gym.vector.SyncVectorEnv([Scripted]))
    vars(model.env).update(has_attr=lambda _: True, env_method=stub)
    assert model.learn(8).sample_replay(4).rows.next_masks is None


@each_back_end
@pytest.mark.parametrize("actions", [CHOICES, SEVERAL])
def test_ppo_makes_maskable_ppos_updates(actions, activation):
    settings = {"learning_rate": 0.01, "ent_coef": 0.1, "max_grad_norm": 1e9}
    ours, theirs = (
        tiny(each, masked_envs(actions=actions), **settings, **layers(activation)).learn(64)
        for each in (DualCriticPPO, MaskablePPO)
    )
    assert isinstance(ours._actor_critic(False), FlatActorCritic) == (activation is nn.Tanh)
    assert_array_equal(actions_taken(ours), actions_taken(theirs))
    assert_allclose(weights(ours.policy), weights(theirs.policy), atol=2e-5)


@each_back_end
def test_bits_have_maskable_ppos_likelihoods(activation):
    """MaskablePPO has two logits for a bit. With the first at zero, the second is ours."""
    ours, theirs = (
        tiny(each, masked_envs(actions=BITS), **layers(activation)) for each in (DualCriticPPO, MaskablePPO)
    )
    nn.init.normal_(ours.policy.action_net.weight)
    state = ours.policy.state_dict()
    for name in ("action_net.weight", "action_net.bias"):
        state[name] = th.stack([0 * state[name], state[name]], dim=1).flatten(0, 1)
    theirs.policy.load_state_dict(state)
    masks = np.array([[1, 0, 0, 1, 1, 1], [1, 1, 1, 0, 1, 1]], bool)
    actions, network = np.float32([[0, 1, 0], [1, 0, 1]]), ours._actor_critic(False)
    outputs = network.forward(network.encode(POINTS[:2], actions), masks)
    network.backward(outputs._replace(log_probs=np.ones(2, np.float32), entropies=0.5))
    _, log_probs, entropies = theirs.policy.evaluate_actions(th.tensor(POINTS[:2]), th.tensor(actions), masks)
    (log_probs + 0.5 * entropies).sum().backward()
    assert_allclose(outputs[:2], th.stack([log_probs, entropies]).detach(), atol=1e-5)
    assert_allclose(ours.policy.action_net.weight.grad, theirs.policy.action_net.weight.grad[1::2], atol=1e-5)


@each_back_end
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_imitation_leaves_an_action_that_was_forbidden_alone(policy, activation):
    model, episodes = tiny(DualCriticPPO, policy=policy, **layers(activation)), BetterEpisodes()
    inputs = POINTS[:8] if policy == "MlpPolicy" else (POINTS[:8], np.zeros((8, 64), np.float32))
    rows = {"inputs": inputs, "actions": np.zeros((8, 1)), "masks": np.tile([True, False, True], (8, 1))}
    episodes.add_rollout(rows | {"episode_starts": np.zeros(8, bool)}, 1, [(7, Turn(0, True, 1.0))], [0.0])
    rows = as_agents_rows(episodes.use(Turns(), only_fresh=False), model._actor(False))
    imitate(model._actor_critic(False), rows, np.ones(8), 1.0, None)
    assert model.policy.action_net.bias.sign().tolist() == [1, 0, -1]


def true_target(model, observation, n_steps):
    """Return the TD target of the row that starts at ``observation``, or None if it has none."""
    env, start = next(
        (env, index)
        for env in model.env.unwrapped.envs
        for index, step in enumerate(env.steps)
        if np.array_equal(flat(step.observation), flat(observation))
    )
    if env.steps[start].truncated:
        return None
    end = start + 1
    while end < min(start + n_steps, len(env.steps)) and not (env.steps[end - 1].done or env.steps[end].truncated):
        end += 1
    total, last = sum(0.9**k * step.reward for k, step in enumerate(env.steps[start:end])), env.steps[end - 1]
    if last.terminated:
        return total
    following = model.policy.obs_to_tensor(last.next_observation)[0]
    values, online = (network(following)[0].detach().numpy() for network in (model.q_net_target, model.q_net))
    best = max(np.flatnonzero([*env.masks, env.action_masks()][end]), key=(online if model.double_q else values).item)
    return total + 0.9 ** (end - start) * values[best]


HER = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"n_sampled_goal": 0}, "learning_starts": 16}


@each_back_end
@pytest.mark.parametrize("settings", [{}, {"double_q": True}, {"n_steps": 3}, HER], ids=["plain", "double", "n", "her"])
def test_td_targets_take_the_best_allowed_action_and_guess_no_mask(settings, activation):
    env = masked_envs(cls=MaskedGoals if settings is HER else Masked)
    model = tiny(BonusDQN, env, gamma=0.9, learning_rate=0.1, **settings, **layers(activation)).learn(48)
    sample = model.sample_replay(64)
    (batch,), observed = model._cut_batches(False, sample, 1), sample.rows.observations
    starts = [{key: observed[key][row] for key in observed} for row in range(64)] if settings is HER else observed
    expected = np.array([true_target(model, start, model.n_steps) for start in starts], float)
    has_target = ~np.isnan(expected)
    assert 0 < has_target.sum() < 64
    assert_array_equal(batch.error_limits, np.where(has_target, np.inf, 0))
    assert_allclose(batch.targets[has_target], expected[has_target], atol=1e-5)


def test_hers_relabelled_rows_keep_their_masks():
    model = tiny(BonusDQN, masked_envs(cls=MaskedGoals), replay_buffer_class=HerReplayBuffer, learning_starts=16)
    rows = model.learn(48).sample_replay(64).rows
    known = {
        step.observation["observation"].tobytes(): mask.tolist()
        for env in model.env.envs
        for step, mask in zip(env.steps, env.masks, strict=True)
    }
    for latest, env in zip(model._last_obs["observation"], model.env.envs, strict=True):
        known[latest.tobytes()] = env.action_masks()
    expected = [known.get(row.tobytes(), [False] * 3) for row in rows.next_observations["observation"]]
    assert (rows.rewards == 7).any() and rows.next_masks.tolist() == expected


def test_rows_that_were_stored_without_masks_allow_everything(tmp_path):
    tiny(BonusDQN).learn(16).save_replay_buffer(tmp_path / "replay")
    model = tiny(BonusDQN, masked_envs())
    model.load_replay_buffer(tmp_path / "replay")
    model.learn(32).save_replay_buffer(tmp_path / "replay")
    (model := tiny(BonusDQN)).load_replay_buffer(tmp_path / "replay")
    rows = model.sample_replay(200).rows
    is_old = rows.windows.indices < 16
    assert rows.next_masks[is_old].all() and not rows.next_masks[~is_old].all()
    assert model.learn(200).sample_replay(200).rows.next_masks.all()


def test_ppo_goes_on_in_a_task_that_gains_or_loses_masks():
    model = tiny(DualCriticPPO, bonus="tile_count")
    for cls in [Masked, Scripted] * 4:
        model.set_env(scripted_envs(cls=cls))
        assert (model.learn(16, reset_num_timesteps=False).rollout_buffer.masks is None) == (cls is Scripted)


@pytest.mark.parametrize(
    ("algorithm", "policy", "of_policy"),
    [
        (DualCriticPPO, "MlpPolicy", False),
        (DualCriticPPO, "MlpGruPolicy", True),
        (BonusDQN, "MlpPolicy", False),
        (BonusDQN, "MlpPolicy", True),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_takes_masks_for_a_batch_or_one_observation(algorithm, policy, of_policy, deterministic):
    model, only = tiny(algorithm, policy=policy), np.arange(600) % 3
    model.exploration_rate = 1.0
    predict = partial((model.policy if of_policy else model).predict, deterministic=deterministic)
    assert_array_equal(predict(POINTS, action_masks=np.eye(3)[only])[0], only)
    assert [predict(POINTS[0], action_masks=mask)[0].tolist() for mask in np.eye(3, dtype=int).tolist()] == [0, 1, 2]


def test_random_actions_are_uniform_over_the_allowed_ones():
    model = tiny(BonusDQN, scripted_envs(actions=spaces.Discrete(6)))
    model.exploration_rate = 1.0
    actions = model.predict(POINTS, action_masks=np.tile([0, 0, 0, 1, 0, 1], (600, 1)))[0]
    assert_allclose(np.bincount(actions), [0, 0, 0, 300, 0, 300], rtol=0.15)


def test_a_predict_of_the_users_own_gets_the_masks():
    class Highest(BonusDQN):
        def predict(self, observation, action_masks):
            return 2 - action_masks[:, ::-1].argmax(1), None

    model = tiny(Highest, masked_envs([[(9, True)]])).learn(16)
    assert actions_taken(model) == [np.flatnonzero(mask)[-1] for mask in model.env.envs[0].masks]


@pytest.mark.parametrize("algorithm", OWN)
def test_the_maskable_callback_works_and_sb3s_evaluation_warns(algorithm, tmp_path):
    callback = MaskableEvalCallback(Monitor(Masked()), eval_freq=8, n_eval_episodes=8, verbose=0)
    tiny(algorithm, masked_envs()).learn(16, callback).save(tmp_path / "model")
    assert np.isfinite(callback.last_mean_reward)
    with pytest.warns(UserWarning, match="trained with action masks"):
        evaluate_policy(algorithm.load(tmp_path / "model"), VecMonitor(scripted_envs()), 1)


@pytest.mark.parametrize(
    ("algorithm", "policy"), [(DualCriticPPO, "MlpPolicy"), (DualCriticPPO, "MlpGruPolicy"), (BonusDQN, "MlpPolicy")]
)
def test_a_flat_player_acts_as_predict_does(algorithm, policy):
    model, deterministic, taken = tiny(algorithm, policy=policy), algorithm is BonusDQN, []
    for agent in (model, flat_player(model, PLANE, deterministic)):
        th.manual_seed(0)
        evaluate_policy(MaskedPlayer(agent, venv := masked_envs()), venv, 12, deterministic, warn=False)
        taken.append([step.action for step in true_steps(venv)])
    assert_array_equal(*taken)


gym.register("Masked-v0", Masked)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"algorithm": "DQN"}, {"algorithm": "PPO", "n_steps": 64, "n_envs": 1}])
def test_a_run_is_judged_and_evaluated_with_masks(settings, tmp_path):
    summary = train(Settings.resolve(settings, env="Masked-v0", timesteps=600, live=False), tmp_path)
    assert summary["best_agent"]["judging_steps"] > 0
    for deterministic in (False, True):
        assert set(evaluate(tmp_path, 10, deterministic=deterministic)[1]) == {3, 4}


@pytest.mark.parametrize(
    ("algorithm", "actions", "mask", "message"),
    [
        (BonusDQN, CHOICES, [True, True], r"3 entries for Discrete\(3\).*\(2, 3\), not \(2, 2\)"),
        (BonusDQN, CHOICES, None, "3 entries"),
        (BonusDQN, CHOICES, [False] * 3, "allows no action in environment 0"),
        (DualCriticPPO, BITS, [True] * 3, "6 entries"),
        (DualCriticPPO, SEVERAL, [[True] * 3, [True] * 2], "parts of different lengths"),
        (DualCriticPPO, SEVERAL, [1, 1, 1, 0, 0], "no choice for entry 1"),
    ],
)
def test_a_bad_mask_is_refused(algorithm, actions, mask, message):
    model = tiny(algorithm, scripted_envs(actions=actions))
    model.env.set_attr("action_masks", lambda: mask)
    with pytest.raises(UsageError, match=message):
        model.learn(8)
    with pytest.raises(UsageError, match=message):
        model.predict(POINTS[:2], action_masks=[mask] * 2)


def test_continuous_actions_have_no_masks():
    model = tiny(DualCriticPPO, scripted_envs(actions=FORCES))
    model.env.set_attr("action_masks", lambda: [True])
    with pytest.raises(UsageError, match="need Discrete"):
        model.learn(8).predict(POINTS[0], action_masks=[True])


def test_a_policy_that_makes_its_own_distribution_is_refused():
    class Apart(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent):
            return type(self.action_dist)(3).proba_distribution(self.action_net(latent))

    with pytest.raises(UsageError, match="Apart cannot heed"):
        tiny(DualCriticPPO, DummyVecEnv([Masked]), policy=Apart).learn(8)
