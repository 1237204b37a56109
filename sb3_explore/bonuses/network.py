"""What the bonuses with networks have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.core import Bonus, Observations, Transitions
from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError, check_integer, check_number
from sb3_explore.features.descent import Descent, fuse
from sb3_explore.features.inputs import ExtractorInputs, Inputs
from sb3_explore.features.moments import RecentMean
from sb3_explore.features.networks import mlp, own_random_stream
from sb3_explore.features.spaces import Select, Selection, rows_at_once

SelfEncodingBonus = TypeVar("SelfEncodingBonus", bound="EncodingBonus")
SelfNetworkBonus = TypeVar("SelfNetworkBonus", bound="NetworkBonus")


class Encoder(nn.Module):
    """An extractor, then an MLP that may read an encoded action too."""

    def __init__(self, inputs: Inputs, net_arch: Sequence[int], output_dim: int, action_dim: int = 0) -> None:
        super().__init__()
        self.extractor = inputs.make_extractor()
        self.head = mlp(self.extractor.features_dim + action_dim, net_arch, output_dim)

    def forward(self, inputs: Any, actions: th.Tensor | None = None) -> th.Tensor:
        features = self.extractor(inputs)
        return self.head(features if actions is None else th.cat([features, actions], dim=1))


@dataclass(eq=False, kw_only=True)
class EncodingBonus(Bonus):
    """A bonus that reads steps through networks. A subclass gives its networks, its score and its update.

    :param net_arch: the hidden layers of each network
    :param select: the indices or Dict keys that count as novel
    :param features_extractor_class: one of SB3's, in place of the built-in scaling and CNN
    """

    net_arch: Sequence[int] = (64, 64)
    select: Select = None
    features_extractor_class: type[BaseFeaturesExtractor] | None = None
    features_extractor_kwargs: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_integer("seed", self.seed, 0)
        if not isinstance(self.net_arch, Sequence):
            raise UsageError(f"net_arch must be a list of layer widths, not {self.net_arch!r}.")
        for width in self.net_arch:
            check_integer("A width in net_arch", width)
        if self.features_extractor_kwargs and self.features_extractor_class is None:
            raise UsageError("features_extractor_kwargs needs a features_extractor_class.")

    @abstractmethod
    def _make_networks(self) -> dict[str, nn.Module]:
        """Return the networks by name. Those whose parameters need no gradient stay as they were drawn."""

    @abstractmethod
    def _score(self, batch: Transitions) -> th.Tensor:
        """Return ξ for each row."""

    def _make_inputs(self) -> Inputs:
        selection = Selection(self.observation_space, self.select)
        if self.features_extractor_class is None:
            return Inputs(selection)
        extractor = partial(self.features_extractor_class, **(self.features_extractor_kwargs or {}))
        return ExtractorInputs(selection, extractor)

    def build(self) -> None:
        self.inputs = self._make_inputs()
        self._action_inputs = Inputs(Selection(self.action_space))
        self.action_dim = self._action_inputs.make_extractor().features_dim
        self.rng = np.random.default_rng(derive_seed(self.seed, stream=0))
        with own_random_stream(derive_seed(self.seed, stream=1)):
            self.networks = nn.ModuleDict(self._make_networks())
            self.networks.apply(partial(BasePolicy.init_weights, gain=math.sqrt(2)))
        # Always in evaluation mode: dropout or batch statistics would tie a score to chance or to other rows.
        self.networks.to(self.device).eval()
        self._chunk = rows_at_once(self.observation_space)

    def _encode(self, observations: Observations) -> Any:
        return self.inputs(observations, self.device)

    def _encode_actions(self, actions: np.ndarray) -> th.Tensor:
        return self._action_inputs(actions, self.device)[0]

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.tensor(array, dtype=th.float32, device=self.device)

    def score(self, batch: Transitions) -> np.ndarray:
        self._require_setup()
        with th.inference_mode():
            parts = [self._score(part).cpu().numpy() for part in batch.split(self._chunk)]
        return np.concatenate(parts, dtype=np.float64)

    def to(self: SelfEncodingBonus, device: th.device | str) -> SelfEncodingBonus:
        if self.is_set_up and th.device(device) != self.device:
            self.networks.to(device)
        return super().to(device)

    def state_dict(self) -> dict[str, Any]:
        state = {
            "networks": self.networks.state_dict(),
            "inputs": self.inputs.state_dict(),
            "rng": self.rng.bit_generator.state,
        }
        return deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self.inputs.load_state_dict(state["inputs"])
        self.rng.bit_generator.state = state["rng"]


@dataclass(eq=False, kw_only=True)
class NetworkBonus(EncodingBonus):
    """A bonus that learns by gradient steps. A subclass gives its networks, its score and its loss.

    :param learning_rate: Adam's
    :param batch_size: take one gradient step for each so many new steps, however they arrive.
        None takes one step for each call of ``update``.
    """

    learning_rate: float = 1e-3
    batch_size: int | None = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("learning_rate", self.learning_rate, 0)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    def _loss(self, batch: Transitions) -> th.Tensor:
        """Return the loss of one gradient step. Each new step comes here once, so statistics may be kept here too."""
        return self._score(batch).mean()

    def _losses(self, batch: Transitions, size: int) -> Iterator[th.Tensor]:
        """Yield the loss of each ``size`` rows in turn. A gradient step is taken between one and the next."""
        return map(self._loss, batch.split(size))

    def build(self) -> None:
        super().build()
        self.optimizer = th.optim.Adam(self.networks.parameters(), self.learning_rate)
        fuse(self.optimizer)
        self._waiting: list[Transitions] = []
        self._recent_loss = RecentMean()

    def update(self, batch: Transitions) -> None:
        self._require_setup()
        if len(batch) == 0:
            return
        rows = len(batch) + sum(map(len, self._waiting))
        size = self.batch_size or rows
        if rows < size:
            self._waiting.append(batch[np.arange(len(batch))])  # a copy: the caller may reuse its arrays
            return
        batch = Transitions.concatenate([*self._waiting, batch])
        ready = rows - rows % size
        self._waiting = [batch[np.arange(ready, rows)]] if ready < rows else []
        self.inputs.update(batch[:ready].observations)
        descent = Descent(self.optimizer)
        with th.enable_grad():
            for loss in self._losses(batch[self.rng.permutation(ready)], size):
                if not math.isfinite(value := loss.item()):
                    raise FloatingPointError(
                        f"The bonus {type(self).__name__} has a loss that is NaN or infinite. "
                        "If the observations are finite, lower its learning_rate."
                    )
                descent.step(loss)
                self._recent_loss.add(value * size, size)

    def metrics(self) -> dict[str, float]:
        return {"loss": self._recent_loss.value} if self._recent_loss.rows else {}

    def to(self: SelfNetworkBonus, device: th.device | str) -> SelfNetworkBonus:
        moves = self.is_set_up and th.device(device) != self.device
        super().to(device)
        if moves:
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # moves Adam's moments to their parameters
        return self

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "optimizer": deepcopy(self.optimizer.state_dict()["state"]),
            "waiting": [asdict(batch) for batch in self._waiting],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": deepcopy(state["optimizer"])})
        self._waiting = [Transitions(**fields) for fields in state["waiting"]]
