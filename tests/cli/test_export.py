import base64
import json
import pickletools
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO

from sb3_explore import BonusDQN, BonusSAC, DualCriticPPO, FigureCallback
from sb3_explore.experiments import Settings, export, train
from tests.exporting.files import Doors, batch_of, needs_onnx, shaken

pytestmark = pytest.mark.slow
RUNS = {
    "PPO": {"env": "CartPole-v1", "n_steps": 16, "batch_size": 32, "frame_stack": 2},
    "DQN": {"env": "CartPole-v1", "learning_starts": 32},
    "SAC": {"env": "Pendulum-v1", "learning_starts": 48},
    "MaskablePPO": {"env": "tests.exporting.files:Doors-v0", "n_steps": 16, "batch_size": 32, "normalize": True},
}

STOCK_ALONE = """
import sys
sys.modules["sb3_explore"] = sys.modules["sb3_contrib"] = None
import numpy as np, stable_baselines3
for name in sys.argv[1:]:
    getattr(stable_baselines3, name).load(f"{name}.zip").save("again.zip")
    model = getattr(stable_baselines3, name).load("again.zip")
    np.save(f"{name}-actions.npy", model.predict(np.load(f"{name}.npy"), deterministic=True)[0])
"""

ONNX_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["sb3_explore", "stable_baselines3", "torch", "onnx"]))
import gymnasium as gym, numpy as np, onnxruntime
session, env = onnxruntime.InferenceSession("agent.onnx"), gym.make("CartPole-v1")
observation, is_over = env.reset(seed=0)[0], False
while not is_over:
    print(action := session.run(None, {"observations": observation[None]})[0][0])
    observation, _, terminated, truncated, _ = env.step(action)
    is_over = terminated or truncated
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A short run of each default preset."""
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FigureCallback, "_open", lambda *_, **__: None)
        for name, settings in RUNS.items():
            train(Settings.resolve(algorithm=name, timesteps=64, n_envs=2, **settings), root / name)
    return root


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pickled_words(path):
    data = json.loads(zipfile.ZipFile(path).read("data"))
    pickles = [value[":serialized:"] for value in data.values() if isinstance(value, dict) and ":serialized:" in value]
    return {str(word) for each in pickles for _, word, _ in pickletools.genops(base64.b64decode(each))}


def test_stock_sb3_plays_the_default_presets_without_this_package(runs, cli):
    expected = {}
    for name, ours in {"PPO": DualCriticPPO, "DQN": BonusDQN, "SAC": BonusSAC}.items():
        status, out, _ = cli("export", runs / name, "--out", f"{name}.zip")
        assert status == 0 and f"stable_baselines3.{name}.load" in out
        assert ("wrap the task as the run did: frame_stack=2" in out) == (name == "PPO")
        model = ours.load(runs / name / "best_model.zip")
        np.save(name, raw := batch_of(model.observation_space))
        expected[name] = model.predict(raw, deterministic=True)[0]
        assert "sb3_explore.features.extractors" in pickled_words(runs / name / "best_model.zip")
        assert not any(word.startswith("cloudpickle") for word in pickled_words(f"{name}.zip")), "it has bytecode"
    python(STOCK_ALONE, *expected)
    for name, actions in expected.items():
        np.testing.assert_allclose(np.load(f"{name}-actions.npy"), actions, atol=1e-5)


@needs_onnx
def test_onnxruntime_alone_plays_an_episode_as_the_agent_does(runs, cli):
    status, out, err = cli("export", runs / "DQN", "--out", "agent.onnx")
    assert (status, err) == (0, "") and "Inputs: observations float32 [batch, 4]." in out
    assert b"extractors.py" not in Path("agent.onnx").read_bytes()
    model, env = BonusDQN.load(runs / "DQN" / "best_model.zip"), gym.make("CartPole-v1")
    observation, is_over = env.reset(seed=0)[0], False
    for action in map(int, python(ONNX_ALONE).split()):
        assert action == model.predict(observation, deterministic=True)[0]
        observation, _, is_over, _, _ = env.step(action)
    assert is_over


def test_a_runs_masks_and_normaliser_are_in_the_file(runs, cli):
    out = cli("export", runs / "MaskablePPO", "--out", "agent.pt2")[1]
    assert "Inputs: place float32 [batch, 2], view int64 [batch], action_masks bool [batch, 3]." in out
    model = MaskablePPO.load(export(runs / "MaskablePPO", "agent.zip"), Doors())
    only = np.arange(40) % 3
    actions, _ = model.predict(batch_of(model.observation_space), action_masks=np.eye(3, dtype=bool)[only])
    np.testing.assert_array_equal(actions, only)


def test_the_best_agent_is_exported_unless_the_last_is_asked_for(runs, cli):
    run = Path(shutil.copytree(runs / "PPO", "run"))
    shaken(DualCriticPPO.load(run / "model.zip")).save(run / "best_model.zip")
    for flags, source in ([], "best_model.zip"), (["--last"], "model.zip"):
        assert f" {source} " in cli("export", run, "--out", "agent.zip", *flags)[1]
        found, wanted = (
            cls.load(x).policy.action_net for cls, x in [(PPO, "agent.zip"), (DualCriticPPO, run / source)]
        )
        assert found.weight.equal(wanted.weight)


@pytest.mark.parametrize(
    ("run", "out", "message"),
    [
        ("run", "agent.pt", "one of .onnx, .pt2, .zip"),
        ("run", "run/best_model.zip", "the run's own files"),
        ("run", "folder.zip", "is a folder"),
        ("folder.zip", "agent.zip", "is not a run folder"),
        ("run", "agent.zip", "best_model.zip is damaged"),
    ],
)
def test_bad_input_gets_one_line(run, out, message, runs, cli):
    shutil.copytree(runs / "DQN", "run")
    Path("run/best_model.zip").write_text("cut short")
    Path("folder.zip").mkdir()
    status, _, err = cli("export", run, "--out", out)
    assert status == 2 and message in err and err.count("\n") == 1
