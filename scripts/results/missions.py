"""The table of missions in docs/hard-tasks.md."""

from results.cells import each, spent, table
from results.runs import read_runs

STUDY = "missions"
#: Each task's comparison.
TASKS = {
    "MiniGrid-GoToDoor-5x5-v0": "go_to_door",
    "MiniGrid-GoToObject-8x8-N2-v1": "go_to_object",
    "BabyAI-GoToLocal-v0": "go_to_local",
}


def tables() -> dict[str, str]:
    rows = []
    for env, comparison in TASKS.items():
        for label, exploration in (f"**{env}**", "etd"), ("the control", "none"):
            runs = read_runs(STUDY, comparison, env=env, exploration=exploration)
            returns = [run.figures["evaluated_return"] for run in runs]
            rows.append([label, ", ".join(map(spent, runs)), each(returns, 2)])
    return {"missions": table(["", "steps to 0.8", "the best agent's return"], rows)}
