"""The table of bsuite's scores in docs/hard-tasks.md."""

import csv
from statistics import fmean

from results.cells import table
from results.runs import ROOT

STUDY = "bsuite"
SCORES = ROOT / "studies" / STUDY / "scores.csv"
#: Read off the plots in bsuite's report.
BOOTSTRAPPED_DQN = {"DeepSea": 1.0, "DeepSeaStochastic": 0.86, "CartpoleSwingup": 0.28}


def tables() -> dict[str, str]:
    with SCORES.open(encoding="utf-8") as file:
        scores = {row["experiment"]: float(row["score"]) for row in csv.DictReader(file)}
    rows = [[name, f"{score:.2f}", f"{BOOTSTRAPPED_DQN[name]:.2f}"] for name, score in scores.items()]
    rows.append(["**exploration**", f"**{fmean(scores.values()):.2f}**", f"{fmean(BOOTSTRAPPED_DQN.values()):.2f}"])
    return {"bsuite": table(["", "ours", "bootstrapped DQN"], rows)}
