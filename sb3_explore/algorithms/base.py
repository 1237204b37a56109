"""What our algorithms share: holding, attaching and saving a bonus."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.attach import patches, saving
from sb3_explore.attach.reward import BonusCoef, IntrinsicReward, check_coefs
from sb3_explore.attach.scale import FIRST_WEIGHT
from sb3_explore.attach.standardizing import RewardMoments, standard_deviation
from sb3_explore.bonuses.names import BonusLike, make_bonus, with_keywords
from sb3_explore.core import Bonus, Observations
from sb3_explore.core.snapshots import from_recipe
from sb3_explore.envs.adapters import as_vec_env
from sb3_explore.errors import UsageError, check_bool, check_number
from sb3_explore.features.extractors import GridExtractor, StandardizedExtractor, standardizers
from sb3_explore.features.spaces import parts
from sb3_explore.files import replacing
from sb3_explore.networks.plain import has_replaced_method
from sb3_explore.networks.threads import one_blas_thread

SelfBonusAlgorithm = TypeVar("SelfBonusAlgorithm", bound="BonusAlgorithm")

_BONUS_KEYWORDS = ("bonus", "bonus_kwargs", "bonus_coef")
_KNOWN_PACKAGES = ("stable_baselines3.", "sb3_explore.")


class BonusAlgorithm(BaseAlgorithm):
    """A mixin that goes before an SB3 algorithm."""

    gamma: float
    intrinsic_reward: IntrinsicReward | None = None
    #: False only inside a ``learn`` in which none of the user's code runs. Nothing can then alter the networks, or read
    #: the log between two dumps, so there is no need to look for changes or to log at each step.
    _is_watched = True
    #: Whether the bonus is the one that the loaded file was trained with.
    _has_saved_bonus = True
    _standardizers: Sequence[StandardizedExtractor | GridExtractor] = ()

    def _set_bonus(
        self,
        bonus: BonusLike | None,
        bonus_coef: BonusCoef,
        reward_coef: float,
        bonus_kwargs: dict[str, Any] | None,
        normalize_reward: bool | None,
    ) -> None:
        if bonus is None and bonus_kwargs:
            raise UsageError("bonus_kwargs was given, but no bonus.")
        self.bonus: Bonus | None = None if bonus is None else make_bonus(bonus, bonus_kwargs)
        self.bonus_coef = bonus_coef
        self.reward_coef = reward_coef
        self.bonus_kwargs = bonus_kwargs
        # Decided once, since the critics learn in these units. So a model that was stored without it keeps the task's.
        is_automatic = bonus is not None and bonus_coef is None
        self.normalize_reward = is_automatic if normalize_reward is None else normalize_reward
        self.reward_moments = RewardMoments()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_vec_env(env), verbose, monitor_wrapper)

    def _setup_bonus(self) -> None:
        check_number("gamma", self.gamma, 0, 1)
        check_bool("normalize_reward", self.normalize_reward)
        self.reward_moments = RewardMoments(**vars(self).pop("reward_moments_state", {}))
        given, bonus_coef = vars(self).pop("_given_to_load", ()), self.bonus_coef
        if "bonus" in given or self.bonus_kwargs:
            self._take_given_bonus(is_named="bonus" in given)
        elif self.bonus is None:
            self.bonus = saving.saved_bonus(self)
        self._sync_reward()
        if "bonus_coef" in given:
            self.bonus_coef = bonus_coef

    def _take_given_bonus(self, is_named: bool) -> None:
        """Use the bonus that ``load`` was given. It goes on from the saved one only if it has the same settings."""
        if is_named and self.bonus is None:
            return
        state, kwargs = saving.saved_state(self), self.bonus_kwargs or {}
        if self.bonus is not None:
            self.bonus = self.bonus if isinstance(self.bonus, Bonus) else make_bonus(self.bonus, kwargs)
        elif state is None:
            raise UsageError("bonus_kwargs was given, but no bonus.")
        else:
            self.bonus = from_recipe(with_keywords(state["bonus"]["recipe"], kwargs))
        if state is not None and not saving.goes_on_from(state, self.bonus, in_full=True):
            self._has_saved_bonus = False
            del vars(self)["bonus_state"]

    def _sync_reward(self) -> IntrinsicReward | None:
        """Return the intrinsic reward, brought up to date with attributes that a user may have set."""
        reward = self.intrinsic_reward
        if self.bonus is None:
            check_coefs(self.bonus_coef, self.reward_coef)
            vars(self).pop("bonus_state", None)
            reward = None
        elif reward is None or reward.bonus is not self.bonus:
            self.bonus = make_bonus(self.bonus)
            if reward is not None and not self.bonus.is_set_up:
                vars(self).pop("bonus_state", None)  # whoever assigns a fresh bonus means to start it afresh
            reward = IntrinsicReward(self.bonus, self.bonus_coef, self.reward_coef)
            if self.normalize_reward:
                reward.first_weight, reward.flat_deviation = FIRST_WEIGHT, standard_deviation(self.gamma)
            saving.connect(self, reward)
            self.bonus_coef = reward.bonus_coef
        elif reward.bonus_coef is not self.bonus_coef or reward.reward_coef is not self.reward_coef:
            check_coefs(self.bonus_coef, self.reward_coef)
            reward.bonus_coef, reward.reward_coef = self.bonus_coef, self.reward_coef
        if self.intrinsic_reward not in (None, reward):
            self.intrinsic_reward.stop()
        self.intrinsic_reward = reward
        return reward

    def _recording_reward(self) -> IntrinsicReward | None:
        """Return the intrinsic reward, ready for a rollout."""
        reward = self._sync_reward() if self._is_watched else self.intrinsic_reward
        if reward is not None and (reward.recorder is None or reward.recorder.env is not self.env):
            assert self.env is not None
            reward.start(self.env, self._last_obs)
        return reward

    def _follow_observations(self, observations: Observations) -> None:
        """Show new observations to any extractor that standardises them."""
        for extractor in self._standardizers:
            extractor.update(observations, self.n_envs)

    def _update_bonus(self, at_once: bool = False) -> None:
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.update(at_once)
        if at_once or self._is_watched:
            self._log()

    def _log(self) -> None:
        """Record the figures that are left until someone can read them."""
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.log(self.logger)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._sync_reward()  # the user's callbacks may look at the bonus as they are initialised
        before = self._last_obs
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._start_episodes(was_reset=self._last_obs is not before)
        self._choose_back_ends()
        self._standardizers = standardizers(self.policy)
        if (
            any(isinstance(part, StandardizedExtractor) for part in self._standardizers)
            and self.policy.normalize_images
            and any(map(is_image_space, parts(self.observation_space)))
        ):
            raise UsageError("StandardizedExtractor scales images itself. Add normalize_images=False to policy_kwargs.")
        if self.num_timesteps == 0:  # or the first rollout would be played on raw inputs
            self._follow_observations(self._last_obs)
        is_customised = not type(self).__module__.startswith(_KNOWN_PACKAGES) or has_replaced_method(self)
        self._is_watched = is_customised or _runs_user_code(callback)
        return total_timesteps, callback

    def _start_episodes(self, was_reset: bool) -> None:
        if (reward := self.intrinsic_reward) is not None:
            assert self.env is not None
            saving.connect(self, reward)
            reward.start(self.env, self._last_obs, was_reset)

    def _choose_back_ends(self) -> None:
        """Bring the networks that train and act up to date with the torch modules."""
        raise NotImplementedError

    def learn(self: SelfBonusAlgorithm, total_timesteps: int, *args: Any, **kwargs: Any) -> SelfBonusAlgorithm:
        """Train for ``total_timesteps``. The other arguments are those of the stock algorithm's ``learn``."""
        with ExitStack() as stack:
            stack.enter_context(one_blas_thread())
            if self.env is not None:
                stack.callback(patches.step_with_cheap_copies(self.env))
            stack.callback(self._stop_learning)
            super().learn(total_timesteps, *args, **kwargs)  # type: ignore[safe-super]
            self._update_bonus(at_once=True)
        return self

    def _stop_learning(self) -> None:
        self._is_watched = True
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.stop()

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        self._log()
        super().dump_logs(*args, **kwargs)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot the budget, which would take a linear schedule below zero.
        self._current_progress_remaining = (
            1 - num_timesteps / total_timesteps if num_timesteps < total_timesteps else 0.0
        )

    def _excluded_save_params(self) -> list[str]:
        own = ["bonus", "bonus_kwargs", "intrinsic_reward", "_is_watched", "_has_saved_bonus", "_backends"]
        own += ["reward_moments", "_standardizers"]
        return [*super()._excluded_save_params(), *own]

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model with its bonus. If that fails, a file already at ``path`` stays whole."""
        self._sync_reward()
        vars(self).update(data := self._plain_data())
        try:
            with open_safely(path, ".zip") as file:
                super().save(file, exclude, include)
        finally:
            for name in data:
                del vars(self)[name]

    def _plain_data(self) -> dict[str, Any]:
        """Return more attributes to save. They hold none of our classes, so the file opens without this package."""
        return {"reward_moments_state": asdict(self.reward_moments)}

    @classmethod
    def load(
        cls: type[SelfBonusAlgorithm],
        path: str | Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> SelfBonusAlgorithm:
        """Load a model. As with SB3's own keywords, a ``bonus``, ``bonus_kwargs`` or ``bonus_coef`` given here wins."""
        given = {name: value for name, value in ((custom_objects or {}) | kwargs).items() if name in _BONUS_KEYWORDS}
        return super().load(path, env, device, custom_objects, *args, _given_to_load=given.keys(), **kwargs | given)


def _runs_user_code(callback: Any) -> bool:
    if isinstance(callback, ConvertCallback):
        return callback.callback is not None
    if not type(callback).__module__.startswith(_KNOWN_PACKAGES):
        return True
    held = [item for name, x in vars(callback).items() if name != "parent" for item in (x if type(x) is list else [x])]
    return any(_runs_user_code(child) for child in held if isinstance(child, BaseCallback))


def does_nothing(callback: BaseCallback) -> bool:
    """Tell whether this is SB3's stand-in for no callback."""
    return type(callback) is ConvertCallback and callback.callback is None


@contextmanager
def open_safely(path: str | Path | io.BufferedIOBase, default_suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open the file that SB3 would write to, as a draft that takes its place once it is whole."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    with replacing(path if Path(path).suffix else f"{path}{default_suffix}") as draft, draft.open("wb") as file:
        yield file
