"""The command that made a run, a comparison or a study goes on with it after the defaults have changed."""

import shutil
from pathlib import Path

import optuna
import pytest

from sb3_explore import UsageError
from sb3_explore.experiments import Settings
from sb3_explore.experiments.comparing import report
from sb3_explore.experiments.settings import resolve_stored
from sb3_explore.experiments.settings.presets import read_presets
from sb3_explore.experiments.settings.tables import differences, read_table, without
from sb3_explore.tuning import Objective
from tests.cli.commands import ROOT, as_the_agents, episodes, rows, summary

FIXTURES = ROOT / "tests" / "fixtures"
TASK = ("--env", "CartPole-v1")
NETWORK = ("--set", "policy_kwargs.net_arch=[8]")
ONE_SEED = ("--seeds", 1, "--finalists", 1, "--finalist-seeds", 1)
# The commands that made the fixtures.
COMPARE = ("compare", *TASK, "--algorithm", "PPO", "--exploration", "none", "tile_count", "--timesteps", 1024)
COMPARE += ("--seeds", 1, "--evaluate", 2, "--out", "out", *NETWORK)
TUNE = ("tune", *TASK, "--algorithm", "PPO", "--timesteps", 1024, "--trials", 2, *NETWORK)


@pytest.fixture
def upgrade(monkeypatch, no_figures):
    """Return a function that changes CartPole's default algorithm, bonus, settings and search space."""
    monkeypatch.setattr(report, "save_figures", lambda *_: None)
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())

    def change():
        common = {"exploration": "simhash", "gamma": 0.5, "n_envs": 2, "frame_stack": 2, "timesteps": 40}
        common["policy_kwargs"] = {"activation_fn": "ELU"}
        monkeypatch.setitem(read_presets(), "later", {"envs": [TASK[1]], "algorithm": "A2C", "all": common})
        monkeypatch.setitem(read_presets()["general"]["PPO"], "clip_range_vf", 0.3)
        monkeypatch.setattr("sb3_explore.tuning.objective.default_space", lambda *_: {"reward_coef": [0.1, 0.2]})

    return change


def config(bonus, seed=0):
    return read_table(f"out/PPO-{bonus}-CartPole-v1/seed-{seed}/config.toml")


def stored_trials(folder):
    (name,) = optuna.get_all_study_names(url := f"sqlite:///{folder}/study.db")
    return optuna.load_study(study_name=name, storage=url).trials


@pytest.mark.parametrize("command", [COMPARE, ("compare", *TASK, "--seeds", 1, "--out", "out")])
def test_a_stored_comparison_opens_whole_and_redoes_nothing(cli, upgrade, command):
    shutil.copytree(FIXTURES / "comparison-format-2", "out")
    before = rows("out/results.csv"), {path: path.read_bytes() for path in Path("out").glob("*/seed-*/*")}
    upgrade()
    assert cli(*command)[0] == 0
    added = {"solved": "False", "success_rate": "", "solved_at_step": "", "normalized_score": ""}
    assert rows("out/results.csv") == [row | added | {"variant": row["exploration"]} for row in before[0]]
    assert {path: path.read_bytes() for path in Path("out").glob("*/seed-*/*")} == before[1]


def test_more_seeds_and_another_bonus_get_the_stored_learner(cli, upgrade):
    shutil.copytree(FIXTURES / "comparison-format-2", "out")
    upgrade()
    assert cli(*COMPARE, "--seeds", 2, "--exploration", "tabular")[0] == 0
    assert len(rows("out/results.csv")) == 6
    assert config("none").items() <= (config("none", 1) | {"seed": 0}).items()
    own = ("exploration", "bonus_kwargs")
    assert not differences(without(config("none", 1), own), without(config("tabular", 1), own))


def test_another_algorithm_gets_the_stored_budget_and_its_own_preset(cli, upgrade):
    shutil.copytree(FIXTURES / "comparison-format-2", "out")
    upgrade()
    flags = ("--algorithm", "A2C", "--exploration", "none", "--seeds", 1, "--evaluate", 1, "--set", "n_steps=256")
    assert cli("compare", *TASK, "--out", "out", *flags)[0] == 0
    added = read_table("out/A2C-none-CartPole-v1/seed-0/config.toml")
    assert (added["timesteps"], added["gamma"]) == (1024, 0.5)


def test_a_larger_budget_extends_the_stored_runs_and_new_ones_take_the_same_way(cli, upgrade):
    shutil.copytree(FIXTURES / "comparison-format-2", "out")
    old, new = (Path(f"out/PPO-tile_count-CartPole-v1/seed-{seed}") for seed in (0, 1))
    before, played = episodes(old), rows(old / "evaluation.csv")
    upgrade()
    assert cli(*COMPARE, "--timesteps", 2048, "--seeds", 2)[0] == 0
    assert [row["timesteps"] for row in rows("out/results.csv")] == ["2048"] * 4
    assert episodes(old)[: len(before)] == as_the_agents(before)
    assert rows(old / "evaluation.csv") != played
    assert summary(old)["earlier_budgets"] == summary(new)["earlier_budgets"] == [{"timesteps": 1024}]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["gamma=0.5"], "gamma was 0.997"),
        (["policy_kwargs.net_arch=[9]"], "net_arch was [8]"),
        (["preset=false"], "preset = false"),
        (["--timesteps", 512], "timesteps was 1024"),
    ],
)
@pytest.mark.parametrize("kind", ["comparison", "study"])
def test_a_named_setting_that_differs_is_still_refused(cli, upgrade, kind, change, named):
    shutil.copytree(FIXTURES / f"{kind}-format-2", "out")
    if named != "preset = false":
        upgrade()
    status, _, err = cli(*(COMPARE if kind == "comparison" else (*TUNE, "--out", "out")), "--set", "verbose=0", *change)
    assert (status, named in err) == (2, True), err


def test_a_comparison_keeps_a_bonus_that_was_the_default_and_its_keywords(cli, upgrade):
    command = ("compare", *TASK, "--timesteps", 16, "--evaluate", 1, "--out", "out", "--seeds", 1)
    command += (*NETWORK, "tile_count.bonus_kwargs.width=0.3", "tau=0.5")
    cli(*command)
    upgrade()
    assert cli(*command, "--seeds", 2)[0] == 0
    found = [(row["algorithm"], row["exploration"]) for row in rows("out/results.csv")]
    assert found == [("DQN", "none")] * 2 + [("DQN", "tile_count")] * 2


@pytest.mark.parametrize("folder", ["runs/tune-PPO-tile_count-CartPole-v1", "elsewhere"])
def test_a_stored_study_goes_on_with_its_bonus_settings_space_and_cost(cli, upgrade, folder):
    shutil.copytree(FIXTURES / "study-format-2", folder)
    before, definition = stored_trials(folder), read_table(f"{folder}/study.toml")
    upgrade()
    out = ["--out", folder] * (folder == "elsewhere")
    status, text, _ = cli(*TUNE, *out, "--trials", 3, "--finalists", 1)
    *old, new = stored_trials(folder)
    assert (status, old, new.distributions) == (0, before, before[0].distributions)
    assert "none of 5 runs reached the target" in text
    # One rollout is collected before any update, so its training episodes cost every trial about the same.
    assert new.value == pytest.approx(before[0].value, rel=0.01)
    assert without(definition, ["tune"]).items() <= read_table(f"{folder}/study.toml").items()


def test_a_study_is_found_under_the_name_of_the_earlier_defaults_unless_those_were_named(cli, upgrade):
    command = ("tune", *TASK, "--episodes", 2, *ONE_SEED, *NETWORK)
    cli(*command, "--trials", 1, "--exploration", "tabular")
    cli(*command, "--trials", 1, "--set", "bonus_kwargs.width=0.3")
    upgrade()
    assert cli(*command, "--trials", 2, "--set", "bonus_kwargs.width=0.3")[0] == 0
    assert cli(*command, "--trials", 3)[0] == 0
    found = {folder.name.split("-")[2]: len(stored_trials(folder)) for folder in Path("runs").iterdir()}
    assert found == {"tabular": 1, "tile_count": 3}


def test_an_objective_takes_up_the_definition_in_a_users_own_study(upgrade):
    study, given = optuna.create_study(), {"env": TASK[1], "episodes": 2}
    study.optimize(first := Objective(given, seeds=1), n_trials=1)
    upgrade()
    with pytest.raises(UsageError, match="algorithm was DQN, and is now A2C"):
        study.optimize(Objective(given, algorithm="A2C"), n_trials=1)
    study.optimize(later := Objective(given), n_trials=1)
    assert later.settings(study.best_params) == first.settings(study.best_params)
    assert len(study.trials[-1].user_attrs["costs"]) == 1


def test_a_run_resumes_with_the_flags_that_began_it(cli, upgrade):
    command = ("train", *TASK, "--out", "run", *NETWORK, "preset=general", "algorithm=PPO", "n_envs=1", "n_steps=256")
    cli(*command, "--timesteps", 256)
    before = read_table("run/config.toml")
    upgrade()
    assert cli(*command, "--resume", "--timesteps", 512)[0] == 0
    assert read_table("run/config.toml") == before | {"timesteps": 512}


def test_what_a_preset_added_to_a_named_setting_stays():
    schedule = {"start": 0.1, "end": 0.0}
    stored = Settings.resolve(algorithm="PPO", learning_rate=schedule | {"fraction": 0.5})
    assert resolve_stored("run", stored.to_table(), {"learning_rate": schedule}) == stored

    given = {"env": "MiniGrid-Empty-5x5-v0", "wrappers": ["minigrid.wrappers.FullyObsWrapper"]}
    stored = Settings.resolve(given)
    assert len(stored.wrappers) == 2
    assert resolve_stored("run", stored.to_table(), given) == stored

    stored = Settings.resolve(wrappers=["gymnasium.wrappers.FlattenObservation"])
    assert resolve_stored("run", stored.to_table(), {"wrappers": []}).wrappers == []


@pytest.mark.parametrize(("name", "plays"), [("study-format-1", False), ("study-0.5", True)])
def test_a_stored_study_judges_new_trials_as_it_did_its_first(cli, upgrade, monkeypatch, name, plays):
    shutil.copytree(FIXTURES / name, "study")
    monkeypatch.setattr("sb3_explore.tuning.objective.play_for_successes", lambda *_, **__: ([1000.0], [1]))
    assert cli("tune", "--out", "study", "--trials", len(stored_trials("study")) + 1)[0] == 0
    assert (stored_trials("study")[-1].value <= 4) == plays
    assert not plays or stored_trials("study")[-1].value == pytest.approx(-1000)
