"""What a task's agent will observe, and the wrapper and extractors that read a small grid or MiniGrid's view."""

from contextlib import redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from sb3_explore.envs.borrowed import borrow
from sb3_explore.errors import check_size
from sb3_explore.experiments.settings.held import instance_in, is_vector
from sb3_explore.experiments.settings.making import make_wrapped_env, readable, wrap_all
from sb3_explore.experiments.settings.rules import RULES, check_table, env_parameters, under
from sb3_explore.experiments.settings.tables import Table
from sb3_explore.features.grids import Grid
from sb3_explore.features.missions import has_mission_text, matches, named_things
from sb3_explore.features.spaces import LARGEST_CODE, is_code_grid, is_picture, parts
from sb3_explore.tabular.problems.mdp import time_limit

ONLY_THE_VIEW = "minigrid.wrappers.ImgObsWrapper"
_WITH_MISSION = "sb3_explore.MissionWrapper"
_STANDARD_KEYS = {"image", "direction", "mission"}
_SAMPLED_EPISODES = 32
_GOALS = ("achieved_goal", "desired_goal")
_SAMPLED_GOALS = 5
# How many objects and colours MiniGrid has, unless the user has added some.
_OBJECTS, _COLOURS = 11, 6
# So that the few marked tiles stand out from the walls.
_GAIN_OF_MARKS = 4.0
_SMALLEST_NATURE_CNN_SIDE = 36


@dataclass
class Task:
    """A task as its agent gets it.

    :param observations: the space under every wrapper, before any ``VecNormalize``
    :param wrappers: the given ones, followed by any that a mission's text needs
    :param n_codes: how many codes the image of a MiniGrid task has, or 0 if it holds something else
    :param is_view: the observation is one grid of MiniGrid's own tiles, and nothing else
    :param n_frames: how many ``frame_stack`` has laid side by side
    :param has_grid: the agent gets a small grid of flags or codes, which is not in MiniGrid's form
    :param has_goals: its ``compute_reward`` gives the rewards that the agent gets, as HER needs
    :param time_limit: the steps after which an episode is truncated, if the task says so
    """

    observations: spaces.Space
    actions: spaces.Space
    wrappers: list[Any]
    is_minigrid: bool = False
    n_codes: int = 0
    is_view: bool = False
    n_frames: int = 1
    has_grid: bool = False
    has_goals: bool = False
    time_limit: int | None = None

    @property
    def has_picture(self) -> bool:
        return any(map(is_picture, parts(self.observations))) and not self.n_codes


def look_at_task(env: str, given: Table) -> Task:
    """Make one copy of the task, and close it again. Only a task in MiniGrid's form, or with goals, is ever reset."""
    usual = {"wrappers": [], "frame_stack": 1, "vec_wrappers": []}
    own = {key: RULES[key](key, given.get(key, usual[key])) for key in usual}
    own |= check_table({"env_kwargs": given.get("env_kwargs", {})}, under("env_kwargs", env_parameters(env)))
    vector = borrow(instance) if is_vector(instance := instance_in(env)) else None
    seen: Any = vector or make_wrapped_env(env, own["env_kwargs"], own["wrappers"])
    try:
        task = Task(seen.observation_space, seen.action_space, own["wrappers"])
        if vector is None:
            if has_mission_text(task.observations) or has_mission_text(seen.unwrapped.observation_space):
                with redirect_stdout(StringIO()):  # BabyAI prints each layout that it rejects
                    seen = _look_at_minigrid(seen, task)
            seen = readable(seen)
            is_plain = own["frame_stack"] == 1 and not own["vec_wrappers"] and given.get("vec_env") != "envpool"
            task.has_goals = is_plain and not task.has_picture and _computes_its_rewards(seen)
            task.time_limit = time_limit(seen)
        # Whatever cannot be stacked is refused when the run's own environments are made.
        is_stacked = own["frame_stack"] > 1 and all(isinstance(x, spaces.Box) for x in parts(seen.observation_space))
        if is_stacked:
            check_size("frame_stack × the observation", own["frame_stack"], spaces.flatdim(seen.observation_space))
        if is_stacked or own["vec_wrappers"]:
            seen = vector or DummyVecEnv([lambda: seen])
            seen = wrap_all(VecFrameStack(seen, own["frame_stack"]) if is_stacked else seen, own["vec_wrappers"])
    finally:
        seen.close()
    task.is_view = task.is_view and seen.observation_space == task.observations
    task.observations, task.actions = seen.observation_space, seen.action_space
    task.n_frames, each = own["frame_stack"] if is_stacked else 1, parts(task.observations)
    # VecNormalize turns flags into real numbers.
    if not (task.is_minigrid or given.get("normalize") or any(map(is_picture, each))):
        task.has_grid = any(Grid.of(part, task.n_frames) for part in each)
    return task


def _computes_its_rewards(env: gym.Env) -> bool:
    """Tell whether ``compute_reward`` gives some steps' rewards from their goals alone, in one call as HER makes it.

    It does not if it reads ``info``, or if a wrapper changes the rewards.
    """
    keys = env.observation_space.keys() if isinstance(env.observation_space, spaces.Dict) else ()
    if not set(_GOALS) <= set(keys):
        return False
    actions, steps = deepcopy(env.action_space), []
    actions.seed(0)
    for seed in range(_SAMPLED_GOALS):
        env.reset(seed=seed)
        observation, reward, *_ = env.step(actions.sample())
        steps.append(deepcopy([reward, *(observation[key] for key in _GOALS)]))
    rewards, achieved, desired = map(np.array, zip(*steps, strict=True))
    try:
        computed = np.ravel(env.get_wrapper_attr("compute_reward")(achieved, desired, [{}] * len(steps)))
    except Exception:  # there is none, or it takes one step at a time
        return False
    return computed.shape == rewards.shape and np.allclose(computed, rewards, rtol=1e-4)


def _look_at_minigrid(env: gym.Env, task: Task) -> gym.Env:
    """Fill in what only samples can tell, since codes and pixels have one space. Return ``env`` with no text left."""
    first = env.reset(seed=0)[0]
    image = np.asarray(first.get("image") if isinstance(first, dict) else first)
    holds_codes = image.ndim == 3 and image.dtype == np.uint8 and image.max() <= LARGEST_CODE
    holds_tiles = holds_codes and image.shape[-1] == 3
    objects, colours = _numbers_of_objects_and_colours(env)
    task.is_minigrid = True
    task.n_codes = max(objects, colours, int(image.max()) + 1) if holds_codes else 0
    if holds_codes and not holds_tiles and image.max() <= 1:  # they are one-hot already
        task.n_codes = 2
    if has_mission_text(space := env.observation_space):
        wrapper: Any = ONLY_THE_VIEW
        if set(space) - _STANDARD_KEYS or _needs_mission(env):  # type: ignore[call-overload]
            wrapper = _WITH_MISSION if holds_tiles else {"class": _WITH_MISSION, "mark_tiles": False}
        env, task.wrappers = wrap_all(env, [wrapper]), [*task.wrappers, wrapper]
    task.observations = env.observation_space
    # SB3 takes the first axis for the channels, unless another is shorter.
    is_transposed = holds_tiles and isinstance(task.observations, spaces.Box) and image.shape[0] > 3
    task.is_view = is_transposed and (objects, colours) == (_OBJECTS, _COLOURS)
    return env


def _numbers_of_objects_and_colours(env: gym.Env) -> tuple[int, int]:
    if not hasattr(env.unwrapped, "grid"):  # it only has MiniGrid's form
        return _OBJECTS, _COLOURS
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX

    return max(OBJECT_TO_IDX.values()) + 1, max(COLOR_TO_IDX.values()) + 1


def _needs_mission(env: Any) -> bool:
    """Tell whether missions differ by more than the colour of something that is the only one of its kind."""
    missions, meanings = set(), set()
    env.action_space.seed(0)
    for _ in range(_SAMPLED_EPISODES):
        missions.add(mission := env.reset()[0]["mission"])
        meanings.add(_without_needless_colours(mission, getattr(env.unwrapped, "grid", None)))
        if len(meanings) > 1 or env.step(env.action_space.sample())[0]["mission"] != mission:
            return True
    # A task that declares several missions and always starts with one must change it later on.
    choices = getattr(env.observation_space["mission"], "ordered_placeholders", None) or ()
    return len(missions) == 1 and any(len(words) > 1 for words in choices)


def _without_needless_colours(mission: str, grid: Any) -> str:
    if grid is None or not (things := named_things(mission)):
        return mission
    present = [tile for tile in grid.grid if tile is not None]
    present += [tile.contains for tile in present if tile.contains is not None]
    for thing in things:
        of_its_kind = [tile for tile in present if tile.encode()[0] == thing[0]]
        if len(of_its_kind) == 1 and matches(np.array((only := of_its_kind[0]).encode()), thing):
            mission = mission.replace(f"{only.color} {only.type}", only.type)
    return mission


def needs_cnn(space: spaces.Space) -> bool:
    return is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_NATURE_CNN_SIDE


def grid_extractor(task: Task) -> Table:
    """Return the policy's keywords for a task that has a small grid."""
    kwargs = {"features_extractor_kwargs": {"n_frames": task.n_frames}} if task.n_frames > 1 else {}
    return _extractor("sb3_explore.EgocentricExtractor") | kwargs


def policy_extractor(task: Task, normalize: bool, standardizes: bool) -> Table:
    """Return the policy's keywords for a MiniGrid task.

    :param normalize: ``VecNormalize`` turns any codes into real numbers
    :param standardizes: the algorithm keeps a ``StandardizedExtractor`` up to date
    """
    space = task.observations
    if task.n_codes and not normalize and any(map(is_image_space, parts(space))):
        return _extractor("sb3_explore.GridExtractor") if task.is_view else _code_extractor(task, "named")
    if any(map(needs_cnn, parts(space))):
        name = "CombinedExtractor" if isinstance(space, spaces.Dict) else "NatureCNN"
        return _extractor(f"stable_baselines3.common.torch_layers.{name}")
    return _extractor("sb3_explore.StandardizedExtractor") | {"normalize_images": False} if standardizes else {}


def bonus_extractor(task: Task) -> Table:
    """Return a learned bonus's keywords where its own reading would not do: it takes a large grid for a picture."""
    images = [part for part in parts(task.observations) if is_image_space(part)]
    if task.is_view:
        return _extractor("sb3_explore.GridExtractor")
    return _code_extractor(task) if task.n_codes and not all(map(is_code_grid, images)) else {}


def _code_extractor(task: Task, marks: str | None = None) -> Table:
    kwargs: Table = {"n_codes": task.n_codes}
    if isinstance(task.observations, spaces.Dict) and marks in task.observations.spaces:
        kwargs["gains"] = {marks: _GAIN_OF_MARKS}
    return _extractor("sb3_explore.CodeExtractor") | {"features_extractor_kwargs": kwargs}


def _extractor(path: str) -> Table:
    return {"features_extractor_class": path}
