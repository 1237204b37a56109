"""Choosing a run's best agent. Training episodes nominate a few candidates, and at the end those play the last agent.

Training episodes cannot decide. They follow luck, exploration and any drift in the task as much as the agent.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, repeat
from statistics import fmean, stdev
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_explore.core.bonus import derive_seed
from sb3_explore.experiments.runs.agents import AgentSnapshot, reading
from sb3_explore.experiments.runs.evaluation import Successes, evaluation_envs, play_in
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.interrupts import raise_if_stop_requested
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard
from sb3_explore.experiments.settings import Settings

#: Judging takes up to this share of the run's steps. To finish its first rounds, a short run may take the larger one.
SHARE, LARGEST_SHARE = 0.04, 0.15
#: In a round, each agent plays one episode from the same seed.
FEWEST_ROUNDS, MOST_ROUNDS = 3, 50
# Where rewards are rare, the first rounds are often ties.
_ROUNDS_TO_LEAD = 10
_LEAST_REACH = 3


class Candidates:
    """Copies the agent every so often, and keeps the copies around which its own training episodes went best."""

    def __init__(self, folder: RunFolder, settings: Settings, board: Scoreboard) -> None:
        self._folder, self._scores, self._episodes = folder, board.scores, board.agent
        self._next_at = len(self._episodes) + _LEAST_REACH
        #: By the step at which each was copied.
        self.agents: dict[int, AgentSnapshot] = {}
        for files in [folder.best, *folder.find_candidates()] if len(self._episodes) else ():
            if files.model.exists():
                with reading(files.model):
                    agent = AgentSnapshot.read(files, settings)
                    self.agents[agent.timesteps] = agent

    @property
    def _reach(self) -> int:
        """How many episodes on each side speak for a copy. A running average peaks just as a policy collapses."""
        return min(max(len(self._episodes) // 8, _LEAST_REACH), WINDOW // 2)

    def _around(self, timesteps: int) -> slice:
        episode = bisect_right(self._episodes.timesteps, timesteps)
        return slice(max(episode - self._reach, 0), episode + self._reach)

    def lengths_around(self, timesteps: int) -> list[int]:
        return self._episodes.lengths[self._around(timesteps)]

    def _merit(self, timesteps: int) -> tuple[float, int]:
        """Return a trimmed mean, which a rare jackpot does not move. A tie goes to the later copy."""
        own, around = self._episodes, self._around(timesteps)
        scores = sorted(self._scores(own.returns[around], own.lengths[around], own.successes[around]))
        trim = math.ceil(len(scores) / 20) if len(scores) > 2 else 0
        return fmean(scores[trim : len(scores) - trim]), timesteps

    def nominate(self, timesteps: int) -> list[int]:
        """Return the two most promising copies from before this step, and the next from the run's second half.

        Where a cost grows with time, the earliest copies look best.
        """
        ranked = sorted((step for step in self.agents if step != timesteps), key=self._merit, reverse=True)
        return ranked[:2] + [step for step in ranked[2:] if 2 * step >= timesteps][:1]

    def update(self, timesteps: int, snapshot: Callable[[], AgentSnapshot]) -> None:
        """Call this between rollouts. The copies come ever more seldom, so that their cost is logarithmic."""
        if (episodes := len(self._episodes)) >= self._next_at:
            self.agents = {step: self.agents[step] for step in self.nominate(timesteps)} | {timesteps: snapshot()}
            self._next_at = episodes + max(self._reach, episodes // 10)

    def write(self, last: AgentSnapshot) -> None:
        """Store the candidates for a resumed run. Until they are judged, ``last`` stands as the best agent."""
        wanted = {self._folder.candidate(step): agent for step, agent in self.agents.items()}
        for files, agent in wanted.items():
            if not files.model.exists():
                agent.write(files)
        self._folder.remove_candidates(but=wanted)
        last.write(self._folder.best)  # only now, since a candidate may have been the best so far


@dataclass
class _Player:
    timesteps: int
    agent: AgentSnapshot
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    steps: int = 0


class _OutOfSteps(Exception):
    """An episode is far longer than those of training were."""


class Judge:
    """Has candidates play on the same seeds as the last agent, which is kept unless one of them is shown better.

    They share one copy of the environment, so close those of training first.
    """

    def __init__(self, settings: Settings, board: Scoreboard, last: AgentSnapshot) -> None:
        self._settings, self._board = settings, board
        self._last = self._kept = _Player(last.timesteps, last)
        self._rivals: list[_Player] = []

    @property
    def _steps(self) -> int:
        return sum(player.steps for player in [self._last, *self._rivals])

    @property
    def best(self) -> AgentSnapshot:
        return self._kept.agent

    def report(self) -> dict[str, Any]:
        """Return what the summary says of the best agent. The last agent is the first of the candidates."""
        candidates = [
            {
                "timesteps": player.timesteps,
                "episodes": len(player.returns),
                "mean_return": fmean(player.returns),
                "mean_length": fmean(player.lengths),
            }
            | ({"success_rate": fmean(player.successes)} if self._board.has_success else {})
            for player in [self._last, *self._rivals]
            if player.returns
        ]
        return {"timesteps": self._kept.timesteps, "judging_steps": self._steps, "candidates": candidates}

    def judge(self, candidates: Candidates) -> None:
        now = self._last.timesteps
        lengths = {step: candidates.lengths_around(step) for step in [now, *candidates.nominate(now)]}
        budget = max(now, self._board.total_length)  # lengths count each repeat of an action
        self._rivals = [_Player(step, candidates.agents[step]) for step in _affordable(lengths, budget)]
        if not self._rivals:
            return
        # Where the task has no time limit, an agent that walks in circles must not use up the steps.
        step_limit = 2 * max(max(around) for around in lengths.values())
        with closing(evaluation_envs(self._settings, 1, step_limit)) as venv, suppress(_OutOfSteps):
            agents = {player.timesteps: player.agent for player in [self._last, *self._rivals]}
            self._race({step: agent.load(self._settings, venv, with_bonus=False) for step, agent in agents.items()})
        winners = [rival for rival in self._rivals if is_shown_better(self._leads(rival))]
        self._kept = max(winners, key=lambda rival: fmean(self._leads(rival)), default=self._last)

    def _race(self, models: Mapping[int, BaseAlgorithm]) -> None:
        """Play rounds. After the first few, only the rivals that lead the last agent go on."""
        rivals = self._rivals
        for index in range(MOST_ROUNDS):
            if index >= FEWEST_ROUNDS:
                leading = [rival for rival in rivals if fmean(self._leads(rival)) > 0]
                rivals = leading if leading or index >= _ROUNDS_TO_LEAD else rivals
                of_a_round = sum(player.steps for player in [self._last, *rivals]) / index
                if not rivals or self._steps + of_a_round > SHARE * self._last.timesteps:
                    return
            seed = derive_seed(derive_seed(self._settings.seed, stream=1), stream=index)  # not those of evaluate
            # In turns, so that a drift in the task favours nobody.
            for player in [self._last, *rivals][:: -1 if index % 2 else 1]:
                model = models[player.timesteps]
                model.set_random_seed(seed)  # its environment's too
                noted = Successes(partial(self._count, player))
                returns, lengths = play_in(model, model.env, self._settings, 1, on_step=noted)
                player.successes += map(bool, noted.said)
                player.returns += returns.tolist()
                player.lengths += lengths.tolist()

    def _count(self, player: _Player) -> None:
        raise_if_stop_requested()
        player.steps += 1
        if self._steps > LARGEST_SHARE * self._last.timesteps:
            raise _OutOfSteps

    def _leads(self, rival: _Player) -> list[float]:
        """Return by how much it beat the last agent, in each round that both have played."""
        own, last = (self._board.scores(each.returns, each.lengths, each.successes) for each in (rival, self._last))
        return [first - second for first, second in zip(own, last, strict=False)]


def _affordable(lengths: Mapping[int, Sequence[int]], budget: int) -> list[int]:
    """Return the candidates whose first rounds the run can pay for.

    :param lengths: of the agent's episodes around the last agent, and then around each candidate, the best first
    """
    costs = accumulate(FEWEST_ROUNDS * fmean(around or [math.inf]) for around in lengths.values())
    shares = chain([0, LARGEST_SHARE], repeat(SHARE))  # the last agent is no candidate, and one may cost more
    return [step for step, cost, share in zip(lengths, costs, shares, strict=False) if cost <= share * budget]


def is_shown_better(leads: Sequence[float]) -> bool:
    """Apply a one-sided paired t-test at about 5%. One lucky episode cannot pass it, however large its lead."""
    if (rounds := len(leads)) < FEWEST_ROUNDS:
        return False
    quantile = 1.65 + 2.5 / (rounds - 1)  # within 7% of Student's
    return fmean(leads) > quantile * stdev(leads) / math.sqrt(rounds)
