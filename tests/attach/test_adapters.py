"""Other libraries' vector environments give the transitions, counts and episodes that ``DummyVecEnv`` gives."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecExtractDictObs

from sb3_explore import BonusDQN, CountBonus, DualCriticPPO, UsageError, VecBonusWrapper, as_vec_env
from sb3_explore.envs.vector import DirectVecEnv, ExactMonitor
from tests.toys import OWN, PLANE, Probe, Reusing, Scripted, tiny, weights

MODES = list(getattr(gym.vector, "AutoresetMode", ()))
KINDS = ["SyncVectorEnv", pytest.param("AsyncVectorEnv", marks=pytest.mark.slow)]
SCRIPT = [((3, True), (4, False)), ((1, False), (5, True))]


def outcome(algorithm, env):
    probe = Probe()
    if algorithm in OWN:
        model = tiny(algorithm, env, bonus=probe, bonus_coef=0.5)
    else:
        model = tiny(algorithm, VecBonusWrapper(env, probe, 0.5))
    model.learn(48).env.close()
    return probe.seen("update"), [(e["l"], e["r"]) for e in model.ep_info_buffer], weights(model.policy)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", [*OWN, A2C])
@pytest.mark.parametrize("kind", KINDS)
def test_a_gymnasium_vector_environment_gives_the_same_run(kind, algorithm, mode):
    space = spaces.Dict(place=PLANE, room=spaces.Discrete(4)) if algorithm is DualCriticPPO else PLANE
    makers = [partial(Scripted, episodes, space, seed=seed) for seed, episodes in enumerate(SCRIPT)]
    theirs = getattr(gym.vector, kind)(makers, autoreset_mode=mode)
    dummy = DummyVecEnv([lambda make=make: ExactMonitor(make()) for make in makers])
    for found, expected in zip(outcome(algorithm, theirs), outcome(algorithm, dummy), strict=True):
        assert_array_equal(found, expected)


@pytest.mark.parametrize("mode", MODES)
def test_an_environments_own_info_arrives(mode):
    venv = as_vec_env(gym.make_vec("sb3_explore/DeepSea-v0", 2, "sync", {"autoreset_mode": mode}, size=2))
    venv.reset()
    first, last = (venv.step(np.zeros(2, int))[3][1] for _ in range(2))
    assert (first, "is_success" in last, last["episode"]["l"]) == ({}, True, 2)


def test_the_direct_steps_are_those_of_dummy_vec_env():
    histories = []
    for cls in DummyVecEnv, DirectVecEnv:
        venv = cls([partial(gym.make, "MountainCar-v0", max_episode_steps=limit) for limit in (2, 3)])
        venv.seed(0)
        histories.append([venv.reset(), *(venv.step(np.array([0, action % 3])) for action in range(5))])
    np.testing.assert_equal(*histories)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_reused_observations_and_infos_arrive_as_they_were_with_the_true_return(kind, mode):
    venv = as_vec_env(getattr(gym.vector, kind)([Reusing] * 2, autoreset_mode=mode, copy=False))
    Reusing.check(venv)
    venv.close()


@pytest.mark.slow
def test_so_they_do_from_a_users_own_subprocesses():
    venv = SubprocVecEnv([lambda: ExactMonitor(Reusing())])
    Reusing.check(BonusDQN("MultiInputPolicy", venv).env)
    venv.close()


class Levels(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.level = self.resets = 0

    def climb(self, by):
        self.level += by
        return self.level

    def reset(self, seed=None, options=None):
        self.level, self.resets = (options or {}).get("level", self.level), self.resets + 1
        return super().reset(seed=seed)


def reach_members(venv):
    yield venv.env_method("climb", 5, indices=1), venv.env_method("climb", by=1, indices=[2, 0])
    venv.set_attr("level", 9, indices=-1)
    yield venv.get_attr("level"), venv.get_attr("level", [2]), venv.get_attr("spec")[0].id
    yield venv.has_attr("climb"), venv.has_attr("fall"), venv.env_is_wrapped(Levels), venv.env_is_wrapped(ExactMonitor)
    with pytest.raises(AttributeError):
        venv.get_attr("fall")
    for options in [{"level": 1}, {}, {"level": 3}], {"level": 4}, None:
        venv.set_options(options)
        venv.seed(0)
        yield venv.reset().tolist(), venv.get_attr("level"), venv.get_attr("resets")
    venv.close()


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", KINDS)
def test_members_are_reached_as_on_dummy_vec_env(kind, mode):
    venv = as_vec_env(getattr(gym.vector, kind)([Levels] * 3, autoreset_mode=mode))
    assert list(reach_members(venv)) == list(reach_members(DummyVecEnv([Levels] * 3)))


def play_cart_poles(envs):
    """Return the rewards, the ends and the episodes. The task pays 1 a step."""
    venv, rng = as_vec_env(envs), np.random.default_rng(0)
    venv.seed(0)
    venv.reset()
    _, rewards, dones, infos = zip(*(venv.step(rng.integers(2, size=4)) for _ in range(100)), strict=True)
    episodes = [(info["episode"]["r"], info["episode"]["l"]) for row in infos for info in row if "episode" in info]
    assert len(episodes) == np.sum(dones) > 10
    assert all(total == length for total, length in episodes)
    return np.array(rewards), np.array(dones), episodes


@pytest.mark.parametrize("mode", MODES)
def test_a_members_own_statistics_are_reported(mode):
    def member():
        return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))

    rewards, _, _ = play_cart_poles(gym.vector.SyncVectorEnv([member] * 4, autoreset_mode=mode))
    assert np.median(rewards) < 0.5


@pytest.mark.parametrize("mode", MODES[:1])
def test_a_members_reset_leaves_the_others_sums_in_vector_wrappers_alone(mode):
    recorder = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 4, "sync"))
    normalizer = gym.wrappers.vector.NormalizeReward(recorder, gamma=1.0)
    _, dones, episodes = play_cart_poles(normalizer)
    assert list(zip(recorder.return_queue, recorder.length_queue, strict=True)) == episodes
    steps_since_the_last_end = dones[::-1].argmax(axis=0)
    going_on = steps_since_the_last_end > 0
    assert_allclose(normalizer.accumulated_reward[going_on], steps_since_the_last_end[going_on], atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:1])
def test_workers_that_would_reset_twice_are_refused(mode):
    envs = gym.vector.AsyncVectorEnv([Reusing], shared_memory=False)
    with pytest.raises(UsageError, match="shared_memory"):
        as_vec_env(envs)
    envs.close()


def test_one_that_cannot_reset_a_part_is_refused():
    with pytest.raises(UsageError, match='vectorization_mode="sync"'):
        BonusDQN("MlpPolicy", gym.make_vec("CartPole-v1", 2, "vector_entry_point"))


@pytest.mark.parametrize("mode", MODES[:1])
def test_a_wrapper_that_cannot_do_so_is_refused(mode):
    with pytest.raises(UsageError, match="VecNormalize"):
        as_vec_env(gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 2, "sync")))


@pytest.fixture
def envpool():
    return pytest.importorskip("envpool")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [*OWN, A2C])
def test_envpool_gives_the_same_run_on_a_task_with_no_chance_in_it(envpool, algorithm):
    # Its time limit comes before the goal in some episodes, and after it in others.
    name, runs = "minigrid:MiniGrid-Empty-5x5-v0", []
    pool = envpool.make(name.removeprefix("minigrid:"), env_type="gymnasium", num_envs=3, num_threads=1)
    dummy = make_vec_env(name, 3, wrapper_class=pytest.importorskip("minigrid.wrappers").ImgObsWrapper)
    for venv in VecExtractDictObs(as_vec_env(pool), "image"), dummy:
        bonus = CountBonus(on="next_state") * (probe := Probe())
        settings = {"bonus": bonus, "bonus_coef": 0.1} if algorithm in OWN else {}
        settings |= {"exploration_final_eps": 1} if algorithm is BonusDQN else {}
        model = tiny(algorithm, venv if settings else VecBonusWrapper(venv, bonus, 0.1), **settings).learn(900)
        runs.append((probe.seen("update"), bonus.first.counts, [e["l"] for e in model.ep_info_buffer]))
    np.testing.assert_equal(*runs)
    assert min(runs[0][2]) < 100 == max(runs[0][2])


@pytest.mark.slow
def test_a_pool_is_taken_directly_and_no_step_crosses_into_the_next_episode(envpool):
    pool = envpool.make("MountainCar-v0", env_type="gymnasium", num_envs=2, num_threads=1, max_episode_steps=5)
    model = BonusDQN("MlpPolicy", pool, bonus=(probe := Probe()), bonus_coef=1.0).learn(40)
    position, _, _, next_position, next_velocity = probe.seen("update").T
    assert_allclose(next_position - position, next_velocity, atol=1e-6)
    assert model.replay_buffer.timeouts[:20].sum() == 8 == len(model.ep_info_buffer)


def test_a_bonus_wrapper_takes_spaces_that_only_a_later_wrapper_makes_readable():
    if not MODES:
        pytest.skip("Gymnasium 1.0 cannot reset a part of a vector environment.")
    envs = gym.make_vec("minigrid:MiniGrid-Empty-5x5-v0", 2, "sync")
    with pytest.raises(UsageError, match="cannot read"):
        as_vec_env(envs)
    venv = VecBonusWrapper(envs, CountBonus(select="image"), 1.0)
    venv.reset()
    assert (venv.step(np.zeros(2, int))[1] > 0).all()
