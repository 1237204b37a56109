import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

from sb3_explore import RND, Bonus, EpisodicCount, Transitions, VecBonusWrapper, check_bonus, make_bonus
from sb3_explore.bonuses import BONUSES
from sb3_explore.bonuses.learned import LearnedBonus
from sb3_explore.core.transitions import map_arrays
from sb3_explore.experience.recorder import Recorder
from sb3_explore.features.inputs import Frames
from tests.bonuses.steps import ready, steps
from tests.toys import Scripted, scripted_envs

LEARNED = [name for name, cls in BONUSES.items() if issubclass(cls, LearnedBonus)]


def picture(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def play(venv, count):
    recorder = Recorder(venv, venv.reset())
    for _ in range(count):
        observations, _, dones, infos = venv.step(actions := np.zeros(venv.num_envs, int))
        recorder.record(actions, observations, dones.tolist(), infos)
    return recorder.take().steps


def stacked_by_gymnasium(space):
    return DummyVecEnv([lambda: gym.wrappers.FrameStackObservation(Scripted(space=space), 4)])


@pytest.mark.parametrize(
    ("make", "channels"),
    [
        (lambda: scripted_envs(space=picture(32, 40, 1)), 1),
        (lambda: scripted_envs(space=picture(32, 40)), 1),
        (lambda: scripted_envs(space=picture(3, 32, 40)), 3),
        (lambda: scripted_envs(space=picture(32, 40, 4)), 4),
        (lambda: scripted_envs(space=spaces.Box(0, 1, (6, 32, 40))), 6),
        (lambda: VecFrameStack(scripted_envs(space=picture(32, 40, 1)), 4), 1),
        (lambda: VecFrameStack(scripted_envs(space=picture(32, 40, 1)), 3), 1),
        (lambda: VecFrameStack(scripted_envs(space=picture(3, 32, 40)), 2), 3),
        (lambda: VecTransposeImage(VecFrameStack(scripted_envs(space=picture(32, 40, 3)), 4)), 3),
        (lambda: VecFrameStack(scripted_envs(space=picture(32, 40, 4)), 2), 4),
        (lambda: stacked_by_gymnasium(picture(32, 40)), 1),
        (lambda: stacked_by_gymnasium(picture(32, 40, 3)), 3),
    ],
)
def test_the_newest_frame_is_read_and_no_channel_of_it_is_lost(make, channels, tmp_path):
    bonus = ready(RND(batch_size=8), (venv := make()).observation_space)
    bonus.update(batch := play(venv, 8))
    (frames,) = bonus.inputs(batch.next_observations[:1])
    true = venv.unwrapped.envs[0].unwrapped.steps[0].next_observation
    assert frames.dtype == true.dtype
    assert_array_equal(frames[0], true if len(true) == channels else np.atleast_3d(true).transpose(2, 0, 1))
    bonus.save(tmp_path / "bonus")
    assert_array_equal(Bonus.load(tmp_path / "bonus").score(batch), bonus.score(batch))


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("in_dict", [False, True])
def test_padding_moves_no_learned_bonus(name, in_dict):
    space = spaces.Dict(camera=picture(32, 32, 1), speed=spaces.Box(-1, 1, (2,))) if in_dict else picture(32, 32, 1)
    venv = VecFrameStack(scripted_envs([[(20, True)]], space=space), 4)
    bonus = ready(
        make_bonus(name, {"re3": {}, "e3b": {"batch_size": 8, "max_score": None}}.get(name, {"batch_size": 8})),
        venv.observation_space,
        venv.action_space,
    )
    bonus.update(batch := play(venv, 16))

    def padded(array):
        return array * (np.arange(4) == 3).astype(array.dtype) if array.ndim == 4 else array

    bare = Transitions(
        map_arrays(padded, batch.observations), batch.actions, map_arrays(padded, batch.next_observations)
    )
    scores = []
    for own in batch, bare:
        if (memory := bonus.make_memory(1)) is not None:
            memory.begin(np.arange(1), own[:1].observations)
            own.episodic_factors = memory.visit_all(own, np.zeros((16, 1), bool), own.next_observations)
        scores.append(bonus.score(own))
    assert np.ptp(scores[0]) > 0
    assert_array_equal(*scores)


@pytest.mark.parametrize("name", LEARNED)
def test_every_learned_bonus_keeps_the_contract_on_pictures(name):
    check_bonus(name, picture(4, 16, 16))


def test_pixels_are_standardised_one_by_one_and_clipped():
    frames, seen = Frames(picture(1, 16, 16)), np.zeros((2, 1, 16, 16), np.uint8)
    seen[:, 0, 0, :2] = [[10, 100], [30, 100]]
    frames.update(seen)
    seen[:, 0, 0, :2] = [[45, 101], [255, 0]]
    # The second pixel has never changed, so its deviation is the least one, a hundredth of 255.
    assert_allclose(frames.standardize(th.tensor(seen))[:, 0, 0, :3], [[2.5, 1 / 2.55, 0], [5, -5, 0]], rtol=1e-6)


def test_before_any_step_every_channel_counts_by_its_own_bounds():
    frames = Frames(spaces.Box(0, np.float32([1000, 1, 1, 1]).reshape(4, 1, 1).repeat(16, 1).repeat(16, 2)))
    observations = np.float32([750, 0, 1, 0.5]).reshape(1, 4, 1, 1) * np.ones((16, 16), np.float32)
    assert_allclose(frames.standardize(th.tensor(frames(observations)))[0, :, 0, 0], [0.5, -1, 1, 0])


@pytest.mark.parametrize(("is_stack", "channels"), [(True, 1), (False, 4)])
def test_steps_that_stand_still_show_a_stack_by_its_likeness(is_stack, channels):
    planes = np.random.default_rng(0).random((8, 4, 16, 16)) < 0.1
    observations = np.where(planes, 255, 80 * is_stack).astype(np.uint8)
    (frames := Frames(picture(4, 16, 16))).find_stack(observations, observations)
    assert frames.frame_channels == channels


def test_a_small_sprite_in_a_rare_place_scores_more_than_in_a_common_one():
    rng = np.random.default_rng(0)
    frames = np.repeat(rng.integers(200, size=(1, 1, 84, 84), dtype=np.uint8), 10, axis=0)
    for place, frame in enumerate(frames):
        frame[0, 40:46, 8 * place : 8 * place + 4] = 255
    bonus = ready(RND(), picture(1, 84, 84))
    bonus.update(steps(frames[rng.choice(10, 2048, p=[0.19] * 5 + [0.01] * 5)]))
    scores = bonus.score(steps(frames))
    assert scores[5:].mean() > 5 * scores[:5].mean()


class Lives(Scripted):
    """Two states in turn. Every third end is the game's, and the others are lost lives."""

    def draw(self):
        return np.full(2, len(self.steps) % 2, np.float32)

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"episode_frame_number": 0, "lives": 2 - (len(self.steps) - 1) // 2 % 3} | (
            {"episode": {}} if len(self.steps) % 6 == 0 else {}
        )


@pytest.mark.parametrize("is_atari", [True, False])
def test_a_lost_life_does_not_make_the_episodes_states_new_again(is_atari):
    venv = DummyVecEnv([lambda: Lives(episodes=[(2, True)])])
    recorder = Recorder(venv, venv.reset(), ready(EpisodicCount()).make_memory(1))
    for _ in range(8):
        observations, _, dones, infos = venv.step(actions := np.zeros(1, int))
        recorder.record(
            actions,
            observations,
            dones.tolist(),
            infos if is_atari else [{"lives": 3, "terminal_observation": np.ones(2)}],
        )
    first_game = recorder.take().steps.episodic_factors[:6]
    assert first_game.tolist() == ([0, 1, 0, 0, 0, 0] if is_atari else [0, 1] * 3)


@pytest.mark.slow
def test_the_first_steps_of_a_life_in_atari_get_no_more_than_the_others():
    pytest.importorskip("ale_py")
    from stable_baselines3.common.env_util import make_atari_env

    venv = VecBonusWrapper(VecFrameStack(make_atari_env("MontezumaRevengeNoFrameskip-v4", 4, seed=0), 4), "rnd", 1.0)
    venv.reset()
    scores, ages, age = [], [], np.zeros(4)
    for actions in np.random.default_rng(0).integers(18, size=(800, 4)):
        _, _, dones, infos = venv.step(actions)
        scores.append([info["intrinsic_reward"] for info in infos])
        ages.append(age)
        age = (age + 1) * ~dones
    scores, is_early = np.array(scores[400:]), np.array(ages[400:]) < 3
    assert scores[is_early].mean() < 2 * scores[~is_early].mean()
