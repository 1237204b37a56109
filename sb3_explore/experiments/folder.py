"""The files of a run folder."""

import csv
import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from sb3_explore.errors import UsageError, check_number
from sb3_explore.experiments.scores import Scoreboard
from sb3_explore.experiments.tables import NONE, Table, read_table, read_text
from sb3_explore.files import replacing

FORMAT_VERSION = 1
_COLUMNS = ("episode", "return", "length", "timesteps")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.episodes = self.path / "episodes.csv"
        self.summary = self.path / "summary.json"
        self.model = self.path / "model.zip"
        self.normalizer = self.path / "vecnormalize.pkl"
        self.checkpoint = self.path / "checkpoint.zip"
        self._is_new = False

    def claim(self, figures: list[Path]) -> None:
        """Take the folder for a new run, unless that would overwrite anything."""
        files = [self.config, self.episodes, self.summary, self.model, self.normalizer, self.checkpoint, *figures]
        try:
            if taken := next((file for file in files if file.exists()), None):
                raise UsageError(f"{self.path} already holds {taken.name}. Choose another --out, or pass --resume.")
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self.config.touch(exist_ok=False)  # fails for the later of two runs that start together
        except OSError as error:
            raise UsageError(f"Cannot start a run in {self.path}: {error.strerror}.") from error

    def release(self) -> None:
        """Undo :meth:`claim`, for a run that failed with nothing to keep."""
        self.config.unlink()
        self.episodes.unlink(missing_ok=True)
        if self._is_new:
            with suppress(OSError):  # something else has been written there
                self.path.rmdir()

    def read_config(self) -> Table:
        if not self.config.is_file():
            raise UsageError(f"{self.path} is not a run folder: it has no {self.config.name}.")
        if self.summary.exists() and (version := self.read_summary()["format_version"]) > FORMAT_VERSION:
            raise UsageError(f"{self.path} has format version {version}. Upgrade sb3-explore to open it.")
        config = read_table(self.config)
        for key in ("algorithm", "exploration", "env"):
            if key not in config:
                raise UsageError(f"{self.config} is damaged: it names no {key}.")
        return config

    def read_summary(self) -> dict[str, Any]:
        try:
            summary = json.loads(read_text(self.summary))
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.summary} is damaged: {error}.") from error
        if not (isinstance(summary, dict) and isinstance(summary.get("format_version"), int)):
            raise UsageError(f"{self.summary} is damaged: it has no whole number as its format_version.")
        return summary

    def write_summary(self, summary: dict[str, Any]) -> None:
        with replacing(self.summary) as draft:
            draft.write_text(
                json.dumps({"format_version": FORMAT_VERSION} | summary, indent=2) + "\n", encoding="utf-8"
            )

    def read_episodes(self) -> Scoreboard:
        config = self.read_config()
        keys = (key for key in ("target_return", "target_length") if config.get(key, NONE) != NONE)
        board = Scoreboard(**{key: check_number(f"{key} in {self.config}", config[key]) for key in keys})
        reader = csv.reader(io.StringIO(read_text(self.episodes)))
        rows = (row for row in ([cell.strip().lower() for cell in row] for row in reader) if any(row))
        header = next(rows, [])
        if missing := [name for name in _COLUMNS if name not in header]:
            raise UsageError(
                f"{self.episodes} has no column {missing[0]!r}. It must be comma-separated and start with "
                f"{','.join(_COLUMNS)}, not {','.join(header)[:80]!r}."
            )
        for row in rows:
            try:
                episode, episode_return, length, timesteps = (float(row[header.index(name)]) for name in _COLUMNS)
                if episode != len(board) + 1 or any(row[len(header) :]) or not math.isfinite(episode_return):
                    raise ValueError
                board.add(episode_return, int(length), int(timesteps))
            except (ValueError, IndexError, OverflowError) as error:
                raise UsageError(
                    f"Line {reader.line_num} of {self.episodes} should hold episode {len(board) + 1} as four numbers, "
                    f"not {','.join(row)!r}."
                ) from error
        return board

    @contextmanager
    def writing_episodes(self, board: Scoreboard) -> Iterator["EpisodeWriter"]:
        """Start the file again from ``board``, which drops any episodes after the checkpoint, and keep it open."""
        with replacing(self.episodes) as draft, draft.open("w", encoding="utf-8") as file:
            file.write(",".join(_COLUMNS) + "\n")
            EpisodeWriter(file, board, written=0).catch_up()
        with self.episodes.open("a", encoding="utf-8") as file:
            yield EpisodeWriter(file, board, written=len(board))


class EpisodeWriter:
    def __init__(self, file: TextIO, board: Scoreboard, written: int) -> None:
        self._file, self._board = file, board
        self.written = written

    def catch_up(self) -> None:
        board = self._board
        for index in range(self.written, len(board)):
            self._file.write(f"{index + 1},{board.returns[index]!r},{board.lengths[index]},{board.timesteps[index]}\n")
        self._file.flush()
        self.written = len(board)
