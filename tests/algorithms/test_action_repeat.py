from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_explore import BonusDQN, UsageError
from tests.toys import Masked, scripted_envs, tiny

# Two random draws from so many actions differ.
MANY = gym.spaces.Discrete(5000)
AT_RANDOM = {"exploration_initial_eps": 1, "exploration_final_eps": 1, "gradient_steps": 0, "learning_starts": 0}


def changes(steps):
    return (np.diff([step.action for step in steps]).nonzero()[0] + 1).tolist()


def test_an_action_lasts_so_many_steps_and_never_outlives_its_episode():
    env = scripted_envs([[(7, True)], [(4, False)]], actions=MANY)
    tiny(BonusDQN, env, action_repeat=3, train_freq=1, **AT_RANDOM).learn(32)
    assert list(map(changes, env.get_attr("steps"))) == [[3, 6, 7, 10, 13, 14], [3, 4, 7, 8, 11, 12, 15]]


def test_a_row_is_one_choice_with_the_rewards_of_its_steps_even_after_the_repeat_is_switched_off():
    env = scripted_envs([[(100, True)]], actions=MANY)
    model = tiny(BonusDQN, env, action_repeat=3, gamma=0.5, train_freq=1, buffer_size=12, **AT_RANDOM).learn(12)
    model.action_repeat = 1
    rows, steps = model.learn(3, reset_num_timesteps=False).sample_replay(300).rows, env.envs[0].steps
    # The three single steps have overwritten the first choice.
    lasts = {3: 5, 6: 8, 9: 11, 12: 12, 13: 13, 14: 14}
    firsts = [[tuple(step.observation) for step in steps].index(tuple(row)) for row in rows.observations]
    assert set(firsts) == set(lasts)
    windows = [steps[first : lasts[first] + 1] for first in firsts]
    assert_allclose(rows.rewards, [sum(0.5**k * x.reward for k, x in enumerate(own)) for own in windows], atol=1e-6)
    assert_allclose(rows.discounts, [0.5 ** len(own) for own in windows])
    assert_allclose(rows.next_observations, [own[-1].next_observation for own in windows])


def test_an_action_is_kept_only_while_it_is_allowed():
    env = scripted_envs([[(500, True)]], cls=Masked)
    model = tiny(BonusDQN, env, action_repeat=100, train_freq=1, buffer_size=500, **AT_RANDOM).learn(200)
    (task,), is_kept = env.envs, []
    for (before, now), mask in zip(pairwise(task.steps), task.masks[1:], strict=True):
        is_kept.append(bool(mask[before.action]))
        assert (now.action == before.action) == is_kept[-1]
    assert (model.replay_buffer.repeats[1:200, 0] > 0).tolist() == is_kept


class Counter(gym.Env):
    """Counts its steps, and never pays."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space, self._count = space, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        self._count += 1
        return np.full(self.observation_space.shape, self._count, self.observation_space.dtype), 0.0, False, False, {}


@pytest.mark.parametrize(("space", "repeat"), [(gym.spaces.Box(0, 400, (1,)), 8), (gym.spaces.Discrete(400), 1)])
def test_a_number_can_change_slowly_but_a_category_cannot(space, repeat, tmp_path):
    model = tiny(BonusDQN, Counter(space), action_repeat="auto", buffer_size=400, **AT_RANDOM)
    model.learn(300).save(tmp_path / "model")
    assert model.measured_repeat == BonusDQN.load(tmp_path / "model").measured_repeat == repeat


@pytest.mark.parametrize("repeat", [0, 101, "often"])
def test_a_wrong_repeat_is_named(repeat):
    with pytest.raises(UsageError, match="action_repeat"):
        tiny(BonusDQN, scripted_envs(), action_repeat=repeat)
