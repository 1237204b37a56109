"""Settings and presets, one run and its folder, comparisons, scores and figures."""

import lazy_loader

# The names in __init__.pyi load on first use, so that plotting needs no torch and training needs no matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
