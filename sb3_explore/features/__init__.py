"""Observations as cells to count, and as tensors for networks."""

from sb3_explore.features.extractors import EgocentricExtractor, GridExtractor, ScaledExtractor, StandardizedExtractor
from sb3_explore.features.missions import CodeExtractor, MissionWrapper

__all__ = [
    "CodeExtractor",
    "EgocentricExtractor",
    "GridExtractor",
    "MissionWrapper",
    "ScaledExtractor",
    "StandardizedExtractor",
]
