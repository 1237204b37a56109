import os
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.figure import Figure
from matplotlib.image import imread
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_explore import BonusCallback, BonusDQN, BonusWrapper, CountBonus, FigureCallback, Transitions, UsageError
from sb3_explore.experiments.comparing.curves import find_runs, group_runs, plot_runs
from sb3_explore.experiments.figures.live import HeatmapFigure, LiveFigure, ReturnFigure
from sb3_explore.experiments.runs.coverage import Coverage, VisitMap
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard


def steps(observations):
    observations = np.array(observations, dtype=np.float32)
    return Transitions(observations, np.zeros(len(observations), dtype=int), observations)


def test_visits_and_bonus_land_in_the_cell_of_their_position_and_velocity():
    space = spaces.Box(np.float32([0, 0]), np.float32([4, 40]))
    batch = steps([[0.15, 38.5]] * 4 + [[4, 0]])
    visits, bonus = VisitMap(space), CountBonus(bins=40)
    bonus.setup(space, spaces.Discrete(2))
    visits.add(batch)
    bonus.update(batch)
    scores = visits.scores(bonus)

    assert (visits.counts[1, 38], visits.counts[39, 0], visits.counts.sum()) == (4, 1, 5)
    assert (scores[1, 38], (scores == 1).sum()) == (0.5, 1599)
    swapped = VisitMap(space, dimensions=(1, 0))
    swapped.add(batch)
    np.testing.assert_array_equal(swapped.scores(bonus), scores.T)


def test_a_dicts_dimensions_are_named_by_their_keys():
    space = spaces.Dict(at=spaces.Box(0, 4, (2,)), loaded=spaces.Discrete(2))
    assert (VisitMap(space).labels, VisitMap(space, (2, 1)).labels) == (["at[0]", "at[1]"], ["loaded", "at[1]"])


@pytest.mark.parametrize("unit", [1, 1 / 5])
def test_a_small_grid_in_a_box_is_drawn_as_whole_cells(unit):
    visits, bonus = VisitMap(space := spaces.Box(0, 5 * unit, (2,))), CountBonus(bins=40)
    bonus.setup(space, spaces.Discrete(2))
    visits.add(batch := steps(unit * np.array([[1, 0], *[[2, 1]] * 4, [4, 5]])))
    bonus.update(batch)
    (figure := HeatmapFigure(visits, bonus, visits.labels, live=False)).draw()
    counts, scores = (image.get_array() for image in figure.moving)
    assert (counts.shape, counts[1, 2], counts[5, 4], counts.sum(), scores[1, 2]) == ((6, 6), 4, 1, 6, 0.5)
    assert figure.moving[0].get_extent() == pytest.approx([-0.5 * unit, 5.5 * unit] * 2, abs=1e-6)


def test_a_finished_runs_axes_end_where_it_ended(tmp_path):
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(135, callback := FigureCallback(tmp_path, live=False))
    ends = [axes.get_xlim()[1] for axes in callback._figures[0].figure.axes]
    assert ends == [len(callback.scoreboard), 135]


def test_an_unbounded_axis_grows_and_keeps_exact_counts():
    visits = VisitMap(spaces.Box(-np.inf, np.inf, (3,)), dimensions=(2, 0))
    batches = [np.random.default_rng(scale).normal(size=(200, 3)).astype(np.float32) * scale for scale in (1, 5, 40)]
    for batch in batches:
        visits.add(steps(batch))
    ends = list(zip(visits.low, visits.low + visits.width, strict=True))
    expected, _ = np.histogramdd(np.concatenate(batches)[:, [2, 0]].astype(float), bins=40, range=ends)
    np.testing.assert_array_equal(visits.counts, expected)
    assert expected.sum() == 600


def test_the_callback_saves_as_often_as_it_is_told_and_at_the_end(tmp_path, monkeypatch):
    saved_at = []
    callback = FigureCallback(tmp_path, name="mine", live=False, save_freq=100)
    monkeypatch.setattr(LiveFigure, "save", lambda live, path: saved_at.append((len(callback.scoreboard), path.name)))
    env = VecNormalize(make_vec_env("MountainCar-v0", env_kwargs={"max_episode_steps": 2}))
    DQN("MlpPolicy", env, learning_starts=500, buffer_size=500).learn(420, [callback, BonusCallback("tabular")])
    visits = callback.counter.count_visits()
    returns, heatmaps = (live.figure for live in callback._figures)

    assert saved_at == [(n, f"mine-{kind}.png") for n in (100, 200, 210) for kind in ("return", "bonus")]
    assert visits.counts[13:18, 19:21].sum() == 420  # at rest in the valley, not where VecNormalize puts it
    assert [(axes.get_xlabel(), axes.get_ylabel()) for axes in heatmaps.axes[::2]] == [("position", "velocity")] * 2
    dots, average, target = returns.axes[0].lines
    assert (set(dots.get_ydata()), average.get_xdata()[0], target.get_ydata()[0]) == ({-2}, 1, -110)


@pytest.mark.parametrize(("seconds_a_step", "saves"), [(0.001, 1), (0.01, 2), (1, 21)])
def test_by_default_saving_waits_for_its_share_of_the_time(tmp_path, monkeypatch, seconds_a_step, saves):
    drawn = []
    callback = FigureCallback(tmp_path, live=False)
    clock = SimpleNamespace(perf_counter=lambda: seconds_a_step * callback.model.num_timesteps + 0.25 * len(drawn))
    monkeypatch.setattr("sb3_explore.experiments.figures.drawing.time", clock)
    monkeypatch.setattr(LiveFigure, "draw", lambda _: None)
    monkeypatch.setattr(LiveFigure, "save", lambda _, path: drawn.append(path))
    env = gym.make("CartPole-v1", max_episode_steps=1)
    DQN("MlpPolicy", env, learning_starts=10**6, buffer_size=10).learn(2000, callback)
    assert len(drawn) == 2 * saves


def drawn_returns(*batches):
    board = Scoreboard()
    figure = ReturnFigure(board, Coverage(spaces.Discrete(2)), "", live=False)
    for batch in batches:
        for value in batch:
            board.add(value, 1, 0)
        figure.draw()
    return figure.figure.axes[0]


def test_many_episodes_are_drawn_as_few_dots_and_a_rare_one_stays():
    returns = np.random.default_rng(0).normal(size=50_000)
    returns[12_345] = 9
    dots, average = drawn_returns(*np.split(returns, [50, 130, 25_000])).lines
    assert len(dots.get_xdata()) <= 20_000
    assert [12_346, 9] in dots.get_xydata().tolist()
    episodes, means = average.get_data()
    expected = [returns[max(episode - 100, 0) : episode].mean() for episode in episodes.astype(int)]
    np.testing.assert_allclose(means, expected, atol=1e-9)


def legend_of(figure):
    (legend,) = figure.legends
    return [text.get_text() for text in legend.get_texts()]


def test_the_explorer_joins_the_figure_and_its_legend_with_its_first_episode():
    board = Scoreboard(target_return=9)
    live = ReturnFigure(board, Coverage(spaces.Discrete(2)), "", live=False)
    board.add(2, 1, 1)
    live.draw()
    assert legend_of(live.figure) == ["each episode", "mean of the last 100", "target 9"]
    legend_before = np.array(live.figure.canvas.buffer_rgba())[-35:]
    for value, player in [(4, "explorer"), (6, "agent"), (8, "explorer")]:  # the axes stay as they are
        board.add(value, 1, 1, player)
        live.draw()
    lines = {line.get_label(): line.get_xydata().tolist() for line in live.figure.axes[0].lines}
    assert lines["agent's mean of 100"] == [[1, 2], [3, 4]]
    assert lines["explorer's mean of 100"] == [[2, 4], [4, 6]]
    assert sorted(legend_of(live.figure)) == sorted(lines)
    assert np.any(np.array(live.figure.canvas.buffer_rgba())[-35:] != legend_before)


def test_the_callback_tells_the_players_apart_by_itself(tmp_path):
    callback = FigureCallback(tmp_path, live=False)
    model = BonusDQN("MlpPolicy", make_vec_env("CartPole-v1", 3), bonus="tabular", learning_starts=10**6, seed=0)
    model.learn(900, callback)
    assert callback.scoreboard.agent.returns == [episode["r"] for episode in model.ep_info_buffer]
    assert "explorer's mean of 100" in legend_of(callback._figures[0].figure)


@pytest.mark.parametrize("returns", [[5e-8] * 3, [1e-20, 3e-20], [-5e-8]])
def test_the_axis_fits_tiny_returns(returns):
    low, high = drawn_returns(returns).get_ylim()
    assert low < min(returns) <= max(returns) < high < low + 2 * abs(returns[-1])


@pytest.mark.parametrize(("wrap", "panels"), [(lambda env: env, 1), (lambda env: BonusWrapper(env, "rnd"), 2)])
def test_the_control_draws_its_visits_and_a_wrappers_bonus_is_found(tmp_path, wrap, panels):
    callback = FigureCallback(tmp_path, dimensions=(1, 3), labels=("$a^$", "b"))
    A2C("MlpPolicy", wrap(gym.make("CartPole-v1")), seed=0).learn(60, callback)
    assert imread(tmp_path / "bonus.png").shape[1] == 540 * panels
    assert callback.counter.count_visits().counts.sum() == 60


def test_the_kept_background_gives_the_picture_that_a_full_drawing_would(tmp_path):
    callback = FigureCallback(tmp_path, live=False, save_freq=2)
    A2C("MlpPolicy", "CartPole-v1", seed=0).learn(400, [BonusCallback("tabular"), callback])
    for live, path in zip(callback._figures, callback.paths, strict=True):
        live.figure.savefig(tmp_path / "full.png")
        assert np.mean(imread(path) != imread(tmp_path / "full.png")) < 0.01


@pytest.mark.slow
def test_windows_update_live_and_training_outlasts_them(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # importing envpool sets it
    if not (shutil.which("xvfb-run") or os.environ.get("CI")):
        pytest.skip("Xvfb is not installed")
    pytest.importorskip("tkinter")
    script = textwrap.dedent("""
        from matplotlib import pyplot as plt
        from sb3_explore import FigureCallback, from_preset

        shown = set()

        def look(*_):
            if plt.get_fignums():
                canvas = plt.figure(plt.get_fignums()[0]).canvas
                assert canvas.get_tk_widget().winfo_viewable()
                shown.add(hash(canvas.get_tk_widget().tk.call(canvas._tkphoto, "data", "-format", "ppm")))
            if len(shown) == 3:
                plt.close("all")
            return len(shown) < 3 or len(figures.scoreboard) % 10 != 0

        def every_episode(local, _):
            return look() if local["dones"][0] else True

        from stable_baselines3.common.callbacks import ConvertCallback
        figures = FigureCallback(".")
        from_preset(seed=0).learn(200_000, [figures, ConvertCallback(every_episode)])
        assert len(shown) == 3
    """)
    subprocess.run(["xvfb-run", "--auto-servernum", sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert imread(tmp_path / "return.png").std() > 0.05


def write_run(folder, returns, **config):
    folder.mkdir(parents=True)
    config = {"algorithm": "DQN", "exploration": "rnd", "env": "MountainCar-v0", "target_return": -110} | config
    (folder / "config.toml").write_text("".join(f"{key} = {value!r}\n" for key, value in config.items()))
    rows = [f"{index + 1},{value},{-value},0\n" for index, value in enumerate(returns)]
    (folder / "episodes.csv").write_text("".join(["episode,return,length,timesteps\n", *rows]))


@pytest.fixture
def drawn(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, *args, **kw: figures.append(figure) or save(figure, *args, **kw)
    )
    return figures


def test_each_task_has_its_own_panel_and_an_experiment_one_colour(tmp_path, drawn):
    write_run(tmp_path / "a", [-1, -3], exploration="none")
    write_run(tmp_path / "b", [-5, -7])
    for size in (4, 8):
        write_run(tmp_path / f"sea{size}", [size] * 2, env="Sea-v0", **{"env_kwargs.size": size})
    experiments = plot_runs([tmp_path], tmp_path / "all.png")
    assert [(each.task, each.label) for each in experiments] == [
        ("MountainCar-v0", "DQN, none"),
        ("MountainCar-v0", "DQN, rnd"),
        ("Sea-v0, env_kwargs.size=4", "DQN, rnd"),
        ("Sea-v0, env_kwargs.size=8", "DQN, rnd"),
    ]
    lines = [line for axes in drawn[0].axes for line in axes.lines if line.get_label() == "DQN, rnd"]
    assert [(line.get_ydata().tolist(), line.get_color()) for line in lines] == [
        ([-5, -6], "C1"),
        ([4, 4], "C1"),
        ([8, 8], "C1"),
    ]
    assert len({line.axes for line in lines}) == 3


@pytest.mark.parametrize(("budget", "unit"), [("episodes", 1), ("timesteps", 10)])
def test_curves_are_the_agents_at_their_place_in_the_whole_run_and_the_explorers_are_dashed(
    tmp_path, drawn, budget, unit
):
    seeds = [[(9, "explorer"), (1, "agent"), (3, "agent"), (5, "explorer")], [(9, "explorer")] * 4]
    for seed, played in enumerate(seeds):
        write_run(tmp_path / str(seed), [], seed=seed, **{budget: 4 * unit})
        rows = [f"{number},{value},10,{10 * number},{player}\n" for number, (value, player) in enumerate(played, 1)]
        (tmp_path / f"{seed}/episodes.csv").write_text("".join(["episode,return,length,timesteps,player\n", *rows]))
    plot_runs([tmp_path], tmp_path / "all.png")
    lines = {line.get_label(): line for line in drawn[0].axes[0].lines}
    agent, explorer = lines["DQN, rnd"], lines["explorer"]
    assert agent.get_xydata().tolist() == [[2 * unit, 1], [3 * unit, 2], [4 * unit, 2]]
    assert explorer.get_xydata().tolist() == [[unit, 9], [4 * unit, 8]]
    assert (explorer.get_color(), explorer.is_dashed()) == (agent.get_color(), True)
    assert legend_of(drawn[0]) == ["DQN, rnd", "explorer", "target"]


def test_the_start_of_a_run_is_not_another_seed(tmp_path):
    for name, returns in {"short": [1], "long": [1, 2], "unlike": [3]}.items():
        write_run(tmp_path / name, returns, algorithm="PPO", exploration="none", seed=0, episodes=len(returns))
    (experiment,) = group_runs(find_runs([tmp_path]))
    assert [board.agent.returns for board in experiment.boards] == [[1, 2], [3]]


def test_runs_are_grouped_by_experiment_with_a_band_over_seeds(tmp_path, drawn):
    for seed, value in enumerate([-100, -120, -180]):
        write_run(tmp_path / f"a/{seed}", [value] * (150 + seed), seed=seed, gamma=0.9)
    write_run(tmp_path / "odd", [-150] * 5, gamma="$^{$")
    write_run(tmp_path / "none", [], exploration="none")
    experiments = plot_runs([tmp_path, tmp_path / "odd"], tmp_path / "all.png")

    assert {each.label: len(each.boards) for each in experiments} == {
        "DQN, none": 1,
        "DQN, rnd, gamma=$^{$": 1,
        "DQN, rnd, gamma=0.9": 3,
    }
    (axes,) = drawn[0].axes
    assert axes.lines[0].get_ydata().tolist() == [-120] * 150
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {-150, -110}
    with pytest.raises(UsageError, match="holds no run"):
        plot_runs([tmp_path / "nowhere"], tmp_path / "all.png")


@pytest.mark.parametrize(
    ("config", "curves"),
    [
        ({"algorithm": "PPO"}, 1),
        ({"algorithm": "PPO", "exploration": "none"}, 1),
        ({"algorithm": "PPO", "bonus_coef": 0.1}, 1),
        ({"algorithm": "PPO", "bonus_coef": 1, "learning_rate.start": 0.1, "learning_rate.end": 0}, 2),
        ({"algorithm": "SAC", "bonus_coef.start": 1, "bonus_coef.end": 0}, 2),
        ({"algorithm": "DQN", "bonus_coef": 1}, 2),  # its ε falls over a share of the budget
        ({"algorithm": "QRDQN", "bonus_coef": 1}, 2),
        ({"algorithm": "DQN", "bonus_coef": 1, "exploration_initial_eps": 0.05}, 1),
    ],
)
def test_budgets_are_told_apart_where_a_schedule_follows_them(tmp_path, config, curves):
    for seed, budget in enumerate([20, 100, 100]):
        write_run(tmp_path / str(seed), [-1], seed=seed, episodes=budget, gamma=[1, 1, 1.0][seed], **config)
    assert len(group_runs(find_runs([tmp_path]))) == curves


def test_episodes_read_alike_after_a_spreadsheet_saved_them(tmp_path):
    write_run(tmp_path / "run", [])
    folder = RunFolder(tmp_path / "run")
    folder.episodes.write_bytes('Episode, Return ,length,timesteps\r\n\r\n1,"-5.5",5,5\r\n,,,\r\n'.encode("utf-8-sig"))
    assert folder.read_episodes().agent.returns == [-5.5]
    folder.episodes.write_text("episode,return,length,timesteps\n1,-5,5,5,5\n")
    with pytest.raises(UsageError, match="Line 2"):
        folder.read_episodes()


def test_a_player_reads_in_any_case_and_spacing_and_a_bad_one_is_named(tmp_path):
    write_run(tmp_path / "run", [])
    folder, header = RunFolder(tmp_path / "run"), "episode,return,length,timesteps, PLAYER \n"
    folder.episodes.write_text(f"{header}1,-5,5,5, Explorer \n2,-3,3,8,AGENT\n")
    assert [episode[:4] for episode in folder.read_episodes().episodes] == [(-5, 5, 5, "explorer"), (-3, 3, 8, "agent")]
    for end, named in [(",robot", "'robot'"), (",", "''"), ("", "''")]:
        folder.episodes.write_text(f"{header}1,-5,5,5{end}\n")
        with pytest.raises(UsageError, match=f"Line 2 .* agent or explorer as its player, not {named}"):
            folder.read_episodes()
