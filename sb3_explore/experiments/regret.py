"""Comparing agents by their exact regret, over seeds."""

import csv
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from sb3_explore.errors import UsageError, check_integer, check_size, choose, unknown
from sb3_explore.experiments.output import as_cell
from sb3_explore.experiments.settings.rules import check_table, under
from sb3_explore.experiments.settings.tables import merge, parse_assignment, with_none
from sb3_explore.files import replacing
from sb3_explore.lookup import named_keywords
from sb3_explore.tabular import (
    UCBVI,
    EpisodicAgent,
    EpsilonGreedy,
    FiniteMDP,
    LinearMDP,
    LinUCBVI,
    PolicyUCB,
    PosteriorSampling,
    why_no_model,
)

AGENTS: dict[str, type[EpisodicAgent]] = {
    "ucbvi": UCBVI,
    "lin-ucbvi": LinUCBVI,
    "posterior-sampling": PosteriorSampling,
    "epsilon-greedy": EpsilonGreedy,
    "policy-ucb": PolicyUCB,
}
# These describe the comparison, and are the same for every agent in it.
SHARED_KEYWORDS = {"horizon", "seed", "mdp", "track_regret", "verbose", "tensorboard_log"}

MakeAgent = Callable[..., EpisodicAgent]


def compare(
    make_env: Callable[[int], gym.Env],
    agents: Mapping[str, MakeAgent],
    total_episodes: int,
    seeds: Sequence[int],
    horizon: int | None = None,
    progress_bar: bool = False,
) -> dict[str, np.ndarray]:
    """Run each agent on each seed, and return its regret as [seeds, episodes].

    :param make_env: returns the environment for a seed
    :param agents: by label, a class or function that takes ``(env, horizon=, seed=)``
    """
    if not agents or not seeds:
        raise UsageError("A comparison needs at least one agent and one seed.")
    total_episodes = check_integer("episodes", total_episodes)
    check_size("agents × seeds × episodes", len(agents), len(seeds), total_episodes)

    def build(label: str, seed: int) -> EpisodicAgent:
        env = make_env(seed)
        if reason := why_no_model(env):
            raise UsageError(f"Regret is measured on the true model. {reason}")
        return agents[label](env, horizon=horizon, seed=seed)

    for label in agents:  # a mistake in the last agent should not wait for the others' runs
        build(label, seeds[0]).env.close()
    regrets = {label: np.empty((len(seeds), total_episodes)) for label in agents}
    runs = [(label, row) for label in agents for row in range(len(seeds))]
    for label, row in tqdm(runs, unit="run", leave=False, disable=None if progress_bar else True):
        agent = build(label, seeds[row])
        with agent.env:
            regrets[label][row] = agent.learn(total_episodes).regret
    return regrets


def parse_agent(text: str) -> MakeAgent:
    """Return the agent written as ``NAME`` or ``NAME:KEY=VALUE,KEY=VALUE``."""
    name, _, settings = text.partition(":")
    name = choose("agent", name, AGENTS)
    agent_class = AGENTS[name]
    # A list has commas too, so split only where a key follows.
    keywords = merge(*map(parse_assignment, re.split(r",(?=\s*\w+\s*=)", settings) if settings else []))
    known = {
        key: parameter
        for key, parameter in named_keywords(agent_class).items()
        if key not in SHARED_KEYWORDS and parameter.default is not parameter.empty
    }
    for key in keywords.keys() - known:
        raise unknown(f"{name} keyword", key, known)
    keywords = with_none(check_table(keywords, under(name, known), f"{name}."))
    return partial(_linear_agent if agent_class is LinUCBVI else agent_class, **keywords)


def write_csv(path: str | os.PathLike[str], regrets: Mapping[str, np.ndarray], seeds: Sequence[int]) -> None:
    """Write a row for each agent, seed and episode."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["agent", "seed", "episode", "regret", "cumulative_regret"])
        for label, runs in regrets.items():
            for seed, run in zip(seeds, runs, strict=True):
                for episode, (regret, total) in enumerate(zip(run, run.cumsum(), strict=True), start=1):
                    writer.writerow([as_cell(label), seed, episode, f"{regret:.10g}", f"{total:.10g}"])


def _linear_agent(env: gym.Env, horizon: int | None = None, **kwargs: Any) -> LinUCBVI:
    """Return LinUCBVI on a linear MDP's own features, or else on one-hot ones."""
    mdp = FiniteMDP.from_env(env, horizon)
    if isinstance(mdp, LinearMDP):
        return LinUCBVI(env, mdp.features, horizon, **kwargs)
    pairs = mdp.n_states * mdp.n_actions
    check_size("For one-hot features, horizon × features × features", mdp.horizon, pairs, pairs)
    return LinUCBVI(env, np.eye(pairs).reshape(mdp.n_states, mdp.n_actions, pairs), horizon, **kwargs)
