"""Optimistic value iteration on finite and linear MDPs, with exact regret. See docs/tabular.md."""

from sb3_explore.tabular.agent import EpisodicAgent
from sb3_explore.tabular.baselines import EpsilonGreedy, PolicyUCB, PosteriorSampling
from sb3_explore.tabular.lin_ucbvi import LinUCBVI
from sb3_explore.tabular.linear_mdp import LinearMDP
from sb3_explore.tabular.mdp import FiniteMDP, why_no_model
from sb3_explore.tabular.problems import combination_lock, linear_lock, random_linear_mdp, random_mdp
from sb3_explore.tabular.ucbvi import UCBVI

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
