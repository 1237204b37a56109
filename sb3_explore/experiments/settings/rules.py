"""What each setting may be. SB3 and most environments take a wrong value in silence, so it is checked here.

A setting follows its rule in ``RULES``, or else the type of the parameter that it goes to.
"""

import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from inspect import Parameter
from itertools import pairwise
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_explore.bonuses.names import BONUSES
from sb3_explore.errors import UsageError, check_bool, check_integer, check_number, choose
from sb3_explore.experiments.settings.naming import source_of, spec_of
from sb3_explore.experiments.settings.tables import NONE, SCHEDULES, Table, is_none, is_word, make_schedule
from sb3_explore.lookup import import_object, named_keywords

#: By dotted name, such as ``policy_kwargs.optimizer_kwargs.eps``.
Parameters: TypeAlias = dict[str, Parameter]

_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "Literal": str}

#: Takes a setting's name and value, and returns the value in the right type or raises ``UsageError``.
Rule: TypeAlias = Callable[[str, Any], Any]

#: These, and the parts of a schedule, are real numbers in a settings file, whatever their parameters say.
REAL_VALUED = (*SCHEDULES, "action_noise")
MAX_COUNT = 10**15
MAX_WIDTH = 65_536
MAX_LAYERS = 1_024
MAX_WEIGHTS = 250_000_000
_MAX_STEPS = 2**20
_NUMBER = re.compile(r"[-+]?\.?\d[\d_.,eE+-]*")


def declared_types(parameter: Parameter | None) -> set[type]:
    """Return which of bool, int, float and str a parameter's annotation names, as itself or as a list's items."""
    # As text, since an annotation may be a string that only a type checker can resolve.
    words = re.findall(r"\w+", str(parameter.annotation)) if parameter else []
    return {_TYPES[word] for word in words if word in _TYPES}


def types(parameter: Parameter | None) -> set[type]:
    """Return a parameter's declared types, or else the type of its default. The set is empty if neither is known."""
    return declared_types(parameter) or {type(parameter and parameter.default)} & set(_TYPES.values())


def plain_defaults(parameters: Parameters) -> Table:
    """Return the defaults that a settings file can hold."""
    return {name: p.default for name, p in parameters.items() if isinstance(p.default, int | float | str | tuple)}


def under(name: str, parameters: Parameters) -> Parameters:
    return {f"{name}.{key}": parameter for key, parameter in parameters.items()}


def parameters_of(target: Any, given: Any) -> Parameters:
    """Return the parameters of a class or function. Those of its ``X_class`` go under ``X_kwargs``, as in SB3.

    :param given: the keywords that it is given, which may name such a class
    """
    given = given if isinstance(given, Mapping) else {}
    found = named_keywords(import_object(target) if isinstance(target, str) else target)
    for name in [name for name in found if name.endswith("_class")]:
        cls, kwargs = given.get(name, found[name].default), f"{name.removesuffix('_class')}_kwargs"
        if not is_none(cls):
            found |= under(kwargs, parameters_of(cls, given.get(kwargs)))
    return found


def bonus_parameters(exploration: str, given: Any) -> Parameters:
    """Return the parameters of a bonus. Those of a product go under each factor's name."""
    if "*" not in exploration:
        return {} if exploration == NONE else parameters_of(BONUSES.get(exploration, exploration), given)
    found: Parameters = {}
    for factor in exploration.split("*"):
        found |= under(factor, bonus_parameters(factor, given.get(factor) if isinstance(given, Mapping) else None))
    return found


def env_parameters(env: str) -> Parameters:
    """Return the keywords that ``gym.make`` takes for an environment."""
    if (spec := spec_of(env)) is None:
        return named_keywords(gym.make) | named_keywords(source_of(env))
    found: Parameters = {}
    # A missing dependency is reported when the environment is made.
    with suppress(gym.error.Error, ImportError):
        creator = spec.entry_point
        found = named_keywords(load_env_creator(creator) if isinstance(creator, str) else creator)
    for name, value in spec.kwargs.items():
        if not types(found.get(name)):
            found[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=value)
    return found | named_keywords(gym.make)


def _count(low: int = 1, high: int = MAX_COUNT) -> Rule:
    return partial(check_integer, low=low, high=high)


def _positive(name: str, value: Any) -> float:
    return value if value == math.inf else check_number(name, value, 0, above=True)


def _number_or_schedule(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        make_schedule(name, value)
        return value
    return value if callable(value) else check_number(name, value, 0)


def _bonus_coef(name: str, value: Any) -> Any:
    return value if is_none(value) or is_word(value, "auto") else _number_or_schedule(name, value)


def _auto_or(rule: Rule) -> Rule:
    return lambda name, value: "auto" if is_word(value, "auto") else rule(name, value)


def _ent_coef(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _number_or_schedule(name, value)
    return value if isinstance(value, str) and value.startswith("auto") else check_number(name, value)


def _train_freq(name: str, value: Any) -> Any:
    count = _count(high=_MAX_STEPS)
    if isinstance(value, list | tuple) and len(value) == 2:
        return [count(name, value[0]), choose("unit of train_freq", value[1], ("step", "episode"))]
    return count(name, value)


def _net_arch(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _net_arch(f"{name}.{key}", layers) for key, layers in value.items()}
    if not isinstance(value, list | tuple):
        raise UsageError(f"{name} must be a list of widths, such as [64, 64], not {value!r}.")
    if len(value) == 1 and isinstance(value[0], dict):  # the form of SB3 1.7 and before
        return _net_arch(name, value[0])
    widths = [check_integer(f"A width in {name}", width, 1, MAX_WIDTH) for width in value]
    if len(widths) > MAX_LAYERS or sum(map(math.prod, pairwise(widths))) > MAX_WEIGHTS:
        raise UsageError(f"{name} is past the limit of {MAX_LAYERS:,} layers and {MAX_WEIGHTS:,} weights.")
    return widths


def _folder(name: str, value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a folder's name, not {value!r}.")
    return value


def _absolute_folder(name: str, value: Any) -> str:
    """The run may be resumed or repeated from another working directory."""
    return str(Path(_folder(name, value)).resolve())


def _file_name(name: str, value: Any) -> str:
    if not str(value) or PurePath(str(value)).name != str(value):
        raise UsageError(f"{name} is a name for files inside the run folder, not a path: {str(value)!r}.")
    return str(value)


def _keys(name: str, value: Any) -> list[str]:
    keys = [value] if isinstance(value, str) else value
    if not (isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)):
        raise UsageError(f'{name} must be a list of keys, such as ["distance"], not {value!r}.')
    return list(keys)


def _wrappers(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise UsageError(f"{name} must be a list, not {value!r}.")
    return [_wrapper(f"{name}[{index}]", wrapper) for index, wrapper in enumerate(value)]


def _wrapper(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "class" not in value:
        raise UsageError(f'A wrapper is an import path, or a table with "class" and keywords, not {value!r}.')
    return check_table(value, under(name, parameters_of(value["class"], value)), f"{name}.")


RULES: dict[str, Rule] = {
    # The run.
    "seed": _count(0, 2**63 - 1),
    **dict.fromkeys(("episodes", "timesteps", "eval_freq", "eval_episodes"), _count()),
    **dict.fromkeys(("target_return", "target_length"), check_number),
    **dict.fromkeys(("n_envs", "frame_stack", "threads"), _count(high=1_024)),
    "vec_env": lambda name, value: choose(name, value, ("dummy", "subprocess", "envpool")),
    "figure": _file_name,
    **dict.fromkeys(("init", "env_dir"), _absolute_folder),
    **dict.fromkeys(("wrappers", "vec_wrappers"), _wrappers),
    "target_window": _count(high=10_000),
    "target_success": partial(check_number, low=0, high=1, above=True),
    "info_keywords": _keys,
    # They are not imported here, since evaluating or exporting a run does not need them.
    "callbacks": lambda _, value: list(value) if isinstance(value, list | tuple) else [value],
    "target_share": partial(check_number, low=0, high=1),
    # The algorithm.
    **dict.fromkeys(SCHEDULES, _number_or_schedule),
    "bonus_coef": _bonus_coef,
    **dict.fromkeys(
        ("gamma", "bonus_gamma", "gae_lambda", "value_gae_lambda", "tau"), partial(check_number, low=0, high=1)
    ),
    **dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), partial(check_number, low=0, high=1)),
    **dict.fromkeys(("max_grad_norm", "target_kl", "exploration_fraction"), _positive),
    "ent_coef": _ent_coef,
    "noise_repeat": _auto_or(check_integer),
    "action_repeat": _auto_or(check_integer),
    "clipped_double_q": _auto_or(check_bool),
    "action_noise": partial(check_number, low=0),
    "buffer_size": _count(high=100_000_000),
    **dict.fromkeys(("batch_size", "n_steps", "n_epochs", "n_critic_updates"), _count(high=_MAX_STEPS)),
    "gradient_steps": _count(-1, _MAX_STEPS),
    "train_freq": _train_freq,
    "sde_sample_freq": _count(-1),
    **dict.fromkeys(("learning_starts", "verbose", "top_quantiles_to_drop_per_net"), _count(0)),
    "tensorboard_log": _folder,
    # The policy.
    "policy_kwargs.net_arch": _net_arch,
    **dict.fromkeys(("policy_kwargs.n_quantiles", "policy_kwargs.lstm_hidden_size"), _count(high=4_096)),
    **dict.fromkeys(("policy_kwargs.n_critics", "policy_kwargs.n_lstm_layers"), _count(high=256)),
    "policy_kwargs.features_extractor_kwargs.features_dim": _count(high=MAX_WIDTH),
    "policy_kwargs.features_extractor_kwargs.cnn_output_dim": _count(high=MAX_WIDTH),
}


def check_table(table: Mapping[str, Any], parameters: Parameters, prefix: str = "") -> Table:
    """Return the table with each value in the type that its parameter takes, or raise for the first wrong one."""
    return {key: _check(f"{prefix}{key}", value, parameters) for key, value in table.items()}


def _check(name: str, value: Any, parameters: Parameters) -> Any:
    parameter = parameters.get(name)
    default, is_top_level = getattr(parameter, "default", None), "." not in name
    if is_none(value) and (default is None or not (is_top_level or name in RULES)):
        return value
    if name in RULES:
        return RULES[name](name, value)
    if is_top_level and name.endswith("_kwargs") and not isinstance(value, dict):
        raise UsageError(f"{name} must be a table, not {value!r}.")
    if is_top_level and isinstance(default, Real):
        return _check_plain_setting(name, value, default, types(parameter))
    if isinstance(value, dict):
        return check_table(value, parameters, f"{name}.")
    if type(value) in (list, tuple):
        return type(value)(_check(name, item, parameters) for item in value)
    return _check_by_type(name, value, parameter)


def _check_plain_setting(name: str, value: Any, default: Any, kinds: set[type]) -> Any:
    """Check a switch, count or coefficient of the run or the algorithm that has no rule of its own."""
    if isinstance(default, bool):
        return check_bool(name, value)
    if float in kinds:
        return value if value == default == math.inf else check_number(name, value, min(default, 0))
    return check_integer(name, value, min(default, 1), MAX_COUNT)


def _check_by_type(name: str, value: Any, parameter: Parameter | None) -> Any:
    """Check a keyword of someone else's code, which may take more than its signature shows."""
    kinds, declared = types(parameter), declared_types(parameter)
    if kinds == {bool} and isinstance(value, str | Real if declared else str):
        return check_bool(name, value)
    if is_word(value, "no", "off", "false") and (bool in kinds or str not in kinds):
        raise UsageError(f"{name} is the text {value!r}, which Python takes for true. Write false, without quotes.")
    if isinstance(value, str) and kinds and str not in kinds and _NUMBER.fullmatch(value):
        raise UsageError(f"{name} is the text {value!r}, but takes a number. Write it without quotes or commas.")
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if kinds == {float} and isinstance(value, Integral):
        return float(value)
    if int in kinds and float not in kinds and float(value).is_integer():
        return math.trunc(value)
    return value
