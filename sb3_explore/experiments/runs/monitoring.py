"""What a run adds to SB3's logger, and its periodic evaluation."""

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from statistics import fmean

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError
from sb3_explore.experiments.output import warning_on_failure
from sb3_explore.experiments.runs.agents import AgentSnapshot
from sb3_explore.experiments.runs.coverage import CoverageCallback
from sb3_explore.experiments.runs.evaluation import evaluation_envs, play_for_successes
from sb3_explore.experiments.runs.folder import RunFolder, read_numbers, write_rows
from sb3_explore.experiments.runs.interrupts import stop_requested
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.held import instance_in

#: How many an evaluation plays, unless ``eval_episodes`` says.
EPISODES = 10
_STEPS_BETWEEN_COUNTS = 256
_COLUMNS = ("timesteps", "mean_return", "mean_length", "success_rate")
_LOGGED_AS = ("eval/mean_reward", "eval/mean_ep_length", "eval/success_rate")


class RunLog(BaseCallback):
    """Logs the coverage, and the agent's success rate and ``info_keywords``."""

    def __init__(self, board: Scoreboard, counter: CoverageCallback) -> None:
        super().__init__()
        self._board, self._counter = board, counter
        self._due = 0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        # DQN ends a rollout every few steps, and counting so often would slow it down.
        if self.num_timesteps < self._due or not self.logger.output_formats:
            return
        self._due, board = self.num_timesteps + _STEPS_BETWEEN_COUNTS, self._board
        self.logger.record("rollout/coverage", self._counter.count_cells().cells)
        if board.success_rate is not None:
            self.logger.record("rollout/success_rate", board.success_rate)
        infos = [board.episodes[number - 1].info or {} for number in board.agent.numbers[-WINDOW:]]
        for key in board.info_keys:
            if numbers := [value for info in infos if not isinstance(value := info.get(key, ""), str)]:
                self.logger.record(f"info/{key}", np.mean(numbers))


class PeriodicEvaluation(BaseCallback):
    """Has a copy of the agent play after every ``eval_freq`` steps, between rollouts. Training is as without it.

    :param snapshot: copies the agent
    """

    def __init__(self, folder: RunFolder, settings: Settings, snapshot: Callable[[], AgentSnapshot]) -> None:
        super().__init__()
        self._path, self._settings, self._snapshot = folder.periodic_evaluation, settings, snapshot

    def _on_training_start(self) -> None:
        self._played_at = self.num_timesteps
        stored = read_numbers(self._path, float)
        self._rows = [(int(steps), *rest) for steps, *rest in stored if steps <= self.num_timesteps]
        if len(self._rows) < len(stored):  # the run goes on from an earlier checkpoint
            self._write()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        period = self._settings.eval_freq
        if period and self.num_timesteps // period > self._played_at // period and not stop_requested():
            self._played_at = self.num_timesteps
            self._evaluate()

    _on_training_end = _on_rollout_start

    def _evaluate(self) -> None:
        settings, agent = self._settings, self._snapshot()
        with _random_state_kept():
            with closing(evaluation_envs(settings, 1)) as venv:
                model = agent.load(settings, venv, with_bonus=False)
            model.set_random_seed(derive_seed(settings.seed, stream=1))
            returns, lengths, successes = play_for_successes(
                model, settings, settings.eval_episodes or EPISODES, settings.seed, settings.traits.deterministic
            )
        means = fmean(returns), fmean(lengths), np.nan if successes is None else fmean(successes)
        self._rows.append((self.num_timesteps, *means))
        self._write()
        for name, mean in zip(_LOGGED_AS, means, strict=True):
            if not np.isnan(mean):
                self.logger.record(name, mean)
        self.logger.dump(self.num_timesteps)

    def _write(self) -> None:
        with warning_on_failure("Saving", OSError):
            write_rows(self._path, _COLUMNS, self._rows)


def check_evaluation(settings: Settings) -> None:
    """Raise now if a copy of the task cannot be made beside those that train."""
    if settings.eval_freq:
        if instance_in(settings.env) is not None:
            raise UsageError("eval_freq needs a second copy of the task. Give its class or a factory as env.")
        with _random_state_kept():
            evaluation_envs(settings, 1).close()


@contextmanager
def _random_state_kept() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with th.random.fork_rng(devices=range(th.cuda.device_count()) if th.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
