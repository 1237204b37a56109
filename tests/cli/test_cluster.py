"""``compare --scheduler``, on a real Dask cluster of two processes."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sb3_explore import UsageError
from sb3_explore.experiments import compare
from sb3_explore.experiments.comparing import jobs
from sb3_explore.experiments.comparing.plan import Job
from tests.cli.commands import ROOT, column, episodes, rows

distributed = pytest.importorskip("distributed")
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
TINY = {"exploration": "none", "learning_starts": 10**9, "buffer_size": 1000, "policy_kwargs": {"net_arch": [4]}}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.mark.slow
def test_a_killed_workers_run_is_resumed_by_another_and_a_stopped_comparison_is_saved(cli, tmp_path):
    slow = TINY | {"env": "tests.cli.tasks:Slow-v0", "env_kwargs": {"folder": str(tmp_path)}, "episodes": 600}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, env={"PYTHONPATH": str(ROOT)}, **LOCAL) as local,
        ThreadPoolExecutor() as threads,
    ):
        Path("slow").touch()
        try:
            running = threads.submit(compare, slow, seeds=2, out="out", scheduler=local.scheduler_address)
            wait_until(lambda: running.done() or len(list(Path("out").glob("*/*/summary.json"))) == 2)
            saved = {file.parent: episodes(file.parent)[:100] for file in Path("out").glob("*/*/summary.json")}
            os.kill(int(next(Path().glob("pid-*")).name.removeprefix("pid-")), signal.SIGKILL)
        finally:
            Path("slow").unlink()
        assert not running.result(120).failed

        compare(slow, seeds=2, out="here")
        for folder, first in saved.items():
            assert (episodes(folder)[:100], column(folder, "episode").tolist()) == (first, list(range(1, 601)))
        # The run that was left alone is the one that this machine makes. The other has gone on with new episodes.
        same = [episodes(folder) == episodes(Path("here", *folder.parts[1:])) for folder in saved]
        assert (sorted(same), len(rows("out/results.csv"))) == ([False, True], 2)

        Path("slow").touch()
        try:
            running = threads.submit(compare, slow, seeds=1, out="stopped", scheduler=local.scheduler_address)
            (file,) = wait_until(lambda: list(Path("stopped").glob("*/*/episodes.csv")))
            wait_until(lambda: rows(file))
            jobs.recall_runs(Path("stopped"))
            (run,) = running.result(120).failed
        finally:
            Path("slow").unlink()
        assert ("was stopped" in run.error, file.with_name("checkpoint.zip").exists()) == (True, True)


@pytest.mark.slow
def test_a_worker_that_cannot_see_the_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "touch", lambda _: None)  # the token never reaches the worker's file system
    with (
        distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **LOCAL) as local,
        pytest.raises(UsageError, match="file system that all machines share"),
    ):
        compare(TINY, episodes=1, seeds=1, out=tmp_path, scheduler=local.scheduler_address)
    assert not list(tmp_path.glob("*/seed-*"))


def note_start_and_die_at_the_second(job, _on_progress):
    log = job.path.with_name("starts")
    with log.open("a") as file:
        file.write(job.path.name)
    if len(log.read_text()) == 2:
        wait_until(job.path.with_name("heard").exists)
        os._exit(1)


class StandIn(distributed.WorkerPlugin):
    def setup(self, worker):
        jobs.run_job = note_start_and_die_at_the_second


@pytest.mark.slow
def test_a_worker_steps_subprocesses_and_its_death_starts_no_ended_run_again(tmp_path):
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, env={"PYTHONPATH": str(ROOT)}, **LOCAL) as local,
        distributed.Client(local) as client,
    ):
        settings = TINY | {"env": "CartPole-v1", "episodes": 2, "n_envs": 1, "vec_env": "subprocess"}
        (run,) = compare(settings, seeds=1, out=tmp_path / "out", scheduler=local.scheduler_address).runs
        assert (run.error, run.episodes) == (None, 2)

        client.register_plugin(StandIn())
        failures = []
        for _, failure in jobs.run_on_cluster(client, [Job({}, tmp_path / name) for name in "ab"], tmp_path):
            failures.append(failure)
            wait_until(lambda: len(local.scheduler.tasks) < 2)
            (tmp_path / "heard").touch()
    assert (failures, (tmp_path / "starts").read_text()) in (([None] * 2, "abb"), ([None] * 2, "baa"))


def test_a_scheduler_that_cannot_be_used_is_refused(cli, monkeypatch):
    monkeypatch.setattr(jobs, "_SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        for flags, named in ([address], address), (["pigeon://x"], "pigeon"), ([address, "--workers", 2], "not both"):
            status, _, err = cli("compare", "--exploration", "none", "--out", "out", "--scheduler", *flags)
            assert (status, named in err, Path("out").exists()) == (2, True, False)
