"""What one training run costs a trial. Lower is better."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sb3_explore.experiments.runs.coverage import CoverageCallback
from sb3_explore.experiments.runs.learning import Learner, share_spent
from sb3_explore.experiments.runs.scores import Scoreboard, make_board
from sb3_explore.experiments.settings import Settings

#: A run reports this many times, at even shares of its budget.
REPORTS = 4
_TIE_BREAKER = 1e-6
_STEPS_BETWEEN_LOOKS = 8


def cost(settings: Settings, board: Scoreboard, cells_visited: int) -> float:
    """Return the episodes (or steps) that the run took to its target.

    A run that fell short costs between one and two budgets, the more the further short. With no target, the cost is
    minus the mean return of all episodes. Runs that are otherwise alike, as those that never saw a reward are, rank
    by how many cells they visited.
    """
    if board.solved_at is not None:
        return board.solved_at if settings.episodes else board.timesteps[board.solved_at - 1]
    tie_breaker = _TIE_BREAKER * cells_visited / (cells_visited + 100)
    target = board.target_score
    if target is None:
        return -float(np.mean(board.episode_scores)) - tie_breaker if len(board) else np.inf
    if not len(board):
        return 2 * settings.budget - tie_breaker
    best = board.best_score
    gap = max(target - (np.mean(board.episode_scores) if best is None else best), 0)
    return float(settings.budget * (1 + gap / (gap + (abs(target) / 4 or 1))) + _TIE_BREAKER - tie_breaker)


def run_cost(settings: Settings, seed: int, report: Callable[[int, float], None] = lambda *_: None) -> float:
    """Train with ``seed`` and return the cost. On the way, call ``report`` with each share's number and cost so far."""
    settings = replace(settings, seed=seed, stop_when_solved=settings.has_target)
    board = make_board(settings.to_table())
    watch = _Watch(settings, board, report)
    with Learner(settings) as learner:
        learner.learn(board, [watch])
    watch.report_up_to(REPORTS)
    return watch.cost()


class _Watch(CoverageCallback):
    def __init__(self, settings: Settings, board: Scoreboard, report: Callable[[int, float], None]) -> None:
        super().__init__()
        self._settings, self._board, self._report = settings, board, report
        self._reported = 0

    def _on_step(self) -> bool:
        super()._on_step()
        if self.n_calls % _STEPS_BETWEEN_LOOKS == 0:
            spent = share_spent(self._settings, self._board, self.num_timesteps)
            self.report_up_to(min(int(spent * REPORTS), REPORTS - 1))
        return True

    def report_up_to(self, shares: int) -> None:
        for share in range(self._reported, shares):
            self._reported += 1
            self._report(share, self.cost())

    def cost(self) -> float:
        return cost(self._settings, self._board, self.count_cells().cells)
