"""Under envpool, a run has Gymnasium's task of its id and keywords, or is refused."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_explore import UsageError, as_vec_env
from sb3_explore.experiments import Settings, evaluate, train
from sb3_explore.experiments.environments import make_envs
from sb3_explore.experiments.settings import making
from sb3_explore.experiments.settings.making import same_in_envpool
from tests.experiments import twins

envpool = pytest.importorskip("envpool")
pytest.importorskip("minigrid")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(precision lowered|out of date)")]
ACCEPTED = [
    name
    for name in envpool.list_all_envs()
    if name in gym.registry and same_in_envpool(name) is not None and "Frameskip" not in name
]


def started(env, vec_env="envpool", **env_kwargs):
    venv = make_envs(Settings.resolve(env=env, vec_env=vec_env, env_kwargs=env_kwargs, n_envs=1))
    venv.seed(0)
    venv.reset()
    return venv


def first_end(venv, actions):
    """Return the info of the step that ends the episode."""
    steps = (venv.step(np.array([action])) for action in actions)
    return next(infos[0] for _, _, dones, infos in steps if dones[0])


def check(name):
    family = str(gym.spec(name).entry_point)
    if "minigrid" in family:
        twins.check_minigrid(name)
    elif "toy_text" in family:
        twins.check_table(name)
    elif "mujoco" in family:
        pytest.importorskip("mujoco")
        twins.check_control(name, steps=30)
        if (keywords := set(same_in_envpool(name))) > {"max_episode_steps"}:
            given = {"ctrl_cost_weight": 0.3, "forward_reward_weight": 2.0, "reset_noise_scale": 0.02}
            assert keywords == {*given, "exclude_current_positions_from_observation", "max_episode_steps"}
            twins.check_control(name, steps=30, **given)
    else:
        twins.check_control(name, episodes=20)


@pytest.mark.parametrize("name", ACCEPTED)
def test_each_accepted_task_is_gymnasiums(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file here
    check(name)
    assert started(name).action_space.shape == gym.make(name).action_space.shape  # its preset is taken too


@pytest.mark.parametrize("task", ["DoorKey-5x5", "KeyCorridorS3R1", "MemoryS7", "RedBlueDoors-6x6", "UnlockPickup"])
def test_the_check_reaches_the_reward(task):
    assert twins.check_minigrid(f"MiniGrid-{task}-v0", layouts=1, steps=4000) > 0


# Doors in corners, blue boxes, and a pendulum that moves past its top speed.
@pytest.mark.parametrize("name", ["MiniGrid-MultiRoom-N6-v0", "MiniGrid-ObstructedMaze-1Dlh-v0", "Pendulum-v1"])
def test_the_check_finds_the_tasks_that_differ_and_they_are_refused(name):
    with pytest.raises(AssertionError):
        check(name)
    with pytest.raises(UsageError, match=f"{name} differs.*vec_env=subprocess"):
        started(name)


@pytest.mark.parametrize("name", ["BabyAI-GoToObj-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0", "Blackjack-v1"])
def test_a_task_that_was_not_checked_is_refused(name):
    with pytest.raises(UsageError, match="envpool"):
        started(name)


@pytest.mark.parametrize(
    ("game", "given"),
    [("Breakout", {}), ("SpaceInvaders", {"mode": 3, "difficulty": 1}), ("Pong", {"full_action_space": True})],
)
def test_a_game_leaves_the_same_memory_in_the_console(game, given):
    pytest.importorskip("ale_py")
    given = given | {"repeat_action_probability": 0.0}
    pool = started(f"ALE/{game}-v5", **given).unwrapped.envs
    twins.check_game(pool, gym.make(f"ALE/{game}-v5", **given))


def test_a_keyword_of_envpools_own_works_and_one_that_may_change_the_task_is_refused():
    assert started("CartPole-v1", num_threads=2).envs.config["num_threads"] == 2
    with pytest.raises(UsageError, match="num_threads"):
        started("CartPole-v1", "dummy", num_threads=2)
    with pytest.raises(UsageError, match=r"env_kwargs\.size"):
        started("MiniGrid-DoorKey-8x8-v0", size=6)


@pytest.mark.parametrize(
    ("given", "reward"),
    [({"max_episode_steps": 10}, 0.955), ({"max_episode_steps": 5}, 0.955), ({"max_steps": 10}, 0.55)],
)
@pytest.mark.parametrize("vec_env", ["dummy", "envpool"])
def test_only_minigrids_own_limit_changes_its_reward(vec_env, given, reward):
    info = first_end(started("MiniGrid-Empty-5x5-v0", vec_env, **given), [2, 2, 1, 2, 2])
    assert (info["episode"]["r"], info["TimeLimit.truncated"]) == (pytest.approx(reward), False)


@pytest.mark.parametrize(
    ("env", "limit", "length"),
    [("MiniGrid-Empty-5x5-v0", 7, 7), ("MiniGrid-Empty-5x5-v0", 300, 100), ("MountainCar-v0", 300, 300)],
)
def test_a_time_limit_cuts_episodes_as_gymnasiums_does(env, limit, length):
    for vec_env in "dummy", "envpool":
        info = first_end(started(env, vec_env, max_episode_steps=limit), [0] * 300)
        assert (info["episode"]["l"], info["TimeLimit.truncated"]) == (length, True)


@pytest.mark.parametrize("limit", ["max_episode_steps", "max_num_frames_per_episode"])
def test_a_games_limit_counts_frames(limit):
    pytest.importorskip("ale_py")
    for vec_env in "dummy", "envpool":
        info = first_end(started("ALE/Pong-v5", vec_env, **{limit: 40}), [0] * 10)
        assert (info["episode"]["l"], info["TimeLimit.truncated"]) == (40, True)


def test_a_lost_life_ends_the_agents_episode_and_not_the_game():
    settings = {"episodic_life": True, "reward_clip": True, "noop_max": 1, "use_fire_reset": False, "stack_num": 1}
    venv, alone = (
        as_vec_env(twins.make_pool("SpaceInvaders-v5", **settings)),
        twins.make_pool("SpaceInvaders-v5", **settings),
    )
    venv.reset()
    alone.reset()
    ends, score, fire = [], 0, np.ones(1, int)
    while len(ends) < 3:
        (ours, _, (done,), (info,)), (theirs, *_, raw) = venv.step(fire), alone.step(fire)
        score += raw["reward"][0]
        if done:
            ends.append((info.get("lives"), info.get("episode", {}).get("r")))
            theirs = alone.step(fire)[0]
        assert np.array_equal(ours, theirs)
    assert ends == [(2, None), (1, None), (None, score)]
    assert score > 50


def test_evaluation_ends_on_a_task_with_no_time_limit():
    venv = make_envs(Settings.resolve(env="CliffWalking-v1", vec_env="envpool", n_envs=1), step_limit=20)
    venv.reset()
    for _ in range(2):
        info = first_end(venv, [0] * 20)
        assert (info["episode"]["r"], info["episode"]["l"], info["TimeLimit.truncated"]) == (-20, 20, True)


def test_a_stored_run_on_a_task_that_is_now_refused_is_evaluated_and_resumed(tmp_path, monkeypatch):
    given = {"env": "Pendulum-v1", "algorithm": "PPO", "vec_env": "envpool", "n_envs": 1, "n_steps": 200, "live": False}
    with monkeypatch.context() as earlier_release:
        earlier_release.setitem(making._SAME_IN_ENVPOOL, "Pendulum-v1", ())
        train(Settings.resolve(given, batch_size=200, timesteps=200), tmp_path)
    with pytest.warns(UserWarning, match="differs from Gymnasium's"):
        assert evaluate(tmp_path, 2)[1].tolist() == [200, 200]
    with pytest.warns(UserWarning, match="differs from Gymnasium's"):
        assert train(Settings.resolve(given, batch_size=200, timesteps=400), tmp_path, resume=True)["timesteps"] == 400
