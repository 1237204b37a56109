"""Whether modules do no more than their layers say, and whether that has changed.

Torch has no public way to list a module's hooks, so this file reads its tables of them. It writes to none.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn.modules import module as module_globals
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from sb3_explore.features.channels import as_hot_columns
from sb3_explore.networks.layers import Heads, can_run

# Past this many weights in one network the arithmetic outweighs torch's overhead, and torch can use every core.
_MOST_WEIGHTS = 500_000
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_tensor_hooks = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_requires_grad = attrgetter("requires_grad")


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
        all(type(first) is nn.Linear for first in mlp.layers[:1])
        and all(type(last) in (nn.Linear, nn.GRUCell, Heads) for last in mlp.layers[-1:])
        and all(map(can_run, mlp.layers, [*mlp.layers[1:], None]))
        and all(type(p) in (nn.Parameter, th.Tensor) and p.dtype == th.float32 for p in parameters)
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
    homes = (getattr(getattr(value, "func", value), "__module__", "") for value in replacements)
    return is_compiled or any(not home.startswith("sb3_explore.") for home in homes)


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


def _watch(
    tables: list[dict[Any, Any]],
    sized: list[Any],
    read: Callable[[Any], Any],
    items: list[Any],
    hooks: Callable[[], Any],
) -> Callable[[], bool]:
    """Return a function that tells whether anything has changed. It runs before every action, so no loop is Python's.

    :param tables: each must go on holding the very same objects
    :param sized: only their lengths are watched
    :param read: gives what is watched of each of the ``items``
    :param hooks: tells which hooks there are. Torch numbers them all, so a first one shows in its counter.
    """
    copies, size, readings, hooked = list(map(dict, tables)), sum(map(len, sized)), list(map(read, items)), hooks()
    number = None if any(hooked) else RemovableHandle.next_id

    def has_changed() -> bool:
        nonlocal number
        if number != RemovableHandle.next_id:
            if hooks() != hooked:
                return True
            number = None if number is None else RemovableHandle.next_id
        try:
            return tables != copies or sum(map(len, sized)) != size or [*map(read, items)] != readings
        except (RuntimeError, ValueError):  # a new tensor or array was compared with the old one
            return True

    return has_changed


def watch_outputs(modules: Sequence[nn.Module], mlps: Sequence[Mlp] | None) -> Callable[[], bool]:
    """Watch for a layer, tensor or method that is replaced, moved or hooked.

    :param mlps: if these are all that is run of the modules, the rest is not watched
    """
    used = None if mlps is None else {parameter for mlp in mlps for parameter in mlp.parameters()}
    parts = [part for module in modules for part in _parts_in_use(module, used)]
    tables: list[Any] = [part._modules for part in parts if part._modules or isinstance(part, nn.Sequential)]
    tables += [table for part in parts for table in (part._parameters, part._buffers) if table]
    tensors = [x for part in parts for x in chain(part.parameters(recurse=False), part.buffers(recurse=False))]
    hook_tables, attributes = _hook_tables(parts), list(map(vars, parts))
    # A method of one module's own adds to its attributes.
    has_changed = _watch(tables, attributes, th.Tensor.data_ptr, tensors, lambda: list(map(len, hook_tables)))
    if (distribution := (root := attributes[0]).get("action_dist")) is None:
        return has_changed
    return lambda: has_changed() or root["action_dist"] is not distribution


def watch_training(modules: Sequence[nn.Module], optimizers: Sequence[th.optim.Optimizer]) -> Callable[[], bool]:
    """Watch for a parameter that is frozen or hooked, and for an optimiser that is reset, loaded or hooked."""
    parameters = [parameter for module in modules for parameter in module.parameters()] if optimizers else []
    tables: list[Any] = [table for own in optimizers for table in (vars(own), own.state, *own.state.values())]
    lists = [x for own in optimizers for x in (own.param_groups, *(group["params"] for group in own.param_groups))]
    step_hooks = _step_hook_tables(optimizers)

    def hooks() -> list[int]:
        return [*map(len, step_hooks), *map(any, map(_tensor_hooks, parameters))]

    return _watch(tables, lists, _requires_grad, parameters, hooks)
