"""The two figures, as an SB3 callback."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import DummyVecEnv, unwrap_vec_wrapper

from sb3_explore.attach import BonusWrapper, VecBonusWrapper
from sb3_explore.attach.saving import saved_bonus
from sb3_explore.core import Bonus
from sb3_explore.errors import check_bool, check_integer
from sb3_explore.experience.recorder import original_space
from sb3_explore.experiments.figures.live import HeatmapFigure, LiveFigure, ReturnFigure
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.coverage import VisitsCallback
from sb3_explore.experiments.runs.scores import Scoreboard, ended_episodes
from sb3_explore.features.spaces import Select

# After drawing, train for this many times as long.
_TRAINING_OVER_DRAWING = 50
_SECONDS_OF_A_FIRST_SAVE = 0.2
_EPISODES_BETWEEN_SAVES = 100
_SECONDS_BETWEEN_EVENTS = 0.1


class FigureCallback(BaseCallback):
    """Draws returns, successes, coverage, and heatmaps of visits and of any bonus, for any algorithm.

    Where an explorer plays too, its returns are drawn apart from the agent's.
    A figure that cannot be drawn or written gives a warning, and training goes on.

    :param save_path: the folder for ``return.png`` and ``bonus.png``
    :param name: goes before those file names
    :param dimensions: the two indices into the flattened observation that the heatmaps show
    :param labels: the names of those two
    :param target_return: drawn as a line; the environment's reward threshold if left out
    :param live: update them in windows too, where there is a display
    :param save_freq: save every so many episodes, and at the end. If left out, that is every 100, or more seldom
        where drawing would take over 2% of the time.
    :param scoreboard: episodes that someone else records; if left out, the callback records its own
    :param counter: likewise, another callback that counts the visits and the coverage
    :param coverage_select: the indices or Dict keys to count the coverage on, as in a bonus's ``select``
    """

    def __init__(
        self,
        save_path: str | os.PathLike[str],
        name: str | None = None,
        dimensions: Sequence[int] | None = None,
        labels: Sequence[str] | None = None,
        target_return: float | None = None,
        live: bool = True,
        save_freq: int | None = None,
        scoreboard: Scoreboard | None = None,
        counter: VisitsCallback | None = None,
        coverage_select: Select = None,
    ) -> None:
        super().__init__()
        self.paths = [Path(save_path) / f"{name + '-' if name else ''}{kind}.png" for kind in ("return", "bonus")]
        self.dimensions, self.labels, self.live = dimensions, labels, check_bool("live", live)
        self.save_freq = None if save_freq is None else check_integer("save_freq", save_freq)
        self.title = ""
        self._records_episodes = scoreboard is None
        self.scoreboard = Scoreboard(target_return) if scoreboard is None else scoreboard
        self.counter = counter or VisitsCallback(dimensions, coverage_select)
        self._children = CallbackList([] if counter else [self.counter])
        self._figures: list[LiveFigure] = []

    def _init_callback(self) -> None:
        self._children.init_callback(self.model)
        space, spec = original_space(self.training_env), self.training_env.get_attr("spec", 0)[0]
        self.title = self.title or ", ".join([type(self.model).__name__, *([spec.id] if spec else [])])
        if self.labels is None and spec and "MountainCar" in spec.id and space.shape == (2,):
            self.labels = [("position", "velocity")[index] for index in self.dimensions or (0, 1)]
        if self._records_episodes and self.scoreboard.target_return is None and spec:
            self.scoreboard.target_return = spec.reward_threshold

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        self._children.update_locals(locals_)

    def _on_training_start(self) -> None:
        self._children.on_training_start(self.locals, self.globals)
        self._saved_at = len(self.scoreboard)
        self._next_save = time.perf_counter() + _TRAINING_OVER_DRAWING * _SECONDS_OF_A_FIRST_SAVE
        self._has_windows = False
        with warning_on_failure("Opening the figures"):
            self._open(self.live)
        self._next_frame = self._next_events = 0.0

    def _open(self, live: bool) -> None:
        for figure in self._figures:
            figure.close()
        visits = self.counter.count_visits()
        self._figures = [
            ReturnFigure(self.scoreboard, self.counter.count_cells(), self.title, live),
            HeatmapFigure(visits, _find_bonus(self.model), self.labels or visits.labels, live),
        ]
        self._has_windows = any(figure.has_window for figure in self._figures)

    def _on_step(self) -> bool:
        self._children.on_step()
        board = self.scoreboard
        if self._records_episodes:
            for episode in ended_episodes(self.locals, self.num_timesteps):
                board.add(*episode)
        period = self.save_freq or _EPISODES_BETWEEN_SAVES
        if len(board) // period > self._saved_at // period and (
            self.save_freq or time.perf_counter() >= self._next_save
        ):
            self.save()
        if self._has_windows and (now := time.perf_counter()) >= self._next_events:
            self._has_windows = False  # unless it succeeds
            with warning_on_failure("Showing the figures"):
                self._show(now)
                self._has_windows = True
        return True

    def _show(self, now: float) -> None:
        if now >= self._next_frame:
            self.counter.count_visits()
            shown = [figure for figure in self._figures if figure.has_window]
            for figure in shown:
                figure.draw()
            # Axes are slow to draw but seldom change. Making up for them would freeze the windows for long.
            seconds = time.perf_counter() - now - sum(figure.seconds_on_axes for figure in shown)
            self._next_frame = time.perf_counter() + _TRAINING_OVER_DRAWING * seconds
        for figure in self._figures:
            figure.process_events()
        self._next_events = now + _SECONDS_BETWEEN_EVENTS

    def _on_training_end(self) -> None:
        self.save(is_final=True)
        self.close()

    def save(self, is_final: bool = False) -> None:
        """Draw both figures and write them.

        :param is_final: end the axes where the run is now, and leave them no room to grow
        """
        self._saved_at, started = len(self.scoreboard), time.perf_counter()
        with warning_on_failure("Opening the figures"):
            if not self._figures:
                self._open(live=False)
            self.counter.count_visits()
        for figure, path in zip(self._figures, self.paths, strict=False):
            with warning_on_failure(f"Saving {path}"):
                figure.is_final = is_final
                figure.draw()
                figure.save(path)
        self._next_save = started + (1 + _TRAINING_OVER_DRAWING) * (time.perf_counter() - started)

    def close(self) -> None:
        """Close any windows, and undo what recording changed on the environment."""
        self.counter.close()
        for figure in self._figures:
            with warning_on_failure("Closing a figure"):
                figure.close()


def _find_bonus(model: Any) -> Bonus | None:
    if (wrapper := unwrap_vec_wrapper(model.env, VecBonusWrapper)) is not None:
        return wrapper.bonus
    if isinstance(model.env.unwrapped, DummyVecEnv) and model.env.env_is_wrapped(BonusWrapper, 0)[0]:
        return model.env.get_attr("bonus", 0)[0]
    return saved_bonus(model)
