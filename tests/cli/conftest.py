import sys

import pytest

from sb3_explore import FigureCallback
from sb3_explore.cli import main
from tests.cli.later_release import add_settings
from tests.cli.tasks import Scripted


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command in this process, in an empty folder, and return its status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of the time that a tiny run takes."""
    monkeypatch.setattr(FigureCallback, "_open", lambda *_, **__: None)


@pytest.fixture
def added_settings(monkeypatch):
    add_settings(monkeypatch)


@pytest.fixture
def at_step(monkeypatch):
    """What ``Scripted-v0`` does at each step, by its number: a function that may return changes to the step."""
    monkeypatch.setattr(Scripted, "script", {})
    return Scripted.script
