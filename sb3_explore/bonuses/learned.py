"""What the bonuses with networks have in common."""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_explore.bonuses.fields import MAX_WIDTH, CheckedBonus, number, setting, whole
from sb3_explore.bonuses.models import Model
from sb3_explore.core import Observations, Transitions
from sb3_explore.core.bonus import derive_seed
from sb3_explore.core.migrations import upgraded
from sb3_explore.core.transitions import take_whole_batches
from sb3_explore.errors import UsageError, check_integer
from sb3_explore.features.extractors import GridExtractor, standardizers
from sb3_explore.features.inputs import FULL_CODING, ExtractorInputs, Inputs
from sb3_explore.features.spaces import Select, Selection, rows_at_once
from sb3_explore.networks.flat import MULTIPLICATIONS_ON_ONE_THREAD, one_blas_thread
from sb3_explore.networks.modules import own_random_stream

SelfLearnedBonus = TypeVar("SelfLearnedBonus", bound="LearnedBonus")

_LOSSES_IN_THE_LOG = 16


def _check_layers(name: str, widths: Any) -> tuple[int, ...]:
    if not isinstance(widths, Sequence):
        raise UsageError(f"{name} must be a list of layer widths, not {widths!r}.")
    return tuple(check_integer(f"A width in {name}", width, high=MAX_WIDTH) for width in widths)


@dataclass(eq=False, kw_only=True)
class LearnedBonus(CheckedBonus):
    """A bonus that reads steps through networks. A subclass gives its networks, its score and its gradient step.

    :param net_arch: the hidden layers of each network
    :param select: the indices or Dict keys that count as novel
    :param features_extractor_class: one of SB3's, in place of the built-in scaling and CNN
    :param features_extractor_kwargs: its keywords
    :param learning_rate: Adam's
    :param batch_size: take one gradient step for each so many new steps, however they arrive.
        None takes one step for each call of ``update``.
    """

    net_arch: Sequence[int] = setting((64, 64), _check_layers)
    select: Select = None
    features_extractor_class: type[BaseFeaturesExtractor] | None = None
    features_extractor_kwargs: dict[str, Any] | None = None
    learning_rate: float = number(1e-3)
    batch_size: int | None = whole(64, high=1_000_000, optional=True)
    _coding = FULL_CODING

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.features_extractor_class is None or callable(self.features_extractor_class)):
            raise UsageError(f"features_extractor_class must be a class, not {self.features_extractor_class!r}.")
        if self.features_extractor_kwargs and self.features_extractor_class is None:
            raise UsageError("features_extractor_kwargs needs a features_extractor_class.")

    @abstractmethod
    def _make_networks(self) -> dict[str, nn.Module]:
        """Return the networks by name. Those whose parameters need no gradient stay as they were drawn."""

    @abstractmethod
    def _score(self, batch: Transitions) -> np.ndarray:
        """Return ξ for each row of a batch that is neither empty nor huge."""

    def _learn(self, batch: Transitions) -> float:
        """Take one gradient step, and return its loss. Each new step comes here once."""
        raise NotImplementedError

    def _make_inputs(self) -> Inputs:
        selection = Selection(self.observation_space, self.select)
        if self.features_extractor_class is None:
            return Inputs(selection, self._coding)
        extractor = partial(self.features_extractor_class, **(self.features_extractor_kwargs or {}))
        return ExtractorInputs(selection, extractor, self._coding)

    def _make_action_inputs(self) -> Inputs:
        coding = {**self._coding, "reads_codes": True, "reads_frames": False}
        return Inputs(Selection(self.action_space, name="action"), coding)

    def build(self) -> None:
        self.inputs, self.action_inputs = self._make_inputs(), self._make_action_inputs()
        self.rng = np.random.default_rng(derive_seed(self.seed, stream=0))
        with own_random_stream(derive_seed(self.seed, stream=1)):
            self.networks = nn.ModuleDict(self._make_networks())
        # Always in evaluation mode: dropout or batch statistics would tie a score to chance or to other rows.
        self.networks.to(self.device).eval()
        self._rows_at_once = min(rows_at_once(self.observation_space), rows_at_once(self.action_space))
        self._largest_layer = max(parameter.numel() for parameter in self.networks.parameters())
        self.optimizers: list[th.optim.Optimizer] = []
        for model in self.networks.modules():
            if isinstance(model, Model) and any(parameter.requires_grad for parameter in model.parameters()):
                model.optimizer = th.optim.Adam(model.parameters(), self.learning_rate)
                self.optimizers.append(model.optimizer)
        self._waiting: list[Transitions] = []
        self._recent_losses: deque[float] = deque(maxlen=_LOSSES_IN_THE_LOG)

    def _encode(self, observations: Observations, actions: np.ndarray | None = None) -> Any:
        """Return an ``Encoder``'s inputs. Give the actions only to one that reads them."""
        inputs = self.inputs(observations)
        if actions is None:
            return inputs
        encoded = self.action_inputs(actions)
        return np.concatenate([inputs, encoded], axis=1) if self.inputs.is_flat else [*inputs, encoded]

    def _threads_for(self, rows: int) -> AbstractContextManager[None]:
        return one_blas_thread() if 2 * rows * self._largest_layer > MULTIPLICATIONS_ON_ONE_THREAD else nullcontext()

    def score(self, batch: Transitions) -> np.ndarray:
        if "networks" not in vars(self):
            self._require_setup()
        if not (rows := len(batch)):
            return np.zeros(0)
        with self._threads_for(rows):
            if rows <= self._rows_at_once:
                return self._score(batch).astype(np.float64, copy=False)
            return np.concatenate([self._score(part) for part in batch.split(self._rows_at_once)], dtype=np.float64)

    @property
    def steps_until_change(self) -> int:  # type: ignore[override]
        if self.batch_size is None or type(self).update is not LearnedBonus.update:
            return 1
        return max(self.batch_size, self._least_steps()) - sum(map(len, self._waiting))

    def _least_steps(self) -> int:
        """How many steps must wait before any are learned from, if that is more than a batch."""
        return 0

    def update(self, batch: Transitions) -> None:
        if "networks" not in vars(self):
            self._require_setup()
        size = self.batch_size or len(batch) + sum(map(len, self._waiting))
        if not len(batch) or (steps := take_whole_batches(self._waiting, batch, size, self._least_steps())) is None:
            return
        self.inputs.find_stacks(steps)
        self.inputs.update(steps.observations)
        for extractor in standardizers(self.networks) if self.features_extractor_class else ():
            if isinstance(extractor, GridExtractor):
                extractor.update(dict(enumerate(self.inputs(steps.observations))))
        try:
            with self._threads_for(size):
                self._learn_from(steps, size)
        except FloatingPointError as error:
            raise FloatingPointError(
                f"The bonus {type(self).__name__} has a loss that is NaN or infinite. "
                "If the observations are finite, lower its learning_rate."
            ) from error

    def _learn_from(self, steps: Transitions, size: int) -> None:
        """Learn from new steps, which make whole batches of ``size``."""
        for minibatch in self.rng.permutation(len(steps)).reshape(-1, size):
            self._recent_losses.append(self._learn(steps[minibatch]))

    def metrics(self) -> dict[str, float]:
        return {"loss": sum(self._recent_losses) / len(self._recent_losses)} if self._recent_losses else {}

    def to(self: SelfLearnedBonus, device: th.device | str) -> SelfLearnedBonus:
        if self.is_set_up and th.device(device) != self.device:
            self.networks.to(device)
            for optimizer in self.optimizers:
                optimizer.load_state_dict(optimizer.state_dict())  # moves Adam's moments to their parameters
        return super().to(device)

    def state_dict(self) -> dict[str, Any]:
        numbers = self._parameter_numbers()
        moments = {numbers[p]: own for optimizer in self.optimizers for p, own in optimizer.state.items()}
        state = {
            "networks": self.networks.state_dict(),
            "inputs": self.inputs.state_dict(),
            **self.inputs.coding,
            "rng": self.rng.bit_generator.state,
            "optimizer": {number: own for number, own in moments.items() if own.get("step")},
            "waiting": [asdict(batch) for batch in self._waiting],
        }
        return deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = upgraded("LearnedBonus", state)
        self._coding = self.inputs.coding = {name: state[name] for name in FULL_CODING}
        layouts = self._make_inputs().layout, self._make_action_inputs().layout
        if layouts != (self.inputs.layout, self.action_inputs.layout):
            self.build()
        self.networks.load_state_dict(state["networks"])
        self.inputs.load_state_dict(state["inputs"])
        self.rng.bit_generator.state = state["rng"]
        numbers, moments = self._parameter_numbers(), deepcopy(state["optimizer"])
        for optimizer in self.optimizers:
            parameters = enumerate(optimizer.param_groups[0]["params"])
            own = {index: moments[numbers[p]] for index, p in parameters if numbers[p] in moments}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": own})
        self._waiting = [Transitions(**fields) for fields in state["waiting"]]

    def _parameter_numbers(self) -> dict[th.Tensor, int]:
        """Adam's moments are stored under these numbers, whichever optimiser holds them."""
        return {parameter: number for number, parameter in enumerate(self.networks.parameters())}
