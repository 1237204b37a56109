"""Finding the constructor parameter that each setting goes to, and so the setting's type."""

import re
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_explore.bonuses.names import BONUSES
from sb3_explore.experiments.settings.env_ids import registered_id
from sb3_explore.experiments.settings.tables import NONE, Table
from sb3_explore.experiments.settings.values import is_none
from sb3_explore.lookup import import_object, named_keywords

#: By dotted name, such as ``policy_kwargs.optimizer_kwargs.eps``.
Parameters: TypeAlias = dict[str, Parameter]

_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "Literal": str}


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
    spec = gym.spec(registered_id(env))
    found: Parameters = {}
    # A missing dependency is reported when the environment is made.
    with suppress(gym.error.Error, ImportError):
        creator = spec.entry_point
        found = named_keywords(load_env_creator(creator) if isinstance(creator, str) else creator)
    for name, value in spec.kwargs.items():
        if not types(found.get(name)):
            found[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=value)
    return found | named_keywords(gym.make)
