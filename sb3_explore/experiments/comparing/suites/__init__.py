"""Standard sets of tasks, with a TOML file for each.

Each entry of ``tasks`` has an ``env`` or a list of them, their settings, and under ``needs`` the modules that they
import. All other keys are settings of every task. They all lie beneath whatever the user gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sb3_explore.errors import UsageError, choose
from sb3_explore.experiments.settings.naming import registered_id
from sb3_explore.experiments.settings.tables import Table, merge, read_table, without

FOLDER = Path(__file__).parent
_PACKAGES = {
    "Box2D": "'gymnasium[box2d]'",
    "mujoco": "'gymnasium[mujoco]'",
    "dm_control": "'shimmy[dm-control]'",
    "shimmy": "'shimmy[dm-control]'",
    "gymnasium_robotics": "gymnasium-robotics",
}


def short_name(env: str) -> str:
    """Return a task's name without its module, its namespace and its version."""
    name = registered_id(env).rpartition("/")[2].removeprefix("MiniGrid-").removeprefix("popgym-")
    stem, _, version = name.rpartition("-v")
    return stem if stem and version.isdecimal() else name


def short_names(envs: Sequence[str]) -> dict[str, str]:
    """Return those names by task, or the whole ones where two would be alike."""
    short = {env: short_name(env) for env in envs}
    return {env: name if list(short.values()).count(name) == 1 else env for env, name in short.items()}


@dataclass
class Suite:
    name: str

    @classmethod
    def named(cls, name: Any) -> "Suite":
        return cls(choose("suite", str(name).replace("_", "-"), sorted(file.stem for file in FOLDER.glob("*.toml"))))

    @cached_property
    def _table(self) -> Table:
        return read_table(FOLDER / f"{self.name}.toml")

    @cached_property
    def tasks(self) -> dict[str, Table]:
        entries = ((task["env"], without(task, ["env"])) for task in self._table["tasks"])
        return {env: own for envs, own in entries for env in ([envs] if isinstance(envs, str) else envs)}

    @property
    def evaluate(self) -> int:
        """How many episodes a run's best agent plays."""
        return self._table.get("evaluate", 0)

    @property
    def published_file(self) -> Path:
        return FOLDER / f"{self.name}.json.gz"

    def spelling(self, typed: Any) -> Any:
        """Return the suite's name for a task, or ``typed`` if the suite lacks it."""
        folded = str(typed).strip().casefold()
        for env in self.tasks:
            if folded in (env.casefold(), registered_id(env).casefold(), short_name(env).casefold()):
                return env
        return typed

    def settings(self, env: Any) -> Table:
        own = self.tasks.get(str(env)) or self.tasks.get(str(env).rpartition("-v")[0], {})
        return without(merge(self._table, own), ("tasks", "needs", "evaluate"))

    def check_installed(self, envs: list[Any]) -> None:
        needs = {str(env): self.tasks.get(str(env), {}).get("needs", []) for env in envs}
        missing = {
            env: absent for env, modules in needs.items() if (absent := [m for m in modules if not find_spec(m)])
        }
        if missing:
            packages = dict.fromkeys(_PACKAGES.get(module, module) for absent in missing.values() for module in absent)
            tasks = f" for {', '.join(map(short_name, missing))}" if len(missing) < len(envs) else ""
            raise UsageError(
                f"The suite {self.name} lacks a package{tasks}. Run: pip install {' '.join(packages)}"
                + "\nOr name the other tasks with --env." * bool(tasks)
            )
