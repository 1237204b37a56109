"""Optimistic value iteration on finite and linear MDPs, with exact regret. See docs/tabular.md."""

from sb3_explore.tabular.agents.baselines import EpsilonGreedy, PolicyUCB, PosteriorSampling
from sb3_explore.tabular.agents.episodic import EpisodicAgent
from sb3_explore.tabular.agents.lin_ucbvi import LinUCBVI
from sb3_explore.tabular.agents.ucbvi import UCBVI
from sb3_explore.tabular.problems.generators import combination_lock, linear_lock, random_linear_mdp, random_mdp
from sb3_explore.tabular.problems.mdp import FiniteMDP, LinearMDP, why_no_model

__all__ = [
    "UCBVI",
    "EpisodicAgent",
    "EpsilonGreedy",
    "FiniteMDP",
    "LinUCBVI",
    "LinearMDP",
    "PolicyUCB",
    "PosteriorSampling",
    "combination_lock",
    "linear_lock",
    "random_linear_mdp",
    "random_mdp",
    "why_no_model",
]
