import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from sb3_explore.experiments.runs.folder import RunFolder
from tests.cli.commands import ROOT, summary

pytestmark = pytest.mark.usefixtures("no_figures")
# With no learning, the bonus cannot change the actions.
SEA = ("train", "--env", "sb3_explore/DeepSea-v0", "--set", "env_kwargs.size=4", "learning_starts=1e9")


def test_coverage_is_the_same_with_any_bonus_and_carries_on_across_a_resume(cli):
    for bonus in ("none", "tabular"):
        cli(*SEA, "bonus_kwargs.bins=1", "--exploration", bonus, "--episodes", 60, "--out", bonus)
    before = RunFolder("none").read_coverage()
    assert before == RunFolder("tabular").read_coverage()
    assert before[-1] == (240, 1 + 2 + 3 + 4 + 1)  # the triangle that can be reached, and the end

    cli("train", "--resume", "--out", "none", "--episodes", 61)
    assert RunFolder("none").read_coverage() == [*before, *((step, 11) for step in range(241, 245))]
    assert summary("none")["coverage"] == 11


def test_coverage_is_counted_on_the_selected_entries_until_the_run_ends(cli):
    # The first entry is 1 at the start of an episode, and 0 from then on.
    cli(
        *SEA,
        "env_kwargs.observation=grid",
        "coverage_select=[0]",
        "--exploration",
        "none",
        "--episodes",
        5,
        "--out",
        "run",
    )
    assert cli("train", "--resume", "--out", "run", "--episodes", 6)[0] == 0
    assert RunFolder("run").read_coverage()[-1] == (24, 2)
    status, _, err = cli("train", "--resume", "--out", "run", "--episodes", 7, "--set", "coverage_select=[1]")
    assert (status, "coverage_select was [0]" in err) == (2, True)


@pytest.mark.parametrize(
    ("command", "select", "cause"),
    [("train", "[2]", "at most 1"), ("train", "[0, [1]]", "Give indices"), ("compare", "[]", "empty")],
)
def test_a_selection_that_does_not_fit_is_refused_before_anything_is_written(cli, command, select, cause):
    status, _, err = cli(command, "--exploration", "none", "--set", f"coverage_select={select}", "--out", "out")
    assert (status, f"coverage_select = {select}" in err, cause in err, Path("out").exists()) == (2, True, True, False)


def test_an_older_run_counts_from_its_resume_and_plot_draws_that(cli, monkeypatch):
    for name in ("old", "resumed"):
        shutil.copytree(ROOT / "tests/fixtures/run-format-1", name)
    cli("train", "--resume", "--out", "resumed", "--episodes", 14)
    history = RunFolder("resumed").read_coverage()
    assert (history[0], history[-1]) == ((120, 0), (140, summary("resumed")["coverage"]))

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: drawn.append(figure) or path.touch())
    assert cli("plot", "old", "resumed")[0] == 0
    assert drawn[0].axes[1].lines[0].get_xydata().tolist() == [list(point) for point in history]
    Path("resumed/coverage.csv").write_text("timesteps,coverage\n1\n")
    status, _, err = cli("plot", "resumed")
    assert (status, "coverage.csv is damaged" in err) == (2, True)
