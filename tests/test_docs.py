"""Every ``python`` block of the docs runs, and so does every ``sb3-explore`` line of a ``bash`` block.

A ``toml`` block that starts with ``# NAME.toml`` becomes that file. ``console`` blocks hold long jobs and installs:
their ``sb3-explore`` lines are parsed, and the files that they name must exist.
"""

import importlib
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from sb3_explore import cli
from sb3_explore.experiments.settings import with_defaults
from sb3_explore.experiments.settings.tables import differences
from tests.cli.later_release import add_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(text):
    lines = (shlex.split(line.removeprefix("$ "), comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [words[1:] for words in lines if words[:1] == ["sb3-explore"]]


@pytest.mark.slow
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    namespace = {"__name__": "__main__"}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), namespace)
        elif language == "toml" and (name := re.match(r"# (\S+\.toml)\n", text)):
            Path(name[1]).write_text(text)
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


@pytest.mark.slow
def test_the_tables_say_what_the_stored_runs_do(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts" / "results_page.py"))
    for page in (ROOT / "docs" / name for name in script["TABLES"]):
        assert script["with_tables"](page) == page.read_text("utf-8")


@pytest.mark.parametrize("plan", sorted(ROOT.glob("studies/*/plan.toml")), ids=lambda plan: plan.parent.name)
def test_the_stored_runs_are_those_of_the_plan_and_todays_presets(plan, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    add_settings(monkeypatch)  # which must make no difference
    plans = importlib.import_module("results.plans")
    jobs = plans.jobs(plan, ["*"])
    assert {path for _, path in jobs} == set(plan.parent.glob("results/*/*.json"))
    for table, path in jobs:
        stored, planned = json.loads(path.read_text())["settings"], plans.settings_of(table).to_table()
        assert not differences(with_defaults(stored), with_defaults(planned)), path


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{}, {"bonus_in_reward": True}])
def test_a_plans_run_is_stored_with_its_episodes(extra, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    table = {"episodes": 2, "greedy_episodes": 1, "env_kwargs": {"max_episode_steps": 5}} | extra
    importlib.import_module("run_plan").run(table, tmp_path / "0.json")
    stored = json.loads((tmp_path / "0.json").read_text())
    assert (stored["returns"], stored["greedy_return"]) == ([-5, -5], -5)
