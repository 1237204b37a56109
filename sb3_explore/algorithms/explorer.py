"""The second policy, which follows the bonus while ``model.policy`` serves the task alone."""

from collections import deque
from copy import deepcopy
from dataclasses import asdict
from statistics import fmean
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from torch import nn
from torch.overrides import TorchFunctionMode

from sb3_explore.algorithms.base import BonusAlgorithm, decoded, encoded
from sb3_explore.algorithms.turns import Turn, Turns
from sb3_explore.features.extractors import standardizers


class WithExplorer(BonusAlgorithm):
    """A mixin for an algorithm that trains an explorer beside its agent, unless it is given a ``bonus_coef``."""

    #: A policy of the same class as ``policy``, and at first a copy of it. It is made when training first needs it.
    explorer: Any = None
    turns: Turns
    #: ``turns`` while two policies play, and None while one does.
    _turns: Turns | None = None

    @property
    def has_two_policies(self) -> bool:
        """With a ``reward_coef`` of 0 there is no task to serve, so the one policy explores."""
        return self.bonus is not None and self.bonus_coef is None and self.reward_coef > 0

    @property
    def _policies(self) -> list[Any]:
        return [self.policy] if self.explorer is None else [self.policy, self.explorer]

    def _policy(self, explores: bool) -> Any:
        return self.explorer if explores else self.policy

    def _setup_model(self) -> None:
        super()._setup_model()
        self._explorer_episodes: deque[Any] = deque(maxlen=self._stats_window_size)
        saved = decoded(vars(self).pop("explorer_state", None))
        self.turns = Turns(**saved["turns"]) if saved else Turns()
        if saved and self._has_saved_bonus and self.bonus is not None:
            self.explorer = self._make_explorer()
            self.explorer.load_state_dict(saved["weights"])
            for name, optimizer in _optimizers(self.explorer).items():
                optimizer.load_state_dict(saved["optimizers"][name])
            if saved["log_ent_coef"] is not None:
                self.explorer.log_ent_coef.data.copy_(saved["log_ent_coef"])

    def _make_explorer(self) -> Any:
        with _CopyingResults():
            explorer = deepcopy(self.policy)
        explorer.set_training_mode(False)
        return explorer

    def _start_episodes(self, was_reset: bool) -> None:
        super()._start_episodes(was_reset)
        if was_reset:
            self._turns = None
        self._update_players()

    def _update_players(self) -> None:
        """Follow the settings, which a user may have changed."""
        if not self.has_two_policies:
            self._turns = None
        elif self._turns is None:
            self._turns = self.turns
            self.turns.start(self.n_envs)
            if self.explorer is None:
                self.explorer = self._make_explorer()
                self._standardizers = self._find_standardizers()

    def _find_standardizers(self) -> list[Any]:
        return [extractor for policy in self._policies for extractor in standardizers(policy)]

    def _note_step(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> list[Turn]:
        """Log the episodes that end with this step, each for its player. Return the turns that end."""
        if (turns := self._turns) is None:
            self._update_info_buffer(infos, dones)
            return []
        if ended := dones.nonzero()[0].tolist() if True in dones.tolist() else []:
            players = list(zip(infos, turns.exploring.tolist(), strict=True))
            self._explorer_episodes += [info["episode"] for info, own in players if own and "episode" in info]
            self._update_info_buffer([{} if own else info for info, own in players], dones)
        normalizer = self._vec_normalize_env
        return turns.step(rewards if normalizer is None else normalizer.old_reward, ended, infos)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        if _goes_nowhere(self._logger):
            return self._logger.dump(self.num_timesteps)
        if self._turns is not None:
            self.logger.record("explorer/share", self.turns.share)
            for key, name in {"r": "ep_rew_mean", "l": "ep_len_mean"}.items() if self._explorer_episodes else ():
                self.logger.record(f"explorer/{name}", fmean([episode[key] for episode in self._explorer_episodes]))
        super().dump_logs(*args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "explorer", "turns", "_turns", "_explorer_episodes"]

    def _plain_data(self) -> dict[str, Any]:
        if self.explorer is None or self.bonus is None:
            return super()._plain_data()
        optimizers = {name: optimizer.state_dict() for name, optimizer in _optimizers(self.explorer).items()}
        state = {"weights": self.explorer.state_dict(), "optimizers": optimizers, "turns": asdict(self.turns)}
        state["log_ent_coef"] = getattr(self.explorer, "log_ent_coef", None)  # SAC's, which is no weight of a policy
        return super()._plain_data() | {"explorer_state": encoded(state)}


def log_key(name: str, explores: bool) -> str:
    """Return where a figure of an update is logged. There is only one bonus critic, so its figures keep their keys."""
    return f"explorer/{name}" if explores and not name.startswith("bonus_") else f"train/{name}"


def _goes_nowhere(logger: Logger) -> bool:
    """Tell whether nobody could read what is dumped, as with SB3's default of ``verbose=0``."""
    return type(logger) is Logger and not logger.output_formats and vars(logger).keys().isdisjoint(("record", "dump"))


def _optimizers(policy: nn.Module) -> dict[str, th.optim.Optimizer]:
    attributes = ((f"{path}.{name}", x) for path, part in policy.named_modules() for name, x in vars(part).items())
    return {name: value for name, value in attributes if isinstance(value, th.optim.Optimizer)}


class _CopyingResults(TorchFunctionMode):
    """Lets ``deepcopy`` copy a tensor that has a graph behind it, as gSDE's noise and the latest distribution have."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})
