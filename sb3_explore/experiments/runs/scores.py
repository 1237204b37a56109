"""Episodes, their running average, the score, and every rule for when a run counts as solved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from sb3_explore.errors import check_integer, check_number
from sb3_explore.experiments.settings import TARGETS
from sb3_explore.experiments.settings.tables import NONE

#: The running average is over this many episodes, and only full windows count.
WINDOW = 100
#: Who plays an episode. Where there is only one policy, it is the agent.
AGENT, EXPLORER = PLAYERS = ("agent", "explorer")


def mean_so_far(values: Sequence[float], window: int = WINDOW) -> np.ndarray:
    """Return the running average at each episode, with shorter windows at the start so that short runs show too."""
    sums, ends = np.cumsum([0.0, *values]), np.arange(1, len(values) + 1)
    return (sums[ends] - sums[np.maximum(ends - window, 0)]) / np.minimum(ends, window)


def mountain_car_score(best_running_average: float | None, episodes: int, budget: int) -> float:
    """Return min((best + 200)/90, 1) × min(budget/episodes, 1), or 0 before the first full window."""
    if best_running_average is None:
        return 0.0
    return min(max((best_running_average + 200) / 90, 0.0), 1.0) * min(budget / episodes, 1.0)


class Episode(NamedTuple):
    total_reward: float
    length: int
    #: The run's steps at its end, those of both players.
    timesteps: int
    player: str
    #: None if the task did not say.
    success: bool | None = None
    #: What the user logs of its last ``info``.
    info: dict[str, float | str] | None = None


def success_in(info: Mapping[str, Any]) -> bool | None:
    """Return what an episode's last ``info`` says, in SB3's word or in Meta-World's."""
    value = info.get("is_success", info.get("success"))
    return None if value is None else bool(np.all(value))


def _plain(value: Any) -> float | str:
    value = value.item() if isinstance(value, np.generic | np.ndarray) and value.size == 1 else value
    return +value if isinstance(value, int | float) else str(value)  # the plus makes True a 1


def ended_episodes(step: Mapping[str, Any], timesteps: int, info_keywords: Sequence[str] = ()) -> Iterator[Episode]:
    """Yield the episodes that end on a step, from a callback's ``locals``."""
    exploring = step.get("exploring")  # stock algorithms have none
    for env, info in enumerate(step["infos"]):
        if "episode" in info and step["dones"][env]:  # a lost life is done too
            player = EXPLORER if exploring is not None and exploring[env] else AGENT
            logged = {key: _plain(info[key]) for key in info_keywords if info.get(key) is not None}
            yield Episode(
                info["episode"]["r"], info["episode"]["l"], timesteps, player, success_in(info), logged or None
            )


@dataclass
class PlayerRecord:
    """One player's episodes, of which there may be none."""

    #: Each episode's place among those of both players, from 1.
    numbers: list[int] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    timesteps: list[int] = field(default_factory=list)
    #: Many tasks speak only of a success, so silence is a failure.
    successes: list[bool] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def mean_return(self) -> float | None:
        """Over the last window, or over all episodes while there are fewer."""
        return fmean(self.returns[-WINDOW:]) if self else None

    @property
    def mean_length(self) -> float | None:
        return fmean(self.lengths[-WINDOW:]) if self else None


@dataclass
class Scoreboard:
    """The finished episodes of a run. It is solved once the agent's mean return, length or success is on target.

    What is spent counts both players: ``len(board)``, ``episodes`` and the number in ``solved_at``. What is achieved
    is the agent's. The board has no returns of its own, so that a reader must choose ``agent`` or ``explorer``.

    :param target_window: how many of the agent's episodes that mean is over
    :param target_share: in place of a mean, it is solved once more than this share of all episodes reach the target.
        That is bsuite's rule, which counts the explorer's episodes too.
    """

    target_return: float | None = None
    target_length: float | None = None
    target_window: int = WINDOW
    target_share: float | None = None
    target_success: float | None = None
    episodes: list[Episode] = field(default_factory=list, init=False)
    agent: PlayerRecord = field(default_factory=PlayerRecord, init=False)
    explorer: PlayerRecord = field(default_factory=PlayerRecord, init=False)
    #: The agent's best running averages.
    best_return: float | None = field(default=None, init=False)
    best_length: float | None = field(default=None, init=False)
    best_success: float | None = field(default=None, init=False)
    #: Whether any episode has said if it succeeded.
    has_success: bool = field(default=False, init=False)
    #: The keys that any episode has logged.
    info_keys: list[str] = field(default_factory=list, init=False)
    solved_at: int | None = field(default=None, init=False)
    _episodes_at_target: int = field(default=0, init=False)

    def __len__(self) -> int:
        return len(self.episodes)

    def add(
        self,
        episode_return: float,
        length: int,
        timesteps: int,
        player: str = AGENT,
        success: bool | None = None,
        info: dict[str, float | str] | None = None,
    ) -> None:
        if player not in PLAYERS:
            raise ValueError(f"The player must be {AGENT} or {EXPLORER}, not {player!r}.")
        self.episodes.append(
            episode := Episode(float(episode_return), int(length), int(timesteps), player, success, info)
        )
        self.has_success |= success is not None
        self.info_keys += [key for key in info or () if key not in self.info_keys]
        record = self.agent if player == AGENT else self.explorer
        record.numbers.append(len(self))
        record.returns.append(episode.total_reward)
        record.lengths.append(episode.length)
        record.timesteps.append(episode.timesteps)
        record.successes.append(bool(success))
        if player == AGENT and len(record) >= WINDOW:
            mean_return, mean_length = fmean(record.returns[-WINDOW:]), fmean(record.lengths[-WINDOW:])
            self.best_return = max(mean_return, -math.inf if self.best_return is None else self.best_return)
            self.best_length = min(mean_length, self.best_length or math.inf)
            if self.has_success:
                self.best_success = max(fmean(record.successes[-WINDOW:]), self.best_success or 0.0)
        if self.solved_at is None and self._is_solved_by(episode):
            self.solved_at = len(self)

    def _is_solved_by(self, episode: Episode) -> bool:
        if (target := self.target_score) is None:
            return False
        if self.target_share is not None:
            self._episodes_at_target += self.score(episode.total_reward, episode.length, episode.success) >= target
            return self._episodes_at_target > self.target_share * len(self)
        sign, values = self._judged(self.agent.returns, self.agent.lengths, self.agent.successes)
        return len(values) >= self.target_window and sign * fmean(values[-self.target_window :]) >= target

    @property
    def solved_at_step(self) -> int | None:
        return None if self.solved_at is None else self.episodes[self.solved_at - 1].timesteps

    @property
    def total_length(self) -> int:
        """The steps of all finished episodes, as the environment counts them: an action that is repeated is several."""
        return sum(self.agent.lengths) + sum(self.explorer.lengths)

    @property
    def explorer_share(self) -> float | None:
        """The explorer's part of :attr:`total_length`."""
        return sum(self.explorer.lengths) / total if (total := self.total_length) else None

    @property
    def success_rate(self) -> float | None:
        """The agent's, over the last window, or over all its episodes while there are fewer."""
        return fmean(self.agent.successes[-WINDOW:]) if self.has_success and self.agent else None

    @property
    def measure(self) -> str:
        """What the run is judged by, in words."""
        return self._judged("return", "length", "success rate")[1]

    def _judged(self, of_return: Any, of_length: Any, of_success: Any) -> tuple[int, Any]:
        """Pick the one that the target is about, with the sign that makes more of it better."""
        if self.target_success is not None:
            return 1, of_success
        return (1, of_return) if self.target_length is None else (-1, of_length)

    def score(self, episode_return: float, length: float, success: float | None = None) -> float:
        """Return what an episode is judged by, the higher the better: its return, minus its length, or its success."""
        sign, value = self._judged(episode_return, length, success or 0)
        return sign * value

    def scores(self, returns: Any, lengths: Any, successes: Any = None) -> list[float]:
        return list(map(self.score, returns, lengths, repeat(None) if successes is None else successes))

    @property
    def agent_scores(self) -> Sequence[float]:
        return self.scores(self.agent.returns, self.agent.lengths, self.agent.successes)

    @property
    def best_score(self) -> float | None:
        """The best running average of :attr:`agent_scores`."""
        sign, best = self._judged(self.best_return, self.best_length, self.best_success)
        return best and sign * best

    @property
    def target_score(self) -> float | None:
        sign, target = self._judged(self.target_return, self.target_length, self.target_success)
        return target and sign * target


def make_board(settings: Mapping[str, Any]) -> Scoreboard:
    """Return an empty board that is judged by the target in a table of settings."""
    keys = [key for key in (*TARGETS, "target_share") if settings.get(key, NONE) != NONE]
    targets = {key: check_number(key, settings[key]) for key in keys}
    return Scoreboard(**targets, target_window=check_integer("target_window", settings.get("target_window", WINDOW)))
