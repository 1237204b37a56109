"""Neither the bounds of a task's actions nor a rare huge reward changes what is learned."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from torch import nn

from sb3_explore import BonusCallback, BonusDQN, BonusSAC, DualCriticPPO, UsageError, VecBonusWrapper, from_preset
from sb3_explore.experiments import Settings, train
from sb3_explore.formulas.returns import outlier_limit
from tests.toys import Probe, Scripted, envs_for, scripted_envs, tiny, true_steps

POINTS = np.float32(np.linspace(-1, 1, 10).reshape(5, 2))


class Dial(Scripted):
    """Pays for setting each action to what the observation shows, as a share of its bounds."""

    def __init__(self, low, high, **kwargs):
        super().__init__(actions=spaces.Box(np.float32(low), np.float32(high)), **kwargs)

    def step(self, action):
        space, shown = self.action_space, self._observation
        observation, _, *rest = super().step(action)
        return observation, -np.abs(2 * (action - space.low) / (space.high - space.low) - 1 - shown).sum(), *rest


@pytest.mark.parametrize(
    "settings",
    [
        {"bonus": "counts"},
        {"bonus": "counts", "bonus_coef": 0.1, "policy": "MlpGruPolicy"},
        {"normalize_reward": True, "policy_kwargs": {"optimizer_class": th.optim.SGD, "activation_fn": nn.Softsign}},
        {"normalize_actions": True, "use_sde": True},
    ],
)
def test_ppo_learns_the_same_in_any_bounds_and_stock_ppo_plays_it(settings, tmp_path):
    shares = []
    for low, high in ([-1, -1], [1, 1]), ([15, 0], [30, 1000]), ([-0.5, -9], [0.5, -7]):
        env = scripted_envs(cls=partial(Dial, low, high))
        model = tiny(DualCriticPPO, env, learning_rate=0.01, **settings).learn(64)
        model.save(tmp_path / "model")
        actions = PPO.load(tmp_path / "model").predict(POINTS, deterministic=True)[0]
        assert_array_equal(actions, model.predict(POINTS, deterministic=True)[0])
        shares.append((actions - low) / np.subtract(high, low))
    assert np.ptp(shares[0]) > 0.01
    assert_allclose(shares[1:], [shares[0]] * 2, atol=2e-3)


def test_ppo_starts_at_the_near_bound_where_the_other_only_stands_for_none():
    model = tiny(DualCriticPPO, scripted_envs(actions=spaces.Box(50, 1e30, (1,))), bonus="counts").learn(16)
    assert 0.2 < np.mean([step.action > 50 for step in true_steps(model.env)]) < 0.8


@pytest.mark.parametrize("algorithm", [DualCriticPPO, BonusSAC])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Softsign], ids=["numpy", "autograd"])
def test_a_locked_joint_gets_its_one_value(algorithm, activation):
    env = scripted_envs(actions=spaces.Box(np.float32([0, 3]), np.float32([1, 3])))
    warm_up = {"learning_starts": 16} if algorithm is BonusSAC else {}
    model = tiny(algorithm, env, bonus="icm", policy_kwargs={"activation_fn": activation}, **warm_up).learn(64)
    actions = np.array([*(step.action for step in true_steps(env)), *model.predict(POINTS)[0]])
    assert (set(actions[:, 1]), np.isfinite(actions).all()) == ({3}, True)


@pytest.mark.parametrize(
    ("rewards", "ends", "limit"),
    [
        ([-2, 1] * 500 + [1e5, 1e6], [], 20),
        ([1] * 990 + [1e5] * 10, [], 1e6),  # too common to be outliers
        ([0] * 1000 + [1e5], [], np.inf),  # all that there is
        ([-0.1] * 1000 + [100], [1000], 1000),  # a goal
        ([1] * 1000 + [-1e5], [1000], 10),  # too large for a goal
        ([1] * 1000 + [1e5], [10, 20, 1000], 10),  # luck at one end of several
        ([1, 1e5], [], np.inf),
    ],
)
def test_what_counts_as_an_outlier(rewards, ends, limit):
    assert outlier_limit(np.array(rewards), np.isin(np.arange(len(rewards)), ends)) == pytest.approx(limit)


def test_a_stock_off_policy_algorithm_is_refused_a_locked_joint(monkeypatch, tmp_path):
    spec = gym.envs.registration.EnvSpec("Locked-v0", lambda: Scripted(actions=spaces.Box(3, 3, (1,))))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(UsageError, match="equal bounds"):
        train(Settings.resolve(env=spec.id, algorithm="TD3", timesteps=9), tmp_path)


def test_sac_keeps_the_fractions_of_actions_in_an_integer_box():
    model = tiny(BonusSAC, scripted_envs(actions=spaces.Box(0, 10, (2,), np.int64))).learn(16)
    assert_allclose(
        5 + 5 * model.replay_buffer.actions[:8].reshape(16, 2), [s.action for s in true_steps(model.env)], 1e-5
    )


def test_gsde_keeps_its_ratios_in_tiny_bounds_and_is_refused_where_it_cannot_scale():
    env = scripted_envs(cls=partial(Dial, [-1e-4, -1e-4], [1e-4, 1e-4]))
    model = tiny(DualCriticPPO, env, bonus="counts", use_sde=True, learning_rate=0.0).learn(16)
    assert model.logger.name_to_value["train/approx_kl"] < 1e-6
    with pytest.raises(UsageError, match="use_expln"):
        tiny(DualCriticPPO, env, bonus="counts", use_sde=True, policy_kwargs={"use_expln": True})


class Lucky(Scripted):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 1e5 * (len(self.steps) == 30), *rest


@pytest.mark.parametrize("algorithm", [DualCriticPPO, BonusDQN, BonusSAC, A2C, DQN, VecBonusWrapper])
def test_one_huge_reward_leaves_the_scales_near_where_they_were(algorithm):
    env = envs_for(algorithm, [[(9, False)]], Lucky)
    if algorithm is VecBonusWrapper:
        tiny(A2C, holder := VecBonusWrapper(env, Probe())).learn(160)
    elif algorithm in (A2C, DQN):
        tiny(algorithm, env).learn(160, holder := BonusCallback(Probe()))
    else:
        holder = tiny(algorithm, env, bonus=Probe()).learn(160)
    moments = getattr(holder, "reward_moments", holder.intrinsic_reward.scale.task)
    assert 1 < moments.deviation < 4


class Guess(gym.Env):
    """Pays 1 for naming the sign of the observation, and now and then pays 100,000 or crashes, whatever the action."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, is_continuous, crashes):
        self._crashes = crashes
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._shown = self.np_random.standard_normal(1, np.float32)
        return self._shown, {}

    def step(self, action):
        reward, is_rare = float((np.ravel(action)[0] > 0) == (self._shown[0] > 0)), self.np_random.random() < 5e-4
        return (
            self.reset()[0],
            reward + is_rare * (-1e5 if self._crashes else 1e5),
            is_rare and self._crashes,
            False,
            {},
        )


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "steps"), [("DQN", 12_000), ("SAC", 8000), ("PPO", 30_000)])
@pytest.mark.parametrize("crashes", [False, True])
def test_the_default_learns_in_spite_of_jackpots(algorithm, steps, crashes, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Guess-v0", Guess, max_episode_steps=50)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    task = {"is_continuous": algorithm == "SAC", "crashes": crashes}
    model = from_preset(algorithm, env=spec.id, env_kwargs=task, timesteps=steps)
    model.learn(steps)
    returns, _ = evaluate_policy(model, model.get_env(), 11, return_episode_rewards=True)
    assert np.median(returns) >= 44
