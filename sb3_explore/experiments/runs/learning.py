"""Training a run's model for its budget, and noticing divergence. Every run and every trial of a study does it here."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.core import Bonus, Transitions
from sb3_explore.errors import UsageError
from sb3_explore.experience.patches import replacing_progress
from sb3_explore.experience.recorder import original_space
from sb3_explore.experiments.runs.agents import start_from
from sb3_explore.experiments.runs.build import (
    bonus_keywords,
    logging_keywords,
    make_bonus_callback,
    make_model,
    refusing_bad_settings,
    torch_threads,
)
from sb3_explore.experiments.runs.coverage import counted_parts
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested, stop_requested
from sb3_explore.experiments.runs.scores import Scoreboard, ended_episodes
from sb3_explore.experiments.runs.stock import EarlyHerReplayBuffer
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.rules import MAX_COUNT
from sb3_explore.experiments.settings.tables import without

DIVERGED = "Training has diverged: the policy's weights are NaN or huge. Lower the learning_rate."
# Beyond these, a few layers or one variance overflow float32, although the weights themselves are finite.
_LARGEST_WEIGHT, _LARGEST_LOG_STD = 1e6, 40
#: A deep network overflows sooner. Once torch has raised an error, weights this large are taken for its cause.
SUSPECT_WEIGHT = 1e3


def share_spent(settings: Settings, board: Scoreboard, timesteps: int) -> float:
    """Return how much of the budget is spent, in the budget's own unit."""
    return (len(board) if settings.episodes else timesteps) / settings.budget


def is_finished(settings: Settings, board: Scoreboard, timesteps: int) -> bool:
    return (settings.stop_when_solved and board.solved_at is not None) or share_spent(settings, board, timesteps) >= 1


class Learner:
    """A run's model with its bonus. Making one raises ``UsageError`` for any setting that they cannot take.

    As a context manager, it closes the environments at the end.

    :param model: to go on from; a new one if left out
    """

    def __init__(self, settings: Settings, model: BaseAlgorithm | None = None) -> None:
        self.settings = settings
        self.model = model or make_model(settings)
        assert self.model.env is not None
        self.env = self.model.env
        with ExitStack() as stack, refusing_bad_settings(settings), torch_threads(settings, self.env):
            stack.callback(self.env.close)
            if settings.coverage_select is not None:  # here, so that a comparison or a study refuses it up front
                counted_parts(original_space(self.env), settings.coverage_select)
            self._bonus_callback = make_bonus_callback(settings)
            if self._bonus_callback is not None:
                self._bonus_callback.connect(self.model)
            if model is not None:
                vars(model).update(logging_keywords(settings))
            if model is not None and settings.algorithm == "SAC":  # which may have had these in a callback
                vars(model).update(without(bonus_keywords(settings), ("bonus", "bonus_kwargs")))
            if model is None and settings.init is not None:
                start_from(self.model, settings)
            self._stack = stack.pop_all()

    def __enter__(self) -> "Learner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the environments, unless that has been done."""
        self._stack.close()

    @property
    def bonus(self) -> Bonus | None:
        return getattr(self._bonus_callback or self.model, "bonus", None)

    def learn(self, board: Scoreboard, callbacks: Sequence[BaseCallback | None] = ()) -> None:
        """Train until the budget is spent, in one call of the model's ``learn``, adding each episode to ``board``.

        It raises ``FloatingPointError`` if training diverges, and ``Interrupted`` if a stop was requested.
        """
        model, settings = self.model, self.settings
        kwargs: dict[str, Any] = {}
        if settings.traits.uses_masks:
            kwargs["use_masking"] = self.env.has_attr("action_masks")
        buffer = getattr(model, "replay_buffer", None)
        needs_episode = isinstance(buffer, HerReplayBuffer) and not isinstance(buffer, EarlyHerReplayBuffer)
        her = _RequireAnEpisode() if needs_episode else None
        try:
            with (
                torch_threads(settings, self.env),
                replacing_progress(model, lambda: share_spent(settings, board, model.num_timesteps)),
            ):
                model.learn(
                    (settings.timesteps or MAX_COUNT) - model.num_timesteps,
                    callback=[_CountEpisodes(settings, board), *filter(None, [her, self._bonus_callback, *callbacks])],
                    tb_log_name=f"{settings.name}-seed{settings.seed}",
                    reset_num_timesteps=model.num_timesteps == 0,
                    **kwargs,
                )
        except (ValueError, RuntimeError) as error:
            # Stock algorithms find out when torch refuses to make a distribution of NaNs.
            if has_diverged(model, SUSPECT_WEIGHT):
                raise FloatingPointError(DIVERGED) from error
            raise
        # An agent that takes an argmax plays on with NaN weights.
        if has_diverged(model):
            raise FloatingPointError(DIVERGED)
        raise_if_stop_requested()


class _CountEpisodes(BaseCallback):
    def __init__(self, settings: Settings, board: Scoreboard) -> None:
        super().__init__()
        self._settings, self._board = settings, board

    def _on_step(self) -> bool:
        for episode in ended_episodes(self.locals, self.num_timesteps, self._settings.info_keywords or ()):
            self._board.add(*episode)
            # At once, since other environments may have ended on this same step.
            if is_finished(self._settings, self._board, 0):
                return False
        return not stop_requested()


class _RequireAnEpisode(BaseCallback):
    """A user's subclass of HER samples only from finished episodes, and their length is not known beforehand."""

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        model: Any = self.model
        buffer = model.replay_buffer
        if self.num_timesteps > model.learning_starts and not buffer.ep_length[: buffer.size()].any():
            raise UsageError("HerReplayBuffer needs learning_starts above an episode's length times n_envs.")


def has_diverged(model: BaseAlgorithm, largest_weight: float = _LARGEST_WEIGHT) -> bool:
    return not all(
        (weights.abs() < (_LARGEST_LOG_STD if name.endswith("log_std") else largest_weight)).all()
        for name, weights in model.policy.named_parameters()
    )


def require_sound(model: BaseAlgorithm, bonus: Bonus | None, steps: Transitions | None) -> None:
    """Raise ``FloatingPointError`` if the policy, the normaliser or the bonus is spoilt.

    :param steps: for the bonus to score. Its state may hold infinities on purpose, so it is judged by what it gives.
    """
    if has_diverged(model):
        raise FloatingPointError(DIVERGED)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        of_observations = vars(normalizer).get("obs_rms", {})
        moments = of_observations.values() if isinstance(of_observations, dict) else [of_observations]
        if not all(np.isfinite(each.var).all() for each in [*moments, normalizer.ret_rms]):
            raise FloatingPointError("VecNormalize's statistics have overflowed. Scale the observations or rewards.")
    if bonus is not None and steps is not None and not np.isfinite(bonus.score(steps)).all():
        raise FloatingPointError(
            f"The bonus {type(bonus).__name__} gives NaN or infinity. If it has networks, lower its learning_rate."
        )
