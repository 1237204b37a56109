import csv
import shlex

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure

from sb3_explore.cli import main
from sb3_explore.experiments.regret import write_csv
from sb3_explore.experiments.regret_figure import draw_regret, save_regret_figure
from sb3_explore.tabular import UCBVI
from tests.tabular.tasks import RIVER


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def regret(arguments):
    return main(["regret", "--episodes", "6", "--seeds", "2", *shlex.split(arguments)])


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_csv_holds_each_run_and_is_never_overwritten(tmp_path, capsys):
    label = "UCBVI:confidence=l1,bonus_scale=0.01,per_step=False"
    assert regret(f"--agents {label} lin-ucbvi --seed 7 --horizon 30 --out out") == 0
    rows = read(tmp_path / "out/regret.csv")
    assert len(rows) == 2 * 2 * 6
    env = gym.make(RIVER, max_episode_steps=30)
    expected = UCBVI(env, 30, "l1", bonus_scale=0.01, seed=8).learn(6).regret.cumsum()
    run = [row for row in rows if (row["agent"], row["seed"]) == (label, "8")]
    assert [float(row["cumulative_regret"]) for row in run] == pytest.approx(expected)
    assert (tmp_path / "out/regret.png").read_bytes().startswith(b"\x89PNG")

    assert regret("--out out") == 2
    assert "already exists" in capsys.readouterr().err
    assert read(tmp_path / "out/regret.csv") == rows


def test_each_run_without_out_gets_a_new_folder(tmp_path):
    assert regret("") == regret("--env sb3_explore/DeepSea-v0 --env-kwargs size=3 --log-scale") == 0
    assert sorted(path.parent.name for path in tmp_path.glob("runs/*/regret.csv")) == ["regret-1", "regret-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Nowhere-v0", "Nowhere"),
        ("--env CartPole-v1", "exposes no model"),
        ("--env-kwargs depth=3", "depth"),
        ("--env-kwargs size", "KEY=VALUE"),
        ("--agents ucbvi ucbv", "Did you mean 'ucbvi'"),
        ("--agents ucbvi:bonus_scal=1", "Did you mean 'bonus_scale'"),
        ("--agents ucbvi:seed=1", "seed"),
        ("--agents ucbvi:bonus_scale=big", "'big'"),
        ("--agents ucbvi policy-ucb", "policies"),
        ("--env FrozenLake-v1 --env-kwargs is_slippery=no", "is_slippery must be true or false"),
        ("--agents ucbvi:per_step=off", "per_step must be true or false"),
        ("--episodes 0", "--episodes"),
        ("--episodes 10000000000", "past the limit"),
        ("--seeds -1", "--seeds"),
        ("--horizon 0", "--horizon"),
    ],
)
def test_usage_errors_exit_2_and_write_nothing(arguments, message, tmp_path, capsys):
    assert regret(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_counts_lists_and_none_are_read_as_in_train(tmp_path):
    agent = "ucbvi:reward_range=[0,1],bonus_scale=none"
    assert regret(f"--episodes 1e1 --seeds 1e0 --horizon 5.0 --env-kwargs n_states=3.0 --agents {agent} --out out") == 0
    assert [row["agent"] for row in read(tmp_path / "out/regret.csv")] == [agent] * 10


def test_a_failed_figure_leaves_the_csv(tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match=r"regret\.png failed"):
        assert regret("--out out") == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["regret.csv"]


def test_an_out_that_is_a_file_is_refused(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert regret("--out notes/deeper") == 2
    assert "not a writable folder" in capsys.readouterr().err


def test_the_curve_is_the_median_and_the_band_the_range():
    axes = Figure().add_subplot()
    draw_regret(axes, {"agent": np.array([[1, 1], [2, 3], [9, 9]])}, "title")
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [1, 2], [2, 5]]
    assert {y for x, y in axes.collections[0].get_paths()[0].vertices if x == 2} == {2, 18}


def test_labels_stay_text(tmp_path):
    regrets = {label: np.ones((1, 1)) for label in ["=1+1", r"$\nonsense$", "_hidden"]}
    write_csv("out.csv", regrets, [0])
    assert [row["agent"] for row in read(tmp_path / "out.csv")] == ["'=1+1", r"$\nonsense$", "_hidden"]
    save_regret_figure("out.png", {r"$\nonsense$": regrets})  # as mathtext, this would raise
    axes = Figure().add_subplot()
    draw_regret(axes, regrets, "title")
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(regrets)
