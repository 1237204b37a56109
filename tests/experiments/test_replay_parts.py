import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_explore.experiments.runs.checkpoint import ReplayParts, buffer_state, refill

BOX, ACTIONS = spaces.Box(-1, 1, (3,)), spaces.Discrete(5)
GOALS = spaces.Dict(observation=BOX, achieved_goal=BOX, desired_goal=BOX)


class AddsTwice(ReplayBuffer):
    def add(self, *step):
        super().add(*step)
        super().add(*step)


BUFFERS = {
    "plain": lambda: ReplayBuffer(40, BOX, ACTIONS, n_envs=2),
    "compact": lambda: ReplayBuffer(40, BOX, ACTIONS, "cpu", 2, True, handle_timeout_termination=False),
    "dict": lambda: DictReplayBuffer(40, GOALS, ACTIONS, n_envs=2),
    "her": lambda: HerReplayBuffer(40, GOALS, ACTIONS, None, n_envs=2, copy_info_dict=True),
    "custom": lambda: AddsTwice(40, BOX, ACTIONS, n_envs=2),
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_the_parts_give_back_the_buffer_as_it_fills_and_wraps(tmp_path, kind):
    buffer, rng, timesteps = BUFFERS[kind](), np.random.default_rng(0), 0
    parts = ReplayParts(tmp_path, buffer)

    def observe():
        return {key: rng.random((2, 3)) for key in GOALS} if kind in ("dict", "her") else rng.random((2, 3))

    for steps in [0, 3, 1, 0, 7, 9, 5, 19, 20, 21, 2, 45, 10, 6, 6, 6, 6]:
        for left in reversed(range(steps)):
            dones = np.full(2, left % 4 == 0)
            buffer.add(observe(), observe(), rng.integers(5, size=2), rng.random(2), dones, [{"left": left}] * 2)
        timesteps += 2 * steps
        state, copy = parts.write(timesteps + 2 * (steps % 2)), BUFFERS[kind]()  # every other one is within a step
        refill(copy, state["replay"], [tmp_path / name for name in state["replay_parts"]])
        np.testing.assert_equal(buffer_state(copy), buffer_state(buffer))
    assert len(state["replay_parts"]) <= 4


def test_a_resumed_run_leaves_the_parts_of_its_checkpoint_alone(tmp_path):
    first, second = (ReplayParts(tmp_path, BUFFERS["plain"]()).write(0)["replay_parts"] for _ in range(2))
    assert first != second
