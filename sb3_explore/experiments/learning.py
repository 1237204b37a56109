"""Training a model for a run's budget, in one call of ``learn``."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.errors import UsageError
from sb3_explore.experiments.build import torch_threads
from sb3_explore.experiments.scores import Scoreboard
from sb3_explore.experiments.settings import Settings

#: The attribute that :func:`learn` puts on a model meanwhile. Leave it out when saving.
PROGRESS_OVERRIDE = "_update_current_progress_remaining"
_NO_STEP_LIMIT = 10**15
# Stock algorithms find out when torch refuses to make a distribution of NaNs.
_SIGNS_OF_DIVERGENCE = ("invalid values", "`nan`", "std >= 0")
DIVERGED = (
    "The policy holds or gives NaN. Either the environment returned such an observation, "
    "or training has diverged and needs a lower learning_rate."
)


def is_finished(settings: Settings, board: Scoreboard, timesteps: int) -> bool:
    if settings.stop_when_solved and board.solved_at is not None:
        return True
    return len(board) >= settings.episodes if settings.episodes else timesteps >= (settings.timesteps or 0)


class _CountEpisodes(BaseCallback):
    def __init__(self, settings: Settings, board: Scoreboard) -> None:
        super().__init__()
        self._settings, self._board = settings, board

    def _on_step(self) -> bool:
        for info, done in zip(self.locals["infos"], self.locals["dones"].tolist(), strict=True):
            if done:
                self._board.add(info["episode"]["r"], info["episode"]["l"], self.num_timesteps)
                # At once, since other environments may have ended on this same step.
                if is_finished(self._settings, self._board, 0):
                    return False
        return True


def learn(
    model: BaseAlgorithm, settings: Settings, board: Scoreboard, callbacks: Sequence[BaseCallback | None]
) -> None:
    """Train until the budget is spent, or a callback stops it, adding each episode to ``board``."""
    assert model.env is not None
    kwargs: dict[str, Any] = {}
    if settings.algorithm == "MaskablePPO":
        kwargs["use_masking"] = model.env.has_attr("action_masks")
    budget = settings.episodes

    def update_progress(num_timesteps: int, total_timesteps: int) -> None:
        # How many steps the episodes will take is unknown, so schedules follow the episodes.
        done = len(board) / budget if budget else num_timesteps / total_timesteps
        model._current_progress_remaining = max(1 - done, 0.0)

    vars(model)[PROGRESS_OVERRIDE] = update_progress
    try:
        with torch_threads(settings, model.env):
            model.learn(
                (settings.timesteps or _NO_STEP_LIMIT) - model.num_timesteps,
                callback=[_CountEpisodes(settings, board), *filter(None, callbacks)],
                tb_log_name=settings.algorithm,
                reset_num_timesteps=model.num_timesteps == 0,
                **kwargs,
            )
    except (ValueError, RuntimeError) as error:
        if "before the end of the first episode" in str(error):
            raise UsageError("HerReplayBuffer needs learning_starts above an episode's length times n_envs.") from error
        if not isinstance(error, UsageError) and any(sign in str(error) for sign in _SIGNS_OF_DIVERGENCE):
            raise FloatingPointError(DIVERGED) from error
        raise
    finally:
        del vars(model)[PROGRESS_OVERRIDE]
