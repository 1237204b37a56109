"""``init`` as an earlier comparison, in which each seed starts from the run with the same seed."""

from pathlib import Path

from sb3_explore.errors import UsageError
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings import Settings


def paired_experiment(settings: Settings, variant_folder: Path) -> str | None:
    """Return the experiment that is meant if ``init`` names a comparison or one of its variants, or else ``init``."""
    if settings.init is None:
        return None
    root = Path(settings.init)
    files = sorted([*root.glob("*/seed-*/config.toml"), *root.glob("variant-*/*/seed-*/config.toml")])
    runs = {file.parents[1]: RunFolder(file.parent) for file in files}
    configs = {path: run.read_config() for path, run in runs.items()}
    found = list(configs)
    for is_like in (
        lambda path: configs[path]["env"] == settings.env,
        lambda path: configs[path]["algorithm"] == settings.algorithm,
        lambda path: path.parent == root / variant_folder,
        lambda path: configs[path]["exploration"] == settings.exploration,
    ):
        found = list(filter(is_like, found)) or found
    if len(found) > 1:
        raise UsageError(
            f"init = {root} could start {settings.name} from {' or '.join(map(str, found[:3]))}. "
            "Give one of those folders as init."
        )
    return str(found[0] if found else root)
