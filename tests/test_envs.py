"""Each mark can be reached by a policy written by hand, and random play is far from it."""

from collections import deque
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_explore import ActionRepeat, UsageError
from sb3_explore.envs.disguise import Disguise


def through_the_rooms(observation, env):
    x, y = observation
    room = int(x >= 0.33) + int(x >= 0.66)
    move = [1 if y < 0.75 else 0, 3 if y > 0.25 else 0, 0 if x <= 0.85 else 1][room]
    return np.float32([(1, 0), (0, 1), (-1, 0), (0, -1)][move]) if env.continuous else move


def shortest_way(env):
    """Return the actions of the quickest episode that ends well, by a search on copies of the environment."""
    queue, seen = deque([(env, [])]), set()
    while True:
        state, actions = queue.popleft()
        for action in range(env.action_space.n):
            observation, reward, terminated, *_ = (following := deepcopy(state)).step(action)
            if reward > 0:
                return [*actions, action]
            if not terminated and repr(observation) not in seen:
                seen.add(repr(observation))
                queue.append((following, [*actions, action]))


def by_search(observation, env):
    env.plan = getattr(env, "plan", None) or shortest_way(env)
    return env.plan.pop(0)


POLICIES = {
    **dict.fromkeys(["Rooms", "RoomsContinuous", "RoomsLure", "RoomsSlope"], through_the_rooms),
    **dict.fromkeys(["CombinationLock", "Vault", "LavaBridge", "ShiftingWalls"], by_search),
    "NoisySwing": lambda observation, env: np.float32([1 if observation[1] >= 0 else -1]),
    "Reach": lambda observation, env: (10 * (env.goal_joints - observation["observation"])).clip(-1, 1),
    "Heaters": lambda observation, env: (300 - observation.reshape(4, -1).mean(axis=1)).clip(-1, 1),
}


def mean_return(env, policy, episodes):
    total = 0
    for seed in range(episodes):
        (observation, _), ended = env.reset(seed=seed), False
        while not ended:
            observation, reward, *ends, _ = env.step(policy(observation, env.unwrapped))
            total, ended = total + reward, any(ends)
    return total / episodes


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", POLICIES)
def test_the_mark_lies_between_random_play_and_a_good_policy(name):
    env = gym.make(f"sb3_explore/{name}-v0")
    check_env(env.unwrapped, skip_render_check=True)
    env.action_space.seed(0)
    mark, random = env.spec.reward_threshold, mean_return(env, lambda *_: env.action_space.sample(), 20)
    good = mean_return(env, POLICIES[name], 2 if POLICIES[name] is by_search else 30)
    assert random + 0.75 * (good - random) < mark < good


def test_the_lure_ends_the_episode_and_a_wall_stops_the_agent():
    env = gym.make("sb3_explore/RoomsLure-v0")
    assert mean_return(env, lambda observation, _: 3 if observation[1] > 0.05 else 0, 3) == pytest.approx(0.1)
    env.reset(seed=0)
    assert 0.28 <= [env.step(action) for action in [1] * 3 + [0] * 10][-1][0][0] < 0.33


def test_a_disguise_changes_what_is_seen_and_not_what_happens():
    plain = gym.make("sb3_explore/RoomsSlope-v0")
    env = Disguise(gym.make("sb3_explore/RoomsSlope-v0"), scale=100, noise_channels=3, reward_scale=0.5)
    plain.reset(seed=0), env.reset(seed=0)
    (position, reward, *_), (observation, scaled, *_) = plain.step(1), env.step(1)
    np.testing.assert_allclose(observation[:2], 100 * (position + 3), rtol=1e-6)
    assert (observation.shape, scaled) == ((5,), 0.5 * reward)
    assert Disguise(plain, sensors=40).reset(seed=0)[0].shape == (40,)
    with pytest.raises(UsageError, match="flat Box"):
        Disguise(gym.make("sb3_explore/Vault-v0"))


def test_action_repeat_sums_rewards_and_stops_at_the_episodes_end():
    env = ActionRepeat(gym.make("MountainCar-v0", max_episode_steps=5), repeats=3)
    env.reset(seed=0)
    assert [env.step(0)[1:4] for _ in range(2)] == [(-3, False, False), (-2, False, True)]
