"""Running trials until a study has exactly as many as were asked for, in any number of processes."""

import sys
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from sb3_explore.core.bonus import derive_seed
from sb3_explore.experiments.output import say
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.tuning.cost import describe_cost
from sb3_explore.tuning.objective import Objective
from sb3_explore.tuning.storage import naming_storage, open_study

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

    def open(self) -> tuple[optuna.Study, RDBStorage]:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        return open_study(self.url, self.study_name, self.grace_period)

    def run(self, lock_file: Path) -> None:
        """Work until the study is full. Trials that others are running may yet be lost, so wait for those too.

        :param lock_file: shared by this machine's workers, so that two never take the last place
        """
        (study, storage), lock = self.open(), FileLock(lock_file)
        seen: set[int] = set()
        with naming_storage(self.url):
            while True:
                raise_if_stop_requested()
                with suppress(Timeout), lock.acquire(timeout=_SECONDS_BETWEEN_LOOKS):
                    retry_lost_trials(study, storage, seen)
                    states = [trial.state for trial in study.get_trials(deepcopy=False)]
                    finished = sum(state in FINISHED for state in states)
                    if finished >= self.trials:
                        return
                    if finished + states.count(TrialState.RUNNING) < self.trials:
                        self._run_trial(study, lock)
                        continue
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _run_trial(self, study: optuna.Study, lock: BaseFileLock) -> None:
        def objective(trial: optuna.Trial) -> float:
            lock.release()  # the trial has its place
            others = study.get_trials(deepcopy=False, states=[*FINISHED, TrialState.RUNNING])
            if sum(other.state in FINISHED or other.number < trial.number for other in others) >= self.trials:
                raise _SurplusTrial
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
                cost = describe_cost(self.objective.base, trial.user_attrs["costs"])
                outcome = f"{cost}; the best is trial {study.best_trial.number}"
            finished = len(study.get_trials(deepcopy=False, states=FINISHED))
            say(f"[{finished}/{self.trials}] trial {trial.number}: {outcome}", sys.stderr)


def retry_lost_trials(study: optuna.Study, storage: RDBStorage, seen: set[int]) -> None:
    """Fail the trials whose workers have gone silent, and queue them again.

    :param seen: the numbers of the running trials that earlier calls met. It is added to.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        optuna.storages.fail_stale_trials(study)
    # Optuna never gives up on a trial whose worker died before its first heartbeat, so give each trial one.
    study_id = storage.get_study_id_from_name(study.study_name)
    for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
        if trial.number not in seen:
            seen.add(trial.number)
            storage.record_heartbeat(storage.get_trial_id_from_study_id_trial_number(study_id, trial.number))
