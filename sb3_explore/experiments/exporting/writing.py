"""``export``: from a run or a model to a checked file."""

import os
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError, check_bool
from sb3_explore.experiments.exporting.checking import check
from sb3_explore.experiments.exporting.graph import GreedyGraph, Inputs
from sb3_explore.experiments.exporting.observations import raw_env
from sb3_explore.experiments.exporting.onnx_file import require_onnx, write_onnx
from sb3_explore.experiments.exporting.pt2_file import write_pt2
from sb3_explore.experiments.exporting.samples import real_inputs
from sb3_explore.experiments.exporting.stock_zip import stock_class, write_zip
from sb3_explore.experiments.runs.agents import AgentSnapshot, reading
from sb3_explore.experiments.runs.evaluation import evaluation_envs
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings import Settings
from sb3_explore.files import replacing
from sb3_explore.networks.modules import own_random_stream

#: Each writes the file, and returns a player that it has read back from there.
_WRITERS = {".onnx": write_onnx, ".pt2": write_pt2, ".zip": write_zip}


class Exported(NamedTuple):
    #: The agent's file in the run folder, and that run's settings.
    source: Path
    settings: Settings
    #: The batch that it was checked on.
    inputs: Inputs
    #: The class that loads a zip.
    algorithm: type


def export(
    run_or_model: str | os.PathLike[str] | BaseAlgorithm,
    out: str | os.PathLike[str],
    last: bool = False,
    env: Any = None,
) -> Path:
    """Write an agent as a file that plays without sb3-explore, and return its path.

    The file is first checked against the agent's own greedy actions. If anything fails, a file at ``out`` stays whole.

    :param run_or_model: a run folder, whose best agent is exported; or a model that has its environment
    :param out: ends in ``.onnx``, in ``.pt2`` for ``torch.export``, or in ``.zip`` for stock SB3
    :param last: export the run's last agent instead
    :param env: the task to check a run's agent on. A run on an instance or a vector environment needs it.
    """
    if isinstance(run_or_model, BaseAlgorithm):
        _write(run_or_model, _target(out))
    elif isinstance(run_or_model, str | os.PathLike):
        export_run(run_or_model, out, last, env)
    else:
        raise UsageError(f"export takes a run folder or an SB3 model, not a {type(run_or_model).__name__}.")
    return Path(out)


def export_run(run: str | os.PathLike[str], out: str | os.PathLike[str], last: bool, env: Any = None) -> Exported:
    """Like :func:`export`, and also say what was exported."""
    target, folder = _target(out), RunFolder(run)
    settings = folder.read_settings(env)
    if target.resolve() in [file.resolve() for file in (folder.last.model, folder.best.model, folder.checkpoint)]:
        raise UsageError(f"{out} is one of the run's own files. Choose another --out.")
    files = folder.agent(check_bool("last", last))
    with closing(evaluation_envs(settings, 1)) as venv:
        with reading(files.model):
            model = AgentSnapshot.read(files, settings).load(settings, venv, with_bonus=False)
        venv.seed(derive_seed(0, stream=1))
        return Exported(files.model, settings, _write(model, target), stock_class(model))


def _target(out: str | os.PathLike[str]) -> Path:
    path = Path(out)
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(f"The end of {out} picks the format, so it must be one of {', '.join(_WRITERS)}.")
    if path.is_dir():
        raise UsageError(f"{out} is a folder. Choose another --out.")
    if path.suffix.lower() == ".onnx":
        require_onnx()
    return path


def _write(model: Any, path: Path) -> Inputs:
    with own_random_stream(0):  # new layers draw weights, and the model may go on learning
        if model._last_obs is None:  # a task can be asked for masks only after a reset
            raw_env(model).reset()
        graph = GreedyGraph(model)
        inputs = real_inputs(model, graph)
        with replacing(path) as draft, _converting(model, path):
            check(_WRITERS[path.suffix.lower()](model, graph, inputs, draft), model, graph, inputs)
    return inputs


@contextmanager
def _converting(model: BaseAlgorithm, path: Path) -> Iterator[None]:
    """Report a policy that cannot be converted in one line. torch and ONNX have no common class of error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about torch's own internals, and the check has the last word
            yield
    except (UsageError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"Cannot export this {type(model.policy).__name__} as {path.suffix}: {cause}") from error
