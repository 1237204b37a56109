"""The graph as a ``torch.export`` program."""

from pathlib import Path

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs, Player, player_of, traced


def write_pt2(model: BaseAlgorithm, graph: GreedyGraph, inputs: Inputs, path: Path) -> Player:
    # Given a path, torch reports a failed write as a RuntimeError.
    with path.open("wb") as file:
        th.export.save(traced(graph, inputs), file)
    with path.open("rb") as file:
        return player_of(th.export.load(file).module())
