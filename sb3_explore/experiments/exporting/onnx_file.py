"""The graph as an ONNX file."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.errors import UsageError
from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs, Player, traced
from sb3_explore.experiments.exporting.observations import in_order

# Stated, so that a newer torch does not ask more of the runtime.
_OPSET = 18


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise UsageError(f"An .onnx file needs {', '.join(missing)}: install the onnx extra. A .pt2 does not.")


def write_onnx(model: BaseAlgorithm, graph: GreedyGraph, inputs: Inputs, path: Path) -> Player:
    import onnxruntime
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    space = graph.observation_space
    keys = list(space) if isinstance(space, spaces.Dict) else ["observations"]
    others = [name for name in Inputs._fields[1:] if getattr(inputs, name) is not None]
    names, outputs = keys + others, ["actions"] if graph.trunk is None else ["actions", "next_gru_state"]
    if taken := set(keys) & {*others, *outputs}:
        raise UsageError(f"The ONNX file needs the name {taken.pop()!r} itself. Rename that key of the observations.")
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the operators of torchvision that it goes without
    try:
        program: Any = th.onnx.export(
            traced(graph, inputs), input_names=names, output_names=outputs, opset_version=_OPSET, verbose=False
        )
    finally:
        logger.setLevel(level)
    NameFixPass()(program.model)  # a key such as "view" is also what torch calls a value inside the graph
    ClearMetadataAndDocStringPass()(program.model)  # tracebacks, with the paths of this computer
    program.rename_axes({program.model.graph.inputs[0].shape[0].value: "batch"})
    program.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def play(batch: Inputs) -> Any:
        return session.run(None, dict(zip(names, [*in_order(space, batch[0]), *batch.given()[1:]], strict=True)))

    return play
