"""Checks that a task of envpool's is Gymnasium's task of the same id. An id must pass its check to be accepted.

The two draw other random numbers. So their starts are compared as samples, and their steps from the same start.
"""

from collections import Counter
from itertools import combinations

import gymnasium as gym
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

FIRST = np.zeros(1, np.int32)
EMPTY = 1


def make_pool(name, **kwargs):
    import envpool

    return envpool.make(name, env_type="gymnasium", num_envs=1, num_threads=1, seed=0, **kwargs)


def assert_same_shares(ours, theirs):
    """Take two equally long lists of sets. No member may be in more of one list's than chance explains."""
    size, counts = len(ours), [Counter(member for each in sets for member in each) for sets in (ours, theirs)]
    for member in counts[0] | counts[1]:
        first, second = counts[0][member], counts[1][member]
        variance = (first + second) * (1 - (first + second) / (2 * size))
        assert abs(first - second) <= 5 * np.sqrt(variance), f"{member}: {first} and {second} of {size}"


def assert_same_steps(pool, env, actions, view=lambda observation: observation, tolerance=1e-4):
    """Play both to the end of the episode or of the actions, and return the rewards."""
    rewards = []
    for action in actions:
        ours, theirs = pool.step(np.array([action])), env.step(action)
        assert_allclose(view(ours[0])[0], view(theirs[0]), tolerance, tolerance, err_msg="observation")
        assert_allclose(ours[1][0], theirs[1], tolerance, tolerance, err_msg="reward")
        assert (ours[2][0] or ours[3][0]) == (theirs[2] or theirs[3]), "end"
        assert ours[3][0] or ours[2][0] == theirs[2], "kind of end"
        rewards.append(theirs[1])
        if theirs[2] or theirs[3]:
            break
    return rewards


def check_minigrid(name, layouts=150, steps=500):
    """Return the best reward that was seen."""
    pool, env, rng = make_pool(name), gym.make(name), np.random.default_rng(0)
    task, ours, theirs = env.unwrapped, [], []
    assert pool.action_space == env.action_space
    for seed in range(layouts):
        env.reset(seed=seed)
        grid, state = _next_layout(pool, task)
        ours.append(_traits(grid, state.agent_pos, state.agent_dir) | {state.max_steps})
        theirs.append(_traits(task.grid.encode(), task.agent_pos, task.agent_dir) | {task.max_steps})
    assert_same_shares(ours, theirs)
    best = 0
    while steps > 0:
        env.reset(seed=steps)
        _lay_out(task, *_next_layout(pool, task))
        rewards = assert_same_steps(pool, env, _wander(task, rng), lambda observation: observation["image"], 1e-6)
        steps, best = steps - len(rewards), max(best, *rewards)
    return best


def _next_layout(pool, task):
    pool.reset()
    (state,) = pool._debug_states(FIRST)
    return np.reshape(state.grid, (state.width, state.height, 3))[: task.width, : task.height], state


def _traits(grid, position, direction):
    """Describe a layout: where things lie, what surrounds them, and which share a colour."""
    kinds = grid[..., 0].tolist()
    things = [(x, y, *grid[x, y].tolist()) for x, y in np.argwhere(grid[..., 0] > EMPTY).tolist()]
    loose = [thing for thing in things if thing[2] > EMPTY + 1]
    traits = {("agent", *map(int, position)), ("facing", int(direction))}
    traits |= {("place", x, y, kind, state) for x, y, kind, _, state in things}
    traits |= {("thing", *thing[2:]) for thing in things}
    traits |= {("count", *count) for count in Counter(thing[2] for thing in loose).items()}
    traits |= {("colour", *sorted([a[2::2], b[2::2]])) for a, b in combinations(loose, 2) if a[3] == b[3]}
    for x, y, kind, *_ in loose:
        if 0 < x < len(kinds) - 1 and 0 < y < len(kinds[0]) - 1:
            traits.add(("beside", kind, *sorted([kinds[x - 1][y], kinds[x + 1][y], kinds[x][y - 1], kinds[x][y + 1]])))
    return traits


def _lay_out(task, grid, state):
    from minigrid.core.grid import Grid

    task.grid, task.agent_pos, task.agent_dir = Grid.decode(grid)[0], tuple(state.agent_pos), state.agent_dir
    for attribute in {"obj", "door", "red_door", "blue_door"} & vars(task).keys():  # what the task asks for
        wanted = getattr(task, attribute)
        alike = [thing for thing in task.grid.grid if thing and thing.type == wanted.type]
        setattr(task, attribute, max(alike, key=lambda thing: thing.color == wanted.color))
    if hasattr(task, "success_pos"):
        task.success_pos, task.failure_pos = tuple(state.success_pos), tuple(state.failure_pos)


def _wander(task, rng):
    """Yield the action least tried in each state, but open doors and pick things up, so that tasks do get solved."""
    tried, act = {}, task.actions
    while True:
        ahead, held = task.grid.get(*task.front_pos), task.carrying
        is_locked = any(getattr(thing, "is_locked", False) for thing in task.grid.grid)
        state = (*map(int, task.agent_pos), task.agent_dir, held and held.type, ahead and ahead.encode(), is_locked)
        if state not in tried:
            tried[state] = rng.random(len(act)) + 2 * (np.arange(len(act)) > act.forward)
            tried[state][act.toggle] -= 4 * (not getattr(ahead, "is_open", True))
            tried[state][act.pickup] -= 4 * bool(ahead and ahead.can_pickup() and is_locked == (ahead.type == "key"))
            tried[state][act.drop] -= 4 * bool(held and not is_locked)
        action = int(tried[state].argmin())
        tried[state][action] += 0.3 if action == act.forward else 1
        yield action


def check_control(name, starts=300, episodes=6, steps=120, **kwargs):
    """For classic control and MuJoCo, whose first observation tells the whole state."""
    env = gym.make(name, **kwargs)
    if hasattr(env.unwrapped, "_exclude_current_positions_from_observation"):
        assert make_pool(name, **kwargs).observation_space == env.observation_space
        kwargs |= {"exclude_current_positions_from_observation": False}
        env = gym.make(name, **kwargs)
    pool = make_pool(name, **kwargs)
    assert pool.observation_space == env.observation_space
    assert str(pool.action_space).replace("float64", "float32") == str(env.action_space)
    samples = np.array([[pool.reset()[0][0], env.reset(seed=seed)[0]] for seed in range(starts)]).round(6)
    edges = np.quantile(samples[:, 1], [0.1, 0.5, 0.9], axis=0)
    assert_same_shares(*([set(enumerate((row > edges).sum(0))) for row in side] for side in samples.swapaxes(0, 1)))
    env.action_space.seed(0)
    for episode in range(episodes):
        env.reset()
        _put_in_state(env.unwrapped, pool.reset()[0][0].astype(float))
        pumps = episode % 2 and hasattr(env.unwrapped, "state")
        actions = (_pump(env) if pumps else env.action_space.sample() for _ in range(steps))
        assert_same_steps(pool, env, actions, tolerance=1e-3)


def _pump(env):
    """Push the way it moves, which takes the cars and the acrobot to their goals."""
    space, is_forward = env.action_space, env.unwrapped.state[-1] > 0
    if isinstance(space, gym.spaces.Box):
        return space.high if is_forward else space.low
    return (space.n - 1) * is_forward


def _put_in_state(task, seen):
    if hasattr(task, "model"):
        task.set_state(seen[: task.model.nq], seen[task.model.nq :][: task.model.nv])
    else:
        angles = len(seen) - len(task.state)  # each is seen as a cosine and a sine
        task.state = np.array([*np.arctan2(seen[1 : 2 * angles : 2], seen[: 2 * angles : 2]), *seen[2 * angles :]])


def check_table(name, steps=5000):
    """For the tasks that state their transitions."""
    pool, env, rng = make_pool(name), gym.make(name), np.random.default_rng(0)
    assert (pool.observation_space, pool.action_space) == (env.observation_space, env.action_space)
    table, state, ours, theirs = env.unwrapped.P, None, [], []
    for action in rng.integers(env.action_space.n, size=steps).tolist():
        if state is None:
            state = int(pool.reset()[0][0])
            assert state == env.reset()[0]
        arrival, reward, terminated, truncated = (part[0].item() for part in pool.step(np.array([action]))[:4])
        outcomes = table[state][action]
        assert truncated or (arrival, reward, terminated) in [outcome[1:] for outcome in outcomes]
        drawn = outcomes[rng.choice(len(outcomes), p=[outcome[0] for outcome in outcomes])]
        ours.append({(action, arrival - state)})
        theirs.append({(action, drawn[1] - state)})
        state = None if terminated or truncated else arrival
    assert_same_shares(ours, theirs)


def check_game(pool, env, steps=300):
    """For Atari without sticky actions, where the same actions must leave the same memory in the console."""
    assert pool.action_space == env.action_space
    pool.reset()
    env.reset(seed=0)
    env.unwrapped.ale.act(0)  # a pool's game starts one idle frame later
    for action in np.random.default_rng(0).integers(env.action_space.n, size=steps):
        _, _, terminated, _, info = pool.step(np.array([action]))
        theirs = env.step(action)
        assert (info["reward"][0], terminated[0]) == theirs[1:3]
        if terminated[0]:
            break
        assert_array_equal(info["ram"][0], env.unwrapped.ale.getRAM())
