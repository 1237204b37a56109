"""Settings that are known to work, a TOML file a task.

A file applies to the ids that match its ``envs``. Its table ``all`` comes first, then the algorithm's, such as ``DQN``,
then the one for the algorithm with that bonus, such as ``DQN-rnd``. A table named by one id holds changes to those.
"""

from fnmatch import fnmatchcase
from functools import cache
from importlib import resources

import tomli

from sb3_explore.experiments.settings.env_ids import registered_id
from sb3_explore.experiments.settings.tables import Table, merge, without

DEFAULT_EXPLORATION = "noveld"


@cache
def _files() -> list[Table]:
    paths = sorted(resources.files(__name__).iterdir(), key=lambda path: path.name)
    return [tomli.loads(path.read_text("utf-8")) for path in paths if path.name.endswith(".toml")]


def find_preset(env: str, algorithm: str, exploration: str | None = None) -> Table:
    """Return the settings for a task, with the bonus that suits it if ``exploration`` is left out."""
    env_id = registered_id(env)
    tables = merge(*(file for file in _files() if any(fnmatchcase(env_id, pattern) for pattern in file["envs"])))
    tables = merge(tables, tables.get(env_id, {}))
    common = merge(tables.get("all", {}), tables.get(algorithm, {}))
    usual = common.get("exploration", DEFAULT_EXPLORATION)
    exploration = exploration or usual
    own = tables.get(f"{algorithm}-{exploration}")
    if own is None:
        # A bonus with no preset takes the usual one's learner, with its own defaults and the automatic scale.
        own = without(tables.get(f"{algorithm}-{usual}", {}), ("bonus_coef", "bonus_kwargs"))
    return merge(common, own, {"exploration": exploration})
