"""The files of a run folder."""

import csv
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from sb3_explore.errors import UsageError
from sb3_explore.experiments.output import as_cell
from sb3_explore.experiments.runs.scores import AGENT, EXPLORER, PLAYERS, Scoreboard, make_board
from sb3_explore.experiments.settings import Settings
from sb3_explore.experiments.settings.held import PREFIX, Held, instance_in, is_vector
from sb3_explore.experiments.settings.naming import env_id
from sb3_explore.experiments.settings.tables import Table, read_table, read_text, without, write_table
from sb3_explore.files import check_format_version, naming, replacing

#: Since 2, the checkpoint of an unfinished run keeps its replay in files beside it. Since 3, an episode may be
#: the explorer's, which an earlier release would take for the agent's.
FORMAT_VERSION = 3
_CANDIDATE = "checkpoint-agent-"
_NUMBERS = ("episode", "return", "length", "timesteps")
_PLAYER, _SUCCESS = "player", "success"
#: What a cell of the column ``success`` may hold. A spreadsheet may have made words of the numbers.
SUCCESSES = {"": None, "0": False, "1": True, "false": False, "true": True}


class AgentFiles(NamedTuple):
    model: Path
    normalizer: Path


@contextmanager
def _refusing_a_bad_path(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout as error:
        raise UsageError(f"Another process is training in {folder}. Stop it, or choose another --out.") from error
    except OSError as error:
        raise UsageError(f"Cannot keep a run in {folder}: {error.strerror}.") from error


@contextmanager
def locked(folder: Path, wait: float = 0) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock of a process that is killed.

    A folder that is made for this, and stays empty, is removed again.

    :param wait: how many seconds to give another writer to finish
    """
    path = folder / ".lock"
    lock = FileLock(path)
    with _refusing_a_bad_path(folder):
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=wait)
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            path.unlink()
        lock.release()
        if is_new:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.task = self.path / "env.pkl"
        self.episodes = self.path / "episodes.csv"
        self.coverage = self.path / "coverage.csv"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.txt"
        self.next_settings = self.path / "next.toml"
        self.evaluation = self.path / "evaluation.csv"
        self.periodic_evaluation = self.path / "periodic_evaluation.csv"
        self.model = self.path / "model.zip"
        self.last = AgentFiles(self.model, self.path / "vecnormalize.pkl")
        self.best = AgentFiles(self.path / "best_model.zip", self.path / "best_vecnormalize.pkl")
        self.checkpoint = self.path / "checkpoint.zip"

    def agent(self, last: bool) -> AgentFiles:
        """Return the best agent, or the last one if that is asked for or there is no other."""
        return self.last if last or not self.best.model.exists() else self.best

    def candidate(self, timesteps: int) -> AgentFiles:
        """Return where an unfinished run keeps its agent of that step, which may turn out to be the best."""
        return AgentFiles(*(self.path / f"{_CANDIDATE}{timesteps}{suffix}" for suffix in (".zip", ".pkl")))

    def find_candidates(self) -> list[AgentFiles]:
        steps = (path.stem.removeprefix(_CANDIDATE) for path in self.path.glob(f"{_CANDIDATE}*.zip"))
        return [self.candidate(int(step)) for step in steps if step.isdecimal()]

    def remove_candidates(self, but: Iterable[AgentFiles] = ()) -> None:
        for files in set(self.find_candidates()).difference(but):
            for path in files:
                path.unlink(missing_ok=True)

    def locked(self, wait: float = 0) -> AbstractContextManager[None]:
        return locked(self.path, wait)

    @contextmanager
    def claimed(self, figures: list[Path]) -> Iterator[None]:
        """Lock the folder for a new run, unless that would overwrite anything.

        A run that fails with nothing to keep gives it back, so that the corrected command does not find it taken.
        """
        logs = [self.episodes, self.coverage, self.periodic_evaluation, self.summary, self.report, self.next_settings]
        files = [self.config, self.task, *logs, *self.last, *self.best, self.checkpoint, *figures]
        with self.locked():
            with _refusing_a_bad_path(self.path):
                taken = next((file for file in files if file.exists()), None)
            if taken:
                raise UsageError(f"{self.path} already holds {taken.name}. Choose another --out, or pass --resume.")
            try:
                yield
            except Exception:
                if not self._holds_results():
                    for file in self.config, self.task, self.episodes:
                        file.unlink(missing_ok=True)
                raise

    def _holds_results(self) -> bool:
        has_episodes = self.episodes.exists() and self.episodes.read_bytes().count(b"\n") > 1
        return has_episodes or self.checkpoint.exists() or self.model.exists()

    def read_config(self) -> Table:
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no {self.config.name}.")
        if self.summary.exists():
            check_format_version(self.path, self.read_summary()["format_version"], FORMAT_VERSION)
        config = read_table(self.config)
        for key in ("algorithm", "exploration", "env"):
            if key not in config:
                raise UsageError(f"{self.config} is damaged: it names no {key}.")
        if str(config["env"]).startswith(PREFIX) and self.task.exists():
            config["env"] = Held(config["env"], self.task)
        return config

    def write_config(self, config: Table) -> None:
        """Write the settings, and beside them a class or a factory that has no import path."""
        if isinstance(env := config["env"], Held):
            with suppress(UsageError), replacing(self.task) as draft:  # or later commands ask for it
                draft.write_bytes(env.pickled())
        write_table(self.config, config)

    def read_settings(self, env: Any = None) -> Settings:
        """:param env: a task to take the place of the run's own"""
        config = self.read_config()
        if env is None:
            return Settings.resolve(config)
        name = env_id(env)
        # A task that is made already has its keywords, and a vector environment has its wrappers too.
        instance = instance_in(name)
        has_own = [] if instance is None else ["n_envs", "vec_env", "env_kwargs", *["wrappers"] * is_vector(instance)]
        return Settings.resolve(without(config, ["env_dir", *has_own]), env=name)

    def read_summary(self) -> dict[str, Any]:
        try:
            summary = json.loads(read_text(self.summary))
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.summary} is damaged: {error}.") from error
        if not (isinstance(summary, dict) and isinstance(summary.get("format_version"), int)):
            raise UsageError(f"{self.summary} is damaged: it has no whole number as its format_version.")
        return summary

    def read_earlier_budgets(self) -> list[Table]:
        """Return the budgets that the run had before it was resumed with its present one."""
        return self.read_summary().get("earlier_budgets", []) if self.summary.exists() else []

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary) as draft:
            draft.write_text(
                json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2) + "\n", encoding="utf-8"
            )

    def write_coverage(self, history: Sequence[tuple[int, int]]) -> None:
        write_rows(self.coverage, ("timesteps", "coverage"), history)

    def read_coverage(self) -> list[tuple[int, int]]:
        """Return the steps and the cells visited by then, or nothing for a run from before coverage was logged."""
        return read_numbers(self.coverage, int)

    def write_evaluation(self, returns: Any, lengths: Any, successes: Any = None) -> None:
        columns = [returns, lengths] if successes is None else [returns, lengths, map(int, successes)]
        write_rows(self.evaluation, ("return", "length", _SUCCESS)[: len(columns)], zip(*columns, strict=True))

    def read_evaluation(self) -> list[tuple[float, ...]]:
        """Return the return, the length and any success of each episode that a comparison had the best agent play."""
        return read_numbers(self.evaluation, float)

    def read_episodes(self) -> Scoreboard:
        config = self.read_config()
        try:
            board = make_board(config)
        except UsageError as error:
            raise UsageError(f"{self.config} is damaged: {error}") from error
        reader = csv.reader(io.StringIO(read_text(self.episodes)))
        rows = (row for row in ([cell.strip().lower() for cell in row] for row in reader) if any(row))
        header = next(rows, [])
        if missing := [name for name in _NUMBERS if name not in header]:
            raise UsageError(
                f"{self.episodes} has no column {missing[0]!r}. It must be comma-separated and start with "
                f"{','.join(_NUMBERS)}, not {','.join(header)[:80]!r}."
            )
        for row in rows:
            cells = dict(zip(header, row, strict=False))
            player, success = cells.get(_PLAYER, "") if _PLAYER in header else AGENT, cells.get(_SUCCESS, "")
            try:
                episode, episode_return, length, timesteps = (float(row[header.index(name)]) for name in _NUMBERS)
                if episode != len(board) + 1 or any(row[len(header) :]) or not math.isfinite(episode_return):
                    raise ValueError
                numbers = episode_return, int(length), int(timesteps)
            except (ValueError, IndexError, OverflowError) as error:
                raise UsageError(
                    f"Line {reader.line_num} of {self.episodes} should hold episode {len(board) + 1} as four numbers, "
                    f"not {','.join(row)!r}."
                ) from error
            if player not in PLAYERS:
                raise UsageError(
                    f"Line {reader.line_num} of {self.episodes} should name {AGENT} or {EXPLORER} as its player, "
                    f"not {player!r}."
                )
            if success not in SUCCESSES:
                raise UsageError(
                    f"Line {reader.line_num} of {self.episodes} has {success!r} as its success, not 0 or 1."
                )
            board.add(*numbers, player, SUCCESSES[success])
        return board


def run_to_start_from(init: str, seed: int) -> RunFolder:
    """Return the run ``init``, or its run with this seed if it is an experiment of a comparison."""
    if (run := RunFolder(init)).config.exists() or not any(run.path.glob("seed-*")):
        return run
    if not (run := RunFolder(run.path / f"seed-{seed}")).model.exists():
        raise UsageError(f"{init} has no agent of seed {seed} to start from. Train that seed there first.")
    return run


def as_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="replace")


def write_rows(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(as_csv(map(as_cell, row) for row in (header, *rows)))


def read_numbers(path: Path, kind: type) -> list[Any]:
    if not path.exists():
        return []
    header, *rows = [row for row in csv.reader(io.StringIO(read_text(path))) if any(row)] or [[]]
    try:
        return [tuple(kind(cell) for cell, _ in zip(row, header, strict=True)) for row in rows]
    except ValueError as error:
        count = f"{len(header)} {'whole ' * (kind is int)}"
        raise UsageError(f"{path} is damaged: each row should hold {count}numbers.") from error


class EpisodeWriter:
    """Keeps episodes.csv level with a board. The first write starts it again, without episodes after the checkpoint."""

    def __init__(self, path: Path, board: Scoreboard) -> None:
        self._path, self._board = path, board
        self._rows = self._bytes = 0
        self._header: list[str] = []

    def catch_up(self) -> None:
        board = self._board
        if self._bytes and self._rows == len(board):
            return
        header = [*_NUMBERS, _PLAYER, *[_SUCCESS] * board.has_success, *(f"info.{key}" for key in board.info_keys)]
        if header == self._header:
            self._append(data := as_csv(self._rows_from(self._rows)))
            self._bytes += len(data)
        else:  # a column appears with its first value
            with replacing(self._path) as draft:
                size = draft.write_bytes(as_csv([header, *self._rows_from(0)]))
            self._header, self._bytes = header, size
        self._rows = len(board)

    def _rows_from(self, first: int) -> Iterator[list[Any]]:
        board = self._board
        for number, episode in enumerate(board.episodes[first:], start=first + 1):
            success = [int(bool(episode.success))] * board.has_success
            yield [number, *episode[:4], *success, *(as_cell((episode.info or {}).get(key)) for key in board.info_keys)]

    def _append(self, data: bytes) -> None:
        with naming(self._path):
            try:
                with self._path.open("ab") as file:
                    file.write(data)
            except OSError:
                os.truncate(self._path, self._bytes)  # half a row would read as another number
                raise
