"""The tables of docs/regret.md."""

import csv
from collections import defaultdict
from statistics import median

from results.cells import table
from results.runs import ROOT

Runs = list[dict[str, str]]


def read_regrets(name: str) -> dict[tuple[str, str], Runs]:
    """Return each seed's row, by task and agent."""
    found = defaultdict(list)
    for row in csv.DictReader((ROOT / "studies" / "regret" / f"{name}.csv").read_text("utf-8").splitlines()):
        found[row["task"], row["agent"]].append(row)
    return found


def amount(regret: float) -> str:
    return f"{regret:,.0f}" if regret >= 100 else f"{regret:.1f}"


def median_and_worst(runs: Runs, column: str = "regret") -> list[str]:
    regrets = [float(run[column]) for run in runs]
    return [amount(median(regrets)), amount(max(regrets))]


def sizes(runs: Runs) -> list[str]:
    return [f"{int(runs[0]['episodes']):,}", str(len(runs))]


def tables() -> dict[str, str]:
    river = {agent: runs for (_, agent), runs in read_regrets("riverswim").items()}
    ranked = sorted(river, key=lambda agent: median(float(run["regret"]) for run in river[agent]))
    quarters = [
        [task, *sizes(runs), median_and_worst(runs, "quarter_1")[0], *median_and_worst(runs, "quarter_4")]
        for (task, agent), runs in read_regrets("tasks").items()
        if agent == "ucbvi"
    ]
    noisy = [
        [f"{task}, `{agent}`", *sizes(runs), *median_and_worst(runs)]
        for (task, agent), runs in read_regrets("noise").items()
    ]
    return {
        "RiverSwim": table(
            ["", "seeds", "median", "worst"],
            [[f"`{agent}`", str(len(river[agent])), *median_and_worst(river[agent])] for agent in ranked],
        ),
        "regret by quarter": table(
            ["", "episodes", "seeds", "first quarter, median", "last quarter, median", "last quarter, worst"], quarters
        ),
        "noisy tasks": table(["", "episodes", "seeds", "median", "worst"], noisy),
        "policies as arms": medians("policies", {"ucbvi": "`UCBVI`", "policy-ucb": "`PolicyUCB`"}),
        "linear against tabular": medians(
            "linear", {"lin-ucbvi": "`LinUCBVI`", "ucbvi": "`UCBVI`", "lin-ucbvi:bonus_scale=0": "greedy"}
        ),
    }


def medians(name: str, headings: dict[str, str]) -> str:
    """Return a table with a row for each task, and a column for each of these agents."""
    found = read_regrets(name)
    tasks = dict.fromkeys(task for task, _ in found)
    rows = [[task, *(median_and_worst(found[task, agent])[0] for agent in headings)] for task in tasks]
    return table(["", *headings.values()], rows)
