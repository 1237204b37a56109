"""Whether modules do no more than their layers say, and whether that has changed.

Torch has no public way to list a module's hooks, so this file reads its tables of them. It writes to none.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter, getitem, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules import module as module_globals
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_explore.features.sparse import as_hot_columns
from sb3_explore.networks.layers import Heads, can_run

# Past this many weights in one network the arithmetic outweighs torch's overhead, and torch can use every core.
_MOST_WEIGHTS = 500_000
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_requires_grad = attrgetter("requires_grad")
_address = th.Tensor.data_ptr


class Mlp(NamedTuple):
    """A module, described as a fixed encoding followed by layers.

    :param encode: turns observations into float32 rows
    :param optimizer: trains the layers; None if they are only run
    :param free_parameters: trained with the layers but used elsewhere, as a policy's ``log_std`` is
    """

    encode: Callable[[Any], np.ndarray]
    layers: Sequence[nn.Module]
    optimizer: th.optim.Optimizer | None = None
    free_parameters: Sequence[nn.Parameter] = ()

    def parameters(self) -> list[nn.Parameter]:
        return [*(parameter for layer in self.layers for parameter in layer.parameters()), *self.free_parameters]

    def parameter_group(self) -> dict[str, Any]:
        """Return the optimiser's group that holds every parameter, or an empty one."""
        groups, parameters = self.optimizer.param_groups if self.optimizer else [], set(self.parameters())
        return next((group for group in groups if parameters <= set(group["params"])), {})


def is_plain(modules: Sequence[nn.Module], mlps: Sequence[Mlp]) -> bool:
    """Tell whether NumPy, running ``mlps``, would give just what torch gives for ``modules``."""
    parts = [part for module in modules for part in module.modules()]
    parameters = [parameter for mlp in mlps for parameter in mlp.parameters()]
    return (
        not any(_hook_tables(parts))
        and not any(map(has_replaced_method, parts))
        and all(tensor.is_cpu for tensor in _tensors(modules))
        and len(set(parameters)) == len(parameters)
        and all(map(_is_plain_mlp, mlps))
    )


def _is_plain_mlp(mlp: Mlp) -> bool:
    parameters = mlp.parameters()
    multiplied = parameters[1:] if mlp.encode is as_hot_columns else parameters  # a look-up costs no arithmetic
    return (
        bool(mlp.layers)
        and type(mlp.layers[0]) is nn.Linear
        and type(mlp.layers[-1]) in (nn.Linear, nn.GRUCell, Heads)
        and all(map(can_run, mlp.layers, [*mlp.layers[1:], None]))
        and all(type(parameter) is nn.Parameter and parameter.dtype == th.float32 for parameter in parameters)
        and sum(parameter.numel() for parameter in multiplied) <= _MOST_WEIGHTS
        and (mlp.optimizer is None or _is_plain_adam(mlp.optimizer, mlp.parameter_group(), parameters))
    )


def _is_plain_adam(optimizer: th.optim.Optimizer, group: dict[str, Any], parameters: list[nn.Parameter]) -> bool:
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW) or not group:
        return False
    steps = {float(optimizer.state.get(parameter, {}).get("step", 0)) for parameter in parameters}
    return (
        len(steps) == 1
        and group["eps"] > 0
        and not any(group[option] for option in ("amsgrad", "maximize", "differentiable"))
        and not any(_step_hook_tables([optimizer]))
        and not has_replaced_method(optimizer)
        and all(p.requires_grad and not p.is_shared() and not any(_tensor_hooks(p)) for p in parameters)
    )


def has_replaced_method(owner: object) -> bool:
    """Tell whether someone has given this one object a method of its own."""
    is_compiled = getattr(owner, "_compiled_call_impl", None) is not None
    replacements = (value for name, value in vars(owner).items() if callable(getattr(type(owner), name, None)))
    return is_compiled or any(not getattr(value, "__module__", "").startswith("sb3_explore.") for value in replacements)


def _hook_tables(parts: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    of_all_modules = [getattr(module_globals, f"_global{name}") for name in _HOOKS]
    return [*of_all_modules, *(getattr(part, name) for part in parts for name in _HOOKS)]


def _step_hook_tables(optimizers: Iterable[Any]) -> list[dict[Any, Any]]:
    own = [getattr(optimizer, f"_optimizer_step_{when}_hooks") for optimizer in optimizers for when in ("pre", "post")]
    return [_global_optimizer_pre_hooks, _global_optimizer_post_hooks, *own]


def _tensors(modules: Iterable[nn.Module]) -> list[th.Tensor]:
    return [tensor for module in modules for tensor in chain(module.parameters(), module.buffers())]


def _parts_in_use(module: nn.Module, used: set[nn.Parameter] | None) -> Iterator[nn.Module]:
    """Yield the module and those inside it, without any whose parameters all lie outside ``used``."""
    own = set(module.parameters())
    if used is None or not own or own & used:
        yield module
        for child in module.children():
            yield from _parts_in_use(child, used)


def _slots(tables: Iterable[dict[str, Any]]) -> tuple[list[Any], list[str]]:
    """Return where the tables' tensors are, as arguments for ``map(getitem, ...)``, which then finds any new ones."""
    filled = [(table, name) for table in tables for name, tensor in table.items() if tensor is not None]
    return [table for table, _ in filled], [name for _, name in filled]


def watch_outputs(modules: Sequence[nn.Module], mlps: Sequence[Mlp] | None) -> Callable[[], bool]:
    """Return a function that tells whether a layer or tensor has been replaced, moved or hooked.

    It runs before every action, so each of its tests is one loop inside the interpreter.

    :param mlps: if these are all that is run of the modules, the rest is not watched
    """
    used = None if mlps is None else {parameter for mlp in mlps for parameter in mlp.parameters()}
    parts = [part for module in modules for part in _parts_in_use(module, used)]
    hooks = _hook_tables(parts)
    unhooked, hooked = [table for table in hooks if not table], [table for table in hooks if table]
    attributes = list(map(vars, parts))
    children = [part._modules for part in parts if part._modules or isinstance(part, nn.Sequential)]
    tables, names = _slots(table for part in parts for table in (part._parameters, part._buffers))
    # Beside its layers, a policy holds objects such as its action distribution.
    root = attributes[0]
    held = itemgetter("_modules", *(name for name, x in root.items() if hasattr(x, "__dict__") and name[0] != "_"))
    size, objects, layout = sum(map(len, attributes)), held(root), list(map(dict, children))
    addresses = list(map(_address, map(getitem, tables, names)))

    def has_changed() -> bool:
        try:
            return (
                any(unhooked)
                or not all(hooked)
                or sum(map(len, attributes)) != size
                or children != layout
                or held(root) != objects
                or list(map(_address, map(getitem, tables, names))) != addresses
            )
        except (KeyError, TypeError):  # a tensor is gone
            return True

    return has_changed


def watch_training(modules: Sequence[nn.Module], optimizers: Sequence[th.optim.Optimizer]) -> Callable[[], bool]:
    """The same, for a parameter that is frozen or hooked, and for an optimiser that is reset, loaded or hooked."""
    parts = [part for module in modules for part in module.modules()] if optimizers else []
    tables, names = _slots(part._parameters for part in parts)
    held: list[Any] = [table for own in optimizers for table in (vars(own), own.state, *own.state.values())]
    sized = [*_step_hook_tables(optimizers), *held, *(optimizer.param_groups for optimizer in optimizers)]
    sized += [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    contents = [table.values() for table in held]
    values, parameters = list(chain(*contents)), list(map(getitem, tables, names))

    def look() -> list[Any]:
        return [*map(len, sized), *map(_requires_grad, parameters), *map(any, map(_tensor_hooks, parameters))]

    state = look()
    return lambda: (
        not (
            look() == state
            and all(map(is_, chain(*contents), values))
            and all(map(is_, map(dict.get, tables, names), parameters))
        )
    )
