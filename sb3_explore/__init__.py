"""Exploration bonuses for Stable-Baselines3."""

from sb3_explore import envs as envs  # registers the environments

__version__ = "0.1.0"
