"""Every ``python`` block of the docs runs, and so does every ``sb3-explore`` line of a ``bash`` block.

A block that starts with ``# NAME.toml`` or ``# NAME.py`` becomes that file. ``console`` blocks hold long jobs:
their ``sb3-explore`` lines are parsed, and the files that they name must exist.
"""

import importlib.util
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest

import sb3_explore
from sb3_explore import cli, experiments, tabular, tuning
from sb3_explore.experiments.comparing.packing import unpack
from sb3_explore.experiments.settings import with_defaults
from sb3_explore.experiments.settings.tables import differences, read_table
from tests.cli.commands import rows
from tests.cli.later_release import add_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
PIXEL_TASK = "MiniGrid-MultiRoom-N4-S5-v1"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    lines = (shlex.split(line.removeprefix("$ "), comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["sb3-explore"]]


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name in ("deploying.md", "your-own-task.md"):
        pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, text in blocks(page):
        if name := re.match(r"# (\S+\.(?:toml|py))\n", text):
            Path(name[1]).write_text(text, "utf-8")
            importlib.invalidate_caches()
            # Two pages have a warehouse.py. This forgets the other's now, and this one's after the test.
            monkeypatch.setitem(sys.modules, Path(name[1]).stem, None)
            del sys.modules[Path(name[1]).stem]
        elif language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "bash":
            for arguments in commands(text):
                assert cli.main(arguments) == 0, arguments
    if page.name == "README.md":
        assert namespace["mean_return"] >= -110


@each_page
def test_long_commands_parse_and_links_lead_somewhere(page):
    for language, text in blocks(page):
        if language == "console":
            for arguments in commands(text):
                cli.make_parser().parse_args(arguments)
            for path in re.findall(r"(?:scripts|studies)/[\w/-]+\.(?:py|toml)", text):
                assert (ROOT / path).exists(), path
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("package", [sb3_explore, experiments, tuning, tabular], ids=lambda package: package.__name__)
def test_the_reference_lists_every_export(package):
    reference = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.rst"))
    assert set(package.__all__) <= set(re.findall(r"^\.\. auto\w+:: (\w+)", reference, re.MULTILINE))


@pytest.mark.parametrize(("page", "name"), [("ppo", "DualCriticPPO"), ("dqn", "BonusDQN"), ("sac", "BonusSAC")])
def test_each_keyword_of_an_algorithm_is_in_the_manual_and_the_reference(page, name):
    algorithm = getattr(sb3_explore, name)
    keywords = {key for key, it in inspect.signature(algorithm).parameters.items() if it.kind is it.KEYWORD_ONLY}
    text = "".join((ROOT / "docs" / f"{each}.md").read_text("utf-8") for each in (page, "attaching"))
    assert keywords <= set(re.findall(r"`(\w+)`", text))
    assert keywords <= set(re.findall(r":param (\w+):", algorithm.__doc__))


@pytest.mark.slow
def test_the_tables_say_what_the_stored_runs_do(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts" / "results_page.py"))
    made = script["tables"]()
    for page in script["PAGES"]:
        assert script["with_tables"](page, made) == page.read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("plan", sorted(ROOT.glob("studies/*/plan.toml")), ids=lambda plan: plan.parent.name)
def test_the_stored_runs_are_those_of_the_plan_and_todays_presets(plan, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    add_settings(monkeypatch)  # which must make no difference
    if plan.parent.name == "bsuite":
        pytest.importorskip("bsuite")
    comparisons = list(importlib.import_module("results.plans").comparisons(plan.parent.name))
    if plan.parent.name == "first_try" and not ("Taxi-v4" in gym.registry and importlib.util.find_spec("Box2D")):
        pytest.skip("The suite needs Box2D, and this Gymnasium's versions of the tasks.")
    if plan.parent.name == "hard_tasks":
        pytest.importorskip("dm_control")
    if plan.parent.name == "pictures" and pytest.importorskip("minigrid") and PIXEL_TASK not in gym.registry:
        pytest.skip("This MiniGrid lacks the task.")
    assert {each.results for each in comparisons} == set(plan.parent.glob("results/*"))
    if plan.parent.name == "public" and pytest.importorskip("dm_control"):
        # Fetch needs an older MuJoCo than dm_control does, and the other families have packages of their own.
        comparisons = [each for each in comparisons if each.name == "dm_control"]
    planned_experiments = [experiment for each in comparisons for experiment in each.experiments()]
    stored_paths = {path for each in comparisons for path in each.results.iterdir()}
    if plan.parent.name == "bsuite":  # which has not run all its tasks
        planned_experiments = [experiment for experiment in planned_experiments if experiment.path.exists()]
    assert {experiment.path for experiment in planned_experiments} == stored_paths
    for experiment in planned_experiments:
        stored, planned = read_table(experiment.path / "settings.toml"), experiment.settings.to_table()
        assert not stored.pop("versions")["commit"].endswith("dirty")
        assert [int(row["seed"]) for row in rows(experiment.path / "seeds.csv")] == list(experiment.seeds)
        assert not differences(with_defaults(stored), with_defaults(planned | {"seed": 0})), experiment.path


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["exploration = 'rnd'", "bonus_in_reward = 'rnd'"])
def test_a_plans_runs_are_packed_with_their_episodes_and_can_be_rerun(extra, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script, plans = map(importlib.import_module, ("run_plan", "results.plans"))
    for module in script, plans:
        monkeypatch.setattr(module, "ROOT", tmp_path)
    (study := tmp_path / "studies" / "tiny").mkdir(parents=True)
    (study / "plan.toml").write_text(
        f"all = {{ seeds = 1, evaluate = 1 }}\n[one]\nepisodes = 2\nenv_kwargs.max_episode_steps = 5\n{extra}"
    )
    script.run(*plans.comparisons("tiny"), workers=1)
    (run,) = unpack(*study.glob("results/one/*"))
    assert (run.board.agent.returns, run.figures["evaluated_return"]) == ([-5, -5], -5)
    row = script.rerun(*plans.comparisons("tiny"), seeds=3, workers=1).splitlines()[-1]
    assert row.endswith("| 0 | never → never | -5 → -5 | -5 → -5 | 2 of 2 |")
