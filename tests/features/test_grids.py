from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_explore import BonusDQN, BonusSAC, DualCriticPPO, UsageError
from sb3_explore.experiments import export
from sb3_explore.features.channels import UsedColumns
from sb3_explore.features.extractors import EgocentricExtractor
from sb3_explore.features.grids import Grid
from sb3_explore.features.preprocessing import encoding_of
from tests.exporting.files import ONNX, run_graph, shaken
from tests.toys import Scripted, envs_for, tiny

WALL, PLAYER = 0, 1
EGOCENTRIC = {"features_extractor_class": EgocentricExtractor, "net_arch": [16]}
#: Each is a space, and what turns [6, 7, 3] flags into one of its values.
FORMS = {
    "channels last": (spaces.Box(0, 1, (6, 7, 3), bool), np.asarray),
    "channels first": (spaces.Box(0, 1, (3, 6, 7)), lambda flags: np.float32(flags.transpose(2, 0, 1))),
    "binary": (spaces.MultiBinary((6, 7, 3)), np.int8),
    "codes": (spaces.Box(-1, 2, (6, 7), np.int64), lambda flags: flags @ [1, 2, 3] - 1),
    "dict": (
        spaces.Dict(clock=spaces.Box(0, np.inf, (1,), np.float64), map=spaces.Box(0, 1, (6, 7, 3), bool)),
        lambda flags: {"clock": np.array([1.7e9 + flags.sum()]), "map": flags},
    ),
}


class Maze(Scripted):
    """A player that walks along a diagonal, among walls and coins that are new at each step."""

    def __init__(self, form="channels last", **kwargs):
        space, self._form = FORMS[form]
        super().__init__(space=space, **kwargs)
        self.drawn = []

    def draw(self):
        codes = self._rng.choice([-1, WALL, 2], (6, 7), p=[0.6, 0.2, 0.2])
        codes[len(self.drawn) % 6, len(self.drawn) % 7] = PLAYER
        self.drawn.append(codes[:, :, None] == np.arange(3))
        return self._form(self.drawn[-1])


def batch_from(env, rows=70):
    drawn = [env.draw() for _ in range(rows)]
    return {key: np.array([x[key] for x in drawn]) for key in drawn[0]} if type(drawn[0]) is dict else np.array(drawn)


def view_of(flags):
    ((row, column),) = np.argwhere(flags[:, :, PLAYER])
    return np.pad(flags, ((2, 2), (2, 2), (0, 0)))[row : row + 5, column : column + 5]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_view_around_the_player_on_both_back_ends(form):
    space, seen = FORMS[form][0], batch_from(env := Maze(form))
    extractor = EgocentricExtractor(space, radius=2)
    assert not extractor.encoding()(seen)[:, -150:].any()
    extractor.fit(seen)
    features = extractor.encoding()(seen)
    first, second = features[:, -150:].reshape(-1, 2, 5, 5, 3).swapaxes(0, 1)
    assert_array_equal(first, 3 * np.array([view_of(flags) for flags in env.drawn]))
    assert not second.any()
    tensors = obs_as_tensor(seen, th.device("cpu"))
    assert_allclose(extractor(tensors if form == "dict" else preprocess_obs(tensors, space)), features, atol=1e-5)


def test_a_batch_of_flags_leaves_out_only_blank_columns_and_a_missing_player_has_a_blank_view():
    space, seen = FORMS["channels last"][0], batch_from(Maze())
    (extractor := EgocentricExtractor(space)).fit(seen)
    seen[0, :, :, PLAYER] = False
    used, features = encoding_of(extractor, space, True)(seen), extractor(th.tensor(seen).float()).numpy()
    assert type(used) is UsedColumns
    assert_array_equal(used.columns, np.flatnonzero(features.any(axis=0)))
    assert_array_equal(used, features[:, used.columns])
    assert not features[0, seen[0].size :].any()


def test_views_follow_what_moves_most_and_no_trail_or_fixture_or_crowd():
    steps, seen = np.arange(40), np.zeros((40, 6, 6, 5), bool)
    seen[:, 0, 0, 0] = True
    seen[steps, 1, steps // 10, 1] = True
    seen[steps, 5, steps % 6, 2] = seen[steps, 4, steps % 6, 3] = True
    seen[steps, steps % 3, 2, 4] = seen[7, 5, 5, 4] = True
    extractor = EgocentricExtractor(spaces.Box(0, 1, (6, 6, 5), bool), n_views=3)
    extractor.fit(seen)
    assert extractor.followed.tolist() == [2, 1, -1]


@pytest.mark.parametrize("form", ["channels last", "channels first", "codes"])
def test_a_stacks_view_shows_every_frame_around_the_newest_player(form):
    envs = VecFrameStack(envs_for(DQN, (((9, True),),), cls=Maze, form=form), 2)
    seen = np.concatenate([envs.reset(), *(envs.step([0])[0] for _ in range(5))])
    (extractor := EgocentricExtractor(envs.observation_space, radius=2, n_views=1, n_frames=2)).fit(seen)
    view = extractor.encoding()(seen)[-1, -150:].reshape(5, 5, 6) > 0
    older, newest = (view[..., ::2], view[..., 1::2]) if form == "channels first" else np.split(view, 2, axis=2)
    assert_array_equal(newest, view_of(envs.get_attr("drawn")[0][-1]))
    assert np.argwhere(older[:, :, PLAYER]).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("shape", "axis"), [((10, 10, 10), 0), ((7, 10, 10), 1), ((8, 8, 12), 0), ((6, 8, 9), 1), ((4, 8, 9, 3), 1)]
)
def test_the_sides_are_told_from_the_channels(shape, axis):
    assert Grid.of(spaces.Box(0, 1, shape, bool)).axis == axis


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (5, 5)),
        spaces.Box(0, 1, (10, 6)),
        spaces.Box(-1, 1, (3, 10, 6)),
        spaces.Box(0, np.tile(np.arange(1, 7), (6, 1)), dtype=np.int64),
        spaces.Box(0, 1, (8, 8), bool),
        spaces.Box(0, 1, (4, 4, 3), bool),
        spaces.Box(0, 1, (13, 13, 3), bool),
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Discrete(3),
    ],
)
def test_tables_and_pictures_are_no_grids(space):
    with pytest.raises(UsageError, match="small grid"):
        EgocentricExtractor(space)


def trained(algorithm, form="channels last"):
    envs = envs_for(algorithm, cls=Maze, form=form)
    return tiny(algorithm, envs, bonus="tile_count", policy_kwargs=dict(EGOCENTRIC)).learn(32)


@pytest.mark.parametrize(("algorithm", "stock"), [(BonusDQN, DQN), (DualCriticPPO, PPO), (BonusSAC, BonusSAC)])
def test_every_network_finds_the_player_and_keeps_it_when_loaded(algorithm, stock, tmp_path):
    (model := trained(algorithm)).save(tmp_path / "model.zip")
    loaded, seen = stock.load(tmp_path / "model.zip"), batch_from(Maze())
    modules = [part for policy in (model.policy, model.explorer, loaded.policy) for part in policy.modules()]
    assert {tuple(part.followed.tolist()) for part in modules if type(part) is EgocentricExtractor} == {(PLAYER, -1)}
    assert_array_equal(*(each.predict(seen, deterministic=True)[0] for each in (model, loaded)))


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpGruPolicy"])
def test_ppo_with_no_bonus_makes_the_same_updates_on_both_back_ends(policy):
    weights = []
    for has_hook in (False, True):
        envs = envs_for(DualCriticPPO, cls=Maze)
        sizes = {"n_steps": 32, "batch_size": 64, "policy_kwargs": dict(EGOCENTRIC)}
        model = tiny(DualCriticPPO, envs, policy=policy, **sizes)
        if has_hook:
            model.policy.register_forward_hook(lambda *_: None)
        weights.append(th.nn.utils.parameters_to_vector(model.learn(128).policy.parameters()).detach())
    assert_allclose(*weights, atol=1e-5)


@pytest.mark.parametrize(("form", "suffix"), [pytest.param("codes", *ONNX.values, marks=ONNX.marks), ("dict", ".zip")])
def test_an_export_acts_on_the_views(form, suffix, tmp_path):
    model, seen = shaken(trained(BonusDQN, form)), batch_from(Maze(form, seed=5))
    path, expected = export(model, tmp_path / f"agent{suffix}"), model.predict(seen, deterministic=True)[0]
    play = partial(DQN.load(path).predict, deterministic=True) if suffix == ".zip" else partial(run_graph, path)
    assert len(set(expected)) > 1
    assert_array_equal(play(seen)[0], expected)
