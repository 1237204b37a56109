"""Agents that fix a policy before each episode: UCBVI, LinUCBVI and three baselines."""
