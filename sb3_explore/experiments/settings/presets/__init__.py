"""Settings that are known to work: a TOML file for each task that has its own, and general.toml for the others.

A task's file applies to the ids that match its ``envs``. Its table ``all`` comes first, then the algorithm's, such as
``DQN``, then the one for the algorithm with that bonus, such as ``DQN-rnd``. A table named by an id or a pattern holds
changes to those. ``algorithm`` names the one to take when none is given.
"""

from fnmatch import fnmatchcase
from functools import cache
from importlib import resources

import tomli

from sb3_explore.experiments.settings.env_ids import registered_id
from sb3_explore.experiments.settings.tables import Table, merge, without

GENERAL = "general"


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
