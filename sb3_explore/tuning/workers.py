"""Running trials until a study has exactly as many as were asked for, in any number of processes."""

import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_explore.core.bonus import derive_seed
from sb3_explore.tuning.objective import Objective
from sb3_explore.tuning.storage import open_study

FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
_SECONDS_BETWEEN_LOOKS = 0.5


class _SurplusTrial(Exception):
    """Another machine started the study's last trial at the same moment."""


@dataclass(repr=False)
class Worker:
    objective: Objective
    url: str
    study_name: str
    trials: int
    grace_period: int
    verbose: bool

    def open(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        return open_study(self.url, self.study_name, self.grace_period)

    def run(self, lock: Any) -> None:
        """Work until the study is full. Trials that others are running may yet be lost, so wait for those too.

        :param lock: shared by this machine's workers, so that two never take the last place
        """
        study = self.open()
        first_seen: dict[int, float] = {}
        while True:
            # A worker that was killed while it held the lock never gives it back.
            release = _once(lock.release) if lock.acquire(timeout=self.grace_period) else _once(lambda: None)
            try:
                self._fail_lost_trials(study, first_seen)
                states = [trial.state for trial in study.get_trials(deepcopy=False)]
                finished = sum(state in FINISHED for state in states)
                if finished >= self.trials:
                    return
                if finished + states.count(TrialState.RUNNING) < self.trials:
                    self._run_trial(study, release)
                    continue
            finally:
                release()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _fail_lost_trials(self, study: optuna.Study, first_seen: dict[int, float]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            optuna.storages.fail_stale_trials(study)
        # Optuna never gives up on a trial whose worker died before its first heartbeat.
        for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            waited = time.monotonic() - first_seen.setdefault(trial.number, time.monotonic())
            if "started" not in trial.user_attrs and waited > self.grace_period:
                study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)

    def _run_trial(self, study: optuna.Study, on_start: Callable[[], None]) -> None:
        def objective(trial: optuna.Trial) -> float:
            on_start()
            others = study.get_trials(deepcopy=False, states=[*FINISHED, TrialState.RUNNING])
            if sum(other.state in FINISHED or other.number < trial.number for other in others) >= self.trials:
                raise _SurplusTrial
            trial.set_user_attr("started", True)
            # With one seed for the sampler, each worker and each resumed study would propose the same trials again.
            seed = derive_seed(self.objective.base.seed, stream=trial.number)
            study.sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
            try:
                return self.objective(trial)
            except KeyboardInterrupt:
                study.enqueue_trial(trial.params)
                raise

        # This worker may have been taken for dead, after a laptop's sleep, and its trial handed to another.
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            study.optimize(objective, n_trials=1, catch=[_SurplusTrial], callbacks=[self._announce])

    def _announce(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if self.verbose and trial.state in FINISHED:
            outcome = "diverged" if "diverged" in trial.user_attrs else "pruned"
            if trial.state == TrialState.COMPLETE:
                outcome = f"cost {trial.value:.5g} (best {study.best_value:.5g})"
            finished = len(study.get_trials(deepcopy=False, states=FINISHED))
            print(f"[{finished}/{self.trials}] trial {trial.number}: {outcome}", file=sys.stderr, flush=True)


def run_in_child(worker: Worker, lock: Any) -> None:
    # The parent hears Ctrl-C too, and reports it.
    with suppress(KeyboardInterrupt):
        worker.run(lock)


def _once(function: Callable[[], None]) -> Callable[[], None]:
    pending = [function]
    return lambda: pending.pop()() if pending else None
