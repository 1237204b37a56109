"""Running trials in any number of processes, which share a database. Its password is never shown."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from sb3_explore.core.bonus import derive_seed
from sb3_explore.errors import UsageError, without_passwords
from sb3_explore.experiments.output import say
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.tuning.objective import REPORTS, Objective, describe_cost

FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
_SECONDS_BETWEEN_LOOKS = 0.5
_MOST_RETRIES = 3
_OPENING_ATTEMPTS = 4
_BEATS_IN_GRACE_PERIOD = 5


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
            study.sampler = self._sampler(trial.number)
            try:
                return self.objective(trial)
            except KeyboardInterrupt:
                study.enqueue_trial(trial.params)
                raise

        # This worker may have been taken for dead, after a laptop's sleep, and its trial handed to another.
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            study.optimize(objective, n_trials=1, catch=[_SurplusTrial], callbacks=[self._announce])

    def _sampler(self, number: int) -> optuna.samplers.BaseSampler:
        # With one seed for the sampler, each worker and each resumed study would propose the same trials again.
        seed = derive_seed(self.objective.base.seed, stream=number)
        sampler = optuna.samplers.TPESampler(seed=seed, multivariate=True)
        if number > 0:
            return sampler
        # The first trial has the given settings. Two machines that start together would both put them in the queue.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            return optuna.samplers.PartialFixedSampler(self.objective.starting_params, sampler)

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


def open_study(url: str, name: str, grace_period: int) -> tuple[optuna.Study, RDBStorage]:
    """Create or load a study.

    :param grace_period: a trial whose worker has been silent for this many seconds is run again
    """
    _passwords(url)  # refuses a URL whose password could not be hidden
    # Early returns are all alike, so nothing is pruned before most of the first seed has run.
    pruner = optuna.pruners.MedianPruner(n_startup_trials=5, n_warmup_steps=REPORTS - 2)
    for attempt in range(_OPENING_ATTEMPTS):
        time.sleep(0.3 * attempt)
        try:
            storage = _storage(url, grace_period)
            study = optuna.create_study(storage=storage, study_name=name, pruner=pruner, load_if_exists=True)
            break
        except ImportError:
            raise UsageError(
                f"The driver for {without_passwords(url)} is not installed. For PostgreSQL, install the postgres extra."
            ) from None
        except (SQLAlchemyError, optuna.exceptions.OptunaError, RuntimeError, ValueError) as error:
            # Two commands that create one database at the same moment trip over each other's tables, so try again.
            cause = _cause(error, url)
    else:
        raise UsageError(f"Cannot open the storage {without_passwords(url)}: {cause}")
    if study.directions != [optuna.study.StudyDirection.MINIMIZE]:
        raise UsageError(f"The study {name!r} does not minimise one value, so it has some other objective.")
    return study, storage


@contextmanager
def naming_storage(url: str) -> Iterator[None]:
    """Report a full disk or a lost server as the failure of a file, and say which."""
    try:
        yield
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        raise OSError(f"The storage {without_passwords(url)} failed: {_cause(error, url)}") from None


def _cause(error: Exception, url: str) -> str:
    cause = str(getattr(error, "orig", None) or error.__cause__ or error).partition("\n")[0]
    for secret in _passwords(url):
        cause = cause.replace(secret, "***")
    return cause


def _storage(url: str, grace_period: int) -> RDBStorage:
    is_sqlite = make_url(url).get_backend_name() == "sqlite"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        return RDBStorage(
            url,
            engine_kwargs={"connect_args": {"timeout": 60}} if is_sqlite else {"pool_pre_ping": True},
            heartbeat_interval=max(grace_period // _BEATS_IN_GRACE_PERIOD, 1),
            grace_period=grace_period,
            heartbeat_stale_trial_callback=RetryHeartbeatStaleTrialCallback(max_retry=_MOST_RETRIES),
        )


def _passwords(url: str) -> list[str]:
    try:
        parts = make_url(url)
    except (ArgumentError, ValueError):
        parts = None
    # Not quoted back: in a URL that does not parse, there is no telling which part is the password.
    if parts is None or "@" in (parts.host or "") or (parts.host and "@" in (parts.database or "")):
        raise UsageError(
            "--storage must be a database URL, such as sqlite:///study.db or postgresql://user:password@host/database. "
            "In a password, write @ as %40."
        )
    if parts.get_backend_name() == "sqlite" and parts.database in (None, "", ":memory:"):
        raise UsageError("--storage must name a file: workers cannot share a database in memory.")
    return [str(secret) for secret in (parts.password, parts.query.get("password")) if secret]
