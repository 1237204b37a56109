"""Variants, suites, paired starts and tuning alike, through ``compare``."""

import shutil
from pathlib import Path

import pytest
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes

from sb3_explore.experiments import Settings, compare
from sb3_explore.experiments.comparing import report, suites
from sb3_explore.experiments.comparing.plan import plan
from sb3_explore.experiments.settings.tables import read_table, write_table
from sb3_explore.tuning import report as tuning_report
from tests.cli.commands import ROOT, checkpoint_of, rows

COUNTED, OTHER = "tests.cli.tasks:Counted-v0", "tests.cli.tasks:with_defaults-v0"
FLAT = "tests.cli.bonuses.Flat"
TINY = {"env": COUNTED, "algorithm": "A2C", "episodes": 2, "n_steps": 2, "policy_kwargs": {"net_arch": [2]}}
RUN = ("compare", "--config", "plan.toml", "--seeds", 1, "--evaluate", 1, "--out", "out")


@pytest.fixture(autouse=True)
def quick(cli, no_figures, monkeypatch):
    monkeypatch.setattr(report, "save_figures", lambda *_: None)
    monkeypatch.setattr("gc.collect", lambda: 0)


def write_plan(**more):
    write_table("plan.toml", TINY | more)


def planned(**given):
    return plan([given], 1, Path("out"))


def test_variants_are_rows_with_folders_of_their_own_and_go_on(cli):
    paying = {"exploration": "tabular", "env_kwargs": {"payoff": 2}, "gamma": 0.5, "bonus_coef": 3}
    write_plan(variants={"../=a b": paying, "base": {"exploration": "none"}, "plain": {"exploration": "tabular"}})
    status, out, _ = cli(*RUN)
    results = rows("out/results.csv")
    assert (status, [(row["variant"], row["final_return"]) for row in results]) == (
        0,
        [("../=a b", "4.0"), ("base", "1.0"), ("plain", "1.0")],
    )
    assert all(Path("out").resolve() == Path("out", row["folder"]).resolve().parents[2] for row in results)
    assert [line.split()[-2] for line in out.splitlines()[2:5]] == ["1.00", "-", "0.50"]
    assert "learners differ: gamma (0.5 for ../=a b; 0.99 for base, plain)" in out
    assert "weights differ: bonus_coef (3 for ../=a b; auto for plain)" in out

    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("variant-*/*/*/*")}
    assert cli(*RUN, "--set", "variants.more.exploration=simhash")[0] == 0
    assert before.items() < {path: path.stat().st_mtime_ns for path in Path("out").glob("variant-*/*/*/*")}.items()
    assert "gamma was 0.99" in cli(*RUN, "--set", "variants.plain.gamma=0.1")[2]


def test_rows_that_differ_only_in_their_bonus_get_no_such_note():
    assert compare(TINY, exploration=["none", "tabular"], seeds=1, evaluate=1, out="out").notes == []


def test_tasks_are_put_on_one_scale(cli):
    variants = {"base": {"exploration": "none"}, "paid": {"exploration": "tabular"}}
    variants["paid"][COUNTED] = {"env_kwargs": {"payoff": 2}}
    tasks = {"env": [COUNTED, OTHER], COUNTED: {"target_return": 7}, OTHER: {"score_range": [0, 10]}}
    found = compare(TINY, tasks, variants=variants, seeds=1, evaluate=1, out="out")
    # Random play on Counted earns 1, so 4 lies halfway to its target.
    assert [run.normalized_score for run in found.runs[:2]] == [0, 0.5]
    assert [run.normalized_score for run in found.runs[2:]] == [run.final_return / 10 for run in found.runs[2:]]
    stored = {(row["variant"], row["statistic"]): float(row["value"]) for row in rows("out/across_tasks.csv")}
    assert stored["base", "normalized_iqm"] == pytest.approx(found.runs[2].final_return / 20)
    assert found.across_tasks["paid"].beats["base"].value == stored["paid", "probability_of_improvement"] == 0.75
    compare(TINY, variants=variants, target_return=7, seeds=1, out="out")
    assert not Path("out/across_tasks.csv").exists()


def test_a_variants_file_brings_its_learner_and_leaves_the_task_to_the_plan(cli):
    tuned = Settings.resolve(env="CartPole-v1", algorithm="DQN", exploration="rnd", gamma=0.5, timesteps=9, seed=7)
    write_table("best.toml", tuned.to_table())
    variants = {"tuned": "best.toml", "changed": {"config": "best.toml", "gamma": 0.6}}
    first, second = (each.settings for each in planned(variants=variants, gamma=0.9))
    assert (first.env, first.timesteps, first.seed, first.exploration) == ("CartPole-v1", 9, 0, "rnd")
    assert (first.algorithm_kwargs["gamma"], second.algorithm_kwargs["gamma"]) == (0.5, 0.6)
    assert planned(variants=variants, timesteps=50)[0].settings.timesteps == 50
    other = planned(variants=variants, env="sb3_explore/DeepSea-v0")[0].settings
    assert (other.episodes, other.target_return, other.env_kwargs) == (3000, None, {"observation": "index"})

    write_table("plans/own.toml", {"exploration": "simhash"})
    write_table("plans/plan.toml", TINY | {"variants": {"own": "own.toml"}})
    assert cli(*RUN, "--config", "plans/plan.toml")[0] == 0
    assert rows("out/results.csv")[0]["exploration"] == "simhash"


@pytest.mark.parametrize(
    ("exploration", "own", "expected"),
    [("rnd", {}, [("v", "rnd")]), (["none", "rnd"], {"exploration": "icm"}, [("", "none"), ("", "rnd"), ("v", "icm")])],
)
def test_the_plans_bonus_goes_to_a_variant_that_names_none_and_is_otherwise_a_row(exploration, own, expected):
    experiments = planned(**TINY, exploration=exploration, variants={"v": own})
    assert [(each.variant, each.settings.exploration) for each in experiments] == expected


@pytest.mark.parametrize("named", [FLAT, "tests.cli.bonuses:Flat"])
def test_set_reaches_a_bonus_by_its_import_path(cli, named):
    write_plan(exploration=["none", named])
    assert cli(*RUN, "--set", f"{FLAT}.bonus_kwargs.height=5")[0] == 0
    assert [read_table(file)["bonus_kwargs"] for file in sorted(Path("out").glob("*/*/config.toml"))] == [
        {},
        {"height": 5},
    ]


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"variants": ["a"]}, "[variants.NAME]"),
        ({"variants": {"a": 3}}, "variants.a must be a table"),
        ({"variants": {"a": "lost.toml"}}, "Cannot read lost.toml"),
        ({"variants": {"a": {"seed": 3}}}, "all variants share"),
        ({"variants": {"a": {"gama": 3}}}, "gamma"),
        ({"variants": {"a": {}, "A ": {}}}, "differ only in case"),
        ({"variants": {" ": {}}}, "needs a name"),
        ({"variants": {"a": {}}, "exploration": ["none", "rnd"]}, "must name its exploration"),
        ({"variants": {"rnd": {"exploration": "icm"}}, "exploration": "rnd"}, "Rename the variant"),
        ({"score_range": [1, 1]}, "high end of score_range"),
        ({"suite": "frist-try"}, "first-try"),
        ({"tune": {"trails": 1}}, "trials"),
        ({"tune": {"trials": 1}, "seed": 1_000_000}, "smaller ones"),
    ],
)
def test_a_bad_plan_is_refused_before_any_run(cli, more, named):
    write_plan(**more)
    status, _, err = cli(*RUN)
    assert (status, named in err, Path("out").exists()) == (2, True, False), err


def test_init_pairs_each_seed_with_its_own(cli):
    write_plan(exploration=["none", "tabular"])
    cli(*RUN, "--seeds", 2, "--out", "first")
    write_plan(exploration="tabular", init="first", learning_rate=0)
    assert "no agent of seed 2" in cli(*RUN, "--seeds", 3)[2]
    assert "could start" in cli(*RUN, "--exploration", "simhash")[2]
    assert cli(*RUN, "--seeds", 2)[0] == 0
    before, after = (
        [checkpoint_of(run)[0].policy.parameters_to_vector().tolist() for run in sorted(Path(out).glob("*tabular*/*"))]
        for out in ("first", "out")
    )
    assert before == after and before[0] != before[1]
    shutil.rmtree("first")
    assert cli(*RUN, "--seeds", 2)[0] == 0


def test_a_table_that_the_user_made_beside_an_older_comparison_is_kept():
    shutil.copytree(ROOT / "tests" / "fixtures" / "comparison-format-2", "out")
    Path("out/table.tex").write_text("mine")
    with pytest.warns(UserWarning, match="table-yours.tex"):
        compare(env="CartPole-v1", seeds=1, out="out")
    compare(env="CartPole-v1", seeds=1, out="out")
    assert (Path("out/table-yours.tex").read_text(), "tile\\_count" in Path("out/table.tex").read_text()) == (
        "mine",
        True,
    )


def test_a_suite_lies_beneath_what_the_user_names():
    (sea,) = planned(suite="First_Try", env="deepsea", exploration="none")
    assert (sea.settings.timesteps, sea.settings.env_kwargs, sea.settings.algorithm) == (150_000, {"size": 16}, "PPO")
    assert planned(suite="first-try", env="DeepSea", timesteps=7)[0].settings.timesteps == 7
    (sea,) = planned(suite="first-try", env="DeepSea", exploration="none", DeepSea={"episodes": 5})
    assert (sea.settings.episodes, sea.settings.timesteps, sea.settings.target_return) == (5, None, 0.9)


def test_a_suite_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr(suites, "find_spec", lambda module: module != "Box2D")
    status, _, err = cli("compare", "--suite", "first-try")
    assert (status, "for LunarLander. Run: pip install 'gymnasium[box2d]'" in err) == (2, True)


def test_published_results_stand_beside_a_new_bonus_on_the_same_task_only(cli):
    # The callback ends each run early, with the suite's budget as its setting.
    given = {"suite": "first-try", "env": ["CartPole", "Acrobot"], "algorithm": "A2C", "exploration": FLAT}
    given |= {"seeds": 1, "evaluate": 1, "out": "out", "Acrobot-v1": {"timesteps": 5}}
    given["callbacks"] = StopTrainingOnMaxEpisodes(1)
    found = compare(**given)
    stored = rows(ROOT / "studies/first_try/results/suite/PPO-none-CartPole-v1/seeds.csv")
    published = [run for run in found.runs if run.variant == "no bonus (published)"]
    assert [(run.env, run.final_return) for run in published] == [
        ("CartPole-v1", float(row["evaluated_return"])) for row in stored
    ]
    assert (found.scores[0].beats_control, list(found.across_tasks)) == (0, [FLAT])
    assert any("left out on 1 task" in note for note in found.notes)
    assert len(compare(**given, published=False).runs) == 2


def test_each_row_is_tuned_with_the_same_budget_and_judged_on_other_seeds(cli, monkeypatch):
    monkeypatch.setattr(tuning_report, "draw_history", lambda *_: None)
    monkeypatch.setattr(tuning_report, "draw_importance", lambda *_: None)
    variants = {"base": {"exploration": "none"}, "flat": {"exploration": FLAT, "gamma": 0.5}}
    small = {"seeds": 1, "finalists": 1, "finalist_seeds": 1}
    write_plan(variants=variants, tune=small, search={"gamma": [0.8, 0.9], "bonus_coef": [0.1]})
    status, out, _ = cli(*RUN, "--trials", 2)
    base, flat = (rows(file) for file in sorted(Path("out").glob("*/*/study/trials.csv")))
    assert (status, len(base), len(flat), "2 trial(s) of 1 seed(s)" in out) == (0, 2, 2, True)
    assert flat[0].keys() ^ base[0].keys() == {"bonus_kwargs.height", "bonus_coef", "gamma"}
    run = Path("out", rows("out/results.csv")[1]["folder"])
    config, best = read_table(run / "config.toml"), read_table(run.parents[1] / "study" / "best.toml")
    assert (config["seed"], config["gamma"], config["bonus_kwargs"]["height"] in (2, 3)) == (0, 0.5, True)
    assert config["learning_rate"] == best["learning_rate"]

    assert "has had 2 trials" in cli(*RUN, "--trials", 1)[2]
    assert cli(*RUN, "--set", "variants.late.exploration=tabular")[0] == 0
    assert len(rows(*Path("out").glob("*late/*/study/trials.csv"))) == 2
