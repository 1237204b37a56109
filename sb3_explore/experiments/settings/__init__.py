"""The settings of a run: their rules, their TOML form and the presets."""

from sb3_explore.experiments.settings.settings import BUDGETS, NOT_OF_LEARNING, Settings, with_defaults

__all__ = ["BUDGETS", "NOT_OF_LEARNING", "Settings", "with_defaults"]
