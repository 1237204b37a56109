"""Settings and presets, one run and its folder, comparisons, scores and figures."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_explore.experiments.comparing.runner import compare
    from sb3_explore.experiments.figures.callback import FigureCallback
    from sb3_explore.experiments.runs.build import from_preset
    from sb3_explore.experiments.runs.evaluation import evaluate
    from sb3_explore.experiments.runs.training import train
    from sb3_explore.experiments.settings import Settings

__all__ = ["FigureCallback", "Settings", "compare", "evaluate", "from_preset", "train"]

# Loaded on first use, so that plotting needs no torch and training needs no matplotlib.
_MODULES = {
    "FigureCallback": "figures.callback",
    "Settings": "settings",
    "compare": "comparing.runner",
    "evaluate": "runs.evaluation",
    "from_preset": "runs.build",
    "train": "runs.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
