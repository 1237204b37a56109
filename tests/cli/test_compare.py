import gzip
import signal
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

from sb3_explore import UsageError
from sb3_explore.experiments import compare, evaluate
from sb3_explore.experiments.comparing import report
from sb3_explore.experiments.comparing.comparison import Comparison
from sb3_explore.experiments.comparing.packing import PackedRun, pack, unpack
from sb3_explore.experiments.comparing.results import RunResult
from sb3_explore.experiments.runs.folder import RunFolder
from tests.cli.commands import column, episodes, rows, start, summary, wait_for
from tests.cli.tasks import SCRIPTED

COUNTED = ("--env", "tests.cli.tasks:Counted-v0")
TINY = ("--out", "out", "--set", "policy_kwargs.net_arch=[4]", "buffer_size=1000", "learning_starts=1e9", "n_envs=1")
COMPARE = ("compare", *COUNTED, "--episodes", 3, "--seeds", 2, "--exploration", "none", "tabular", *TINY)


@pytest.fixture
def quick(no_figures, monkeypatch):
    monkeypatch.setattr(report, "save_figures", lambda *_: None)
    monkeypatch.setattr("gc.collect", lambda: 0)


def run_files():
    return {path: path.stat().st_mtime_ns for path in Path("out").glob("*/seed-*/*")}


def table(out):
    """Return each row's cells after the algorithm and the bonus, by the bonus."""
    return {line.split()[1]: line.split()[2:] for line in out.splitlines() if line.startswith("DQN")}


@pytest.mark.slow
def test_a_run_is_the_one_that_train_makes_and_evaluate_and_plot_read_it(cli):
    flags = (*SCRIPTED, "--exploration", "tabular", "--timesteps", 60, "--seed", 7, *TINY, "learning_starts=9")
    status, out, err = cli("compare", *flags, "--seeds", 1)
    (row,) = rows("out/results.csv")
    folder = Path("out", row["folder"])
    cli("train", *flags, "--out", "alone")

    assert (status, "1 of 1 runs" in err, "curves.png" in out, row["seed"]) == (0, True, True, "7")
    assert episodes(folder) == episodes("alone")
    assert {path.name for path in folder.iterdir()} ^ {path.name for path in Path("alone").iterdir()} == {
        "evaluation.csv"
    }
    assert float(row["final_return"]) == pytest.approx(evaluate(folder, 20, seed=7)[0].mean())
    assert int(row["coverage"]) == summary("alone")["coverage"] > 50
    assert imread("out/curves.png").std() > 0.05
    assert cli("evaluate", folder, "--episodes", 1)[0] == cli("plot", "out")[0] == 0


def test_the_table_judges_each_bonus_against_the_control_on_the_environments_own_return(cli, quick):
    more = ("reward_coef=9", "tabular.env_kwargs.payoff=2", "--episodes", 100, "--target-return", 3)
    status, out, _ = cli(*COMPARE, *more)
    assert (status, table(out)) == (
        0,
        {
            "none": ["2", "1", "1", "to", "1", "0", "of", "2", "-", "3"],
            "tabular": ["2", "4", "4", "to", "4", "2", "of", "2", "1.00", "3"],
        },
    )


def test_each_task_and_algorithm_has_its_own_control_and_row_of_panels(cli, no_figures, monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **_: drawn.append(figure) or path.touch())
    tasks, payoff = (
        [COUNTED[1], COUNTED[1].casefold(), "tests.cli.tasks:with_defaults-v0"],
        {"env_kwargs": {"payoff": 2}},
    )
    common = {"exploration": [None, "tabular"], "episodes": 2, "seeds": 1, "out": "out"}
    comparison = compare(env=tasks[:2], algorithm=["a2c", "DQN"], DQN=payoff | {"buffer_size": 9}, **common)
    assert [(s.algorithm, s.exploration, s.final_return, s.beats_control) for s in comparison.scores] == [
        ("A2C", "none", 1, None),
        ("A2C", "tabular", 1, 0.5),
        ("DQN", "none", 4, None),
        ("DQN", "tabular", 4, 0.5),
    ]
    assert [score.beats_control for score in compare(env=tasks, algorithm="A2C", **common).scores] == [None, 0.5] * 2
    first, _, second, _ = drawn[2].axes
    assert [axes.lines[0].get_ydata().tolist() for axes in (first, second)] == [[1, 1], [5, 5]]
    assert [text.get_text() for text in drawn[2].legends[0].get_texts()] == ["A2C, none", "A2C, tabular"]
    assert not any(text.get_parse_math() for text in drawn[2].legends[0].get_texts())


def test_running_again_adds_seeds_and_bonuses_and_redoes_nothing(cli, quick):
    first = cli(*COMPARE)[1]
    before = run_files()
    assert (cli(*COMPARE, "verbose=0")[1], run_files()) == (first, before)
    assert cli(*COMPARE, "--seeds", 3, "--exploration", "simhash")[0] == 0
    assert before.items() < run_files().items()
    assert [(row["exploration"], row["seed"]) for row in rows("out/results.csv")] == [
        (bonus, seed) for bonus in ("none", "tabular", "simhash") for seed in "012"
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [(["gamma=0.5"], "gamma was 0.99"), (["--episodes", 2], "episodes was 3"), (["tau=0.5", "--seed", 9], "tau was")],
)
def test_changed_settings_are_refused_by_name(cli, quick, change, named):
    cli(*COMPARE, "--seeds", 1)
    before = run_files(), Path("out/results.csv").read_bytes()
    status, _, err = cli(*COMPARE, *change)
    assert (status, named in err, (run_files(), Path("out/results.csv").read_bytes())) == (2, True, before)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--exploration", "rdn"], "rnd"),
        (["--algorithm", "SAC"], "SAC cannot run"),
        (["--seeds", 0], "seeds"),
        (["--workers", 0], "workers"),
        (["--stop-when-solved"], "--target-return"),
        (["tabular.bonus_kwargs.binz=3"], "binz"),
        (["tabular=3"], "must be a table"),
        (["figure_dimensions=[0, 5]"], "dimension"),
    ],
)
def test_bad_input_is_refused_before_any_run(cli, flags, named):
    status, _, err = cli(*COMPARE, *flags)
    assert (status, named in err, Path("out").exists()) == (2, True, False)


def test_someone_elses_results_are_left_alone(cli):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    with pytest.raises(UsageError, match=r"results\.csv from elsewhere"):
        compare(out="out")
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


def test_a_failed_run_is_reported_while_the_others_go_on_and_is_tried_again(cli, quick):
    command = (*COMPARE, "none.env_kwargs.fault=no licence")
    Path("broken").touch()
    status, out, err = cli(*command)
    results = rows("out/results.csv")
    assert (status, err.count("RuntimeError: no licence"), table(out)["none"][-1]) == (1, 2, "2")
    assert [row["final_return"] for row in results] == ["", "", "1.0", "1.0"]
    assert "in step" in Path("out", results[0]["folder"], "error.txt").read_text()

    Path("broken").unlink()
    assert cli(*command)[0] == 0
    assert ([row["error"] for row in rows("out/results.csv")], list(Path().rglob("error.txt"))) == ([""] * 4, [])


def test_runs_that_end_no_episode_are_judged_too(cli, no_figures):
    status, out, _ = cli("compare", *SCRIPTED, "--timesteps", 4, "--seeds", 1, *TINY)
    found = [(row["episodes"], row["final_length"], row["coverage"]) for row in rows("out/results.csv")]
    assert (status, found, list(table(out))) == (0, [("0", "5.0", "5")] * 2, ["none", "tile_count"])
    assert Path("out/curves.png").exists()


def test_text_in_the_csv_stays_text_and_numbers_stay_numbers(tmp_path):
    Comparison([RunResult("=1+1", "DQN", "@a,b", 0, final_return=-2.5)], [], 1).write_csv(tmp_path / "results.csv")
    (row,) = rows(tmp_path / "results.csv")
    assert (row["env"], row["exploration"], row["final_return"]) == ("'=1+1", "'@a,b", "-2.5")


def test_a_signal_saves_the_run_under_way_and_starts_no_other(cli, quick, at_step):
    command = ("compare", *SCRIPTED, "--episodes", 6, "--seeds", 1, *TINY)
    at_step[23] = lambda: signal.raise_signal(signal.SIGTERM)
    status, out, _ = cli(*command)
    (folder,) = Path("out").glob("*/seed-0")
    assert (status, "same command" in out, summary(folder)["timesteps"]) == (143, True, 23)
    at_step.clear()
    assert (cli(*command)[0], column(folder, "timesteps").tolist()) == (0, [5, 10, 15, 20, 28, 33])


@pytest.mark.slow
def test_a_run_that_kills_its_worker_fails_alone(cli, quick):
    Path("broken").touch()
    status, _, err = cli(*COMPARE, "none.env_kwargs.fault=crash", "--seeds", 1, "--workers", 2)
    assert (status, "killed by signal 9" in err) == (1, True)
    assert [row["final_return"] for row in rows("out/results.csv")] == ["", "1.0"]


@pytest.mark.slow
def test_a_live_comparison_is_left_alone_and_after_kill_9_its_workers_save_and_it_resumes(cli, quick):
    command = ("compare", "--env", "tests.cli.tasks:Slow-v0", "--exploration", "none", "--episodes", 900, *TINY)
    Path("slow").touch()
    process = start(*command, "--seeds", 2, "--workers", 2)
    wait_for(lambda: sum(len(rows(file)) > 1 for file in Path("out").glob("*/*/episodes.csv")) == 2, process)
    status, _, err = cli(*command)
    assert (status, "Another process" in err, process.poll()) == (2, True, None)
    process.kill()
    process.communicate(timeout=60)  # the workers hold its pipe until they end
    saved = {file.parent: episodes(file.parent) for file in Path("out").glob("*/*/checkpoint.zip")}
    assert [1 < len(done) == summary(folder)["episodes"] < 900 for folder, done in saved.items()] == [True, True]

    Path("slow").unlink()
    assert cli(*command, "--seeds", 2)[0] == 0
    for folder, done in saved.items():
        assert (episodes(folder)[: len(done)], len(episodes(folder))) == (done, 900)


def test_each_task_can_have_its_own_budget_and_be_judged_by_its_best_agent(cli, quick):
    tasks = [COUNTED[1], SCRIPTED[1]]
    own = {"counted": {"episodes": 2}, "Scripted-v0": {"episodes": 3, "env_kwargs": {"length": 7}}}
    common = {"env": tasks, "exploration": "none", "algorithm": "A2C", "seeds": 1, "out": "out"}
    first, second = compare(own, **common).runs
    assert (first.episodes, second.episodes, second.final_length) == (2, 3, 7)
    judged = compare(own, **common, evaluate=9).runs[1]
    assert judged.final_return == pytest.approx(evaluate(Path("out", judged.folder), 9)[0].mean())
    assert (len(rows(Path("out", judged.folder, "evaluation.csv"))), judged.episodes) == (9, 3)


def test_packed_runs_keep_their_episodes_and_versions_and_plot_reads_them(cli, quick):
    cli(*COMPARE, "--evaluate", 2)
    folders = [RunFolder(path) for path in sorted(Path("out").glob("*tabular*/seed-*"))]
    pack(list(map(PackedRun.of, folders)), Path("packed"))
    for run, folder in zip(unpack(Path("packed")), folders, strict=True):
        assert (run.config, run.board) == (folder.read_config(), folder.read_episodes())
        assert (run.versions, run.figures["evaluated_return"]) == (folder.read_summary()["versions"], 1)
        assert run.board.explorer.numbers
    assert "DQN, tabular: 2 run(s)" in cli("plot", "packed")[1]
    Path("packed/episodes.csv.gz").write_bytes(b"cut")
    assert "damaged" in cli("plot", "packed")[2]


def test_packed_episodes_with_no_player_are_the_agents_and_a_bad_one_is_named(tmp_path):
    (tmp_path / "settings.toml").touch()
    (tmp_path / "seeds.csv").write_text("seed\n7\n")
    file, header = tmp_path / "episodes.csv.gz", b"seed,return,length,steps_since_last"
    file.write_bytes(gzip.compress(header + b"\n7,1.5,4,4\n7,2,3,6\n"))
    assert [each[:4] for each in unpack(tmp_path)[0].board.episodes] == [(1.5, 4, 4, "agent"), (2, 3, 10, "agent")]
    file.write_bytes(gzip.compress(header + b",player\n7,1.5,4,4,robot\n"))
    with pytest.raises(UsageError, match="agent or explorer, not 'robot'"):
        unpack(tmp_path)


@pytest.mark.parametrize("unit", [1, 2.5e-8])
@pytest.mark.parametrize("flags", [[], ["--evaluate", 0]])
def test_a_costly_search_does_not_count_against_an_equal_final_agent(cli, quick, flags, unit):
    settings = (f"env_kwargs.payoff={unit}", "tabular.env_kwargs.search=true", "--target-return", 1.9 * unit)
    status, out, _ = cli(*COMPARE, *settings, *flags)
    results, shown = rows("out/results.csv"), f"{2 * unit:g}"
    assert column(Path("out", results[-1]["folder"]), "return").max() == 0
    assert table(out)["tabular"] == ["2", shown, shown, "to", shown, "2", "of", "2", "0.50", "3"]
    assert [(float(row["final_return"]), row["solved"]) for row in results] == [(2 * unit, "True")] * 4
    assert (status, "20 fresh episode" in out) == (0, True)

    pack([PackedRun.of(RunFolder(Path("out", results[0]["folder"])))], Path("packed"))
    (run,) = unpack(Path("packed"))
    assert ([episode.total_reward for episode in run.board.episodes], run.figures["evaluated_return"]) == (
        [2 * unit] * 3,
        2 * unit,
    )


def test_runs_that_were_stored_without_an_evaluation_are_played_and_not_trained_again(cli, quick):
    first = cli(*COMPARE)[1]
    for file in [*Path("out").rglob("evaluation.csv"), *Path("out").rglob("checkpoint.zip")]:
        file.unlink()
    before = run_files()
    assert cli(*COMPARE)[1] == first
    assert before.items() < run_files().items()


@pytest.mark.slow
def test_workers_can_step_environments_in_subprocesses(cli, quick):
    flags = ("vec_env=subprocess", "none.n_envs=2", "--seeds", 1, "--workers", 2)
    assert (cli(*COMPARE, *flags)[0], [row["final_return"] for row in rows("out/results.csv")]) == (0, ["1.0"] * 2)
