"""The tables of docs/two-policies.md."""

import csv
import math
from collections import defaultdict
from functools import cache
from statistics import geometric_mean, median

from results.cells import table
from results.runs import ROOT
from sb3_explore.experiments.settings.tables import read_table

STUDY = ROOT / "studies" / "two_policies"
PLAN = read_table(STUDY / "tasks.toml")
ONE_POLICY = "4fbc7ad"
PIECES = {"tenfold": "ten times the budget", "ten_calls": "ten calls", "extended": "extended"}


@cache
def steps() -> dict[tuple[str, str, str], list[float]]:
    """Return each seed's steps to the threshold, by algorithm, task and either the arm or another version's label."""
    found = defaultdict(list)
    for row in csv.DictReader((STUDY / "results.csv").read_text().splitlines()):
        found[row["algorithm"], row["task"], row["label"] or row["arm"]].append(float(row["reached_at"] or math.inf))
    return dict(found)


def cell(seeds: list[float]) -> str:
    middle, short = median(seeds) / 1000, sum(map(math.isinf, seeds))
    return ("never" if math.isinf(middle) else f"{middle:.{int(middle < 10)}f}") + (f" ({short})" if short else "")


def ratio(ours: list[float], control: list[float]) -> str:
    return f"{value:.2f}" if 0 < (value := median(ours) / median(control)) < math.inf else ""


def beside(control: str, heading: str, is_dense: bool) -> str:
    rows = []
    for algorithm, tasks in PLAN["algorithms"].items():
        tasks = [task for task in tasks if PLAN["tasks"][task].get("is_dense", False) == is_dense]
        pairs = {task: (steps()[algorithm, task, "default"], steps()[algorithm, task, control]) for task in tasks}
        rows += [[f"{algorithm}, {task}", *map(cell, pair[::-1]), ratio(*pair)] for task, pair in pairs.items()]
        if not is_dense:
            mean = geometric_mean(median(ours) / median(theirs) for ours, theirs in pairs.values())
            rows.append([f"**{algorithm}, geometric mean**", "", "", f"**{mean:.2f}**"])
    return table(["", heading, "two policies", "ratio"], rows)


def in_pieces() -> str:
    planned = [(algorithm, task) for algorithm, tasks in PLAN["algorithms"].items() for task in tasks]
    measured = [key for key in planned if (*key, "tenfold") in steps()]
    rows = [[", ".join(key), *(cell(steps()[(*key, arm)]) for arm in ("default", *PIECES))] for key in measured]
    return table(["", "one call", *PIECES.values()], rows)


def tables() -> dict[str, str]:
    return {
        "two policies, dense": beside("none", "no bonus", is_dense=True),
        "two policies, sparse": beside(ONE_POLICY, "one policy", is_dense=False),
        "two policies, pieces": in_pieces(),
    }
