"""Settings that are known to work: a TOML file for each task that has its own, and general.toml for the others.

A task's file applies to the ids that match its ``envs``. Its table ``all`` comes first, then the algorithm's, such as
``DQN``, then the one for the algorithm with that bonus, such as ``DQN-rnd``. A table named by an id or a pattern holds
changes to those. ``algorithm`` names the one to take when none is given.

A preset lies beneath the settings that the user gave, and its other settings follow those.
"""

from fnmatch import fnmatchcase
from functools import cache
from importlib import resources
from itertools import count
from numbers import Real
from typing import Any

import tomli
from gymnasium import spaces

from sb3_explore.algorithms.recurrent import MlpGruPolicy
from sb3_explore.errors import check_bool
from sb3_explore.experiments.algorithms import ALGORITHMS, algorithm_name, policy_class
from sb3_explore.experiments.settings.held import instance_in
from sb3_explore.experiments.settings.making import for_atari_kwargs
from sb3_explore.experiments.settings.naming import registered_id
from sb3_explore.experiments.settings.presets.learner import choose_learner
from sb3_explore.experiments.settings.presets.observations import (
    ONLY_THE_VIEW,
    Task,
    bonus_extractor,
    grid_extractor,
    look_at_task,
    policy_extractor,
)
from sb3_explore.experiments.settings.rules import RULES, bonus_parameters
from sb3_explore.experiments.settings.tables import Table, is_none, is_word, merge, without
from sb3_explore.features.spaces import categories, has_numeric_goals, is_code_grid, parts
from sb3_explore.lookup import is_import_path

GENERAL = "general"

_OF_SOME_TASKS = ("continuous", "many_actions", "many_inputs", "recurrent", "grid", "goals")
_FEW_ACTIONS, _FEW_INPUTS = 2, 5
# Of a task with goals. Other lengths count as the nearer of these.
_SHORTEST_EPISODE, _LONGEST_EPISODE = 50, 1000
_HORIZONS_IN_AN_EPISODE, _DRAWS_IN_AN_EPISODE = 2.5, 100
# Whoever gives one of these has chosen how to sample replay.
_OF_SAMPLING = ("replay_buffer_class", "replay_buffer_kwargs", "n_steps", "distinct_replay", "optimize_memory_usage")
_CATEGORIES = (spaces.Discrete, spaces.MultiDiscrete)
# With a weight for each of more values, every step of Adam would take longer than the rest of the update.
_MOST_CATEGORIES = 10_000
_CLASS, _KWARGS = "features_extractor_class", "features_extractor_kwargs"
_FIRST_EPSILON, _LAST_EPSILON = "exploration_initial_eps", "exploration_final_eps"
# With fewer steps from each environment, an advantage is little more than the critic's guess.
_SHORTEST_ROLLOUT = 16


@cache
def read_presets() -> dict[str, Table]:
    """Return each file's tables, by its name."""
    paths = sorted(resources.files(__name__).iterdir(), key=lambda path: path.name)
    return {path.name[:-5]: tomli.loads(path.read_text("utf-8")) for path in paths if path.name.endswith(".toml")}


def tables_of_task(env: str) -> Table:
    """Return the tables of the task's own preset, or none."""
    env_id = registered_id(env)
    files = (file for file in read_presets().values() if any(fnmatchcase(env_id, p) for p in file.get("envs", ())))
    tables = merge(*files)
    if instance_in(env) is not None and any("env_kwargs" in table for table in tables.values()):
        return {}  # they are for another form of the task than the one that is made already
    return merge(tables, *(table for ids, table in tables.items() if fnmatchcase(env_id, ids)))


def task_preset(tables: Table, algorithm: str, exploration: str | None) -> Table:
    """Return the settings in a task's tables, with the bonus that suits it if ``exploration`` is left out."""
    common = merge(tables.get("all", {}), tables.get(algorithm, {}))
    if (usual := common.get("exploration")) is None:
        return common
    own = tables.get(f"{algorithm}-{exploration or usual}")
    if own is None:
        # A bonus with no preset takes the usual one's learner, with its own defaults and the automatic scale.
        own = without(tables.get(f"{algorithm}-{usual}", {}), ("bonus_coef", "bonus_kwargs"))
    return merge(common, own)


def find_preset(env: str, exploration: str | None, given: Table) -> tuple[Table, Table, str]:
    """Return the task's own preset for the algorithm, or else the general one.

    The second table lies over the user's settings. It names the algorithm and a bonus, and may add to the wrappers.
    The text is the reason for an algorithm that nothing had named.
    """
    kind: Any = given.get("preset", True)
    is_wanted = is_word(kind, GENERAL) or check_bool("preset", kind)
    tables = {} if is_word(kind, GENERAL) else tables_of_task(env)
    algorithm: Any = algorithm_name(given["algorithm"]) if "algorithm" in given else tables.get("algorithm")
    preset = task_preset(tables, algorithm, exploration) if algorithm else {}
    if not is_wanted and algorithm and (exploration or "exploration" in preset):
        return {}, {"algorithm": algorithm, "exploration": exploration or preset["exploration"]}, ""

    preset = for_atari_kwargs(env, preset, given.get("env_kwargs"))
    task, reason, is_for_minigrid = None, "", preset.get("wrappers") == [ONLY_THE_VIEW]
    if "exploration" not in preset or is_for_minigrid:
        task = look_at_task(env, given if is_for_minigrid or not is_wanted else merge(preset, given))
        if not algorithm:
            algorithm, reason = choose_learner(task, given)
        if "exploration" not in preset:
            general = _general_preset(algorithm, exploration, task, given)
            preset = merge(_without_other_extractors(general, preset), preset)
    names = {"algorithm": algorithm, "exploration": exploration or preset["exploration"]}
    if not is_wanted:
        return {}, names, reason
    if task and task.is_minigrid:
        preset = _reading_minigrid(preset | names, task, bool(given.get("normalize")))
        names["wrappers"] = task.wrappers
    preset = _giving_way(_without_other_extractors(preset, given), algorithm, given)
    return _sharing_steps(preset, algorithm, given), names, reason


def _general_preset(algorithm: str, exploration: str | None, task: Task, given: Table) -> Table:
    """Return settings for a task that has no preset. They go by its spaces, and its name plays no part."""
    tables, traits, space = read_presets()[GENERAL], ALGORITHMS[algorithm], task.observations
    if task.has_picture:
        scales_actions = traits.takes_bonus and traits.on_policy and isinstance(task.actions, spaces.Box)
        # The other settings were made for small networks.
        return {"exploration": "rnd"} | ({"normalize_actions": True} if scales_actions else {})
    if not traits.takes_bonus:
        return {"exploration": "noveld"}  # on raw inputs, it is easier to follow than tiles
    own = tables[algorithm]
    preset = merge(tables["all"], without(own, _OF_SOME_TASKS))
    if isinstance(task.actions, spaces.Box):
        preset = merge(preset, own.get("continuous", {}))
        if spaces.flatdim(task.actions) > _FEW_ACTIONS:
            preset = merge(preset, own.get("many_actions", {}))
        if spaces.flatdim(space) > _FEW_INPUTS:
            preset = merge(preset, own.get("many_inputs", {}))
        if algorithm == "SAC":  # half of SB3's, as in SimBa, so that the noise lasts longer
            preset["target_entropy"] = -spaces.flatdim(task.actions) / 2
    if task.has_goals and not traits.on_policy and given.keys().isdisjoint(_OF_SAMPLING):
        preset = merge(without(preset, ["n_steps"]), own["goals"], _for_goals(task) if algorithm == "SAC" else {})
        if "select" in bonus_parameters(exploration or preset["exploration"], {}):
            preset["bonus_kwargs"] = {"select": "achieved_goal"}
    if task.has_grid:
        preset = merge(preset, own.get("grid", {}), {"policy_kwargs": grid_extractor(task)})
    if any(map(is_code_grid, parts(space))) and not task.is_minigrid:
        preset["policy_kwargs"]["normalize_images"] = False
    counts = [categories(part)[0].max() for part in parts(space) if isinstance(part, _CATEGORIES)]
    if max(counts, default=0) > _MOST_CATEGORIES:
        preset["policy_kwargs"][_KWARGS]["max_categories"] = _MOST_CATEGORIES
    if not (is_none(given.get("bonus_coef")) or is_word(given["bonus_coef"], "auto")):  # it is in the task's units
        del preset["normalize_reward"]
    policy = given.get("policy")
    if "recurrent" in own and not is_none(policy) and issubclass(policy_class(algorithm, policy), MlpGruPolicy):
        preset = merge(preset, own["recurrent"])
    has_own_extractor = isinstance(policy, type) or is_import_path(str(policy)) or "cnn" in str(policy).lower()
    return without(preset, ["policy_kwargs"] if has_own_extractor else [])


def _for_goals(task: Task) -> Table:
    """Fit SAC's horizon to the episode. A push of 50 steps needs a short one, and a maze of 800 a long one."""
    table: Table = {"policy_kwargs": {_KWARGS: {"relative_goal": True}}} if has_numeric_goals(task.observations) else {}
    if (steps := task.time_limit) is not None:
        steps = min(max(steps, _SHORTEST_EPISODE), _LONGEST_EPISODE)
        table["gamma"] = round(1 - _HORIZONS_IN_AN_EPISODE / steps, 4)
        if (repeat := steps // _DRAWS_IN_AN_EPISODE) > 1:
            table["noise_repeat"] = repeat
    return table


def _reading_minigrid(preset: Table, task: Task, normalize: bool) -> Table:
    """Give the policy and the bonus the extractors for what they will really observe."""
    layers = policy_extractor(task, normalize, ALGORITHMS[preset["algorithm"]].takes_bonus)
    tables = {"policy_kwargs": _with_extractor(preset.get("policy_kwargs", {}), layers)}
    bonus = preset.get("bonus_kwargs", {})
    if _CLASS in bonus:
        bonus = _with_extractor(bonus, bonus_extractor(task))
    has_mission = isinstance(task.observations, spaces.Dict) and "mission" in task.observations.spaces
    if has_mission and "select" in bonus_parameters(preset["exploration"], {}):
        bonus = bonus | {"select": "image"}  # a new mission makes no place new
    return preset | tables | {"bonus_kwargs": bonus}


def _with_extractor(keywords: Table, extractor: Table) -> Table:
    is_same = keywords.get(_CLASS) == extractor.get(_CLASS) == "sb3_explore.GridExtractor"
    return keywords if is_same else without(keywords, (_CLASS, _KWARGS)) | extractor


def _without_other_extractors(preset: Table, given: Table) -> Table:
    """Leave out the keywords of an extractor that the user has replaced.

    Whoever replaces the policy's has other observations, so the bonus's then gives way too.
    """
    replaced = [
        key for key in ("policy_kwargs", "bonus_kwargs") if _is_other_extractor(preset.get(key), given.get(key))
    ]
    preset = preset | {key: without(preset[key], [_KWARGS]) for key in replaced}
    if "policy_kwargs" in replaced and "bonus_kwargs" in preset:
        preset["bonus_kwargs"] = without(preset["bonus_kwargs"], [_CLASS, _KWARGS])
    return preset


def _is_other_extractor(own: Table | None, given: Any) -> bool:
    if own is None or not isinstance(given, dict) or (chosen := given.get(_CLASS)) is None:
        return False
    name = getattr(chosen, "__name__", str(chosen)).replace(":", ".").rpartition(".")[2]
    return not own.get(_CLASS, "").endswith(f".{name}")


def _giving_way(preset: Table, algorithm: str, given: Table) -> Table:
    """Leave out or change what would clash with a choice of the user's own."""
    has_own_buffer = given.get("optimize_memory_usage") or not is_none(given.get("replay_buffer_class"))
    if has_own_buffer and not ALGORITHMS[algorithm].on_policy:
        preset = without(preset, ["n_steps"])
    train_freq = given.get("train_freq")
    if isinstance(train_freq, list | tuple) and any(is_word(unit, "episode") for unit in train_freq):
        preset = without(preset, ["n_envs"]) | {"gradient_steps": -1}  # one for each step of the episodes
    if given.get("deep_exploration", preset.get("deep_exploration")):
        preset = without(preset, [_FIRST_EPSILON, _LAST_EPSILON, "exploration_fraction"])
    # Where the user sets one end of ε's schedule, the other must not make it rise.
    for own, other, pick in (_FIRST_EPSILON, _LAST_EPSILON, max), (_LAST_EPSILON, _FIRST_EPSILON, min):
        if own in preset and isinstance(given.get(other), Real):
            preset = preset | {own: pick(preset[own], given[other])}
    return preset


def _sharing_steps(preset: Table, algorithm: str, given: Table) -> Table:
    """Make the preset learn as much from each step with the user's number of environments as with its own."""
    given = given | {key: RULES[key](key, given[key]) for key in ("n_envs", "n_steps", "train_freq") if key in given}
    usual = preset.get("n_envs", 1)
    n_envs: Any = given.get("n_envs", usual)
    if ALGORITHMS[algorithm].on_policy:
        return preset | (_shared_rollout(preset, usual, n_envs, given) if "batch_size" in preset else {})
    if n_envs == usual or "gradient_steps" in given or not preset.keys() & {"train_freq", "gradient_steps"}:
        return preset
    return preset | _shared_updates(preset, usual, n_envs, given)


def _shared_rollout(preset: Table, usual: int, n_envs: int, given: Table) -> Table:
    rollout, batch_size = preset["n_steps"] * usual, preset["batch_size"]
    minibatches = rollout // batch_size
    # A multiple of the minibatches, so that they all have one size.
    shared = minibatches * round(max(rollout / n_envs, _SHORTEST_ROLLOUT) / minibatches)
    n_steps: Any = given.get("n_steps", preset["n_steps"] if n_envs == usual else shared)
    rollout = n_steps * n_envs
    return {"n_steps": n_steps, "batch_size": max(2, -(-rollout // max(1, round(rollout / batch_size))))}


def _shared_updates(preset: Table, usual: int, n_envs: int, given: Table) -> Table:
    train_freq: Any = given.get("train_freq", preset.get("train_freq", 1))
    if (updates := preset.get("gradient_steps", 1)) < 0:
        return {}
    train_freq = train_freq[0] if isinstance(train_freq, list) else train_freq
    share = updates / (train_freq * usual)  # gradient steps for each step of the task
    if "train_freq" not in given:
        nearest = count(max(1, round(train_freq * usual / n_envs)))
        train_freq = next(n for n in nearest if abs(round(share * n * n_envs) / (share * n * n_envs) - 1) < 0.1)
    changes: Table = {"train_freq": train_freq, "gradient_steps": max(1, round(share * train_freq * n_envs))}
    # Counted in steps, DQN's target can move only once for each step of all the environments.
    interval = preset.get("target_update_interval", n_envs)
    if interval < n_envs and not given.keys() & {"target_update_interval", "target_update_unit"}:
        changes |= {"target_update_unit": "gradient_step", "target_update_interval": max(1, round(interval * share))}
    return changes
