"""One run, written to its folder as it goes."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Container
from contextlib import ExitStack, closing
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore import __version__
from sb3_explore.envs.vector import NonFiniteStep
from sb3_explore.errors import UsageError
from sb3_explore.experiments.figures.drawing import FigureCallback
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.agents import AgentSnapshot
from sb3_explore.experiments.runs.best import Candidates, Judge
from sb3_explore.experiments.runs.callbacks import as_list, make_callbacks
from sb3_explore.experiments.runs.checkpoint import (
    CheckpointSchedule,
    ReplayParts,
    buffer_state,
    load_checkpoint,
    save_checkpoint,
)
from sb3_explore.experiments.runs.coverage import VisitsCallback
from sb3_explore.experiments.runs.explaining import write_report
from sb3_explore.experiments.runs.folder import EpisodeWriter, RunFolder
from sb3_explore.experiments.runs.interrupts import Interrupted, deferring_signals, raise_if_stop_requested
from sb3_explore.experiments.runs.learning import Learner, is_finished, require_sound
from sb3_explore.experiments.runs.monitoring import PeriodicEvaluation, RunLog, check_evaluation
from sb3_explore.experiments.runs.progress import Progress
from sb3_explore.experiments.runs.scores import Scoreboard, make_board, mountain_car_score
from sb3_explore.experiments.settings import BUDGETS, NOT_OF_LEARNING, Settings, with_defaults
from sb3_explore.experiments.settings.naming import registered_id, spec_of
from sb3_explore.experiments.settings.tables import Table, differences, without
from sb3_explore.files import remove_drafts

_STEPS_TO_SCORE = 256
_SECONDS_BETWEEN_ROWS = 0.1
_LIBRARIES = ("stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy")


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    resume: bool = False,
    progress_bar: bool = False,
    figure_freq: int | None = None,
    on_progress: Callable[[float], None] | None = None,
    callbacks: Any = None,
) -> dict[str, Any]:
    """Run ``settings`` into the folder ``out``, and return its summary.

    After an exception it saves what is sound. On Ctrl-C, SIGTERM or SIGHUP it saves and raises ``KeyboardInterrupt``.

    :param resume: go on from the folder's last checkpoint
    :param figure_freq: save the figures every so many episodes, and at the end. If left out, that is every 100, or
        more seldom where drawing would slow the run.
    :param on_progress: is called a few times a second, with the share of the budget that is spent
    :param callbacks: one SB3 callback or a list, as objects or import paths, beside those of the setting ``callbacks``
    """
    folder = RunFolder(out)
    check_target(settings)
    config = with_defaults(settings.to_table())
    board = make_board(config)
    counter = VisitsCallback(settings.figure_dimensions, settings.coverage_select)
    figures = FigureCallback(
        out,
        settings.figure,
        settings.figure_dimensions,
        live=settings.live,
        save_freq=figure_freq,
        scoreboard=board,
        counter=counter,
    )
    figures.title = f"{settings.algorithm}, {settings.exploration}, {settings.env}"
    with ExitStack() as stack:
        model, visits, stored = None, None, config
        if resume:
            stored = check_same_run(folder, config, (*NOT_OF_LEARNING, *BUDGETS))
            stack.enter_context(folder.locked())
            if folder.checkpoint.exists():
                model, visits = load_checkpoint(folder, settings, board)
            elif folder.summary.exists():
                raise UsageError(f"{folder.checkpoint} is missing, and starting again would overwrite the results.")
        # Whatever can be refused is refused before the folder is touched.
        learner = stack.enter_context(Learner(settings, model))
        check_evaluation(settings)
        own = make_callbacks([*as_list(settings.callbacks), *as_list(callbacks)])
        counter.init_callback(learner.model)
        figures.init_callback(learner.model)
        if visits is not None:
            counter.load_state_dict(visits)
        stack.enter_context(deferring_signals())
        if not resume:
            stack.enter_context(folder.claimed(figures.paths))
        keeper = _Keeper(folder, learner, board, counter)
        remove_drafts(folder.path)
        try:
            if is_finished(settings, board, learner.model.num_timesteps):
                figures.save(is_final=True)
            else:
                keeper.note_budget(stored, config)
                for file in folder.evaluation, folder.report:  # they are about the agent as it was
                    file.unlink(missing_ok=True)
                folder.write_config(config)
                keeper.learn(figures, Progress(settings, board, progress_bar, on_progress), own)
            keeper.save(is_last=True, is_whole=True)
        except FloatingPointError as error:
            if _has_spoilt_the_agent(error):
                with warning_on_failure("Saving"):
                    keeper.keep_best()
            raise
        keeper.keep_best()
        folder.remove_candidates()
        with warning_on_failure("Saving", OSError):
            write_report(folder, settings, board, learner.model.num_timesteps, folder.read_coverage())
        return folder.read_summary()


def check_target(settings: Settings) -> None:
    if settings.stop_when_solved and not settings.has_target:
        raise UsageError(
            f"{settings.env} has no reward threshold, so --stop-when-solved needs --target-return or --target-success."
        )


def check_same_run(folder: RunFolder, config: Table, free_to_change: Container[str]) -> Table:
    """Return the folder's settings, which must be those of ``config`` in all but ``free_to_change``."""
    stored = with_defaults(Settings.resolve(folder.read_config()).to_table())
    if changes := differences(*(without(table, free_to_change) for table in (stored, config))):
        raise UsageError(f"{folder.path} holds a run with other settings: {'; '.join(changes[:3])}.")
    return stored


def _has_spoilt_the_agent(error: BaseException) -> bool:
    """A NaN from anywhere but the environment comes from the agent or its bonus, and would come again from a copy."""
    return isinstance(error, FloatingPointError) and not isinstance(error, NonFiniteStep)


class _Keeper(BaseCallback):
    """Keeps the folder up to date. While training goes on, a failed write is a warning and is tried again later."""

    def __init__(self, folder: RunFolder, learner: Learner, board: Scoreboard, counter: VisitsCallback) -> None:
        super().__init__()
        self.init_callback(learner.model)
        self._folder, self._learner, self._board, self._counter = folder, learner, board, counter
        self._stored = folder.read_summary() if folder.summary.exists() else {}
        self._earlier_budgets = folder.read_earlier_budgets()
        self._candidates = Candidates(folder, learner.settings, board)
        self._buffer = getattr(self.model, "replay_buffer", None)
        self._parts = ReplayParts(folder.path, self._buffer)
        self._schedule = CheckpointSchedule(len(board), self.model.num_timesteps)
        self._episodes = EpisodeWriter(folder.episodes, board)
        self._episodes_due = 0.0

    def note_budget(self, old: Table, new: Table) -> None:
        """Note the budget that a resumed run has had so far, if it changes now. Its schedules have followed that."""
        before, after = ({key: config[key] for key in BUDGETS if key in config} for config in (old, new))
        if before != after and self.model.num_timesteps:
            self._earlier_budgets.append(before)

    def learn(self, figures: FigureCallback, progress: Progress, own: list[BaseCallback]) -> None:
        """Train, and save what is sound if that does not come to its end.

        :param own: the user's callbacks
        """
        evaluation = PeriodicEvaluation(self._folder, self._learner.settings, self._snapshot)
        callbacks = [self._counter, self, figures, progress, RunLog(self._board, self._counter), evaluation, *own]
        started_at = self.model.num_timesteps
        with closing(progress), closing(self._counter), closing(figures):
            try:
                self._learner.learn(self._board, callbacks)
            except Interrupted:
                self.save(is_last=True)
                raise
            except (Exception, SystemExit) as error:
                is_bad_input = isinstance(error, UsageError) and not len(self._board)
                if self.model.num_timesteps > started_at and not (is_bad_input or _has_spoilt_the_agent(error)):
                    with warning_on_failure("Saving"):
                        self.save(is_last=True)
                if len(self._board) or self._folder.checkpoint.exists():
                    figures.save(is_final=True)
                raise_if_stop_requested()  # the signal also closed the terminal, or ended the simulator
                raise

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

    def _snapshot(self) -> AgentSnapshot:
        steps = self._counter.count_visits().examples
        require_sound(self.model, self._learner.bonus, steps and steps[:_STEPS_TO_SCORE])
        return AgentSnapshot.of(self.model)

    def _verdict(self) -> dict[str, Any] | None:
        """Return what the summary said of the best agent, if the run has taken no step since."""
        is_current = self._stored.get("timesteps") == self.model.num_timesteps and self._folder.best.model.exists()
        return self._stored.get("best_agent") if is_current else None

    def keep_best(self) -> None:
        """Close the environments, judge the candidates against the last saved agent, and write the winner."""
        folder, settings = self._folder, self._learner.settings
        self._episodes.catch_up()
        if folder.summary.exists() and self._verdict() is None:
            self._learner.close()
            judge = Judge(settings, self._board, AgentSnapshot.read(folder.last, settings))
            with warning_on_failure("Judging the best agent"):
                judge.judge(self._candidates)
            judge.best.write(folder.best)
            folder.write_summary(folder.read_summary() | {"best_agent": judge.report()})

    def save(self, is_last: bool = False, is_whole: bool = False) -> None:
        """Write every file that fits, the most valuable first, and raise the first failure.

        :param is_last: no more training follows
        :param is_whole: put all of replay into the checkpoint's one file. That takes longer than a signal allows.
        """
        folder, agent, coverage = self._folder, self._snapshot(), self._counter.count_cells()
        _do_each(
            lambda: agent.write(folder.last),
            self._episodes.catch_up,
            lambda: save_checkpoint(folder, agent, self._board, self._state(is_whole)),
            lambda: None if self._verdict() else self._candidates.write(agent),
            lambda: folder.write_coverage(coverage.history) if coverage.cells else None,
            # Without a checkpoint, a summary says that there are results which starting again would overwrite.
            lambda: folder.write_summary(self._summary()) if is_last or folder.checkpoint.exists() else None,
        )

    def _summary(self) -> dict[str, Any]:
        settings, board, score = self._learner.settings, self._board, None
        if spec_of(settings.env) and registered_id(settings.env) == "MountainCar-v0" and not settings.env_kwargs:
            score = mountain_car_score(board.best_return, len(board), 6000 if settings.traits.on_policy else 3000)
        return {
            "episodes": len(board),
            "timesteps": self.model.num_timesteps,
            "explorer_episodes": len(board.explorer),
            "explorer_share": board.explorer_share,
            "best_running_average": board.best_return,
            "best_running_length": board.best_length,
            "success_rate": board.success_rate,
            "best_success_rate": board.best_success,
            "solved_at_episode": board.solved_at,
            "score": score,
            "coverage": self._counter.count_cells().cells or None,  # a run from before it was logged counted nothing
            "best_agent": self._verdict(),
            "earlier_budgets": self._earlier_budgets,
            "versions": _versions(),
        }

    def _state(self, is_whole: bool) -> dict[str, Any]:
        state = {"figures": self._counter.state_dict()}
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


@cache
def _versions() -> dict[str, str]:
    """Return the libraries' versions, and the commit if this package runs from a clone of its repository."""
    found = {"sb3-explore": __version__} | {name: version(name) for name in _LIBRARIES}
    if ((root := Path(__file__).parents[3]) / ".git").exists() and shutil.which("git"):
        commit, changes = (
            subprocess.run(["git", *command], cwd=root, capture_output=True, text=True).stdout.strip()
            for command in (["rev-parse", "--short", "HEAD"], ["status", "--porcelain", "sb3_explore"])
        )
        found |= {"commit": f"{commit}-dirty" if changes else commit} if commit else {}
    return found
