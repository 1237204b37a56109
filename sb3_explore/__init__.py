"""Exploration bonuses for Stable-Baselines3."""

import lazy_loader

from sb3_explore import envs as envs  # registers the environments

__version__ = "0.7.0"

# The public names are listed in __init__.pyi. Each loads on first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
