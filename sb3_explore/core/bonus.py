"""The interface of a bonus."""

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_explore.core import archive
from sb3_explore.core.transitions import Observations, Transitions
from sb3_explore.errors import UsageError
from sb3_explore.files import replacing
from sb3_explore.lookup import importing_nothing

SelfBonus = TypeVar("SelfBonus", bound="Bonus")


def derive_seed(seed: int | None, stream: int) -> int:
    """Return a seed for one numbered use of ``seed``, which shares nothing with its other uses or with seed + 1."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream,)).generate_state(1)[0] >> 1)


def _once(setup: Callable[..., None]) -> Callable[..., None]:
    """Have a ``setup`` note its spaces, and on later calls only check them."""

    @wraps(setup)
    def setup_once(self: "Bonus", observation_space: spaces.Space, action_space: spaces.Space) -> None:
        if self.is_set_up:
            self._check_spaces(observation_space, action_space)
            return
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


class Bonus(ABC):
    """A measure of novelty. A subclass needs :meth:`score` and :meth:`update`; the rest is optional."""

    observation_space: spaces.Space
    action_space: spaces.Space
    seed: int | None = None
    device = th.device("cpu")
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
    def setup(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Fit the bonus to an environment. A bonus that is set up keeps what it learned."""
        self.build()

    def prepare(self, observation_space: spaces.Space, action_space: spaces.Space, seed: int | None = None) -> None:
        """Call :meth:`setup`, after deriving a missing seed from ``seed``."""
        if self.seed is None and not self.is_set_up:
            self.seed = derive_seed(seed, stream=0)
        self.setup(observation_space, action_space)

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
        data = archive.dumps(self.snapshot())
        with replacing(path) as draft:
            draft.write_bytes(data)

    @staticmethod
    def load(path: str | os.PathLike[str], device: th.device | str = "cpu") -> "Bonus":
        """Read a bonus that :meth:`save` wrote. No code from the file runs, so import a class of your own first."""
        snapshot = archive.loads(Path(path).read_bytes(), str(path))
        try:
            with importing_nothing():
                bonus = Bonus.from_recipe(snapshot["recipe"])
                bonus.restore(snapshot)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged, or does not fit the class that it names: {error}") from error
        return bonus.to(device)

    def _arguments(self) -> dict[str, Any]:
        call = inspect.signature(self.__init__).bind(*self._call[0], **self._call[1])  # type: ignore[misc]
        call.apply_defaults()
        return call.arguments

    def recipe(self) -> dict[str, Any]:
        """Return the class and its arguments. Defaults are filled in, since a later release may change them."""
        arguments = {
            name: {"recipe": value.recipe()} if isinstance(value, Bonus) else value
            for name, value in self._arguments().items()
        }
        return {"class": type(self), "arguments": arguments}

    @staticmethod
    def from_recipe(recipe: dict[str, Any]) -> "Bonus":
        """Return a fresh bonus like the one that gave this :meth:`recipe`."""
        cls = recipe["class"]
        if not issubclass(cls, Bonus):
            raise TypeError(f"{cls.__name__} is not a bonus")
        call = inspect.signature(cls.__init__).bind_partial(None)
        for name, value in recipe["arguments"].items():
            is_bonus = isinstance(value, dict) and list(value) == ["recipe"]
            call.arguments[name] = Bonus.from_recipe(value["recipe"]) if is_bonus else value
        return cls(*call.args[1:], **call.kwargs)

    def snapshot(self) -> dict[str, Any]:
        """Return everything that :meth:`from_recipe` and :meth:`restore` need."""
        cls = type(self)
        if cls.load_state_dict is Bonus.load_state_dict:
            raise NotImplementedError(f"{cls.__name__} needs state_dict and load_state_dict to be saved.")
        snapshot = {"recipe": self.recipe(), "spaces": vars(self).get("_spaces"), "seed": self.seed, "state": None}
        if self.is_set_up or (cls.build is Bonus.build and cls.setup is Bonus.setup):
            return snapshot | {"state": self.state_dict()}
        # It has no state yet, but the bonuses that it was made from may have.
        parts = {name: part.snapshot() for name, part in self._arguments().items() if isinstance(part, Bonus)}
        return snapshot | {"parts": parts}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Bring a fresh bonus to where it was at :meth:`snapshot`."""
        self.seed = snapshot["seed"]
        for name, part in snapshot.get("parts", {}).items():
            self._arguments()[name].restore(part)
        if snapshot["spaces"] is not None:
            self.prepare(*snapshot["spaces"])
        if snapshot["state"] is not None:
            self.load_state_dict(snapshot["state"])
