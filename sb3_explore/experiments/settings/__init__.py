"""Everything that defines one run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from sb3_explore.bonuses.names import BONUSES, canonical_name
from sb3_explore.envs.borrowed import borrow
from sb3_explore.errors import UsageError, unknown
from sb3_explore.experiments.algorithms import ALGORITHMS, Traits, algorithm_class, algorithm_name, policy_class
from sb3_explore.experiments.settings.held import PREFIX, instance_in, is_vector
from sb3_explore.experiments.settings.naming import env_dir, env_in, reward_threshold
from sb3_explore.experiments.settings.presets import find_preset
from sb3_explore.experiments.settings.rules import (
    Parameters,
    bonus_parameters,
    check_table,
    env_parameters,
    parameters_of,
    plain_defaults,
    under,
)
from sb3_explore.experiments.settings.tables import (
    NONE,
    SCHEDULES,
    Table,
    differences,
    flatten,
    is_none,
    merge,
    without,
)
from sb3_explore.lookup import is_import_path, named_keywords

DEFAULT_TIMESTEPS = 100_000
BUDGETS = ("episodes", "timesteps")
TARGETS = ("target_return", "target_length", "target_success")
_OF_LOGGING = ("live", "verbose", "tensorboard_log", "info_keywords", "callbacks", "eval_freq", "eval_episodes")
#: These say when a run may stop, where it runs and how it is shown, not what it learns.
NOT_OF_LEARNING = ("stop_when_solved", "env_dir", "threads", "device", *_OF_LOGGING)

# Each group is a choice: giving one of them drops the others from the layers beneath.
_EITHER_OR = (BUDGETS, TARGETS)
_NEEDS_SWITCH = {"prior_scale": "deep_exploration", "sde_sample_freq": "use_sde", "use_sde_at_warmup": "use_sde"}
_SET_BY_THE_RUN = ("policy", "env", "seed", "bonus", "_init_setup_model")
#: The settings that name an experiment.
NAMES = ("env", "algorithm", "exploration")


@dataclass
class Settings:
    """The settings of a run. :meth:`resolve` makes them from a preset and whatever overrides it."""

    algorithm: str
    exploration: str
    env: str
    env_dir: str | None = None
    seed: int = 0
    episodes: int | None = None
    timesteps: int | None = None
    target_return: float | None = None
    target_length: float | None = None
    target_success: float | None = None
    target_window: int = 100
    target_share: float | None = None
    stop_when_solved: bool = False
    n_envs: int = 1
    vec_env: str = "dummy"
    frame_stack: int = 1
    normalize: bool = False
    threads: int | None = None
    policy: str | None = None
    init: str | None = None
    figure: str | None = None
    figure_dimensions: list[int] | None = None
    coverage_select: Any = None
    live: bool = True
    info_keywords: list[str] | None = None
    callbacks: list[Any] | None = None
    eval_freq: int | None = None
    eval_episodes: int | None = None
    bonus_coef: Any = "auto"
    reward_coef: float = 1.0
    wrappers: list[Any] = field(default_factory=list)
    vec_wrappers: list[Any] = field(default_factory=list)
    env_kwargs: Table = field(default_factory=dict)
    bonus_kwargs: Table = field(default_factory=dict)
    #: The algorithm's own keywords. In a file they stand at the top level, beside the names above.
    algorithm_kwargs: Table = field(default_factory=dict)
    #: Why :meth:`resolve` chose this algorithm, if no setting or preset named one. It is not stored.
    reason: str = field(default="", init=False, compare=False, repr=False)

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], **overrides: Any) -> "Settings":
        """Lay tables, and then keywords, over the preset for the task that they name."""
        layers = (*layers, overrides)
        given = merge(*layers)
        env = env_in(given)
        of_the_task = {"env": env, "env_dir": env_dir(env)} | _fixed_by_instance(env, given)
        given = merge(given, of_the_task)
        exploration = _exploration_name(given["exploration"]) if "exploration" in given else None
        preset, chosen, reason = find_preset(env, exploration, given)
        table: Table = {}
        for layer in (preset, *layers, chosen | of_the_task):
            for group in _EITHER_OR:
                if any(key in layer for key in group):
                    table = without(table, group)
            table = merge(without(table, [name for name in SCHEDULES if _is_whole_schedule(layer.get(name))]), layer)
        table.pop("preset", None)

        own = _own_parameters()
        values = {key: table.pop(key) for key in own if key in table}
        values = {key: None if own[key].default is None and is_none(value) else value for key, value in values.items()}
        settings = cls(**values, algorithm_kwargs=table)
        settings.reason = reason
        if settings.episodes is None and settings.timesteps is None:
            settings.timesteps = DEFAULT_TIMESTEPS
        if not values.keys() & TARGETS:
            settings.target_return = reward_threshold(env)
        if preset:  # a stored run has none, and opens whatever it recorded
            settings._refuse_unused(given)
        return settings

    def __post_init__(self) -> None:
        for group in _EITHER_OR:
            if len(chosen := [name for name in group if getattr(self, name) is not None]) > 1:
                raise UsageError(f"Set {chosen[0]} or {chosen[1]}, not both.")
        known = _algorithm_parameters(self.algorithm)
        for name in self.algorithm_kwargs:
            if name not in known:
                raise unknown(f"setting for {self.algorithm}", name, self.names())
        parameters = self.parameters()
        vars(self).update(check_table(self._own_values(), parameters))
        self.algorithm_kwargs = check_table(self.algorithm_kwargs, parameters)

        train_freq = self.algorithm_kwargs.get("train_freq")
        if self.n_envs > 1 and isinstance(train_freq, list) and train_freq[1] == "episode":
            raise UsageError(f"A train_freq in episodes needs n_envs = 1, not {self.n_envs}.")
        if isinstance(self.algorithm_kwargs.get("ent_coef"), dict) and not self.traits.schedules_entropy:
            raise UsageError(f"Only PPO takes a schedule for ent_coef. Give {self.algorithm} a number.")
        self._check_network_names()

    def _refuse_unused(self, given: Table) -> None:
        """Refuse a setting that the algorithm would take and never read."""
        own = self.algorithm_kwargs
        for name, switch in _NEEDS_SWITCH.items():
            if given.get(name) not in (None, False, -1) and not own.get(switch):
                raise UsageError(f"{name} does nothing without {switch}. Set that too, or leave {name} out.")
        if self.eval_episodes and not self.eval_freq:
            raise UsageError("eval_episodes does nothing without eval_freq. Set that too, or leave eval_episodes out.")
        if given.get("n_steps", 1) != 1 and not is_none(own.get("replay_buffer_class")):
            raise UsageError("SB3 ignores n_steps when it is given a replay_buffer_class. Leave one of them out.")

    def _check_network_names(self) -> None:
        """SB3 ignores a key of ``net_arch`` that it does not know, and leaves that network with no hidden layer."""
        if isinstance(self.policy, type) or is_import_path(str(self.policy)):
            return  # a policy of the user's own may know others
        known = ("pi", "vf" if self.traits.on_policy else "qf")
        for name, _ in flatten(self.algorithm_kwargs):
            key = name.removeprefix("policy_kwargs.net_arch.")
            if key not in (name, *known):
                raise unknown(f"part of {self.algorithm}'s net_arch", key, known)

    def _own_values(self) -> Table:
        return {name: getattr(self, name) for name in _own_parameters()}

    def names(self) -> list[str]:
        """Return every top-level setting that this algorithm takes."""
        return [*_algorithm_parameters(self.algorithm), *_own_parameters()]

    def parameters(self) -> Parameters:
        """Return the constructor parameter behind each setting, by dotted name."""
        policy = policy_class(self.algorithm, self.policy)
        return (
            parameters_of(algorithm_class(self.algorithm), self.algorithm_kwargs)
            | _own_parameters()
            | under("policy_kwargs", parameters_of(policy, self.algorithm_kwargs.get("policy_kwargs")))
            | under("bonus_kwargs", bonus_parameters(self.exploration, self.bonus_kwargs))
            | under("env_kwargs", env_parameters(self.env))
        )

    @property
    def traits(self) -> Traits:
        """What kind of algorithm this is."""
        return ALGORITHMS[self.algorithm]

    @property
    def budget(self) -> int:
        """The episodes, or else the steps."""
        return self.episodes or self.timesteps or 0

    @property
    def has_target(self) -> bool:
        return any(getattr(self, name) is not None for name in TARGETS)

    @property
    def name(self) -> str:
        """The algorithm, bonus and environment, in characters that suit a folder's name."""
        task = self.env.removeprefix(PREFIX)
        return re.sub(r"[^\w.-]", "_", f"{self.algorithm}-{self.exploration}-{task}")

    def to_table(self) -> Table:
        """Return a table that resolves to these settings, whatever the presets say by then."""
        table = {"preset": False} | {key: value for key, value in self._own_values().items() if value is not None}
        if not self.has_target:
            table["target_return"] = NONE
        return _plain(table | self.algorithm_kwargs)


def with_defaults(table: Mapping[str, Any]) -> Table:
    """Return a run's settings with the defaults of the run, the algorithm and a built-in bonus spelled out.

    Compare stored settings in this form. A setting that was added since they were stored then makes no difference.
    """
    blank = {item.name: item.default_factory() for item in fields(Settings) if callable(item.default_factory)}
    defaults = without(blank, ["algorithm_kwargs"]) | plain_defaults(_own_parameters())
    defaults |= plain_defaults(_algorithm_parameters(algorithm_name(table["algorithm"])))
    if bonus := BONUSES.get(str(table["exploration"])):
        defaults["bonus_kwargs"] = plain_defaults(named_keywords(bonus))
    # The run chooses the device. The table comes first too, to keep its order.
    return merge(table, _plain(without(defaults, ["device"])), table)


def _fixed_by_instance(env: str, given: Table) -> Table:
    """Return the settings that an environment which is made already has decided, and refuse any others."""
    if (instance := instance_in(env)) is None:
        return {}
    fixed: Table = {"n_envs": 1, "vec_env": "dummy"}
    if is_vector(instance):
        fixed |= {"n_envs": borrow(instance).num_envs, "wrappers": [], "env_kwargs": {}}
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise UsageError(f"{env} is made already, so {key} cannot be {given[key]}. Give a class or a factory.")
    return fixed


def _is_whole_schedule(value: Any) -> bool:
    """Such a one replaces the schedule beneath it. A part, as in ``ent_coef.end=0``, changes that."""
    return isinstance(value, Mapping) and {"start", "end"} <= value.keys()


def _own_parameters() -> Parameters:
    return without(named_keywords(Settings), ["algorithm_kwargs"])


def _algorithm_parameters(algorithm: str) -> Parameters:
    return without(named_keywords(algorithm_class(algorithm)), {*_SET_BY_THE_RUN, *_own_parameters()})


def _exploration_name(name: Any) -> str:
    return NONE if is_none(name) else canonical_name(str(name))


def _plain(value: Any) -> Any:
    """Spell a value that was given from Python as a file would."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if value is None or isinstance(value, int | float | str):
        return NONE if value is None else value
    raise UsageError(f"A run's settings are saved as TOML, which cannot hold {value!r}.")


def names_in(table: Mapping[str, Any]) -> Table:
    """Return the task, the algorithm and the bonus, spelled as they are stored, as far as ``table`` names them."""
    spellings = (lambda _: env_in(table)), algorithm_name, _exploration_name
    return {key: spell(table[key]) for key, spell in zip(NAMES, spellings, strict=True) if key in table}


def resolve_stored(source: object, stored: Table, *layers: Mapping[str, Any]) -> Settings:
    """Lay the user's tables over stored settings, which take the preset's place.

    Another task, algorithm, bonus or preset is refused here. The caller decides which other changes it allows.

    :param source: what holds ``stored``, for messages
    """
    given = merge(*layers)
    # The given ones first, since they may say where the task's file is now.
    named = names_in({"env": stored["env"]} | given if "env_dir" in given else given)
    names = names_in(stored)
    if changes := differences(names, names | named):
        raise UsageError(f"{source} has other settings: {'; '.join(changes)}.")
    if "preset" in given and _had_another_preset(stored, [names, *layers], given["preset"]):
        raise UsageError(f"{source} has other settings: it was not made with preset = {str(given['preset']).lower()}.")
    return lay_over(stored, *layers)


def lay_over(stored: Table, *layers: Mapping[str, Any]) -> Settings:
    """Lay tables over a run's settings. What a preset once added to a named setting stays, as a schedule's fraction."""
    given = merge(*layers)
    tables = {key: value for key, value in merge(stored, given).items() if isinstance(given.get(key), dict)}
    settings = Settings.resolve(stored, *layers, tables, preset=False)
    named, kept = settings.to_table()["wrappers"], stored.get("wrappers", [])
    if named != kept and named == kept[: len(named)]:
        preset_adds_some = len(Settings.resolve(names_in(stored), *layers).wrappers) > len(named)
        return replace(settings, wrappers=kept) if preset_adds_some else settings
    return settings


def _had_another_preset(stored: Table, layers: list[Mapping[str, Any]], preset: Any) -> bool:
    """Tell from the settings, since the preset's name is not stored."""

    def distance(kind: Any) -> int:
        tables = stored, Settings.resolve(*layers, preset=kind).to_table()
        return len(differences(*(without(with_defaults(t), (*NOT_OF_LEARNING, *BUDGETS, "seed")) for t in tables)))

    # A preset may have changed beyond recognition, so only an exact match with another speaks against it.
    limit = distance(preset) if preset is False else min(distance(preset), 1)
    return limit > 0 and any(distance(other) < limit for other in (True, "general", False))
