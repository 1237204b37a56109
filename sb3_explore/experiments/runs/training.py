"""One run, written to its folder as it goes."""

import os
import time
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.errors import UsageError
from sb3_explore.experiments.environments import NonFiniteStep
from sb3_explore.experiments.figures.callback import FigureCallback
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.agents import SavedAgent
from sb3_explore.experiments.runs.best import Candidates, Judge
from sb3_explore.experiments.runs.checkpoint import CheckpointSchedule, load_checkpoint, save_checkpoint
from sb3_explore.experiments.runs.folder import EpisodeWriter, RunFolder
from sb3_explore.experiments.runs.interrupts import Interrupted, deferring_signals, raise_if_stop_requested
from sb3_explore.experiments.runs.learning import Learner, is_finished
from sb3_explore.experiments.runs.progress import ProgressBar, ProgressReports
from sb3_explore.experiments.runs.replay_parts import ReplayParts, buffer_state
from sb3_explore.experiments.runs.scores import Scoreboard, make_board
from sb3_explore.experiments.runs.soundness import require_sound
from sb3_explore.experiments.runs.summary import note_budget, summarise
from sb3_explore.experiments.settings import BUDGETS, NOT_OF_LEARNING, Settings, with_defaults
from sb3_explore.experiments.settings.tables import Table, differences, without, write_table
from sb3_explore.files import remove_drafts

_STEPS_TO_SCORE = 256
_SECONDS_BETWEEN_ROWS = 0.1


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    resume: bool = False,
    progress_bar: bool = False,
    figure_freq: int | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> dict[str, Any]:
    """Run ``settings`` into the folder ``out``, and return its summary.

    After an exception it saves what is sound. On Ctrl-C, SIGTERM or SIGHUP it saves and raises ``KeyboardInterrupt``.

    :param resume: go on from the folder's last checkpoint
    :param figure_freq: save the figures every so many episodes, and at the end. If left out, that is every 100, or
        more seldom where drawing would slow the run.
    :param on_progress: is called a few times a second, with the share of the budget that is spent
    """
    folder = RunFolder(out)
    check_target(settings)
    config = with_defaults(settings.to_table())
    board = make_board(config)
    figures = FigureCallback(
        out, settings.figure, settings.figure_dimensions, live=settings.live, save_freq=figure_freq, scoreboard=board
    )
    figures.title = f"{settings.algorithm}, {settings.exploration}, {settings.env}"
    with ExitStack() as stack:
        model, stored = None, config
        if resume:
            stored = check_same_run(folder, config, (*NOT_OF_LEARNING, *BUDGETS))
            stack.enter_context(folder.locked())
            if folder.checkpoint.exists():
                model, figure_state = load_checkpoint(folder, settings, board)
                figures.load_state_dict(figure_state)
            elif folder.summary.exists():
                raise UsageError(f"{folder.checkpoint} is missing, and starting again would overwrite the results.")
        # Whatever can be refused is refused before the folder is touched.
        learner = stack.enter_context(Learner(settings, model))
        figures.init_callback(learner.model)
        stack.enter_context(deferring_signals())
        if not resume:
            stack.enter_context(folder.claimed(figures.paths))
        keeper = _Keeper(folder, learner, board, figures)
        remove_drafts(folder.path)
        try:
            if is_finished(settings, board, learner.model.num_timesteps):
                figures.save()
            else:
                note_budget(keeper.earlier_budgets, stored, config, learner.model.num_timesteps)
                write_table(folder.config, config)
                reports = None if on_progress is None else ProgressReports(settings, board, on_progress)
                _learn(learner, board, figures, keeper, ProgressBar(settings, board) if progress_bar else None, reports)
            keeper.save(is_last=True, is_whole=True)
        except FloatingPointError as error:
            if not isinstance(error, NonFiniteStep):
                with warning_on_failure("Saving"):
                    keeper.keep_best(is_finished=False)
            raise
        keeper.keep_best(is_finished=True)
        return folder.read_summary()


def check_target(settings: Settings) -> None:
    if settings.stop_when_solved and not settings.has_target:
        raise UsageError(f"{settings.env} has no reward threshold, so --stop-when-solved needs --target-return.")


def check_same_run(folder: RunFolder, config: Table, free_to_change: Container[str]) -> Table:
    """Return the folder's settings, which must be those of ``config`` in all but ``free_to_change``."""
    stored = with_defaults(Settings.resolve(folder.read_config()).to_table())
    if changes := differences(*(without(table, free_to_change) for table in (stored, config))):
        raise UsageError(f"{folder.path} holds a run with other settings: {'; '.join(changes[:3])}.")
    return stored


def _learn(
    learner: Learner,
    board: Scoreboard,
    figures: FigureCallback,
    keeper: "_Keeper",
    bar: ProgressBar | None,
    reports: ProgressReports | None,
) -> None:
    """Train, and save what is sound if that does not come to its end."""
    started_at = learner.model.num_timesteps
    try:
        learner.learn(board, [keeper, figures, bar, reports])
    except Interrupted:
        keeper.save(is_last=True)
        raise
    except (Exception, SystemExit) as error:
        # A NaN from anywhere but the environment comes from the agent or its bonus, and would come again from a copy.
        is_spoilt = isinstance(error, FloatingPointError) and not isinstance(error, NonFiniteStep)
        is_bad_input = isinstance(error, UsageError) and not len(board)
        with warning_on_failure("Saving"):
            if learner.model.num_timesteps > started_at and not (is_spoilt or is_bad_input):
                keeper.save(is_last=True)
        if len(board) or keeper.has_checkpoint:
            figures.save()
        raise_if_stop_requested()  # the signal also closed the terminal, or ended the simulator
        raise
    finally:
        figures.close()
        if bar is not None:
            with suppress(OSError):
                bar.close()


class _Keeper(BaseCallback):
    """Keeps the folder up to date. While training goes on, a failed write is a warning and is tried again later."""

    def __init__(self, folder: RunFolder, learner: Learner, board: Scoreboard, figures: FigureCallback) -> None:
        super().__init__()
        self.init_callback(learner.model)
        self._folder, self._learner, self._board, self._figures = folder, learner, board, figures
        self.earlier_budgets = folder.read_earlier_budgets()
        self._candidates = Candidates(folder, learner.settings, board)
        self._buffer = getattr(self.model, "replay_buffer", None)
        self._parts = ReplayParts(folder.path, self._buffer)
        self._schedule = CheckpointSchedule(len(board), self.model.num_timesteps)
        self._episodes = EpisodeWriter(folder.episodes, board)
        self._episodes_due = 0.0

    @property
    def has_checkpoint(self) -> bool:
        return self._folder.checkpoint.exists()

    def _on_training_start(self) -> None:
        self._episodes.catch_up()

    def _on_step(self) -> bool:
        if (now := time.monotonic()) >= self._episodes_due:
            self._episodes_due = now + _SECONDS_BETWEEN_ROWS
            with warning_on_failure("Saving", OSError):
                self._episodes.catch_up()
        if self._schedule.is_overdue():
            self._save_and_go_on()
        return True

    def _on_rollout_start(self) -> None:
        # Between rollouts, the agent, its replay and its bonus have all seen the same steps.
        self._candidates.update(self.model.num_timesteps, self._snapshot)
        if self._schedule.is_due(len(self._board), self.model.num_timesteps):
            self._save_and_go_on()

    def _save_and_go_on(self) -> None:
        with warning_on_failure("Saving", OSError):
            self.save()
        self._schedule.restart(len(self._board), self.model.num_timesteps)

    def _snapshot(self) -> SavedAgent:
        steps = self._figures.count_visits().examples
        require_sound(self.model, self._learner.bonus, steps and steps[:_STEPS_TO_SCORE])
        return SavedAgent.of(self.model)

    def _stored_verdict(self) -> dict[str, Any] | None:
        """Return what the summary says of the best agent, if that was judged at this very step."""
        summary = self._folder.read_summary() if self._folder.summary.exists() else {}
        is_current = summary.get("timesteps") == self.model.num_timesteps and self._folder.best.model.exists()
        return summary.get("best_agent") if is_current else None

    def keep_best(self, is_finished: bool) -> None:
        """Close the environments, judge the candidates against the last saved agent, and write the winner."""
        folder, settings = self._folder, self._learner.settings
        self._episodes.catch_up()
        if folder.summary.exists() and self._stored_verdict() is None:
            self._figures.close()
            self._learner.close()
            judge = Judge(settings, self._board, SavedAgent.read(folder.last, settings))
            with warning_on_failure("Judging the best agent"):
                judge.judge(self._candidates)
            judge.best.write(folder.best)
            folder.write_summary(folder.read_summary() | {"best_agent": judge.report()})
        if is_finished:
            self._candidates.agents.clear()
            self._candidates.write()

    def save(self, is_last: bool = False, is_whole: bool = False) -> None:
        """Write every file that fits, the most valuable first, and raise the first failure.

        :param is_last: no more training follows
        :param is_whole: put all of replay into the checkpoint's one file. That takes longer than a signal allows.
        """
        folder, agent, verdict = self._folder, self._snapshot(), self._stored_verdict()
        settings, coverage = self._learner.settings, self._figures.count_cells()
        summary = summarise(settings, self._board, self.model.num_timesteps, coverage.cells, self.earlier_budgets)
        summary["best_agent"] = verdict
        _do_each(
            lambda: agent.write(folder.last),
            self._episodes.catch_up,
            self._candidates.write,  # one of them may have been the best agent until now
            lambda: None if verdict else agent.write(folder.best),
            lambda: save_checkpoint(folder, agent, self._board, self._state(is_whole)),
            lambda: folder.write_coverage(coverage.history) if coverage.cells else None,
            # Without a checkpoint, a summary says that there are results which starting again would overwrite.
            lambda: folder.write_summary(summary) if is_last or self.has_checkpoint else None,
        )

    def _state(self, is_whole: bool) -> dict[str, Any]:
        state = {"figures": self._figures.state_dict()}
        if self._buffer is None:
            return state
        return state | (
            {"replay": buffer_state(self._buffer)} if is_whole else self._parts.write(self.model.num_timesteps)
        )


def _do_each(*writes: Callable[[], None]) -> None:
    errors = []
    for write in writes:
        try:
            write()
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]
