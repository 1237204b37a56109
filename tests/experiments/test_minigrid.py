"""MiniGrid's agents read a mission that matters, and whatever the wrappers leave of the view."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.minigrid_env import MiniGridEnv
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_explore import CodeExtractor, DualCriticPPO, MissionWrapper, UsageError, from_preset
from sb3_explore.experiments import Settings, evaluate, train
from sb3_explore.features.preprocessing import encoding_of

VIEW = "minigrid.wrappers.ImgObsWrapper"
SMALL = {"n_envs": 2, "n_steps": 32, "n_epochs": 1}


class Orders(MiniGridEnv):
    """An empty room, where the first turn must be the one that is ordered, in words that MiniGrid does not know."""

    ORDERS = ("erst links, dann rechts", "erst rechts, dann links")

    def __init__(self, orders_late=False, **kwargs):
        super().__init__(MissionSpace(lambda order: order, [list(self.ORDERS)]), grid_size=5, max_steps=9, **kwargs)
        self.orders_late = orders_late

    def _gen_grid(self, width, height):
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        self.place_agent()
        self.turn = 0 if self.orders_late else self._rand_int(0, 2)
        self.mission = self.ORDERS[self.turn]

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, float(action == self.turn), True, False, {}


gym.register("Orders-v0", Orders)


@pytest.mark.parametrize(
    ("env", "is_read"),
    [
        ("MiniGrid-GoToDoor-5x5-v0", True),
        ("MiniGrid-GoToObject-6x6-N2", True),
        ("MiniGrid-Fetch-5x5-N2-v0", True),
        ("MiniGrid-LockedRoom-v0", True),
        ("BabyAI-GoToLocal-v0", True),
        ("BabyAI-OpenDoor-v0", True),
        ("Orders-v0", True),
        ("MiniGrid-DoorKey-8x8-v0", False),
        ("MiniGrid-KeyCorridorS3R1-v0", False),  # it names the colour of the only ball
        ("MiniGrid-ObstructedMaze-1Dlhb-v0", False),
    ],
)
@pytest.mark.parametrize("given", [{}, {"preset": "general"}, {"algorithm": "DQN"}])
def test_a_mission_is_read_where_it_matters(env, is_read, given, capsys):
    settings = Settings.resolve(given, env=env)
    assert settings.wrappers == ["sb3_explore.MissionWrapper" if is_read else VIEW]
    assert Settings.resolve(settings.to_table()) == settings
    assert not capsys.readouterr().out


def test_a_declared_mission_that_no_episode_starts_with_is_read():
    assert Settings.resolve(env="Orders-v0", env_kwargs={"orders_late": True}).wrappers != [VIEW]


def test_the_wrapper_marks_each_named_thing_apart():
    env, image = MissionWrapper(gym.make("MiniGrid-Empty-5x5-v0")), np.zeros((7, 7, 3), np.uint8)
    image[1, 1], image[2, 2], image[3, 3] = (6, 0, 0), (6, 2, 0), (5, 2, 0)  # a red ball, a blue ball and a blue key
    mission = "Put the red ball by a key, then go to the blue one or the red one."
    seen = env.observation({"image": image, "mission": mission})
    marked = [np.argwhere(plane).tolist() for plane in seen["named"].reshape(4, 7, 7)]
    assert marked == [[[1, 1]], [[3, 3]], [[2, 2], [3, 3]], [[1, 1]]]
    assert env.observation_space.contains(seen)
    with pytest.raises(UsageError, match="image and mission"):
        MissionWrapper(gym.make("CartPole-v1"))


@pytest.mark.parametrize("rows", [2, 80])
def test_numpy_and_torch_encode_a_mission_alike(rows):
    model = from_preset(env="BabyAI-GoToLocal-v0", n_envs=2)
    policy, views = model.policy, [model.env.reset() for _ in range(rows // 2)]
    batch = {key: np.concatenate([view[key] for view in views]) for key in views[0]}
    expected = policy.extract_features(policy.obs_to_tensor(batch)[0]).numpy()
    encoded = encoding_of(policy.features_extractor, policy.observation_space, True)(batch)
    used = getattr(encoded, "columns", slice(None))
    assert_array_equal(encoded, expected[:, used])
    assert_allclose(np.sum(encoded), expected.sum())


def test_the_code_extractor_refuses_what_it_cannot_read():
    with pytest.raises(UsageError, match="image of bytes"):
        CodeExtractor(gym.spaces.Box(0, 1, (4,)))
    with pytest.raises(UsageError, match="key in gains 'marks'"):
        CodeExtractor(MissionWrapper(gym.make("MiniGrid-Empty-5x5-v0")).observation_space, gains={"marks": 2})


def wrapped(*names, **kwargs):
    first, *others = (f"minigrid.wrappers.{name}Wrapper" for name in names)
    return {"wrappers": [{"class": first, **kwargs}, *others]}


INPUTS = {
    "full": (wrapped("FullyObs"), "Grid", "Code"),
    "one-hot": (wrapped("OneHotPartialObs"), "Code", "Code"),
    "3 by 3": (wrapped("ViewSize", agent_view_size=3), "Code", "Code"),
    "13 by 13": (wrapped("ViewSize", agent_view_size=13), "Grid", "Code"),
    "symbolic": (wrapped("SymbolicObs"), "Standardized", "Standardized"),
    "pixels": (wrapped("RGBImgPartialObs"), "NatureCNN", "Combined"),
    "tiny pixels": (wrapped("RGBImgPartialObs", "ImgObs", tile_size=3), "Standardized", "Standardized"),
    "word numbers": (wrapped("DictObservationSpace"), "Code", "Code"),
    "flat, normalized": (wrapped("FlatObs") | {"normalize": True}, "Standardized", "Standardized"),
    "normalized": ({"normalize": True}, "Standardized", "Standardized"),
    "two frames": ({"frame_stack": 2}, "Code", "Code"),
    "four frames": ({"frame_stack": 4}, "Code", "Code"),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("has_mission", [False, True])
def test_the_extractor_tells_apart_all_that_the_agent_sees(name, has_mission):
    given, *extractors = INPUTS[name]
    env = "MiniGrid-GoToDoor-5x5-v0" if has_mission else "MiniGrid-DoorKey-5x5-v0"
    model = from_preset(env=env, **given, **SMALL).learn(128)
    assert type(model.policy.features_extractor).__name__.startswith(extractors[has_mission])
    inputs, features = set(), set()
    for step in range(16):
        seen = model.env.step(np.array([1, 1]))[0] if step % 2 else model.env.reset()
        rows = model.policy.extract_features(model.policy.obs_to_tensor(seen)[0]).detach().numpy()
        inputs.add(b"".join(part[0].tobytes() for part in (seen.values() if isinstance(seen, dict) else [seen])))
        features.add(rows[0].tobytes())
    assert len(features) == len(inputs) > 3


@pytest.mark.slow
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("given", [SMALL | {"preset": "general"}, {"algorithm": "DQN"}, {"algorithm": "A2C"}])
def test_other_learners_take_those_inputs_with_a_mission(name, given, tmp_path):
    replay = {"buffer_size": 200, "learning_starts": 16, "batch_size": 8, "n_envs": 2, "train_freq": 8}
    given = given | INPUTS[name][0] | (replay if given.get("algorithm") == "DQN" else {})
    settings = Settings.resolve(given, env="MiniGrid-GoToDoor-5x5-v0", timesteps=48, live=False)
    assert train(settings, tmp_path)["timesteps"] >= 48


def test_a_rollout_keeps_normalized_bytes_as_they_were_seen():
    model = from_preset(env="MiniGrid-Empty-Random-5x5-v0", **INPUTS["flat, normalized"][0], **SMALL).learn(64)
    assert -10 <= model.rollout_buffer.observations.min() < 0


@pytest.mark.slow
def test_an_agent_follows_words_of_its_own_task():
    model = from_preset(env="Orders-v0", exploration="none").learn(20_000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 0.75  # ignoring the words gives 0.5


@pytest.mark.slow
def test_an_agent_finds_the_named_door_in_evaluate_and_in_a_users_own_copy(tmp_path):
    name = "MiniGrid-GoToDoor-5x5-v0"
    train(Settings.resolve(env=name, timesteps=35_000, live=False), tmp_path)
    assert evaluate(tmp_path, 50)[0].mean() > 0.8
    th.manual_seed(0)
    model, env = DualCriticPPO.load(tmp_path / "model.zip"), MissionWrapper(Monitor(gym.make(name)))
    env.reset(seed=0)
    assert evaluate_policy(model, env, 50, deterministic=False)[0] > 0.8
