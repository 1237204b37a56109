"""Sentences that say where the rows of a table differ in more than their bonus."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from sb3_explore.experiments.comparing.plan import OF_THE_BONUS
from sb3_explore.experiments.comparing.results import Entry
from sb3_explore.experiments.comparing.variants import OF_THE_TASK
from sb3_explore.experiments.settings import NOT_OF_LEARNING, with_defaults
from sb3_explore.experiments.settings.naming import registered_id
from sb3_explore.experiments.settings.tables import NONE, flatten, without

_WEIGHTS = ("bonus_coef", "reward_coef")
_LEFT_UNSAID = (*OF_THE_BONUS, *NOT_OF_LEARNING, "seed", "preset", "vec_env", "figure", "figure_dimensions")
_KINDS: dict[str, Callable[[str], bool]] = {
    "budgets or tasks": lambda key: key in OF_THE_TASK,
    "learners": lambda key: key not in (*OF_THE_TASK, *_WEIGHTS, "init"),
    "weights": lambda key: key in _WEIGHTS,
    "starting agents": lambda key: key == "init",
}
_MOST_LISTED = 3


def describe_differences(entries: Sequence[Entry]) -> Iterator[str]:
    tasks = list(dict.fromkeys(entry.env for entry in entries))
    found = {env: _differences([entry for entry in entries if entry.env == env]) for env in tasks}
    for kind, holds in _KINDS.items():
        of_kind = {env: {k: v for k, v in found[env].items() if holds(k.partition(".")[0])} for env in tasks}
        by_text = defaultdict(list)
        for env, settings in of_kind.items():
            if settings:
                # Two algorithms differ in most of their settings, which goes without saying.
                shown = ["algorithm"] if "algorithm" in settings else settings
                by_text[_listed([f"{key} ({settings[key]})" for key in shown])].append(env)
        if len(by_text) > _MOST_LISTED:
            keys = list(dict.fromkeys(key for settings in of_kind.values() for key in settings))
            by_text = defaultdict(list, {_listed(keys): [env for env in tasks if of_kind[env]]})
        for text, envs in by_text.items():
            where = "" if len(envs) == len(tasks) else f" on {_listed(list(map(registered_id, envs)))}"
            yield f"The rows' {kind} differ{where}: {text}."


def _differences(entries: Sequence[Entry]) -> dict[str, str]:
    """Return each setting that differs, with its values and who has them."""
    configs = [dict(flatten(without(with_defaults(entry.config), _LEFT_UNSAID))) for entry in entries]
    found = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        holders = defaultdict(list)
        for entry, config in zip(entries, configs, strict=True):
            if not (key.startswith("bonus_") and entry.config["exploration"] == NONE):
                value = config.get(key, "not set")
                holders[f"{value:g}" if isinstance(value, float) else str(value)].append(entry.method)
        if len(holders) > 1:
            found[key] = "; ".join(f"{value} for {_listed(methods)}" for value, methods in holders.items())
    return found


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
