import time
from contextlib import closing
from multiprocessing.process import BaseProcess

import pytest

from sb3_explore.experiments.processes import map_in_processes
from sb3_explore.experiments.runs.interrupts import stop_requested


def work_until_stopped(path, report):
    while not stop_requested():
        report(0.5)
        time.sleep(0.01)
    path.write_text("saved")


@pytest.mark.slow
def test_a_worker_saves_on_a_stop_even_where_terminate_kills(tmp_path, monkeypatch):
    monkeypatch.setattr(BaseProcess, "terminate", BaseProcess.kill)  # as on Windows

    def interrupt(*_):
        raise KeyboardInterrupt

    outcomes = map_in_processes(work_until_stopped, [tmp_path / "run"], 1, interrupt)
    with pytest.raises(KeyboardInterrupt), closing(outcomes):
        next(outcomes)
    assert (tmp_path / "run").read_text() == "saved"
