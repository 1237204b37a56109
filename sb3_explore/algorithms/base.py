"""What ``BonusDQN`` and ``DualCriticPPO`` share: holding, attaching and saving a bonus."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_explore.algorithms.vec_env import DirectVecEnv
from sb3_explore.attach.attachment import Attachment
from sb3_explore.attach.carried import carried_bonus
from sb3_explore.attach.payer import BonusCoef, Payer, check_coefs
from sb3_explore.attach.wrappers import refuse_wrapped
from sb3_explore.bonuses.names import BonusLike, make_bonus
from sb3_explore.core import Bonus
from sb3_explore.errors import UsageError, check_number
from sb3_explore.files import replacing


class BonusAlgorithm(BaseAlgorithm):
    """A mixin that goes before an SB3 algorithm."""

    gamma: float
    _attached: Attachment | None = None

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        venv = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if venv is not env and type(venv) is DummyVecEnv:
            return DirectVecEnv([lambda: venv.envs[0]])
        return venv

    def _set_bonus(
        self, bonus: BonusLike | None, bonus_coef: BonusCoef, reward_coef: float, bonus_kwargs: dict[str, Any] | None
    ) -> None:
        if bonus is None and bonus_kwargs:
            raise UsageError("bonus_kwargs was given, but no bonus.")
        self.bonus: Bonus | None = None if bonus is None else make_bonus(bonus, bonus_kwargs)
        self.bonus_coef = bonus_coef
        self.reward_coef = reward_coef
        self.bonus_kwargs = bonus_kwargs

    def _setup_bonus(self) -> None:
        check_coefs(self.bonus_coef, self.reward_coef)
        check_number("gamma", self.gamma, 0, 1)
        if self.env is not None:
            refuse_wrapped(self.env)
        # After load(), the bonus is still the bytes from the zip, or whatever load() was given as bonus=.
        if self.bonus is None:
            self.bonus = carried_bonus(self)
        elif not isinstance(self.bonus, Bonus):
            self.bonus = make_bonus(self.bonus, self.bonus_kwargs)
        self._attachment()

    def _attachment(self) -> Attachment | None:
        """Return the adapter, brought up to date with attributes that a user may have set."""
        if self.bonus is None:
            vars(self).pop("bonus_state", None)
            return None
        if self._attached is None or self._attached.payer.bonus is not self.bonus:
            self.bonus = make_bonus(self.bonus)
            if self._attached is not None and not self.bonus.is_set_up:
                vars(self).pop("bonus_state", None)  # whoever assigns a fresh bonus means to start it afresh
            self._attached = Attachment(Payer(self.bonus, self.bonus_coef))
            self._attached.connect(self)
            self.bonus_coef = self._attached.payer.bonus_coef
        self._attached.payer.bonus_coef, self._attached.reward_coef = self.bonus_coef, self.reward_coef
        return self._attached

    def _own_callbacks(self) -> list[BaseCallback]:
        """Return the callbacks that run before the user's."""
        attachment = self._attachment()
        return [] if attachment is None else [attachment]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        check_coefs(self.bonus_coef, self.reward_coef)
        callbacks = self._own_callbacks()
        for own in callbacks:
            own.init_callback(self)
        if callback is not None or progress_bar or not callbacks:
            callbacks.append(super()._init_callback(callback, progress_bar))
        if len(callbacks) == 1:
            return callbacks[0]
        joined = CallbackList(callbacks)
        joined.model = self  # not init_callback, which would initialise each of them again
        return joined

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot the budget, which would take a linear schedule below zero.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "bonus", "bonus_kwargs", "_attached"]

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model with its bonus. If that fails, a file already at ``path`` stays whole."""
        self._attachment()
        with open_safely(path, ".zip") as file:
            super().save(file, exclude, include)


@contextmanager
def open_safely(path: str | Path | io.BufferedIOBase, default_suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open the file that SB3 would write to, as a draft that takes its place once it is whole."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    with replacing(path if Path(path).suffix else f"{path}{default_suffix}") as draft, draft.open("wb") as file:
        yield file
