"""The tables and curves of docs/pictures.md."""

import csv
from itertools import count

from matplotlib.figure import Figure

from results.cells import table
from results.curves import draw_runs
from results.hard_tasks import HEADER, cells
from results.plans import comparisons
from results.runs import ROOT, read_runs

STUDY = "pictures"


def tables() -> dict[str, str]:
    rows = [[f"`{each.name}`", *cells(read_runs(STUDY, each.name))] for each in comparisons(STUDY)]
    atari = [
        [f"{row['game']}, `{row['bonus']}`", row["early_over_rest"], row["rarity_correlation"].replace("-", "−")]
        for row in csv.DictReader((ROOT / "studies" / STUDY / "atari.csv").read_text("utf-8").splitlines())
    ]
    return {
        "pixels": table(["", *HEADER], rows),
        "Atari": table(["", "a life's first three steps, over the rest", "rank correlation with rarity"], atari),
    }


def draw() -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    colours = (f"C{index}" for index in count())
    for each in comparisons(STUDY):
        draw_runs(axes, read_runs(STUDY, each.name), each.name, "black" if each.name == "none" else next(colours))
    axes.set(title="MultiRoom-N4-S5 from pixels", ylabel="running average of the return")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(ROOT / "docs" / "figures" / "pictures-curves.png", dpi=100)
