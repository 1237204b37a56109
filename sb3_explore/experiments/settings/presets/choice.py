"""Which preset lies beneath the settings that a user gave."""

from typing import Any

from sb3_explore.errors import check_bool
from sb3_explore.experiments.algorithms import algorithm_name
from sb3_explore.experiments.settings.making import for_atari_kwargs, make_wrapped_env
from sb3_explore.experiments.settings.parameters import env_parameters, under
from sb3_explore.experiments.settings.presets import GENERAL, read_presets, tables_of_task, task_preset
from sb3_explore.experiments.settings.presets.general import choose_algorithm, general_preset
from sb3_explore.experiments.settings.rules import check_table
from sb3_explore.experiments.settings.tables import Table, merge, without
from sb3_explore.experiments.settings.values import is_none, is_word


def find_preset(env: str, exploration: str | None, given: Table) -> Table:
    """Return the task's own preset for the algorithm, or else the general one. It names the algorithm and a bonus."""
    kind: Any = given.get("preset", True)
    is_wanted = is_word(kind, GENERAL) or check_bool("preset", kind)
    tables = {} if is_word(kind, GENERAL) else tables_of_task(env)
    algorithm = algorithm_name(given["algorithm"]) if "algorithm" in given else tables.get("algorithm")
    own = task_preset(tables, algorithm, exploration) if algorithm else {}
    own = for_atari_kwargs(env, _without_other_extractors(own, given), given.get("env_kwargs"))
    if algorithm is None or ("exploration" not in own and (is_wanted or exploration is None)):
        parts: Table = {"env_kwargs": {}, "wrappers": []}
        parts = check_table(
            {key: given.get(key, empty) for key, empty in parts.items()}, under("env_kwargs", env_parameters(env))
        )
        with make_wrapped_env(env, **parts) as task:
            observations, actions = task.observation_space, task.action_space
        algorithm = algorithm or choose_algorithm(actions, given)
        general = general_preset(read_presets()[GENERAL], algorithm, observations, actions)
        own = merge(_giving_way(general, algorithm, merge(own, given)), own)
    names = {"algorithm": algorithm, "exploration": exploration or own["exploration"]}
    return (own if is_wanted else {}) | names


def _without_other_extractors(preset: Table, given: Table) -> Table:
    """Leave out the keywords of an extractor that the user has replaced.

    Whoever replaces the policy's has other observations, so the bonus's then gives way too.
    """
    replaced = [
        key for key in ("policy_kwargs", "bonus_kwargs") if _is_other_extractor(preset.get(key), given.get(key))
    ]
    preset = preset | {key: without(preset[key], ["features_extractor_kwargs"]) for key in replaced}
    if "policy_kwargs" in replaced and "bonus_kwargs" in preset:
        preset["bonus_kwargs"] = without(
            preset["bonus_kwargs"], ["features_extractor_class", "features_extractor_kwargs"]
        )
    return preset


def _is_other_extractor(own: Table | None, given: Any) -> bool:
    if own is None or not isinstance(given, dict) or (chosen := given.get("features_extractor_class")) is None:
        return False
    name = getattr(chosen, "__name__", str(chosen)).replace(":", ".").rpartition(".")[2]
    return not own.get("features_extractor_class", "").endswith(f".{name}")


def _giving_way(general: Table, algorithm: str, given: Table) -> Table:
    """Leave out what would clash with a choice of the user's own."""
    layers = given.get("policy_kwargs")
    if not is_none(given.get("policy")):
        general = without(general, ["policy_kwargs"])
    elif isinstance(layers, dict) and "features_extractor_class" in layers and "policy_kwargs" in general:
        general = general | {"policy_kwargs": without(general["policy_kwargs"], ["features_extractor_kwargs"])}
    if algorithm != "PPO" and (given.get("optimize_memory_usage") or not is_none(given.get("replay_buffer_class"))):
        general = without(general, ["n_steps"])
    if isinstance(given.get("train_freq"), list | tuple):  # one in episodes needs a single environment
        general = without(general, ["n_envs"])
    if not (is_none(given.get("bonus_coef")) or is_word(given["bonus_coef"], "auto")):  # it is in the task's units
        general = without(general, ["normalize_reward"])
    return general
