"""Reading a plan. An experiment is laid over its ``task`` and over ``all``. Beside a run's settings, these hold:

first_seed, seeds     which seeds run
whole_budget_seeds    how many of them go on when solved; with ``figures``, the first is drawn
goal                  what counts as solved, in place of the preset's target: see experiments/scores.py
greedy_episodes       how many the last policy plays (100)
own_mapping_seed      each seed has a DeepSea of its own
untuned_bonuses       an experiment for each: the preset's learner, the bonus's defaults and the automatic scale
bonus_in_reward       the ablations
"""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from sb3_explore.experiments import Settings
from sb3_explore.experiments.settings.tables import Table, merge, read_table, without

_OF_THE_PLAN = ("first_seed", "seeds", "whole_budget_seeds", "figures", "goal", "greedy_episodes")
_OF_THE_PLAN += ("own_mapping_seed", "untuned_bonuses", "untuned_bonus", "bonus_in_reward")


def name_with(name: str, bonus: str) -> str:
    return f"{name}-{bonus.replace('*', '-times-')}"


def experiments(path: Path) -> Iterator[tuple[str, Table]]:
    plan = read_table(path)
    for name, experiment in plan["experiments"].items():
        table = merge(plan["all"], plan["tasks"][experiment.pop("task")], experiment)
        if "untuned_bonuses" in table:
            for bonus in table["untuned_bonuses"]:
                yield name_with(name, bonus), table | {"untuned_bonus": bonus}
        else:
            yield name, table


def settings_of(table: Table) -> Settings:
    settings = Settings.resolve(without(table, _OF_THE_PLAN))
    if "untuned_bonus" in table:
        return replace(settings, exploration=table["untuned_bonus"], bonus_coef="auto", bonus_kwargs={})
    return settings


def jobs(path: Path, patterns: list[str]) -> list[tuple[Table, Path]]:
    """Return each run's table and file, the short runs first, so that a fault shows early."""
    found = []
    for name, table in experiments(path):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            for index in range(table["seeds"]):
                seed, is_whole = table["first_seed"] + index, index < table["whole_budget_seeds"]
                own: Table = {"seed": seed, "stop_when_solved": not is_whole}
                own |= {"figure": name} if table.get("figures") and is_whole and index == 0 else {}
                own |= {"env_kwargs": {"mapping_seed": seed}} if table.get("own_mapping_seed") else {}
                found.append((merge(table, own), path.parent / "results" / name / f"{seed}.json"))
    return sorted(found, key=lambda job: not job[0]["stop_when_solved"])
