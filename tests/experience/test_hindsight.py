import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from numpy.testing import assert_allclose
from stable_baselines3 import HerReplayBuffer

from sb3_explore import BonusDQN, BonusSAC, from_preset
from sb3_explore.experience.hindsight import can_relabel
from sb3_explore.experiments import Settings, evaluate, train
from tests.toys import PLANE, Goals, scripted_envs, scripts, tiny


class Distances(Goals):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


class EndsAtItsGoal(Distances):
    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, terminated - 1.0, terminated, *rest


def with_her(script, algorithm=BonusDQN, cls=Distances, **kwargs):
    env = scripted_envs(script, cls, **({"actions": PLANE} if algorithm is BonusSAC else {}))
    return tiny(algorithm, env, replay_buffer_class=HerReplayBuffer, gradient_steps=0, **kwargs)


def sampled(model, count):
    """Give each row's new goal or None, its reward, and its episode's steps from there on."""
    rows, futures = model.sample_replay(count).rows, {}
    for steps in model.env.get_attr("steps"):
        future = []
        for step in reversed(steps):
            futures[step.observation["observation"].tobytes()] = future = [step, *([] if step.done else future)]
    for place, goal, reward in zip(
        *map(rows.observations.get, ("observation", "desired_goal")), rows.rewards, strict=True
    ):
        future = futures[place.tobytes()]
        yield None if (goal == future[0].observation["desired_goal"]).all() else goal, reward, future


@settings(max_examples=15, deadline=None, derandomize=True)
@given(scripts)
@example([[(4, False), (7, False)]])  # the running episode begins where the one that it overwrites did
def test_a_new_goal_was_achieved_later_in_the_rows_episode_even_once_replay_has_wrapped(script):
    model = with_her(script, buffer_size=11 * len(script)).learn(24 * len(script))
    for goal, reward, future in sampled(model, 100):
        if goal is None:
            assert reward == pytest.approx(future[0].reward)
        else:
            assert any((goal == step.next_observation["achieved_goal"]).all() for step in future)
            assert reward == pytest.approx(-np.linalg.norm(future[0].next_observation["achieved_goal"] - goal))


def test_four_rows_in_five_get_a_goal_and_each_later_one_is_as_likely():
    model = with_her([[(4, True)]]).learn(8)
    firsts = [(goal, future) for goal, _, future in sampled(model, 20_000) if len(future) == 4]
    shares = [
        np.mean(
            [
                goal is not None and (goal == future[k].next_observation["achieved_goal"]).all()
                for goal, future in firsts
            ]
        )
        for k in range(4)
    ]
    assert_allclose(shares, 0.8 / 4, atol=0.02)


class SeldomMoves(Goals):
    """The achieved goal stays where it is, except in every fourth episode."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)

    def draw(self):
        return super().draw() | ({"achieved_goal": np.zeros(2, np.float32)} if self.episodes % 4 else {})

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0


def test_new_goals_go_mostly_to_rows_with_something_left_to_achieve_and_the_others_are_drawn_evenly():
    rows = list(sampled(with_her([[(4, False)]], cls=SeldomMoves).learn(32), 20_000))
    moves = np.array([future[0].observation["achieved_goal"].any() for *_, future in rows])
    is_relabelled = np.array([goal is not None for goal, *_ in rows])
    assert is_relabelled.mean() == pytest.approx(0.8, abs=0.02)
    assert moves[is_relabelled].mean() == pytest.approx(0.85, abs=0.02)
    assert moves[~is_relabelled].mean() == pytest.approx(0.25, abs=0.02)


def test_a_held_draws_rewards_are_all_those_of_the_new_goal():
    model = with_her([[(8, True)]], BonusSAC, noise_repeat=2, gamma=0.5).learn(8)
    relabelled = [row for row in sampled(model, 50) if row[0] is not None]
    assert relabelled
    for goal, reward, future in relabelled:
        first, second = (np.linalg.norm(step.next_observation["achieved_goal"] - goal) for step in future[:2])
        assert reward == pytest.approx(-first - 0.5 * second)


@pytest.mark.parametrize("noise_repeat", [1, 2])
def test_a_new_goal_ends_the_episode_only_if_the_tasks_own_goal_does(noise_repeat):
    settings = {"noise_repeat": noise_repeat, "gamma": 0.5}
    model = with_her([[(8, True), (8, False)]], BonusSAC, EndsAtItsGoal, **settings).learn(16)
    steps = {step.observation["observation"].tobytes(): step for step in model.env.envs[0].steps}
    rows = model.sample_replay(400).rows
    firsts = [steps[place.tobytes()] for place in rows.observations["observation"]]
    achieved = np.array([step.next_observation["achieved_goal"] for step in firsts])
    is_at_goal = (achieved == rows.observations["desired_goal"]).all(axis=1)
    # With held noise, a goal lies no earlier than the draw's last step.
    is_at_goal |= (rows.next_observations["achieved_goal"] == rows.observations["desired_goal"]).all(axis=1)
    assert 0 < is_at_goal.sum() < 400 and not rows.discounts[is_at_goal].any()
    assert set(rows.discounts[~is_at_goal]) == {0, 0.5**noise_repeat}

    model = with_her([[(8, False)]], BonusSAC, EndsAtItsGoal, **settings).learn(16)
    assert model.sample_replay(400).rows.discounts.all()


@pytest.mark.parametrize("own", [{"goal_selection_strategy": "final"}, {"copy_info_dict": True}])
def test_other_kinds_of_her_are_left_to_sb3(own):
    assert can_relabel(with_her([[(4, True)]]).replay_buffer)
    assert not can_relabel(with_her([[(4, True)]], replay_buffer_kwargs=own).replay_buffer)


def test_a_dict_of_observations_has_n_step_returns():
    env = scripted_envs([[(4, True)]], space=spaces.Dict(a=PLANE), reward=1.0)
    rows = tiny(BonusDQN, env, n_steps=3, gamma=0.5, gradient_steps=0).learn(8).sample_replay(100).rows
    assert set(zip(rows.rewards, rows.discounts, strict=True)) == {(1.75, 0.125), (1.75, 0), (1.5, 0), (1, 0)}


class ReadsInfo(gym.Wrapper):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.array([each["is_success"] - 1.0 for each in info])


class OneAtATime(gym.Wrapper):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(np.linalg.norm(achieved_goal - desired_goal) < 0.25) - 1


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


@pytest.mark.filterwarnings("error:The last trajectory")
@pytest.mark.parametrize(("env", "algorithm"), [("sb3_explore/Reach-v0", "SAC"), ("sb3_explore/BitFlipping-v0", "DQN")])
def test_a_task_with_goals_gets_her_and_a_bonus_for_what_it_achieves(env, algorithm, tmp_path):
    model = from_preset(env=env)
    assert type(model).__name__ == f"Bonus{algorithm}"
    assert can_relabel(model.replay_buffer) and model.bonus.select == "achieved_goal"
    train(Settings.resolve(env=env, timesteps=1100, live=False), tmp_path)
    assert train(Settings.resolve(env=env, timesteps=1200, live=False), tmp_path, resume=True)["timesteps"] >= 1200
    assert len(evaluate(tmp_path, episodes=2)[0]) == 2


@pytest.mark.parametrize(
    "own",
    [
        *({"wrappers": [f"{__name__}:{cls.__name__}"]} for cls in (ReadsInfo, OneAtATime, Doubled)),
        {"frame_stack": 2},
        {"n_steps": 3},
        {"replay_buffer_class": "none"},
    ],
)
def test_there_is_no_her_where_it_would_be_wrong_or_the_user_chose_otherwise(own):
    chosen = Settings.resolve(own, env="sb3_explore/Reach-v0", algorithm="SAC")
    assert chosen.algorithm_kwargs.get("replay_buffer_class", "none") == "none"
    assert "select" not in chosen.bonus_kwargs


@pytest.mark.parametrize(
    ("steps", "gamma", "noise_repeat"), [(10, 0.95, "auto"), (100, 0.975, "auto"), (500, 0.995, 5), (9000, 0.9975, 10)]
)
def test_sacs_horizon_follows_the_time_limit_of_a_task_with_goals(steps, gamma, noise_repeat):
    model = from_preset(env="sb3_explore/Reach-v0", env_kwargs={"max_episode_steps": steps})
    assert (model.gamma, model.noise_repeat) == (gamma, noise_repeat)
    assert model.policy_kwargs["features_extractor_kwargs"]["relative_goal"]
