"""A comparison's tables and figures, the suites, and the results that are installed with them."""

import importlib
import math

import gymnasium as gym
import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from sb3_explore.experiments.comparing import report
from sb3_explore.experiments.comparing.aggregates import aggregate
from sb3_explore.experiments.comparing.comparison import Comparison
from sb3_explore.experiments.comparing.markup import Bold, Sheet, as_latex, as_markdown
from sb3_explore.experiments.comparing.published import read_published
from sb3_explore.experiments.comparing.results import Entry, RunResult, score
from sb3_explore.experiments.comparing.suites import FOLDER, Suite, short_names
from sb3_explore.experiments.figures.bands import Curves
from tests.cli.commands import ROOT


def entry(method, env, scores, steps=(None, None), exploration="rnd"):
    config = {"env": env, "algorithm": "PPO", "exploration": exploration, "timesteps": 100, "target_return": 1}
    runs = [
        RunResult(env, "PPO", exploration, seed, value, normalized_score=value, solved_at_step=step)
        for seed, (value, step) in enumerate(zip(scores, steps, strict=False))
    ]
    curves = Curves(env, method, [], [], True, {"return": [np.array([[0, 100], [0, value]]) for value in scores]})
    return Entry(method, config, runs, curves, is_variant=True)


ENTRIES = [
    entry("_$a", "A-v0", [0, 0], exploration="none"),
    entry("target", "A-v0", [1, 1], [10, 30]),
    entry("_$a", "B-v0", [0.5, 0.5], exploration="none"),
    entry("target", "B-v0", [0.5, 0.5], [50, None]),
]
COMPARISON = Comparison([], [score(each, None) for each in ENTRIES], 1, {x.variant: x for x in aggregate(ENTRIES)})


def test_rows_across_tasks():
    control, other = aggregate([*ENTRIES, entry("target", "C-v0", [9, 9])])
    assert (list(other.scores), other.score.value, other.control) == (["A-v0", "B-v0"], 0.75, "_$a")
    assert (other.beats["_$a"].value, control.beats["target"].value) == (0.75, 0.25)
    # The middle two of 0.1, 0.3, 0.5 and the whole budget.
    assert (other.budget_to_target.value, control.budget_to_target.value) == (pytest.approx(0.4), 1)
    assert [each.steps_to_target for each in COMPARISON.scores] == [math.inf, 20, math.inf, math.inf]


def test_the_best_of_each_task_is_bold_unless_all_tie():
    lines = COMPARISON.to_markdown().splitlines()
    assert {"| A | 0 [0, 0] | **1 [1, 1]** |", "| B | 0.5 [0.5, 0.5] | 0.5 [0.5, 0.5] |"} < set(lines)
    assert {"| A | never | **20** |", "| B | never | never |"} < set(lines)


def test_names_stay_text_in_the_figures(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: drawn.append(figure) or path.touch())
    report.save_figures(COMPARISON, ENTRIES, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"curves.png", "curves.pdf", "across_tasks.pdf"}
    for figure in drawn:
        texts = figure.legends[0].get_texts()
        assert [(text.get_text(), text.get_parse_math()) for text in texts] == [("_$a", False), ("target", False)]
    assert [(axes.get_title(), axes.lines[3].get_ydata()[-1]) for axes in drawn[1].axes] == [("A", 1), ("B", 0.5)]


@pytest.mark.parametrize("name", ["a|b", "*a* _b_ c_d __e__", "[a](b) ![c][d]", "<b>&amp;", "`a` \\| ~~b~~", "a\\"])
def test_names_stay_text_in_markdown(name):
    text = as_markdown([Sheet("caption", ["name", "x"], [[name, "1"]])], [])
    cells = [token.children for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text) if token.children]
    assert [[(part.type, part.content) for part in cell] for cell in cells[3:]] == [[("text", name)], [("text", "1")]]


def test_names_stay_text_in_latex():
    text = as_latex({"x": Sheet("5%", ["[a]", "x"], [["\\input{b} #$&_^ β--c", Bold("-1 [-2, 0]")]])}, ["<a~b>"])
    assert (
        r"\caption{5\%}" in text and "\n{[}a] & x" in text and r"\textless{}a\textasciitilde{}b\textgreater{}" in text
    )
    assert r"\textbackslash{}input\{b\} \#\$\&\_\textasciicircum{} $\beta$-{}-c & \textbf{$-$1 {[}$-$2, 0]} \\" in text


def test_tasks_keep_their_whole_names_where_the_short_ones_would_be_alike():
    assert list(short_names(["m:a/X-v0", "b/Y-v1", "Y-v2", "m:Own-very"]).values()) == [
        "X",
        "b/Y-v1",
        "Y-v2",
        "Own-very",
    ]


@pytest.mark.slow
def test_the_installed_results_are_those_of_the_studies(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = importlib.import_module("results.published")
    assert script.SOURCES.keys() == {file.stem for file in FOLDER.glob("*.toml")}
    for name in script.SOURCES:
        assert read_published(Suite(name)) == script.experiments(name), "Run scripts/results_page.py."
    assert sum(file.stat().st_size for file in FOLDER.glob("*.gz")) < 500_000


def test_bsuites_tasks_are_the_suites_and_follow_their_seed():
    pytest.importorskip("bsuite")
    importlib.import_module("sb3_explore.envs.bsuite")
    assert {name for name in gym.registry if name.startswith("bsuite/")} >= Suite("bsuite").tasks.keys()
    swing_up, sea = gym.make("bsuite/CartpoleSwingup0-v0"), gym.make("bsuite/DeepSea10-v0")
    first, again, other = (swing_up.reset(seed=seed)[0].tolist() for seed in (1, 1, 2))
    assert first == again != other
    right = np.random.RandomState(42).binomial(1, 0.5, (10, 10)).diagonal()
    assert (sea.reset()[0], *(sea.step(action)[0] for action in (*right[:2], 1 - right[2]))) == (0, 11, 22, 31)
    for actions, is_success in (1 - right, False), (right, True):
        sea.reset()
        *_, (last, reward, is_over, _, info) = map(sea.step, actions)
        assert last == 100
        assert (is_over, info["is_success"], reward > 0.9) == (True, is_success, is_success)
