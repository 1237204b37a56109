import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_explore import UsageError, from_preset
from sb3_explore.experiments import Settings, compare, evaluate, export, train
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.settings.naming import env_id
from sb3_explore.tuning import Objective, tune
from tests.cli import warehouse
from tests.cli.commands import column, episodes
from tests.cli.warehouse import Warehouse
from tests.exporting.files import needs_onnx

pytestmark = pytest.mark.usefixtures("no_figures")
TINY = {"algorithm": "PPO", "exploration": "none", "episodes": 2}
FLAGS = ("--algorithm", "PPO", "--exploration", "none", "--episodes", 2, "--out", "run")


def forget():
    """Leave this process as a new one would be."""
    sys.modules.pop("my_env", None)
    sys.path[:] = [folder for folder in sys.path if not Path(folder, "my_env.py").exists()]


@pytest.fixture
def my_env(cli):
    yield Path(shutil.copy(warehouse.__file__, "my_env.py")).resolve()
    forget()


@pytest.mark.parametrize("name", ["my_env:Warehouse", "my_env.py:Warehouse"])
def test_a_class_resumes_and_plays_from_a_folder_with_a_namesake(cli, my_env, monkeypatch, name):
    assert cli("train", "--env", name, *FLAGS, "--set", "env_kwargs.limit=3.0")[0] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    Path("my_env.py").write_text("raise RuntimeError('another project')")
    forget()
    assert cli("train", "--resume", "--out", "../run", "--episodes", 3)[0] == 0
    assert column("../run", "length").tolist() == [3, 3, 3]
    forget()
    assert "mean length 3.0" in cli("evaluate", "../run", "--episodes", 1)[1]


def test_a_file_that_has_moved_can_be_named_again(cli, my_env):
    cli("train", "--env", "my_env:Warehouse", *FLAGS)
    Path("moved").mkdir()
    my_env.rename("moved/my_env.py")
    forget()
    assert cli("evaluate", "run")[0] == 2
    assert cli("evaluate", "run", "--episodes", 1, "--env", "moved/my_env.py:Warehouse")[0] == 0
    forget()
    assert cli("train", "--resume", "--out", "run", "--episodes", 3, "--set", "env_dir=moved")[0] == 0
    assert RunFolder("run").read_config()["env_dir"] == str(Path("moved").resolve())


def test_a_class_is_not_taken_for_gymnasiums_task_of_that_name(my_env):
    my_env.write_text(my_env.read_text().replace("Warehouse", "Taxi"))
    assert set(from_preset(env="my_env.py:Taxi").observation_space) == {"at", "loaded"}


@pytest.mark.parametrize(
    ("code", "name", "words"),
    [
        ("def make():\n    return open('map.txt')", "my_env:make", ["FileNotFoundError", "line 2: return open("]),
        ("\n\nsize = 1 / 0", "my_env.py:make", ["ZeroDivisionError", "my_env.py, line 3: size = 1 / 0"]),
        ("\ndef make(:", "my_env:make", ["SyntaxError", "line 2"]),
        ("def make():\n    pass", "my_env:make", ["gymnasium.Env", "NoneType"]),
        ("class Storehouse: ...", "my_env:Storehose", ["Did you mean 'Storehouse'"]),
        ("", "my_env.py", ["my_env.py:MyEnv"]),
        ("", "lost.py:Env", ["no file"]),
        ("", "Warehouse", ["FILE.py:Warehouse"]),
        ("", "FetchReach-v4", ["gymnasium_robotics:FetchReach-v4"]),
        ("", "highway-fast-v0", ["highway_env:highway-fast-v0"]),
    ],
)
def test_a_task_that_cannot_be_made_says_why(cli, my_env, code, name, words):
    my_env.write_text(code)
    status, _, err = cli("train", "--env", name, *FLAGS)
    assert (status, [word for word in words if word not in err], Path("run").exists()) == (2, [], False)


@pytest.mark.parametrize("name", ["MinAtar/Store-v1", "minatar.gym:MinAtar/Store-v1"])
def test_minatars_tasks_are_registered_when_one_is_named(name, monkeypatch):
    module, spec = ModuleType("minatar.gym"), EnvSpec("MinAtar/Store-v1", Warehouse)
    module.register_envs = lambda: monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.setitem(sys.modules, "minatar.gym", module)
    assert env_id(name) == name


def test_a_file_with_the_name_of_a_library_is_refused(cli):
    shutil.copy(warehouse.__file__, "json.py")
    assert "Rename the file" in cli("train", "--env", "json.py:Warehouse")[2]


def test_a_factory_with_no_import_path_is_kept_with_its_run(cli):
    first, _ = (Settings.resolve(TINY, env=lambda limit=limit: Warehouse(limit=limit)) for limit in (3, 5))
    train(first, "run")
    assert cli("train", "--resume", "--out", "run", "--episodes", 3)[0] == 0
    assert column("run", "length").tolist() == [3, 3, 3]


class Fragile(Warehouse):
    def close(self):
        raise AssertionError("It is the user's to close.")


@pytest.mark.parametrize(
    ("make", "n_envs"),
    [
        (lambda: Fragile(limit=3), 1),
        (lambda: DummyVecEnv([lambda: Fragile(limit=3)] * 2), 2),
        (lambda: gym.vector.SyncVectorEnv([lambda: Warehouse(limit=3)] * 2), 2),
    ],
)
def test_an_instance_or_a_vector_environment_trains_and_plays(tmp_path, make, n_envs):
    env = make()
    assert from_preset(env=env).n_envs == n_envs
    train(Settings.resolve(env=env, algorithm="PPO", episodes=4), tmp_path)
    assert column(tmp_path, "length").tolist() == [3] * 4
    assert evaluate(tmp_path, 2, env=env)[1].tolist() == [3, 3]
    with pytest.raises(UsageError, match="Give it again"):
        evaluate(tmp_path)
    with pytest.raises(UsageError, match="made already"):
        from_preset(env=env, n_envs=4)


def test_what_gym_make_returns_keeps_its_preset_and_its_target(tmp_path):
    made, named = (Settings.resolve(env=env) for env in (gym.make("MountainCar-v0"), "MountainCar-v0"))
    assert (made.algorithm, made.exploration, made.target_return) == (named.algorithm, "rnd", -110)
    assert Settings.resolve(env=gym.make("sb3_explore/DeepSea-v0")).env_kwargs == {}
    train(Settings.resolve(TINY, env=(env := gym.make("CartPole-v1"))), tmp_path)
    assert export(tmp_path, tmp_path / "agent.zip", env=env).exists()


def test_what_would_go_wrong_later_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="another process"):
        compare(TINY, env=Warehouse(), workers=2, out=tmp_path)
    with pytest.raises(UsageError, match="Two of the tasks"):
        compare(TINY, env=[lambda: Warehouse(3), lambda: Warehouse(4)], out=tmp_path)
    with pytest.raises(UsageError, match="normalize=True"):
        from_preset(env=VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")])))
    assert list(tmp_path.iterdir()) == []


def test_tuning_takes_an_instance(tmp_path):
    objective = Objective(TINY, env=Warehouse(limit=3), seeds=1, default_search=False, search={"gamma": [0.9, 0.99]})
    assert tune(objective, tmp_path, trials=1, finalists=1, finalist_seeds=1).costs == [pytest.approx(0)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Playing .* at random failed")  # the warehouse refuses a forbidden move
def test_a_file_and_a_lambda_reach_worker_processes(my_env):
    tasks = [f"{my_env}:Warehouse", lambda limit: Warehouse(limit=limit + 1)]
    comparison = compare(TINY, env=tasks, env_kwargs={"limit": 3}, seeds=1, workers=2, evaluate=1, out="all")
    assert [(run.error, run.final_length) for run in comparison.runs] == [(None, 3), (None, 4)]


@pytest.mark.slow
def test_a_file_reaches_the_processes_of_its_environments(cli, my_env):
    assert cli("train", "--env", "my_env.py:Warehouse", *FLAGS, "--set", "vec_env=subprocess", "n_envs=1")[0] == 0
    assert len(episodes("run")) == 2


PLAY = """
    import sys

    sys.modules.update(dict.fromkeys(["sb3_explore", "stable_baselines3", "sb3_contrib", "torch", "onnx"]))
    import numpy as np
    import onnxruntime
    from my_env import Warehouse

    session, env = onnxruntime.InferenceSession("agent.onnx"), Warehouse()
    observation, done = env.reset()[0], False
    while not done:
        inputs = observation | {"action_masks": env.action_masks()}
        (actions,) = session.run(None, {name: np.array([value]) for name, value in inputs.items()})
        observation, reward, terminated, truncated, _ = env.step(actions[0])
        done = terminated or truncated
    print(reward)
"""


@pytest.mark.slow
@needs_onnx
def test_two_commands_lead_from_a_class_to_an_onnx_file_that_solves_it(cli, my_env, monkeypatch):
    assert (
        cli("train", "--env", "my_env:Warehouse", "--target-success", 0.95, "--stop-when-solved", "--out", "run")[0]
        == 0
    )
    forget()
    monkeypatch.chdir("run")
    assert cli("export", ".", "--out", my_env.with_name("agent.onnx"))[0] == 0
    played = subprocess.run([sys.executable, "-c", textwrap.dedent(PLAY)], cwd=my_env.parent, capture_output=True)
    assert played.stdout.split() == [b"1.0"], played.stderr
