"""Observations as cells to count, and as tensors for networks."""

from sb3_explore.features.extractors import GridExtractor, ScaledExtractor, StandardizedExtractor
from sb3_explore.features.missions import CodeExtractor, MissionWrapper

__all__ = ["CodeExtractor", "GridExtractor", "MissionWrapper", "ScaledExtractor", "StandardizedExtractor"]
