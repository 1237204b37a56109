"""The tables of docs/choosing.md."""

import json

from results.cells import middle, table
from results.hard_tasks import solved, spent
from results.plans import name_with
from results.runs import ROOT, read_runs
from sb3_explore.experiments.settings.tables import read_table

STUDY = "choosing"


def tables() -> dict[str, str]:
    return {
        "door-key": task_table("door-key", "steps to 0.9", "return"),
        "sparse-car": task_table("sparse-car", "episodes to 110", "length"),
    }


def task_table(task: str, measure: str, judged_by: str) -> str:
    folder = ROOT / "studies" / STUDY
    microseconds = json.loads((folder / "microseconds-a-step.json").read_text())
    rows = []
    for bonus in read_table(folder / "plan.toml")["all"]["untuned_bonuses"]:
        runs = read_runs(STUDY, name_with(task, bonus))
        last = middle([getattr(run.board, f"mean_{judged_by}") for run in runs], 2 if judged_by == "return" else 0)
        cost = microseconds[name_with(task, bonus)]
        ratio = cost / microseconds[name_with(task, "none")]
        rows.append([f"`{bonus}`", solved(runs), ", ".join(map(spent, runs)), last, str(cost), f"{ratio:.2f}"])
    return table(["", "solved", measure, f"last mean {judged_by}", "µs a step", "ratio"], rows)
