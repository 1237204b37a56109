"""Running and training a torch module, on one of two back ends.

On a small network, torch spends ten times as long on bookkeeping as on arithmetic. So a plain MLP on the CPU runs in
NumPy, on the memory of torch's own parameters. Everything else goes through autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_explore.networks.autograd import AutogradNetwork
from sb3_explore.networks.flat import FlatNetwork
from sb3_explore.networks.plain import Mlp, is_plain, watch_outputs, watch_training

__all__ = ["AutogradNetwork", "Backends", "FlatNetwork", "Mlp", "Network", "choose_network", "no_network"]

Built = TypeVar("Built")


class Network(Protocol):
    """A function with weights. Its outputs and their gradients are NumPy arrays, on either back end."""

    #: The parameters, or NumPy views of them.
    weights: list[Any]

    def encode(self, observations: Any) -> Any:
        """Return the inputs for these observations. Slices of them can serve many minibatches."""

    def predict(self, inputs: Any) -> Any:
        """Return the outputs, and keep nothing for a gradient."""

    def forward(self, inputs: Any, needs_input_gradients: bool = False) -> Any:
        """Return the outputs, and keep what :meth:`backward` needs."""

    def backward(self, gradients: Any) -> None:
        """Take a loss's gradient at the latest outputs back to the weights."""

    def input_gradients(self) -> np.ndarray:
        """Return the gradient at the latest inputs. Call it after :meth:`backward`, and before :meth:`step`."""

    def step(self, max_grad_norm: float = np.inf) -> None:
        """Clip that gradient, and take the optimiser's step. A gradient that is not finite raises instead."""


def _flat_network(mlps: Sequence[Mlp], *_: Any) -> Any:
    return FlatNetwork(*mlps)


def _autograd_network(module: nn.Module, optimizer: th.optim.Optimizer | None) -> Any:
    return AutogradNetwork(module, [module], optimizer)


def no_network(*_: Any) -> None:
    """In place of the autograd back end, where the caller would then rather use the policy's own ``predict``."""


@dataclass(eq=False)
class Backends(Generic[Built]):
    """The two ways to run some modules and optimisers. The defaults suit one module and its optimiser, or None.

    :param describe: gives them as MLPs, or None if they are not of that shape
    :param flat: makes the NumPy back end from those MLPs, followed by the modules and optimisers
    :param autograd: makes the other back end from the modules and optimisers
    """

    describe: Callable[..., Sequence[Mlp] | None]
    flat: Callable[..., Built] = _flat_network
    autograd: Callable[..., Built] = _autograd_network
    #: The network that was chosen last, and what for, with two functions that tell whether that has changed.
    network: Any = field(default=None, init=False)
    chosen: tuple[Any, ...] = field(default=((), None, None), init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a NumPy view no longer follows the weights, so a copy chooses afresh.
        return Backends, (self.describe, self.flat, self.autograd)


def choose_network(
    backends: Backends[Built], *parts: nn.Module | th.optim.Optimizer | None, to_train: bool = True
) -> Built:
    """Return the network that runs these modules and optimisers as they are now. The last one serves until they change.

    :param to_train: false spares the look at what matters only to gradient steps
    """
    chosen_for, outputs_changed, training_changed = backends.chosen
    if parts != chosen_for or outputs_changed() or (to_train and training_changed()):
        modules = [part for part in parts if isinstance(part, nn.Module)]
        optimizers = [part for part in parts if part is not None and not isinstance(part, nn.Module)]
        mlps = backends.describe(*parts)
        is_flat = mlps is not None and is_plain(modules, mlps)
        backends.network = backends.flat(mlps, *parts) if is_flat else backends.autograd(*parts)
        backends.chosen = parts, watch_outputs(modules, mlps if is_flat else None), watch_training(modules, optimizers)
    return backends.network
