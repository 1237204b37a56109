"""The interface of a bonus."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_explore.core.transitions import Observations, Transitions, take
from sb3_explore.errors import UsageError

SelfBonus = TypeVar("SelfBonus", bound="Bonus")


def derive_seed(seed: int | None, stream: int) -> int:
    """Return a seed for one numbered use of ``seed``, which shares nothing with its other uses or with seed + 1."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)[0] >> 1)


def _once(setup: Callable[..., None]) -> Callable[..., None]:
    """Have a ``setup`` note its spaces and seed, and on later calls only check the spaces."""

    @wraps(setup)
    def setup_once(
        self: "Bonus", observation_space: spaces.Space, action_space: spaces.Space, seed: int | None = None
    ) -> None:
        if self.is_set_up:
            self._check_spaces(observation_space, action_space)
            return
        if self.seed is None:
            self.seed = derive_seed(seed, stream=0)
        self.observation_space, self.action_space = observation_space, action_space
        setup(self, observation_space, action_space)
        self._spaces = (observation_space, action_space)

    return setup_once


class EpisodeMemory(ABC):
    """What a bonus remembers of the running episode, for each environment. The collecting side holds it."""

    @abstractmethod
    def begin(self, envs: np.ndarray, observations: Observations) -> None:
        """Forget the episodes of the environments numbered ``envs``, and note their new first observations."""

    @abstractmethod
    def visit(self, step: Transitions) -> np.ndarray:
        """Return each row's episodic factor, then remember the step. Row i is from environment i."""

    def visit_all(self, steps: Transitions, dones: np.ndarray, starts: Observations) -> np.ndarray:
        """Return the factors of consecutive steps, as :meth:`visit` and :meth:`begin` would. Override it for speed.

        :param steps: one row for each environment, then one for each again, and so on
        :param dones: [steps, environments], true where an episode ends
        :param starts: for each row, the observation that its environment went on from
        """
        factors, n_envs = [], dones.shape[1]
        for index, step in enumerate(steps.split(n_envs)):
            factors.append(np.array(self.visit(step), dtype=np.float64))
            if len(ended := dones[index].nonzero()[0]):
                self.begin(ended, take(starts, index * n_envs + ended))
        return np.concatenate(factors)


class Bonus(ABC):
    """A measure of novelty. A subclass needs :meth:`score` and :meth:`update`; the rest is optional."""

    observation_space: spaces.Space
    action_space: spaces.Space
    seed: int | None = None
    device = th.device("cpu")
    #: How many more steps :meth:`update` needs before any score changes. Until then, steps may be held back.
    steps_until_change = 1
    _call: tuple[tuple[Any, ...], dict[str, Any]]
    _spaces: tuple[spaces.Space, spaces.Space]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass's own setup need not call ours, and must not wipe what was learned or loaded.
        if cls.setup is not Bonus.setup:
            cls.setup = _once(cls.setup)  # type: ignore[method-assign]

    def __new__(cls: type[SelfBonus], *args: Any, **kwargs: Any) -> SelfBonus:
        # Kept so that a saved bonus can be built again without unpickling it.
        bonus = super().__new__(cls)
        bonus._call = (args, kwargs)
        return bonus

    @abstractmethod
    def score(self, batch: Transitions) -> np.ndarray:
        """Return one float a row. This changes nothing, and no row depends on another."""

    @abstractmethod
    def update(self, batch: Transitions) -> None:
        """Learn from new steps. Each collected step passes through here exactly once."""

    def build(self) -> None:  # noqa: B027
        """Make whatever depends on the spaces or the seed. :meth:`setup` calls this once."""

    def make_memory(self, n_envs: int) -> EpisodeMemory | None:
        """Return an empty memory, if this bonus is episodic."""
        return None

    def metrics(self) -> dict[str, float]:
        """Return numbers for the logger, which puts ``bonus/`` before their names."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what was learned, as containers of numbers, text, arrays and tensors."""
        raise NotImplementedError(f"{type(self).__name__} needs state_dict and load_state_dict to be saved.")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what :meth:`state_dict` returned. The bonus is already set up."""
        raise NotImplementedError(f"{type(self).__name__} needs load_state_dict to be loaded.")

    def to(self: SelfBonus, device: th.device | str) -> SelfBonus:
        """Move any networks to ``device``."""
        self.device = th.device(device)
        return self

    @property
    def is_set_up(self) -> bool:
        return "_spaces" in vars(self)

    @_once
    def setup(self, observation_space: spaces.Space, action_space: spaces.Space, seed: int | None = None) -> None:
        """Fit the bonus to an environment. A bonus that is set up keeps what it learned.

        :param seed: a bonus with no seed of its own derives one from this
        """
        self.build()

    def _require_setup(self) -> None:
        if not self.is_set_up:
            raise UsageError(f"Call setup(observation_space, action_space) on this {type(self).__name__} first.")

    def _check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        for kind, old, new in zip(
            ("observation", "action"), self._spaces, (observation_space, action_space), strict=True
        ):
            if old != new:
                raise UsageError(
                    f"This {type(self).__name__} was set up for the {kind} space {old}, not {new}. Make a new bonus."
                )

    def __mul__(self, other: "Bonus") -> "Bonus":
        from sb3_explore.core.product import Product

        return Product(self, other) if isinstance(other, Bonus) else NotImplemented

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bonus to ``path``. If that fails, a file already there stays whole."""
        from sb3_explore.core.snapshots import save_bonus

        save_bonus(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str], device: th.device | str = "cpu") -> "Bonus":
        """Read a bonus that :meth:`save` wrote. No code from the file runs, so import a class of your own first."""
        from sb3_explore.core.snapshots import load_bonus

        return load_bonus(path).to(device)
