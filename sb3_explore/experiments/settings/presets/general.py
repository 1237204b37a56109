"""Settings for a task that has no preset, chosen from its spaces and the budget. Its name plays no part."""

from numbers import Real

from gymnasium import spaces

from sb3_explore.experiments.algorithms import ALGORITHMS, algorithm_class
from sb3_explore.experiments.settings.tables import Table, merge, without
from sb3_explore.features.spaces import is_code_grid, is_picture, parts
from sb3_explore.lookup import named_keywords

# On a smaller budget than these, replay is worth its time.
_FEW = {"timesteps": 100_000, "episodes": 1_000}
ONLY_THE_VIEW = "minigrid.wrappers.ImgObsWrapper"


def choose_algorithm(action_space: spaces.Space, given: Table) -> str:
    """Return PPO, or on a small budget DQN or SAC. A setting that only one of the two takes decides for that one."""
    is_bounded_box = isinstance(action_space, spaces.Box) and action_space.is_bounded()
    if not (is_bounded_box or isinstance(action_space, spaces.Discrete)):
        return "PPO"
    names = ["PPO", "SAC" if is_bounded_box else "DQN"]
    if any(isinstance(given.get(unit), Real) and given[unit] < few for unit, few in _FEW.items()):
        names.reverse()
    return max(names, key=lambda name: len(given.keys() & named_keywords(algorithm_class(name)).keys()))


def general_preset(tables: Table, algorithm: str, observation_space: spaces.Space, action_space: spaces.Space) -> Table:
    """:param tables: those of general.toml"""
    if any(map(is_picture, parts(observation_space))):
        return {"exploration": "rnd"}  # these settings were made for small networks
    if not ALGORITHMS[algorithm].takes_bonus:
        return {"exploration": "noveld"}  # on raw inputs, it is easier to follow than tiles
    own = tables[algorithm]
    preset = merge(tables["all"], without(own, ["continuous"]))
    if isinstance(action_space, spaces.Box):
        preset = merge(preset, own.get("continuous", {}))
    if _is_view_with_mission(observation_space):
        layers = without(preset["policy_kwargs"], ["features_extractor_kwargs"])
        layers["features_extractor_class"] = "sb3_explore.GridExtractor"
        return preset | {"wrappers": [ONLY_THE_VIEW], "policy_kwargs": layers}
    if any(map(is_code_grid, parts(observation_space))):
        preset = merge(preset, {"policy_kwargs": {"normalize_images": False}})
    if isinstance(observation_space, spaces.Dict) and algorithm != "PPO":
        return preset | {"n_steps": 1}  # SB3 has no n-step replay for a Dict
    return preset


def _is_view_with_mission(space: spaces.Space) -> bool:
    """Tell whether this is in MiniGrid's form: a grid of codes, beside a text that SB3 cannot read."""
    return isinstance(space, spaces.Dict) and {"image", "mission"} <= set(space) and is_code_grid(space["image"])
