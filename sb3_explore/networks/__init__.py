"""Running and training a torch module, on one of two back ends.

On a small network, torch spends ten times as long on bookkeeping as on arithmetic. So a plain MLP on the CPU runs in
NumPy, on the memory of torch's own parameters. Everything else goes through autograd.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch as th
from torch import nn

from sb3_explore.networks.autograd import AutogradNetwork
from sb3_explore.networks.flat import FlatNetwork
from sb3_explore.networks.plain import Mlp, Watch, is_plain, watch_outputs, watch_training

__all__ = ["AutogradNetwork", "Backend", "FlatNetwork", "Mlp", "Network", "mlp_backend"]

Built = TypeVar("Built")


class Network(Protocol):
    """A function with weights. Its outputs and their gradients are NumPy arrays, on either back end."""

    parameters: list[nn.Parameter]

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


class Backend(Generic[Built]):
    """Chooses the back end for some modules, and chooses again when someone alters them.

    :param describe: gives the modules as MLPs, or None if they are not of that shape
    :param flat: makes the NumPy back end from those MLPs, followed by the modules and optimisers
    :param autograd: makes the other back end from the modules and optimisers
    """

    _outputs: Watch
    _training: Watch

    def __init__(
        self,
        describe: Callable[..., Sequence[Mlp] | None],
        flat: Callable[..., Built],
        autograd: Callable[..., Built],
    ) -> None:
        self._describe, self._flat, self._autograd = describe, flat, autograd
        self._parts: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a NumPy view no longer follows the weights, so a copy chooses afresh.
        return Backend, (self._describe, self._flat, self._autograd)

    def __call__(self, *parts: nn.Module | th.optim.Optimizer | None, to_train: bool = True) -> Built:
        """Return the network that runs these modules and optimisers as they are now.

        :param to_train: false spares the look at what matters only to gradient steps
        """
        if parts != self._parts or self._outputs.has_changed() or (to_train and self._training.has_changed()):
            modules = [part for part in parts if isinstance(part, nn.Module)]
            optimizers = [part for part in parts if part is not None and not isinstance(part, nn.Module)]
            mlps = self._describe(*parts)
            if mlps is not None and is_plain(modules, mlps):
                self._network = self._flat(mlps, *parts)
            else:
                self._network = self._autograd(*parts)
            self._outputs, self._training = watch_outputs(modules), watch_training(modules, optimizers)
            self._parts = parts
        return self._network


def mlp_backend(describe: Callable[[Any], Mlp | None]) -> Backend[Any]:
    """Return the choice for one module with one output. Call it with the module, and its optimiser or None."""
    return Backend(_OneMlp(describe), _flat_network, AutogradNetwork.of_module)


class _OneMlp:
    def __init__(self, describe: Callable[[Any], Mlp | None]) -> None:
        self._describe = describe

    def __call__(self, module: nn.Module, optimizer: th.optim.Optimizer | None) -> list[Mlp] | None:
        mlp = self._describe(module)
        return None if mlp is None else [mlp._replace(optimizer=optimizer)]


def _flat_network(mlps: Sequence[Mlp], *_: Any) -> FlatNetwork:
    return FlatNetwork(mlps[0])
