"""The lines that a run ends with: what it found, and the one command to try next."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from sb3_explore.experiments.runs.findings import Trend, better_episode, coverage_trend, first_reward, learning_trend
from sb3_explore.experiments.runs.folder import RunFolder
from sb3_explore.experiments.runs.scores import Scoreboard
from sb3_explore.experiments.settings import BUDGETS, TARGETS, Settings
from sb3_explore.experiments.settings.held import Held
from sb3_explore.experiments.settings.presets import tables_of_task
from sb3_explore.experiments.settings.tables import NONE, Table, write_table
from sb3_explore.files import replacing

_LONGER = 3
# These take any observation, and differ in what they count as new.
_BONUSES = ("noveld", "e3b", "rnd")
#: With no target, this success rate is good enough to export.
_GOOD_SUCCESS_RATE = 0.9
#: An episode that has not ended after this many steps may never end.
_LONG_EPISODE = 1_000
_OF_THE_TASK = ("env", "env_dir", "env_kwargs", "wrappers", "vec_wrappers", "frame_stack", "algorithm", "seed")
_OF_THE_GOAL = (*BUDGETS, *TARGETS, "target_window", "target_share")


def write_report(
    folder: RunFolder, settings: Settings, board: Scoreboard, timesteps: int, coverage: Sequence[tuple[int, int]]
) -> None:
    """Write report.txt, and next.toml if its command starts a new run."""
    folder.next_settings.unlink(missing_ok=True)
    lines = _explain(_Next(folder, settings), board, timesteps, coverage)
    if missing := [key for key in settings.info_keywords or () if board.episodes and key not in board.info_keys]:
        lines.insert(-1, f"No episode's last info had {' or '.join(map(repr, missing))}, so that is not logged.")
    with replacing(folder.report) as draft:
        draft.write_text("".join(f"{line}\n" for line in lines if line), encoding="utf-8")


def _explain(
    advice: "_Next", board: Scoreboard, timesteps: int, coverage: Sequence[tuple[int, int]]
) -> list[str | None]:
    exploring, of_coverage = coverage_trend(coverage)
    if not board.episodes:
        steps = timesteps // advice.settings.n_envs
        step = advice.limit_episodes() if steps >= _LONG_EPISODE else advice.train_longer()
        return [f"No episode ended in {steps:,} steps of each environment.", of_coverage, step]
    has_reward, of_reward = first_reward(board)
    if timesteps <= (warm_up := advice.settings.algorithm_kwargs.get("learning_starts", 0)):
        untrained = f"The agent is untrained, since learning_starts is {warm_up:,} steps."
        return [of_reward, untrained, advice.train_longer()]
    learning, of_learning = learning_trend(board, timesteps)
    better, rate = better_episode(board, timesteps), board.success_rate
    has_target = board.target_score is not None
    is_short = has_target or better is not None or not has_reward or rate is not None
    if board.solved_at is not None:
        step = advice.evaluate() if learning is Trend.WORSE else advice.export()
    elif learning in (Trend.UNKNOWN, Trend.BETTER):
        step = advice.train_longer()
    elif learning is Trend.WORSE or not is_short:
        step = advice.evaluate()
    elif not has_target and (rate or 0) >= _GOOD_SUCCESS_RATE:
        step = advice.export()
    else:
        has_bonus = advice.settings.exploration != NONE
        step = advice.train_longer() if has_bonus and exploring is Trend.BETTER else advice.explore_otherwise()
    is_silent = board.target_success is not None and not board.has_success
    return [
        of_reward,
        "No episode's last info had is_success or success." if is_silent else None,
        of_learning if has_reward or learning is not Trend.FLAT else None,
        better if learning is Trend.FLAT else None,
        of_coverage,
        step,
    ]


class _Next:
    """Each method returns a piece of advice with its command."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self._folder, self.settings = folder, settings

    def _say(self, advice: str, *words: object, is_new_run: bool = False) -> str:
        if isinstance(self.settings.env, Held) and (is_new_run or not self._folder.task.exists()):
            advice += " (from Python, with your task as env)"
        return f"Next, {advice}: {shlex.join(['sb3-explore', *map(str, words)])}"

    def export(self) -> str:
        return self._say("export the agent", "export", self._folder.path, "--out", self._folder.path / "agent.onnx")

    def evaluate(self) -> str:
        return self._say("see how the best agent plays", "evaluate", self._folder.path)

    def train_longer(self) -> str:
        budget = "--episodes" if self.settings.episodes else "--timesteps", _LONGER * self.settings.budget
        return self._say("train for longer", "train", "--resume", "--out", self._folder.path, *budget)

    def limit_episodes(self) -> str:
        limit = {"env_kwargs": self.settings.env_kwargs | {"max_episode_steps": _LONG_EPISODE // 2}}
        return self._new_run("give episodes a time limit", "train", changes=limit)

    def explore_otherwise(self) -> str:
        if self.settings.exploration == NONE and not tables_of_task(self.settings.env):
            return self._new_run("train with a bonus", "train")
        others = [name for name in _BONUSES if name != self.settings.exploration][:2]
        out = self._folder.path / "bonuses"
        return self._new_run("try other bonuses", "compare", "--exploration", *others, "--seeds", 3, "--out", out)

    def _new_run(self, advice: str, command: str, *words: object, changes: Table | None = None) -> str:
        """Keep the task and leave out the rest, since one bonus refuses the keywords of another."""
        settings = replace(self.settings, **changes or {})
        # A simulator may allow only one copy, or need a process of its own.
        copies = [*["n_envs"] * (settings.n_envs == 1), *["vec_env"] * (settings.vec_env != "dummy")]
        kept = (*_OF_THE_TASK, *_OF_THE_GOAL, *copies)
        table = {key: value for key, value in settings.to_table().items() if key in kept and value not in ([], {})}
        write_table(self._folder.next_settings, table)
        return self._say(advice, command, "--config", self._folder.next_settings, *words, is_new_run=True)
