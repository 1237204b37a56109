"""The table of docs/public-tasks.md."""

from statistics import median

from results.cells import table
from results.first_try import BONUS, number
from results.runs import ROOT, read_runs
from sb3_explore.experiments.comparing.packing import PackedRun
from sb3_explore.experiments.settings.tables import read_table, without

STUDY = "public"
#: The ids of each family's tasks, by the name of its table in the plan.
FAMILIES = {
    name: own["env"] for name, own in without(read_table(ROOT / "studies" / STUDY / "plan.toml"), ["all"]).items()
}


def threshold(run: PackedRun) -> float:
    return run.config.get("target_success") or run.config["target_return"]


def cell(runs: list[PackedRun]) -> str:
    measure = "evaluated_success" if "target_success" in runs[0].config else "evaluated_return"
    middle = median(run.figures[measure] for run in runs)
    return f"**{number(middle)}**" if middle >= threshold(runs[0]) else number(middle)


def row(family: str, env: str) -> list[str]:
    control, runs = (read_runs(STUDY, family, env=env, exploration=bonus) for bonus in ("none", BONUS))
    name, config = env.rpartition(":")[2].rpartition("/")[2].removeprefix("popgym-").split("-v")[0], runs[0].config
    minutes = median(run.figures["seconds"] for run in runs) / 60
    steps = f"{config['timesteps'] // 1000:,}k"
    return [name, config["algorithm"], steps, number(threshold(runs[0])), cell(control), cell(runs), f"{minutes:.1f}"]


def tables() -> dict[str, str]:
    rows = [row(family, env) for family, envs in FAMILIES.items() for env in envs]
    return {"public tasks": table(["", "learner", "steps", "threshold", "no bonus", "default", "minutes"], rows)}
