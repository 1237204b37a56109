"""What one training run costs a trial. Lower is better."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import numpy as np

from sb3_explore.experiments.comparing.jobs import EVALUATION_EPISODES
from sb3_explore.experiments.comparing.results import played_scores
from sb3_explore.experiments.runs.coverage import CoverageCallback
from sb3_explore.experiments.runs.evaluation import play
from sb3_explore.experiments.runs.learning import Learner, share_spent
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard, make_board
from sb3_explore.experiments.settings import Settings

#: A run reports this many times, at even shares of its budget.
REPORTS = 4
# A tie is broken by this share of the cost, so that it outweighs no real difference in any units.
_TIE_BREAKER = 1e-9
# A cost of zero has no share to give, so it gives one of this.
_NEXT_TO_NOTHING = 1e-30
_STEPS_BETWEEN_LOOKS = 8

#: Lets a run's final agent play so many episodes, and returns their returns and their lengths.
Player = Callable[[int], tuple[np.ndarray, np.ndarray]]
#: Takes the number of a share of the budget, the cost so far, and whether it is fair to prune by that cost.
Reporter = Callable[[int, float, bool], None]


def cost(settings: Settings, board: Scoreboard, cells_visited: int, player: Player | None = None) -> float:
    """Return the episodes (or steps) that the run took to its target.

    A run that fell short costs between one and two budgets, the more the further short. With no target, the cost is
    minus the mean return. Runs that are otherwise alike, as those that never saw a reward are, rank by how many cells
    they visited.

    :param player: shows what the run has learned. Without it, training episodes must do, which count the search too.
    """
    if board.solved_at is not None:
        return min(board.solved_at if settings.episodes else board.timesteps[board.solved_at - 1], settings.budget)
    target, tie_breaker = board.target_score, _TIE_BREAKER * cells_visited / (cells_visited + 100)
    if not len(board):
        return np.inf if target is None else 2 * settings.budget * (1 - tie_breaker)
    trained = fmean(board.episode_scores) if target is None or board.best_score is None else board.best_score
    played = None if player is None else fmean(played_scores(settings, *player(min(len(board), EVALUATION_EPISODES))))
    if target is None:
        mean = trained if played is None else played
        return -mean - (abs(mean) or _NEXT_TO_NOTHING) * tie_breaker
    if played is not None and played >= target:
        return settings.budget * (1 - tie_breaker)
    gap = max(target - max(trained, -np.inf if played is None else played), 0)
    return settings.budget * (1 + gap / (gap + (abs(target) / 4 or 1)) + _TIE_BREAKER - tie_breaker)


def rounded(cost: float) -> float:
    """Return a cost as it is shown: to eight digits, whatever its size, which leaves out the tie-breaker."""
    return 0.0 if abs(cost) < _NEXT_TO_NOTHING else float(f"{cost:.8g}")


def count_reached(settings: Settings, costs: Sequence[float]) -> int | None:
    """Return how many of the runs with these costs reached the target, or None if there is no target."""
    return sum(cost <= settings.budget for cost in costs) if settings.has_target else None


def describe_cost(settings: Settings, costs: Sequence[float]) -> str:
    """Say what some runs cost. It is called a time to the target only if all of them got there."""
    mean, reached = f"{rounded(fmean(costs)):.6g}", count_reached(settings, costs)
    if reached is None:
        return f"a cost of {mean} (minus the mean return)"
    if reached == len(costs):
        return f"{mean} {'episodes' if settings.episodes else 'steps'} to the target"
    return f"a cost of {mean} ({reached or 'none'} of {len(costs)} runs reached the target)"


def run_cost(settings: Settings, seed: int, report: Reporter = lambda *_: None, plays: bool = True) -> float:
    """Train with ``seed`` and return the cost.

    :param plays: let the last agent play, unless training reached the target
    """
    settings = replace(settings, seed=seed, stop_when_solved=settings.has_target)
    board = make_board(settings.to_table())
    watch = _Watch(settings, board, report)
    with Learner(settings) as learner:
        learner.learn(board, [watch])
    watch.report_up_to(REPORTS - 1)
    player = partial(play, learner.model, settings, seed=seed, deterministic=settings.traits.deterministic)
    report(REPORTS - 1, final := watch.cost(player if plays else None), True)
    return final


class _Watch(CoverageCallback):
    def __init__(self, settings: Settings, board: Scoreboard, report: Reporter) -> None:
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
        # A mean that reaches back to the first episodes would count the search against those who explore most.
        is_fair = self._settings.has_target and len(self._board) >= 2 * WINDOW
        for share in range(self._reported, shares):
            self._reported += 1
            self._report(share, self.cost(), is_fair)

    def cost(self, player: Player | None = None) -> float:
        return cost(self._settings, self._board, self.count_cells().cells, player)
