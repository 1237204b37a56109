"""The tables of docs/public-tasks.md."""

from statistics import median

from results.cells import table
from results.first_try import BONUS, number
from results.runs import ROOT, read_runs
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.comparing.suites import short_name
from sb3_explore.experiments.settings.tables import read_table

STUDY = "public"
PLAN = read_table(ROOT / "studies" / STUDY / "plan.toml")
#: Tables of the plan. Each family's control has the same name, followed by "_none".
FAMILIES = ("mujoco", "dm_control", "goals", "grids", "memory")
HELD_OUT = ("held_out", "held_out_goals")
PUBLISHED = {
    "HalfCheetah": "at 1M: PPO 5,819, SAC 9,535",
    "Hopper": "at 1M: PPO 2,410, SAC 2,326",
    "pendulum-swingup": "at 500k: DreamerV3 790, SimBa 825",
    "reacher-hard": "at 500k: DreamerV3 938, SimBa 966",
    "finger-turn_hard": "at 500k: DreamerV3 826, SimBa 860",
    "cartpole-swingup_sparse": "at 500k: DreamerV3 489, SimBa 824",
    "FetchPush": "at 250k: DDPG with HER 0.9",
    "Breakout": "at 5M: DQN 10",
    "Freeway": "at 5M: DQN 50",
    "Seaquest": "at 5M: DQN 20",
}


def threshold(run: PackedRun) -> float:
    return run.config.get("target_success") or run.config["target_return"]


def cell(runs: list[PackedRun]) -> str:
    measure = "evaluated_success" if "target_success" in runs[0].config else "evaluated_return"
    results = [run.figures[measure] for run in runs]
    middle, seeds = number(median(results)), sum(result >= threshold(runs[0]) for result in results)
    return f"{f'**{middle}**' if median(results) >= threshold(runs[0]) else middle} ({seeds}/{len(runs)})"


def row(name: str, env: str) -> dict[str, str]:
    runs, control = (
        read_runs(STUDY, name, env=env, exploration=BONUS),
        read_runs(STUDY, f"{name}_none", env=env, exploration="none"),
    )
    return {
        "": short_name(env),
        "learner": runs[0].config["algorithm"],
        "steps": f"{runs[0].config['timesteps'] // 1000:,}k",
        "threshold": number(threshold(runs[0])),
        **({"no bonus": cell(control)} if f"{name}_none" in PLAN else {}),
        "default": cell(runs),
        "minutes": f"{median(run.figures['seconds'] for run in runs) / 60:.1f}",
        **({"published": PUBLISHED.get(short_name(env), "")} if name in FAMILIES else {}),
    }


def of_tasks(names: tuple[str, ...]) -> str:
    rows = [row(name, env) for name in names for env in PLAN[name]["env"]]
    return table(list(rows[0]), [list(own.values()) for own in rows])


def tables() -> dict[str, str]:
    return {
        "public tasks": of_tasks(FAMILIES),
        "public held out": of_tasks(HELD_OUT),
        "public noisy": of_tasks(("noisy",)),
    }
