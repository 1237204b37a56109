"""Exploration bonuses for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_explore import envs as envs  # registers the environments

if TYPE_CHECKING:
    from sb3_explore.algorithms import BonusDQN, DualCriticPPO
    from sb3_explore.attach import BonusCallback, BonusWrapper, VecBonusWrapper
    from sb3_explore.bonuses import RND, CountBonus, EpisodicCount, Normalized, make_bonus
    from sb3_explore.core import Bonus, EpisodeMemory, Product, Transitions
    from sb3_explore.errors import UsageError
    from sb3_explore.features import GridExtractor, ScaledExtractor

__version__ = "0.1.0"

__all__ = [
    "RND",
    "Bonus",
    "BonusCallback",
    "BonusDQN",
    "BonusWrapper",
    "CountBonus",
    "DualCriticPPO",
    "EpisodeMemory",
    "EpisodicCount",
    "GridExtractor",
    "Normalized",
    "Product",
    "ScaledExtractor",
    "Transitions",
    "UsageError",
    "VecBonusWrapper",
    "make_bonus",
]

# Lowest first. A name loads on first use, so that the command line starts without torch.
_LAYERS = ("errors", "core", "features", "bonuses", "attach", "algorithms", "experiments")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for layer in _LAYERS:
            if found := getattr(import_module(f"{__name__}.{layer}"), name, None):
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
