"""Who plays each episode, the agent or the explorer. docs/two-policies.md has the rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import add
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

#: The explorer's share while the agent's returns are all alike, while they are stuck, and while that is in doubt.
FLAT_SHARE, STUCK_SHARE, UNSURE_SHARE = 0.9, 0.75, 0.25
#: Two windows of this many are the least that is compared.
LEAST_EPISODES = 4
# In standard errors.
_CLEAR_GAIN = 2.0
# In ranges of the agent's returns.
_LARGE_GAIN, _LARGE_ERROR = 0.1, 0.02
_LATEST_EPISODES, RECENT_EPISODES = 100, 20
_DEVIATIONS_OF_A_FIND = 3
_EPISODES_AFTER_FIND = 16
_MOST_EPISODES = 2048
_LEAST_TURN_LIMIT = 1000


def explorer_share(steps: np.ndarray, returns: np.ndarray) -> float:
    """Compare the agent's returns in the last quarter of its steps with those in the quarter before.

    A gain that is clear and large cuts the share to a third, and so does an error large enough to hide one.

    :param steps: how many the agent had taken when each of its episodes ended
    """
    if len(returns) < 2 * LEAST_EPISODES:
        return UNSURE_SHARE
    ordered = np.sort(returns)
    if ordered[0] == ordered[-1]:
        return FLAT_SHARE
    first, middle = steps.searchsorted([steps[-1] / 2, steps[-1] * 3 / 4]).tolist()
    middle = max(min(middle, len(steps) - LEAST_EPISODES), LEAST_EPISODES)
    first = min(first, middle - LEAST_EPISODES)
    recent, spread = _without_extremes(returns[first:].tolist()), ordered.item(-2) - ordered.item(1)
    earlier, later = recent[: middle - first], recent[middle - first :]
    error = _deviation(recent) * math.sqrt(1 / len(earlier) + 1 / len(later))
    if error <= 1e-9 * spread or not spread:
        return STUCK_SHARE
    clear_gain = max(_CLEAR_GAIN * error, _LARGE_GAIN * spread)
    signs = (fmean(later) - fmean(earlier)) / clear_gain, error / spread / _LARGE_ERROR
    return STUCK_SHARE * (UNSURE_SHARE / STUCK_SHARE) ** sum(min(max(sign, 0), 1) for sign in signs)


def _without_extremes(returns: list[float]) -> list[float]:
    """Count the best and the worst as the next ones, so that one lucky or unlucky episode changes nothing."""
    _, low, *_, high, _ = sorted(returns)
    return [low if value < low else high if value > high else value for value in returns]


def _deviation(values: Sequence[float]) -> float:
    return math.dist(values, [fmean(values)] * len(values)) / math.sqrt(len(values))


def return_to_beat(latest: Sequence[float]) -> float:
    """Return what an episode of the explorer's must beat to be a find, and not the luck that the agent has too."""
    if len(latest) < 2 * LEAST_EPISODES:
        return math.inf
    recent = latest[-RECENT_EPISODES:]
    return max(sorted(latest)[-2], fmean(recent) + _DEVIATIONS_OF_A_FIND * _deviation(recent))


class Turn(NamedTuple):
    """An episode that has just ended, or the part of a very long one that one policy has played."""

    env: int
    is_explorers: bool
    total_reward: float


@dataclass(eq=False)
class Turns:
    """Hands each environment to the agent or the explorer, so that the explorer gets its ``share`` of the steps.

    The fields are saved with the model. The rest is about the running episodes, and :meth:`start` sets it.
    """

    share: float = UNSURE_SHARE
    agent_steps: int = 0
    agent_turns: int = 0
    #: The returns of the agent's latest turns.
    latest: list[float] = field(default_factory=list)
    #: For every ``stride``-th of its turns, the agent's steps by the end and the return.
    history: list[tuple[int, float]] = field(default_factory=list)
    stride: int = 1
    #: The agent has until this turn to learn from the explorer's latest find.
    learns_until: int = 0
    #: How many steps the explorer has had less than its share.
    owed: float = 0.0
    longest_episode: int = 0

    @property
    def has_found(self) -> bool:
        """Whether the explorer has ever made a find."""
        return self.learns_until > 0

    def start(self, n_envs: int) -> None:
        """Begin with new episodes in so many environments."""
        self._sums, self._clock, self._is_monitored = [0.0] * n_envs, 0, False
        self._turn_starts, self._episode_starts = [0] * n_envs, [0] * n_envs
        self._judged_at = 0
        #: Where the explorer acts now, and where it has had a hand in the running episode.
        self.acting = self.exploring = np.zeros(n_envs, bool)
        self._hand_over(list(range(n_envs)), is_new_episode=True)

    def step(self, rewards: np.ndarray, ended: list[int], infos: Any) -> list[Turn]:
        """Note a step of all environments, and return the turns that it ends.

        :param ended: the environments that are done
        """
        # On a few numbers, lists are quicker than NumPy.
        self._sums = list(map(add, self._sums, rewards.tolist()))
        self._clock += 1
        self.owed += self._owed_per_step
        self.agent_steps += self._n_agents
        if not ended:
            return []
        # A lost life is done too, but its monitor's episode goes on.
        self._is_monitored |= any("episode" in infos[env] for env in ended)
        ended = [env for env in ended if "episode" in infos[env] or not self._is_monitored]
        for env in ended:
            self.longest_episode = max(self.longest_episode, self._clock - self._episode_starts[env])
            self._episode_starts[env] = self._clock
        return self._end_turns(ended, is_new_episode=True)

    def end_long_turns(self) -> list[Turn]:
        """End the turns that are far longer than any episode so far, or a task with no end would have one player."""
        if self._clock - min(self._turn_starts) <= _LEAST_TURN_LIMIT:
            return []
        earliest = self._clock - max(2 * self.longest_episode, _LEAST_TURN_LIMIT)
        envs = [env for env, start in enumerate(self._turn_starts) if start < earliest]
        return self._end_turns(envs, is_new_episode=False) if envs else []

    def _end_turns(self, envs: list[int], is_new_episode: bool) -> list[Turn]:
        turns = [Turn(env, self.acting.item(env), self._sums[env]) for env in envs]
        for env, is_explorers, total_reward in turns:
            self._sums[env], self._turn_starts[env] = 0, self._clock
            if not is_explorers:
                self._add_agents(total_reward)
            elif total_reward > return_to_beat(self.latest):
                self.learns_until = self.agent_turns + _EPISODES_AFTER_FIND
        self._hand_over(envs, is_new_episode)
        return turns

    def _add_agents(self, total_reward: float) -> None:
        self.latest.append(total_reward)
        del self.latest[:-_LATEST_EPISODES]
        if self.agent_turns % self.stride == 0:
            self.history.append((self.agent_steps, total_reward))
        if len(self.history) > _MOST_EPISODES:
            self.history, self.stride = self.history[::2], 2 * self.stride
        self.agent_turns += 1

    def _hand_over(self, envs: list[int], is_new_episode: bool) -> None:
        if self.agent_steps >= 1.02 * self._judged_at:  # so that short episodes cost no more than long ones
            steps, returns = np.fromiter(chain.from_iterable(self.history), float).reshape(-1, 2).T
            self._by_rule, self._judged_at = explorer_share(steps, returns), self.agent_steps
        self.share = min(self._by_rule, UNSURE_SHARE) if self.agent_turns < self.learns_until else self._by_rule
        # New arrays, since callbacks may keep the old ones.
        acting, exploring, length = self.acting.tolist(), self.exploring.tolist(), self.longest_episode
        length, n_envs = length or _LEAST_TURN_LIMIT, len(acting)
        self.owed = min(max(self.owed, -n_envs * length), n_envs * length)
        # Episodes that start together would otherwise all go to the player who is behind.
        wanted = self.share * n_envs + self.owed / length - sum(acting) + sum(acting[env] for env in envs)
        for rank, env in enumerate(envs):
            acting[env] = rank + 0.5 <= wanted
            exploring[env] = acting[env] or (exploring[env] and not is_new_episode)
        self.acting, self.exploring = np.array(acting, bool), np.array(exploring, bool)
        self._n_agents, self._owed_per_step = n_envs - sum(acting), self.share * n_envs - sum(acting)
        #: Whether it is the explorer, for each policy that acts somewhere.
        self.players = sorted(set(acting))
