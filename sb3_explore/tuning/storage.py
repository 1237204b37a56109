"""Opening a study in a database, without ever showing its password."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from sb3_explore.errors import UsageError, without_passwords
from sb3_explore.tuning.cost import REPORTS

_MOST_RETRIES = 3
_OPENING_ATTEMPTS = 4
_BEATS_IN_GRACE_PERIOD = 5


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
