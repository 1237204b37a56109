"""What our algorithms share: holding, attaching and saving a bonus and its critic, and preparing their networks."""

import base64
import io
import json
import os
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_explore.attach import saving
from sb3_explore.attach.reward import BonusCoef, IntrinsicReward, check_coefs
from sb3_explore.attach.scale import RewardMoments
from sb3_explore.bonuses.names import BonusLike, make_bonus, with_keywords
from sb3_explore.core import Bonus, Observations, archive
from sb3_explore.core.snapshots import from_recipe
from sb3_explore.envs.adapters import as_vec_env
from sb3_explore.errors import UsageError, check_bool, check_number
from sb3_explore.experience import patches
from sb3_explore.experience.masks import MaskReader
from sb3_explore.features.extractors import StandardizedExtractor, reads_all_digits, standardizers
from sb3_explore.features.spaces import parts
from sb3_explore.files import replacing
from sb3_explore.networks.flat import one_blas_thread
from sb3_explore.networks.modules import has_small_networks

SelfBonusAlgorithm = TypeVar("SelfBonusAlgorithm", bound="BonusAlgorithm")

_BONUS_KEYWORDS = ("bonus", "bonus_kwargs", "bonus_coef")


class BonusAlgorithm(BaseAlgorithm):
    """A mixin that goes before an SB3 algorithm. The model owns the settings, so a user may assign any at any time."""

    gamma: float
    intrinsic_reward: IntrinsicReward | None = None
    #: Whether the bonus is the one that the loaded file was trained with.
    _has_saved_bonus = True
    #: Of the policy as it was made, if it standardises its inputs.
    _untrained_checksum: int | None = None
    _standardizers: Sequence[Any] = ()
    _reader: MaskReader | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._chooses_device = kwargs.get("device", "auto") == "auto"
        super().__init__(*args, **kwargs)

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

    def _setup_model(self) -> None:
        if self._chooses_device and has_small_networks(self.observation_space, self.policy_kwargs):
            if self.verbose >= 1 and self.device.type != "cpu":
                print("Using cpu device instead, since networks this small run faster there")
            self.device = th.device("cpu")
        self._setup_bonus()
        self._setup_networks()
        if reads_all_digits(self.policy):
            patches.keep_digits(self.policy)
        if self._untrained_checksum is None and standardizers(self.policy):
            self._untrained_checksum = self._input_checksum()

    def _setup_networks(self) -> None:
        """Make the policy and the buffer, as the stock algorithm does."""
        super()._setup_model()  # type: ignore[safe-super]

    def _setup_bonus(self) -> None:
        check_number("gamma", self.gamma, 0, 1)
        check_bool("normalize_reward", self.normalize_reward)
        self.reward_moments = RewardMoments(**vars(self).pop("reward_moments_state", {}))
        given, bonus_coef = vars(self).pop("_given_to_load", ()), self.bonus_coef
        if "bonus" in given or self.bonus_kwargs:
            self._take_given_bonus(is_named="bonus" in given)
        elif self.bonus is None:
            self.bonus = saving.saved_bonus(self)
        self._reconnect()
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
        """Return the intrinsic reward of the bonus that the model has now."""
        reward = self.intrinsic_reward
        if self.bonus is (None if reward is None else reward.bonus):
            return reward
        if reward is not None:
            reward.stop()
        self.bonus, self.intrinsic_reward = None if self.bonus is None else make_bonus(self.bonus), None
        # Whoever assigns a fresh bonus means to start it afresh.
        if self.bonus is None or (reward is not None and not self.bonus.is_set_up):
            vars(self).pop("bonus_state", None)
        if self.bonus is not None:
            self.bonus_coef = saving.connect(self, reward := IntrinsicReward(self.bonus), self.bonus_coef)
            self.intrinsic_reward = reward
        return self.intrinsic_reward

    def _reconnect(self) -> None:
        """Check the settings and the environment, which a user may have replaced."""
        check_coefs(self.bonus_coef, self.reward_coef)
        if (reward := self._sync_reward()) is None:
            vars(self).pop("bonus_state", None)
        elif reward.recorder is None or reward.recorder.env is not self.env or "bonus_state" not in vars(self):
            saving.connect(self, reward, self.bonus_coef)

    def _recording_reward(self) -> IntrinsicReward | None:
        """Return the intrinsic reward, ready for a rollout."""
        reward = self._sync_reward()
        if reward is not None and (reward.recorder is None or reward.recorder.env is not self.env):
            assert self.env is not None
            reward.start(self.env, self._last_obs)
        return reward

    def _mask_reader(self, env: VecEnv) -> MaskReader:
        if self._reader is None or self._reader.venv is not env:
            self._reader = MaskReader(env)
        return self._reader

    def _input_checksum(self) -> int:
        """Return a number that changes with the weights of the layers that read the features, as any training does."""
        widths = {extractor.features_dim for extractor in standardizers(self.policy)}
        layers = [(name, layer) for name, layer in self.policy.named_modules() if isinstance(layer, th.nn.Linear)]
        # Averaging rounds a target network's weights, even before there is anything to learn.
        first = [layer for name, layer in layers if layer.in_features in widths and "target" not in name]
        return zlib.crc32(b"".join(layer.weight.numpy(force=True).tobytes() for layer in first or [layers[0][1]]))

    def _measure_inputs(self, observations: Observations) -> None:
        """Show consecutive observations to any extractor that standardises them."""
        is_untrained = self._n_updates == 0 and self._untrained_checksum == self._input_checksum()
        for extractor in self._standardizers:
            if is_untrained:
                extractor.fit(observations, self.n_envs)
            else:
                extractor.scale_new_ranges(observations)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._reconnect()  # the user's callbacks may look at the bonus as they are initialised
        before = self._last_obs
        started = super()._setup_learn(*args, **kwargs)
        self._start_episodes(was_reset=self._last_obs is not before)
        self._standardizers = self._find_standardizers()
        if (
            any(isinstance(part, StandardizedExtractor) for part in self._standardizers)
            and self.policy.normalize_images
            and any(map(is_image_space, parts(self.observation_space)))
        ):
            raise UsageError("StandardizedExtractor scales images itself. Add normalize_images=False to policy_kwargs.")
        if self._standardizers and self.num_timesteps == 0:  # or the first rollout would be played on raw inputs
            self._measure_inputs(self._last_obs)
        return started

    def _find_standardizers(self) -> list[Any]:
        return standardizers(self.policy)

    def _start_episodes(self, was_reset: bool) -> None:
        if self.intrinsic_reward is not None:
            assert self.env is not None
            self.intrinsic_reward.start(self.env, self._last_obs, was_reset)

    @contextmanager
    def _learning(self) -> Iterator[None]:
        """Surrounds a call of ``learn``."""
        with ExitStack() as stack:
            stack.enter_context(one_blas_thread())
            if self.env is not None:
                stack.callback(patches.step_with_cheap_copies(self.env))
            stack.callback(self._stop_recording)
            yield
            self._finish_with_steps()

    def _stop_recording(self) -> None:
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.stop()

    def _finish_with_steps(self) -> None:
        """Have the bonus learn from every recorded step, and log it."""
        if self.intrinsic_reward is not None:
            self.intrinsic_reward.update_bonus(at_once=True)
            self.intrinsic_reward.log(self.logger)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        for info in infos:  # which is quicker than SB3's way of finding nothing
            if "episode" in info or ("is_success" in info and dones is not None and True in dones.tolist()):
                return super()._update_info_buffer(infos, dones)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can overshoot the budget, which would take a linear schedule below zero.
        self._current_progress_remaining = (
            1 - num_timesteps / total_timesteps if num_timesteps < total_timesteps else 0.0
        )

    def _excluded_save_params(self) -> list[str]:
        own = ["bonus", "bonus_kwargs", "intrinsic_reward", "reward_moments"]
        own += ["_has_saved_bonus", "_chooses_device", "_standardizers", "_networks", "_reader"]
        return [*super()._excluded_save_params(), *own]

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model with its bonus. If that fails, a file already at ``path`` stays whole."""
        self._sync_reward()
        if isinstance(carried := vars(self).get("bonus_state"), saving.SavedWithModel):
            carried.bonus_coef = self.bonus_coef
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
        model = super().load(path, env, device, custom_objects, *args, _given_to_load=given.keys(), **kwargs | given)
        for name in model._get_torch_save_params()[1]:  # SB3 has put these on the device that it would have chosen
            if isinstance(tensor := getattr(model, name, None), th.Tensor):
                tensor.data = tensor.data.to(model.device)
        return model


def does_nothing(callback: BaseCallback) -> bool:
    """Tell whether this is SB3's stand-in for no callback, for which no locals need to be gathered."""
    return type(callback) is ConvertCallback and callback.callback is None


@contextmanager
def open_safely(path: str | Path | io.BufferedIOBase, default_suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open the file that SB3 would write to, as a draft that takes its place once it is whole."""
    if not isinstance(path, str | os.PathLike):
        yield path
        return
    with replacing(path if Path(path).suffix else f"{path}{default_suffix}") as draft, draft.open("wb") as file:
        yield file


class WithBonusCritic(BonusAlgorithm):
    """A mixin for an algorithm whose ``bonus_critic`` is a module with an ``optimizer``."""

    def _update_bonus_critic(self) -> Any:
        """Return the bonus's critic, made now if the bonus is new to this model; or None if there is no bonus."""
        raise NotImplementedError

    def _critic_for(self, weights: dict[str, Any]) -> Any:
        """Return the bonus's critic, in the shape that these stored weights have."""
        return self._update_bonus_critic()

    def _take_format_1_critic(self, params: dict[str, Any]) -> dict[str, Any] | None:
        """Take the critic's state out of stored parameters, if it is among them."""
        return None

    def _setup_bonus_critic(self) -> None:
        self._update_bonus_critic()
        if (saved := decoded(vars(self).pop("bonus_critic_state", None))) is not None:
            self._load_bonus_critic(**saved)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "bonus_critic"]

    def _plain_data(self) -> dict[str, Any]:
        state = self._bonus_critic_state()
        return super()._plain_data() | ({} if state is None else {"bonus_critic_state": encoded(state)})

    def _bonus_critic_state(self) -> dict[str, Any] | None:
        if (critic := self._update_bonus_critic()) is None:
            return None
        return {"weights": critic.state_dict(), "optimizer": critic.optimizer.state_dict()}

    def get_parameters(self) -> dict[str, Any]:
        """Return the stock algorithm's entries. The bonus critic goes along as an attribute, which SB3 does not see."""
        parameters = OrderedDict(super().get_parameters())
        vars(parameters)["bonus_critic"] = self._bonus_critic_state()
        return parameters

    def _load_bonus_critic(self, weights: dict[str, Any], optimizer: dict[str, Any] | None) -> None:
        if self._has_saved_bonus and self.bonus is not None:
            critic = self._critic_for(weights)
            critic.load_state_dict(weights)
            if optimizer is not None:
                critic.optimizer.load_state_dict(optimizer)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load the networks and their optimisers, from a model of this class or of the stock one."""
        if isinstance(load_path_or_dict, dict):
            params, critic = dict(load_path_or_dict), getattr(load_path_or_dict, "bonus_critic", None)
        else:
            params = load_from_zip_file(load_path_or_dict, load_data=False, device=device)[1]
            critic = _bonus_critic_in_zip(load_path_or_dict)
        critic = self._take_format_1_critic(params) or critic
        super().set_parameters(params, exact_match, device)
        if critic is not None:
            self._load_bonus_critic(**critic)


def encoded(state: dict[str, Any]) -> str:
    """Return tensors as text, which SB3 stores among a model's plain data."""
    return base64.b64encode(archive.dumps(state)).decode()


def decoded(text: str | None) -> dict[str, Any] | None:
    return None if text is None else archive.loads(base64.b64decode(text), "A network in this model")


def _bonus_critic_in_zip(path: Any) -> dict[str, Any] | None:
    """Read the critic alone, since ``set_parameters`` unpickles nothing."""
    with nullcontext(path) if hasattr(path, "read") else open_path(path, "r", suffix="zip") as file:
        contents = zipfile.ZipFile(file)
        data = json.loads(contents.read("data")) if "data" in contents.namelist() else {}
    return decoded(data.get("bonus_critic_state"))
