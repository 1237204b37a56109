"""Exploration bonuses for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_explore import envs as envs  # registers the environments

if TYPE_CHECKING:
    from sb3_explore.algorithms import BonusDQN, BonusSAC, DualCriticPPO
    from sb3_explore.attach import BonusCallback, BonusWrapper, VecBonusWrapper
    from sb3_explore.bonuses import (
        E3B,
        ETD,
        ICM,
        NGU,
        RE3,
        RIDE,
        RND,
        CoinFlip,
        CountBonus,
        Disagreement,
        EpisodicCount,
        Normalized,
        NovelD,
        SimHash,
        TileCount,
        make_bonus,
    )
    from sb3_explore.core import Bonus, EpisodeMemory, Product, Transitions
    from sb3_explore.envs.action_repeat import ActionRepeat
    from sb3_explore.envs.adapters import as_vec_env
    from sb3_explore.errors import UsageError
    from sb3_explore.experiments import FigureCallback, from_preset
    from sb3_explore.features import (
        CodeExtractor,
        GridExtractor,
        MissionWrapper,
        ScaledExtractor,
        StandardizedExtractor,
    )
    from sb3_explore.testing import check_bonus

__version__ = "0.4.0"

__all__ = [
    "E3B",
    "ETD",
    "ICM",
    "NGU",
    "RE3",
    "RIDE",
    "RND",
    "ActionRepeat",
    "Bonus",
    "BonusCallback",
    "BonusDQN",
    "BonusSAC",
    "BonusWrapper",
    "CodeExtractor",
    "CoinFlip",
    "CountBonus",
    "Disagreement",
    "DualCriticPPO",
    "EpisodeMemory",
    "EpisodicCount",
    "FigureCallback",
    "GridExtractor",
    "MissionWrapper",
    "Normalized",
    "NovelD",
    "Product",
    "ScaledExtractor",
    "SimHash",
    "StandardizedExtractor",
    "TileCount",
    "Transitions",
    "UsageError",
    "VecBonusWrapper",
    "as_vec_env",
    "check_bonus",
    "from_preset",
    "make_bonus",
]

# A name loads on first use, so that the command line starts without torch.
_NAMES_BY_MODULE = {
    "algorithms": ("BonusDQN", "BonusSAC", "DualCriticPPO"),
    "attach": ("BonusCallback", "BonusWrapper", "VecBonusWrapper"),
    "core": ("Bonus", "EpisodeMemory", "Product", "Transitions"),
    "envs.action_repeat": ("ActionRepeat",),
    "envs.adapters": ("as_vec_env",),
    "errors": ("UsageError",),
    "experiments": ("FigureCallback", "from_preset"),
    "features": ("CodeExtractor", "GridExtractor", "MissionWrapper", "ScaledExtractor", "StandardizedExtractor"),
    "testing": ("check_bonus",),
}
_MODULES = dict.fromkeys(__all__, "bonuses") | {n: module for module, names in _NAMES_BY_MODULE.items() for n in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
