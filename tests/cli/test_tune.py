import csv
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import optuna
import pytest
import tomli
from optuna.trial import TrialState

from sb3_explore.tuning.workers import open_study, retry_lost_trials
from tests.cli.commands import QUICK, ROOT, episodes, rows, start, wait_for

SMALL = ("--env", "CartPole-v1", "--seeds", 1, "--finalists", 2, "--finalist-seeds", 1, "--study-name", "small")
TUNE = ("tune", *SMALL, "--episodes", 4, "--out", "study")
LOCAL = "sqlite:///study/study.db"


def trials(url=LOCAL, *states):
    return optuna.load_study(study_name="small", storage=url).get_trials(states=states or None)


def finished(url=LOCAL):
    return trials(url, TrialState.COMPLETE, TrialState.PRUNED)


def are_distinct(some_trials):
    return len({str(trial.params) for trial in some_trials}) == len(some_trials)


def a_trial_is_under_way(url=LOCAL):
    try:
        return Path("study/study.toml").exists() and any(trial.params for trial in trials(url, TrialState.RUNNING))
    except KeyError:
        return False


@pytest.mark.slow
def test_a_study_names_a_winner_and_resumes_without_losing_or_repeating(cli):
    status, out, _ = cli(*TUNE, "--trials", 3, "--set", "search.policy_kwargs.net_arch=[[4], [4, 4]]", "gamma=0.9")
    first = finished()
    best = tomli.loads(Path("study/best.toml").read_text())

    assert status == 0
    assert len(first) == 3
    assert "gamma" not in first[0].params
    assert (best["gamma"], best["policy_kwargs"]["net_arch"] in ([4], [4, 4])) == (0.9, True)
    assert best["learning_rate"] == first[int(out.split()[1])].params["learning_rate"]
    assert all(Path("study", name).stat().st_size > 1000 for name in ("history.png", "importance.png"))
    assert cli("train", "--config", "study/best.toml", "--out", "run")[0] == 0
    assert len(episodes("run")) == 4

    assert cli("tune", "--config", "study/study.toml", "--trials", 6, "--out", "study")[0] == 0
    assert len(trials()) == 6
    assert finished()[:3] == first
    assert are_distinct(finished())
    with Path("study/trials.csv").open() as file:
        assert sum(bool(row["finalist_costs"]) for row in csv.DictReader(file)) == 2


def test_only_the_first_trial_takes_the_given_settings_and_none_waits_in_the_queue(cli, monkeypatch):
    # Optuna cannot keep two machines that start together from both queueing the same trial.
    monkeypatch.delattr(optuna.Study, "enqueue_trial")
    flags = ("--set", "learning_rate=0.00123", "search.learning_rate={low=1e-4, high=1e-2}")

    assert cli(*TUNE, "--trials", 2, "--finalists", 1, *flags)[0] == 0
    assert [trial.params["learning_rate"] == 0.00123 for trial in trials()] == [True, False]


@pytest.mark.parametrize(
    ("target", "words", "cost", "reached"),
    [
        ([], "a cost of -5e-08 (minus the mean return)", "-5e-08", ""),
        (["--target-return", 1e-7], "a cost of 6.66667 (none of 1 runs reached the target)", "6.6666667", "0"),
        (["--target-return", 4e-8], "4 episodes to the target", "4.0", "1"),
    ],
)
def test_every_report_gives_the_true_cost_and_how_many_runs_reached_the_target(
    cli, monkeypatch, target, words, cost, reached
):
    drawn = []
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda figure, path, **_: drawn.append(figure) or path.touch()
    )
    task = ("--env", "tests.cli.tasks:Counted-v0", "--set", "env_kwargs.payoff=2.5e-8")
    _, out, err = cli(*TUNE, *task, *target, "--trials", 1)
    (row,) = rows("study/trials.csv")
    assert (words in out, words in err) == (True, True)
    assert (row["cost"], row["seed_costs"], row["finalist_costs"]) == (cost, f"[{cost}]", f"[{cost}]")
    assert row["seeds_reached"] == row["finalist_seeds_reached"] == reached
    label = {"": "complete", "0": "none reached the target", "1": "all runs reached the target"}[reached]
    assert drawn[0].legends[0].get_texts()[0].get_text() == label


def test_the_winner_is_chosen_on_the_fresh_seeds(cli, monkeypatch):
    # Each rate's luck on the tuning seed is the reverse of its worth on the others.
    monkeypatch.setattr("sb3_explore.tuning.objective.run_cost", lambda settings, *_: settings.reward_coef)
    monkeypatch.setattr("sb3_explore.tuning.study.cost", lambda settings, *_: -settings.reward_coef)
    cli(*TUNE, "--trials", 4, "--set", "search.reward_coef={low = 0.1, high = 2.0}")
    runner_up = sorted(trial.value for trial in finished())[1]
    assert tomli.loads(Path("study/best.toml").read_text())["reward_coef"] == runner_up


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--episodes", 5], "episodes was 4"),
        (["--target-return", 20], "target_return"),
        (["--seeds", 2], "seeds was 1"),
        (["--set", "search.tau={low = 0.5, high = 1.0}"], "search.tau.low"),
        (["--study-name", "other"], "another study"),
    ],
)
def test_resuming_as_another_study_is_refused(cli, change, named):
    shutil.copytree(ROOT / "tests/fixtures/study-format-1", "study")
    before = trials()
    status, _, err = cli("tune", "--config", "study/study.toml", "--out", "study", "--trials", 3, *change)
    assert (status, named in err) == (2, True)
    assert trials() == before


@pytest.mark.parametrize("name", ["study-format-1", "study-whole-ends-0.1", "study-0.5"])
def test_a_stored_study_goes_on_though_settings_were_added_since(cli, name, added_settings):
    shutil.copytree(ROOT / "tests/fixtures" / name, "study")
    before = finished()
    assert cli("tune", "--config", "study/study.toml", "--out", "study", "--trials", len(before) + 1)[0] == 0
    assert finished()[:-1] == before
    assert finished()[-1].distributions == before[0].distributions
    assert tomli.loads(Path("study/study.toml").read_text())["added"] == 0


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--set", "search.learning_rat=[0.1]"], "'learning_rate'"),
        (["--set", "search.gamma={low = 0.5, high = 1.5}"], "1.5"),
        (["--set", "search.tau={low = 0.9, high = 0.1}"], "search.tau"),
        (["--set", "search.tau={low = 0.1, hihg = 0.9}"], "'high'"),
        (["--set", "search.tau=0.5"], "search.tau"),
        (["--set", "tune.trails=5"], "'trials'"),
        (["--trials", 0], "trials"),
        (["--workers", 0], "workers"),
        (["--finalist-seeds", "1e9"], "finalist_seeds"),
        (["--set", "search.batch_size=[32, 1e9]"], "batch_size"),
        (["--set", 'search.double_q=["yes", "no"]'], "double_q"),
        (["--storage", "sqlite://"], "memory"),
        (["--storage", "postgresql://me:hunter2@x@localhost/db"], "%40"),
        (["--storage", "me:hunter2 at localhost"], "URL"),
        (["--storage", "nosuchdb://me:hunter2@localhost/db"], "me:***@"),
        (["postgresql://me:hunter2@localhost/db"], "me:***@"),
    ],
)
def test_bad_input_exits_2_before_any_trial(cli, arguments, named):
    status, _, err = cli(*TUNE, *arguments)
    assert (status, named in err, "hunter2" in err) == (2, True, False)
    assert not Path("study/study.toml").exists()


@pytest.mark.slow
def test_a_diverged_trial_does_not_end_the_study(cli):
    search = ("learning_rate=1e30", "search.learning_rate=[1e30, 1e-3]", "loss=mse", "tune.default_search=false")
    assert cli(*TUNE, "--trials", 6, "--episodes", 12, *QUICK, *search)[0] == 0
    assert finished()[0].user_attrs["diverged"]
    assert len(finished()) == 6
    assert tomli.loads(Path("study/best.toml").read_text())["learning_rate"] == 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGHUP])
def test_a_stopped_workers_trial_is_run_again(cli, how):
    slow = ("--env", "tests.cli.tasks:Slow-v0", "--episodes", 500, "--exploration", "rnd")
    command = (*TUNE, *slow, "--trials", 1, "--set", "tune.grace_period=3")
    Path("slow").touch()  # or the trial could be over before it is seen
    process = start(*command)
    wait_for(lambda: a_trial_is_under_way() and "bonus_kwargs.learning_rate" in trials()[0].params, process)
    process.send_signal(how)
    process.communicate()
    (lost, *queued) = trials()
    assert [trial.state for trial in queued] == [TrialState.WAITING] * (how != signal.SIGKILL)
    assert not finished()

    Path("slow").unlink()
    assert cli(*command)[0] == 0
    assert [trial.params for trial in finished()] == [lost.params]


@pytest.fixture
def postgres():
    """The URL of a PostgreSQL server that lives as long as the test."""
    folders = [*Path("/usr/lib/postgresql").glob("*/bin"), *os.get_exec_path()]
    initdb = shutil.which("initdb", path=os.pathsep.join(map(str, folders)))
    if initdb is None and not os.environ.get("CI"):
        pytest.skip("PostgreSQL's server is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        home, control = Path(name), Path(initdb).with_name("pg_ctl")
        (home / "password").write_text("hunter2")
        if user:
            shutil.chown(home, user)

        def run(*command):
            subprocess.run(command, user=user, cwd=home, check=True, stdout=subprocess.DEVNULL)

        run(
            initdb, "data", "--username=me", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--encoding=UTF8"
        )
        run(control, "start", "-D", "data", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {home} -F")
        try:
            yield f"postgresql://me:hunter2@127.0.0.1:{port}/postgres"
        finally:
            run(control, "stop", "-D", "data", "-m", "immediate")


@pytest.mark.slow
def test_machines_share_a_study_through_postgresql_and_never_show_its_password(cli, postgres):
    command = ("tune", *SMALL, "--episodes", 20, "--trials", 8, "--storage", postgres)
    machines = [start(*command, "--out", "one", "--workers", 2), start(*command, "--out", "two")]
    outputs = [machine.communicate()[0] for machine in machines]

    assert [machine.returncode for machine in machines] == [0, 0], outputs
    assert len(finished(postgres)) == 8
    assert are_distinct(finished(postgres))
    assert Path("one/best.toml").read_text() == Path("two/best.toml").read_text()

    status, _, err = cli(*TUNE, "--storage", postgres.replace("hunter2", "hunter22"))
    assert (status, "authentication failed" in err) == (2, True)
    files = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(b"hunter2" in data for data in [*files, *(text.encode() for text in [*outputs, err])])


@pytest.mark.slow
def test_workers_run_exactly_the_trials_asked_for_and_one_killed_in_the_rerun_is_made_up_for(cli):
    flags = ("--env", "tests.cli.tasks:DiesAsAFinalist-v0", "--finalist-seeds", 2, "--finalists", 1)
    assert cli(*TUNE, "--trials", 5, "--workers", 2, *flags)[0] == 0
    assert Path("died").exists()
    assert len(trials()) == len(finished()) == 5
    assert are_distinct(finished())
    assert {"finalist:0:0", "finalist:0:1"} <= optuna.load_study(study_name="small", storage=LOCAL).user_attrs.keys()


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_parent_and_put_their_trials_back(cli, how):
    process = start(*TUNE, "--episodes", "1e6", "--workers", 2, "--trials", 2, "--target-return", 1000)
    wait_for(lambda: a_trial_is_under_way() and len(trials(LOCAL, TrialState.RUNNING)) == 2, process)
    process.send_signal(how)
    out = process.communicate(timeout=60)[0]  # the pipe closes when the last worker has gone

    assert process.returncode == (143 if how == signal.SIGTERM else -9)
    assert "Traceback" not in out
    assert [trial.state for trial in trials()] == [TrialState.FAIL] * 2 + [TrialState.WAITING] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Heartbeat of storage")
def test_a_trial_that_dies_before_its_first_heartbeat_is_retried_and_so_is_its_retry(tmp_path):
    study, storage = open_study(f"sqlite:///{tmp_path}/study.db", "small", grace_period=1)
    seen, deadline = set(), time.monotonic() + 60
    for _ in range(2):
        value = study.ask().suggest_float("x", 0, 1)
        while study.trials[-1].state == TrialState.RUNNING and time.monotonic() < deadline:
            retry_lost_trials(study, storage, seen)
            time.sleep(0.1)
    assert [trial.state for trial in study.trials] == [TrialState.FAIL, TrialState.FAIL, TrialState.WAITING]
    assert [trial.params for trial in study.trials] == [{"x": value}] * 3


def test_a_failed_figure_loses_no_winner_and_drafts_are_swept(cli, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: 1 / 0)
    Path("study").mkdir()
    Path("study/.draft-1-trials.csv").touch()
    with pytest.warns(UserWarning, match=r"\.png failed"):
        status, out, _ = cli(*TUNE, "--trials", 1)
    assert (status, "best.toml, study.toml, trials.csv" in out, list(Path("study").glob(".draft*"))) == (0, True, [])
