"""Keeping a run's best agent, judged by the training episodes just before and after it.

The episodes before it are not enough. A running average peaks at the moment when a policy collapses, so the agent at
its peak is often the first bad one. Judging by training episodes takes no extra steps and no second environment.
"""

import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from statistics import fmean

from sb3_explore.experiments.runs.agents import SavedAgent, reading
from sb3_explore.experiments.runs.folder import AgentFiles
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard

_LEAST_REACH = 3
# Inside the model's zip, so that it cannot get out of step with the agent. SB3 ignores it.
_RECORD = "best.json"


@dataclass
class _Record:
    """An agent's mean score over the episodes from ``start`` up to ``stop``."""

    start: int
    stop: int
    score: float


class BestAgent:
    """Takes a candidate every so often, and keeps it once the episodes around it match or beat the best one's.

    :param snapshot: returns the agent as it is now
    :param is_erratic: the policy can change a lot from one episode to the next, as an argmax over Q-values does.
        A candidate is then taken only between two episodes that are at least as good as the recent average.
    """

    def __init__(
        self, files: AgentFiles, board: Scoreboard, snapshot: Callable[[], SavedAgent], is_erratic: bool
    ) -> None:
        self._files, self._board, self._snapshot = files, board, snapshot
        self._is_erratic, self._seen = is_erratic, len(board)
        self._record = self._read_record()
        self._unwritten: SavedAgent | None = None
        self._candidate: tuple[int, SavedAgent] | None = None
        self._next_at = len(board) + _LEAST_REACH
        if self._record is None and len(board):  # a run from before best agents were kept
            self.finish(snapshot())

    @property
    def _reach(self) -> int:
        """A short run is judged on few episodes. A long one has many candidates, and needs more to rule out luck."""
        return min(max(len(self._board) // 8, _LEAST_REACH), WINDOW // 2)

    def _around(self, episode: int) -> _Record:
        start = max(episode - self._reach, 0)
        scores = self._board.episode_scores[start : start + 2 * self._reach]
        return _Record(start, start + len(scores), fmean(scores))

    def _best_score(self) -> float:
        if (record := self._record) is None:
            return -math.inf
        # If a resumed run has dropped those episodes, only the stored score is left of them.
        if (
            len(self._board) < record.stop
            or fmean(self._board.episode_scores[record.start : record.stop]) != record.score
        ):
            return record.score
        return self._around((record.start + record.stop) // 2).score  # on as many episodes as its rival

    def _judge(self, episode: int, agent: SavedAgent) -> None:
        if (record := self._around(episode)).score >= self._best_score():
            self._record, self._unwritten = record, agent

    def _speaks_against(self, episode: int) -> bool:
        """Tell whether this episode, counted from 0, rules out the agents on either side of it."""
        if not self._is_erratic:
            return False
        recent = self._board.episode_scores[max(episode - self._reach, 0) : episode + 1]
        return recent[-1] < min(fmean(recent), max(recent))  # the mean of equal scores can round upwards

    def update(self) -> None:
        """Call this between rollouts."""
        episodes = len(self._board)
        if episodes == self._seen:
            return
        if self._candidate is not None and self._candidate[0] == self._seen and self._speaks_against(self._seen):
            self._candidate, self._next_at = None, episodes
        self._seen = episodes
        if episodes >= self._next_at:
            if self._candidate is not None:
                self._judge(*self._candidate)
                self._candidate = None
            if not self._speaks_against(episodes - 1):
                self._candidate = episodes, self._snapshot()
                self._next_at = episodes + max(self._reach, episodes // 20)

    def finish(self, last: SavedAgent) -> None:
        """Judge the last agent too. No episodes follow it, so it is judged by twice as many before it."""
        episodes = len(self._board)
        if self._candidate is not None and episodes >= self._candidate[0] + self._reach:
            self._judge(*self._candidate)
        if episodes and (self._record is None or not self._speaks_against(episodes - 1)):
            self._judge(episodes - self._reach, last)

    def write(self, last: SavedAgent | None) -> None:
        """Write the best agent if it has changed, or ``last`` while none has been judged."""
        if self._record is None:
            if last is not None:
                last.write(self._files)
        elif self._unwritten is not None:
            file = io.BytesIO(self._unwritten.model)
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr(_RECORD, json.dumps(asdict(self._record)))
            self._unwritten._replace(model=file.getvalue()).write(self._files)
            self._unwritten = None

    def _read_record(self) -> _Record | None:
        if not self._files.model.exists():
            return None
        with reading(self._files.model), zipfile.ZipFile(self._files.model) as archive:
            return _Record(**json.loads(archive.read(_RECORD))) if _RECORD in archive.namelist() else None
