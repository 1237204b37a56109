import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, StopTrainingOnMaxEpisodes

from sb3_explore import DualCriticPPO, UsageError
from sb3_explore.experiments import Settings, compare, train
from tests.cli.commands import ROOT, episodes, rows, summary
from tests.cli.test_success import TASK, EveryFourth
from tests.test_docs import blocks

pytestmark = pytest.mark.usefixtures("no_figures")
STOP = "stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes"
SETTINGS = {"env": EveryFourth, "algorithm": "PPO", "exploration": "none", "n_envs": 1, "episodes": 9}


class StopAtOnce(BaseCallback):
    def _on_step(self):
        return False


def test_callbacks_by_path_can_be_dropped_at_a_resume(cli):
    cli("train", *TASK, "--episodes", 9, "--callbacks", f"{__name__}.StopAtOnce", "--out", "run")
    assert len(episodes("run")) == 1
    cli("train", "--resume", "--out", "run", "--set", f'callbacks=[{{class = "{STOP}", max_episodes = 3}}]')
    assert len(episodes("run")) == 4
    cli("train", "--resume", "--out", "run", "--set", "callbacks=none")
    assert len(episodes("run")) == 9


def test_train_uses_the_object_and_compare_a_fresh_copy_for_each_run(tmp_path):
    comparison = compare(SETTINGS, callbacks=(stop := StopTrainingOnMaxEpisodes(3)), seeds=2, evaluate=1, out=tmp_path)
    assert [run.episodes for run in comparison.runs] == [3, 3]
    train(Settings.resolve(SETTINGS), tmp_path / "one", callbacks=[stop])
    assert stop.n_episodes == 3


@pytest.mark.parametrize(
    ("command", "wrong", "named"),
    [
        ("train", f"callbacks={STOP}", "max_episodes"),
        ("train", "callbacks=builtins.dict", "BaseCallback"),
        ("train", "eval_episodes=3", "eval_freq"),
        ("compare", "callbacks=no.such.Callback", "Cannot import"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, command, wrong, named):
    status, _, err = cli(command, *TASK, wrong, "--out", "run")
    assert (status, named in err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize(("algorithm", "cls"), [("PPO", DualCriticPPO), ("A2C", A2C)])
def test_a_callback_can_save_the_model(tmp_path, algorithm, cls):
    saving = CheckpointCallback(4, tmp_path / "saved")
    settings = Settings.resolve(SETTINGS, algorithm=algorithm, exploration="tabular", tensorboard_log=tmp_path / "logs")
    train(settings, tmp_path / "run", callbacks=saving)
    assert cls.load(tmp_path / "saved/rl_model_8_steps.zip").num_timesteps == 8


def test_an_instance_cannot_train_and_be_evaluated_at_once(tmp_path):
    with pytest.raises(UsageError, match="second copy"):
        train(Settings.resolve(SETTINGS, env=EveryFourth(), eval_freq=1), tmp_path)


@pytest.mark.parametrize(("algorithm", "own"), [("PPO", {"n_steps": 64}), ("DQN", {"learning_starts": 32})])
def test_watching_a_run_does_not_change_it(tmp_path, algorithm, own):
    settings = own | {"env": "CartPole-v1", "algorithm": algorithm, "n_envs": 1, "timesteps": 384}
    train(Settings.resolve(settings), tmp_path / "plain")
    train(Settings.resolve(settings, eval_freq=128, eval_episodes=1, verbose=1), tmp_path / "watched")
    assert episodes(tmp_path / "watched") == episodes(tmp_path / "plain")
    assert [row["timesteps"] for row in rows(tmp_path / "watched/periodic_evaluation.csv")] == ["128", "256", "384"]


def test_an_evaluation_decodes_no_explorer_and_no_bonus_critic(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_explore.core.archive.loads", lambda *_, **__: pytest.fail("It was decoded."))
    own = {"exploration": "tabular", "n_steps": 8, "episodes": 20, "eval_freq": 16, "eval_episodes": 1}
    train(Settings.resolve(SETTINGS | own), tmp_path)
    assert rows(tmp_path / "periodic_evaluation.csv")


def test_a_resume_starts_tensorboard_and_evaluation(cli):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli("train", *TASK, "n_steps=8", "--timesteps", 8, "--seed", 7, "--out", "run")
    logging = ("--tensorboard-log", "logs", "--eval-freq", 16, "--eval-episodes", 8, "--set", "info_keywords=count")
    assert cli("train", "--resume", "--out", "run", "--timesteps", 16, *logging)[0] == 0
    (folder,) = Path("logs").iterdir()
    assert ("PPO-none-" in folder.name, "EveryFourth-seed7" in folder.name) == (True, True)
    events = EventAccumulator(str(folder)).Reload()
    names = ("rollout/coverage", "info/count", "eval/mean_reward", "eval/success_rate")
    assert [events.Scalars(name)[0].value for name in names] == [summary("run")["coverage"], 4.5, 2, 0.25]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")
def test_the_manuals_script_logs_to_wandb_offline(tmp_path):
    (script,) = (text for _, text in blocks(ROOT / "docs/monitoring.md") if text.startswith("# with_wandb.py"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    # Offline, W&B would still send its own error reports.
    environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(ROOT)}
    environment |= {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (b"rollout/coverage" in log.read_bytes(), b"DualCriticPPO" in log.read_bytes()) == (True, True)
