import optuna
import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from sb3_explore import UsageError
from sb3_explore.bonuses import BONUSES
from sb3_explore.experiments import Settings
from sb3_explore.experiments.algorithms import ALGORITHMS
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.tuning import Objective
from sb3_explore.tuning.objective import cost, describe_cost, rounded, run_cost
from sb3_explore.tuning.report import write_trials
from sb3_explore.tuning.space import default_space

WITH_DEFAULTS = "tests.cli.tasks:with_defaults-v0"
COUNTED = "tests.cli.tasks:Counted-v0"
QUICK = {"env": "CartPole-v1", "episodes": 4}


def cost_of(returns, cells=10, **settings):
    settings = Settings.resolve({"episodes": 200} | settings)
    board = Scoreboard(settings.target_return, settings.target_length)
    for index, value in enumerate(returns):
        board.add(value, abs(value), 10 * (index + 1))
    return cost(settings, board, cells)


def test_cost_ranks_quick_then_slow_then_near_then_far_then_wide_then_narrow():
    costs = [
        cost_of([-100] * 100),
        cost_of([-200] * 50 + [-100] * 100),
        cost_of([-111] * 200),
        cost_of([-150] * 200),
        cost_of([-200] * 200, cells=90),
        cost_of([-200] * 200, cells=20),
    ]
    assert costs[:2] == [100, 140]  # 10 episodes at −200 and 90 at −100 average −110
    assert costs == sorted(set(costs))
    assert 200 < costs[2] < costs[-1] < 400


def test_cost_with_no_target_a_length_target_and_a_budget_of_steps():
    assert cost_of([1, 2, 6], target_return="none") == pytest.approx(-3)
    assert cost_of([120] * 200, target_length=110) < cost_of([130] * 200, target_length=110)
    assert cost_of([105] * 100, target_length=110) == 100
    settings = Settings.resolve(timesteps=5000)
    board = Scoreboard(-110)
    for index in range(100):
        board.add(-20, 20, 20 * (index + 1))
    assert cost(settings, board, 1) == 2000


def test_the_explorers_episodes_are_paid_for_and_earn_nothing():
    def cost_with(agents_return, **budget):
        board = Scoreboard(-110)
        for value, player in [(-1, "explorer"), (agents_return, "agent")] * 120:
            board.add(value, 5, 5 * (len(board) + 1), player)
        return cost(Settings.resolve(budget), board, 0)

    assert (cost_with(-100, episodes=240), cost_with(-100, timesteps=1200)) == (200, 1000)
    assert cost_with(-137.5, episodes=240) == pytest.approx(240 * 1.5)


@pytest.mark.parametrize(("target", "unplayed", "played"), [(4, 20, 15), (None, float("inf"), -3)])
def test_an_agent_with_no_episodes_is_judged_by_playing_alone(target, unplayed, played):
    settings, board = Settings.resolve(episodes=10, target_return=target or "none"), Scoreboard(target)
    board.add(99, 5, 5, "explorer")
    assert cost(settings, board, 0) == unplayed
    assert cost(settings, board, 0, lambda _: ([3], [5])) == pytest.approx(played)


def test_a_users_own_study_in_either_direction():
    space = {"default_search": False, "search": {"exploration_final_eps": [0.5]}}
    objective = Objective(**QUICK, **space, seeds=2)
    studies = [optuna.create_study(direction=direction) for direction in ("minimize", "maximize")]
    for study in studies:
        study.optimize(objective, n_trials=1)
    (trial,) = studies[0].trials

    assert trial.value == -studies[1].best_value == pytest.approx(sum(trial.user_attrs["costs"]) / 2)
    assert len(set(trial.user_attrs["costs"])) == 2
    assert list(trial.intermediate_values) == list(range(8))
    assert trial.intermediate_values[7] == trial.value < trial.intermediate_values[3]
    assert objective.settings(trial.params).algorithm_kwargs["exploration_final_eps"] == 0.5
    with pytest.raises(UsageError, match="seeds was 2"):
        studies[0].optimize(Objective(**QUICK, **space, seeds=1), n_trials=1)


def test_a_pruner_stops_a_trial_before_its_later_seeds():
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2))
    study.optimize(Objective(**QUICK, seeds=3), n_trials=1)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert list(study.trials[0].intermediate_values) == [0, 1, 2, 3]


@pytest.mark.parametrize(("exploration", "reports"), [("none", 3), ("tabular", 4)])
def test_a_run_is_pruned_before_its_end_once_the_agent_has_200_episodes(exploration, reports):
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2))
    task = {"env": COUNTED, "episodes": 300, "target_return": 9, "learning_starts": 1e9}
    # The agent's return never changes, so an explorer plays most of the episodes.
    study.optimize(Objective(task, exploration=exploration, default_search=False, search={"tau": [1]}, seeds=1), 1)
    assert list(study.trials[0].intermediate_values) == list(range(reports))


@pytest.mark.parametrize("unit", [1, 2.5e-8])
def test_a_trial_is_judged_by_its_final_agent_and_not_by_its_search(unit):
    def cost_at(**target):
        task = {"env": COUNTED, "episodes": 3, "env_kwargs": {"payoff": unit, "search": True}}
        return run_cost(Settings.resolve(task, **target), seed=0)

    assert rounded(cost_at()) == -2 * unit
    assert 2.99 < cost_at(target_return=2 * unit) <= 3
    assert cost_at(target_return=4 * unit) == pytest.approx(3 * (1 + 2 / 3))


def test_coverage_breaks_ties_and_outweighs_no_return_however_small():
    costs = [cost_of([value], cells, target_return="none") for value, cells in [(6e-8, 1), (5e-8, 999), (0, 9), (0, 1)]]
    assert costs == sorted(set(costs))
    assert list(map(rounded, costs)) == [-6e-8, -5e-8, 0, 0]


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ([100, 200], "150 episodes to the target"),
        ([100, 200.5, 299.5], "a cost of 200 (1 of 3 runs reached the target)"),
        ([300, 400], "a cost of 350 (none of 2 runs reached the target)"),
    ],
)
def test_a_cost_is_called_a_time_to_the_target_only_if_every_run_got_there(costs, words):
    assert describe_cost(Settings.resolve(episodes=200), costs) == words


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("rate", "more"),
    [
        (1e30, {}),
        (5e4, {"policy_kwargs": {"net_arch": [64] * 8, "activation_fn": "ReLU"}}),  # finite weights, infinite outputs
        (20.0, {"env": "Pendulum-v1"}),  # the deviation overflows
    ],
)
def test_a_stock_algorithms_divergence_is_pruned(rate, more):
    study = optuna.create_study()
    search = {"learning_rate": [rate]}
    study.optimize(Objective(QUICK, more, algorithm="A2C", default_search=False, search=search), n_trials=1)
    assert study.trials[0].user_attrs["diverged"]


def test_a_study_of_something_else_is_refused():
    study = optuna.create_study()
    study.optimize(lambda trial: 1.0, n_trials=1)
    with pytest.raises(UsageError, match="other objective"):
        Objective(**QUICK).check_study(study)


@pytest.mark.parametrize(
    ("algorithm", "exploration"), [*((name, "none") for name in ALGORITHMS), *(("A2C", name) for name in BONUSES)]
)
def test_every_default_space_names_real_settings(algorithm, exploration):
    env = "Pendulum-v1" if algorithm in ("SAC", "TD3", "DDPG", "TQC", "CrossQ") else "CartPole-v1"
    space = Objective(algorithm=algorithm, exploration=exploration, env=env).space.table
    assert "learning_rate" in space
    assert any(name.startswith("bonus_kwargs.") for name in space) == (exploration != "none")
    assert "bonus_coef" in default_space(algorithm, "e3b*rnd")


def test_text_in_the_csv_stays_text(tmp_path):
    study = optuna.create_study()
    study.optimize(lambda trial: len(trial.suggest_categorical("=name", ["=1+1"])) - 5.0, n_trials=1)
    write_trials(study, Settings.resolve(), {}, tmp_path / "trials.csv")
    header, row = (tmp_path / "trials.csv").read_text().splitlines()
    assert (header.endswith(",'=name"), row.endswith(",'=1+1"), row.split(",")[2]) == (True, True, "-1.0")


@pytest.mark.parametrize(
    ("name", "low", "high", "kind"),
    [
        ("bonus_coef", 0, 1, FloatDistribution),
        ("learning_rate.fraction", 1, 1, FloatDistribution),
        ("max_grad_norm", 1, 10, FloatDistribution),  # its default is written as 10
        ("bonus_kwargs.alpha", 0, 1, FloatDistribution),
        ("policy_kwargs.optimizer_kwargs.weight_decay", 0, 1, FloatDistribution),
        ("buffer_size", 1e2, 1e3, IntDistribution),
        ("bonus_kwargs.output_dim", 4.0, 5.0, IntDistribution),
        ("env_kwargs.count", 2, 9, IntDistribution),
        ("env_kwargs.noise", 0.0, 1.0, FloatDistribution),
    ],
)
def test_a_range_follows_the_settings_type(name, low, high, kind):
    given = {"env": WITH_DEFAULTS, "algorithm": "DQN", "exploration": "noveld", "learning_rate": {"start": 1, "end": 0}}
    objective = Objective(given, default_search=False, search={name: {"low": low, "high": high}})
    trial = optuna.create_study().ask()
    objective.space.suggest(trial)
    assert trial.distributions[name] == kind(low, high)


def test_a_range_from_0_to_1_of_no_declared_type_is_refused():
    with pytest.raises(UsageError, match=r"env_kwargs\.noise .* low = 0\.0"):
        Objective(env=WITH_DEFAULTS, search={"env_kwargs.noise": {"low": 0, "high": 1}})
