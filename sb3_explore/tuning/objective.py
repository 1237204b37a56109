"""What a training run costs, and an Optuna objective of that for any environment, algorithm and bonus."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import optuna

from sb3_explore.errors import UsageError, check_bool, check_integer, unknown
from sb3_explore.experiments.comparing.jobs import EVALUATION_EPISODES
from sb3_explore.experiments.runs.coverage import CoverageCallback
from sb3_explore.experiments.runs.evaluation import play_for_successes
from sb3_explore.experiments.runs.learning import Learner, share_spent
from sb3_explore.experiments.runs.scores import WINDOW, Scoreboard, make_board
from sb3_explore.experiments.settings import NOT_OF_LEARNING, TARGETS, Settings, resolve_stored, with_defaults
from sb3_explore.experiments.settings.naming import env_in
from sb3_explore.experiments.settings.tables import NONE, Table, differences, flatten, merge, nest, without
from sb3_explore.files import check_format_version
from sb3_explore.tuning.space import SearchSpace, default_space, entries

#: A run reports this many times, at even shares of its budget.
REPORTS = 4
# A tie is broken by this share of the cost, so that it outweighs no real difference in any units.
_TIE_BREAKER = 1e-9
# A cost of zero has no share to give, so it gives one of this.
_NEXT_TO_NOTHING = 1e-30
_STEPS_BETWEEN_LOOKS = 8

#: Lets a run's final agent play so many episodes, and returns their returns, their lengths and any successes.
Player = Callable[[int], tuple[Any, ...]]
#: Takes the number of a share of the budget, the cost so far, and whether it is fair to prune by that cost.
Reporter = Callable[[int, float, bool], None]

#: Since 2, a run that has no target or falls short of it is judged by letting its final agent play.
FORMAT_VERSION = 2
MAX_SEEDS = 1_000
# Far from the seeds that people type, so that those stay unseen.
FIRST_TUNING_SEED = 1_000_000
FIRST_FINALIST_SEED = 2_000_000
_DEFINITION = "sb3_explore:definition"
NOT_THE_OBJECTIVE = (*NOT_OF_LEARNING, "seed", "figure")
_TARGETS = (*TARGETS, "target_window", "target_share")
# A run of a trial ignores these, or its cost is measured in them.
_NOT_SEARCHABLE = ("seed", "stop_when_solved", "episodes", "timesteps", *_TARGETS)


def cost(settings: Settings, board: Scoreboard, cells_visited: int, player: Player | None = None) -> float:
    """Return the episodes (or steps) that the run took to its target, those of the explorer included.

    A run that fell short costs between one and two budgets, the more the further short. With no target, the cost is
    minus the mean return. Runs that are otherwise alike, as those that never saw a reward are, rank by how many cells
    they visited.

    :param player: shows what the run has learned. Without it, the agent's training episodes must do.
    """
    if (spent := board.solved_at if settings.episodes else board.solved_at_step) is not None:
        return min(spent, settings.budget)
    target, tie_breaker = board.target_score, _TIE_BREAKER * cells_visited / (cells_visited + 100)
    trained = played = -np.inf
    if board.agent:
        trained = fmean(board.agent_scores) if target is None or board.best_score is None else board.best_score
    if player is not None and len(board):  # or an episode may never end
        played = fmean(board.scores(*player(min(len(board), EVALUATION_EPISODES))))
    if trained == played == -np.inf:
        return np.inf if target is None else 2 * settings.budget * (1 - tie_breaker)
    if target is None:
        mean = trained if player is None else played
        return -mean - (abs(mean) or _NEXT_TO_NOTHING) * tie_breaker
    if played >= target:
        return settings.budget * (1 - tie_breaker)
    gap = max(target - max(trained, played), 0)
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
    player = partial(
        play_for_successes, learner.model, settings, seed=seed, deterministic=settings.traits.deterministic
    )
    report(REPORTS - 1, final := watch.cost(player if plays else None), True)
    return final


class _Watch(CoverageCallback):
    def __init__(self, settings: Settings, board: Scoreboard, report: Reporter) -> None:
        super().__init__(settings.coverage_select)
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
        is_fair = self._settings.has_target and len(self._board.agent) >= 2 * WINDOW
        for share in range(self._reported, shares):
            self._reported += 1
            self._report(share, self.cost(), is_fair)

    def cost(self, player: Player | None = None) -> float:
        return cost(self._settings, self._board, self.count_cells().cells, player)


class Objective:
    """Trains several seeds with a trial's settings, and returns their mean cost: ``study.optimize(Objective(...))``.

    The cost is the episodes to the target, so a study minimises it; one that maximises gets its negative.
    In a study that has begun, it takes the stored settings and search space wherever it was given none.

    :param layers: tables of settings, each laid over the last
    :param search: ranges or choices by dotted name, laid over the default space; ``False`` drops a setting from it
    :param default_search: whether to start from the default space. A setting that is given a value is left out of it.
    :param seeds: how many a trial runs; 3 if left out
    :param settings: more settings, such as ``algorithm``, ``exploration``, ``env`` and ``episodes``
    """

    def __init__(
        self,
        *layers: Mapping[str, Any],
        search: Mapping[str, Any] | None = None,
        default_search: bool = True,
        seeds: int | None = None,
        **settings: Any,
    ) -> None:
        # By its name, a task can go to a worker process.
        self._layers = [{**layer, "env": env_in(layer)} if "env" in layer else layer for layer in (*layers, settings)]
        self._search = search or {}
        self._seeds, self._default_search = seeds, check_bool("default_search", default_search)
        #: Whether final agents play. In a study from before they did, all trials are judged by training episodes.
        self.plays = True
        base = Settings.resolve(*self._layers)
        self._define(base, default_space(base.algorithm, base.exploration), seeds=3)
        for extreme in self.space.extremes():
            Learner(self._with(extreme)).env.close()  # a mistake must not wait for the trial that meets it

    @property
    def given(self) -> Table:
        """The settings that were named, as one table."""
        return merge(*self._layers)

    def _define(self, base: Settings, space: Table, seeds: int) -> None:
        """Take these settings, and this space and number of seeds as far as no others were given."""
        self.base = base
        self.seeds = check_integer("seeds", seeds if self._seeds is None else self._seeds, 1, MAX_SEEDS)
        given, space = self.given, space if self._default_search else {}
        # A whole run's settings file, such as best.toml, is a place to start from. It does not fix everything.
        fixed = [] if given.get("preset") is False else [f"{name}." for name, _ in flatten(given)]
        # By prefix, since a schedule gives learning_rate as learning_rate.start and learning_rate.end.
        space = {name: entry for name, entry in space.items() if not any(key.startswith(f"{name}.") for key in fixed)}
        for name, entry in entries(self._search):
            if (first := name.partition(".")[0]) not in self.base.names():
                raise unknown(f"setting for {self.base.algorithm} under search", first, self.base.names())
            if name in _NOT_SEARCHABLE:
                raise UsageError(f"{name} cannot be searched: every trial must be judged in the same way.")
            space[name] = entry
        space = {name: entry for name, entry in space.items() if entry is not False and entry != NONE}
        self.space = SearchSpace(space, self.base.parameters())

    def _with(self, dotted: Table) -> Settings:
        return Settings.resolve(merge(self.base.to_table(), nest(dotted)))

    def settings(self, params: Mapping[str, Any]) -> Settings:
        """Return the settings of the trial with these ``params``."""
        return self._with(self.space.settings(params))

    @property
    def starting_params(self) -> Table:
        """The settings as they were given, for ``study.enqueue_trial``."""
        return self.space.params(dict(flatten(with_defaults(self.base.to_table()))))

    def _definition(self) -> Table:
        fixed = without(self.base.to_table(), NOT_THE_OBJECTIVE)
        return json.loads(json.dumps(fixed | {"search": self.space.table, "seeds": self.seeds}))

    def check_study(self, study: optuna.Study) -> None:
        """Note this objective in a new study, or take up a stored study's.

        It raises if a setting that was given differs from the stored one. Optuna itself would mix the two.
        """
        name, stored = f"The study {study.study_name!r}", study.user_attrs.get(_DEFINITION)
        if stored is None:
            if any(trial.state.is_finished() for trial in study.get_trials(deepcopy=False)):
                raise UsageError(f"{name} holds trials of some other objective.")
            self.plays = True
            study.set_user_attr(_DEFINITION, {"format_version": FORMAT_VERSION, "objective": self._definition()})
            return
        check_format_version(name, stored["format_version"], FORMAT_VERSION)
        old, new = stored["objective"], copy(self)
        if old != self._definition():
            own = {key: value for key, value in self.base.to_table().items() if key in NOT_THE_OBJECTIVE}
            base = resolve_stored(name, own | without(old, ("search", "seeds")), *self._layers)
            new._define(base, old["search"], old["seeds"])
        if changes := differences(*(without(with_defaults(t), NOT_THE_OBJECTIVE) for t in (old, new._definition()))):
            raise UsageError(
                f"{name} has another objective or search space: {'; '.join(changes[:3])}. "
                "Give this one a name or folder of its own."
            )
        vars(self).update(vars(new), plays=stored["format_version"] > 1)

    def __call__(self, trial: optuna.Trial) -> float:
        self.check_study(trial.study)
        sign = 1 if trial.study.direction == optuna.study.StudyDirection.MINIMIZE else -1
        settings = self._with(self.space.suggest(trial))
        costs: list[float] = []
        report = partial(self._report, trial, sign, costs)
        for index in range(self.seeds):
            try:
                costs.append(run_cost(settings, FIRST_TUNING_SEED + index, report, self.plays))
            except FloatingPointError as error:
                trial.set_user_attr("diverged", str(error))
                raise optuna.TrialPruned("It diverged.") from error
            trial.set_user_attr("costs", costs)
        return sign * sum(costs) / len(costs)

    def _report(
        self, trial: optuna.Trial, sign: int, earlier: list[float], share: int, cost: float, is_fair: bool
    ) -> None:
        costs = [*earlier, cost]
        if self.base.has_target:
            # Pruners judge a trial by its best report, so seeds yet to run count as failures: reports only improve.
            costs += [2 * self.base.budget] * (self.seeds - len(costs))
        step = len(earlier) * REPORTS + share
        trial.report(sign * sum(costs) / len(costs), step)
        if (is_fair or not self.plays) and step < self.seeds * REPORTS - 1 and trial.should_prune():
            raise optuna.TrialPruned
