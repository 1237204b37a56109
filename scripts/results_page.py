"""Write the docs' tables and curves, and the suites' published results: python scripts/results_page.py"""

import re
from pathlib import Path

from results import (
    choosing,
    first_try,
    hard_tasks,
    missions,
    mountain_car,
    pictures,
    public,
    published,
    regret,
    two_policies,
)
from results.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def tables() -> dict[str, str]:
    studies = first_try, two_policies, public, mountain_car, hard_tasks, missions, choosing, pictures, regret
    return {name: text for study in studies for name, text in study.tables().items()}


def with_tables(page: Path, made: dict[str, str]) -> str:
    """Return the page, with what stands after each ``<!-- table: NAME -->`` made afresh."""
    return re.sub(
        r"(<!-- table: (.+?) -->\n)(\|.*\n)*", lambda match: match[1] + made[match[2]], page.read_text("utf-8")
    )


if __name__ == "__main__":
    made = tables()
    for page in PAGES:
        page.write_text(with_tables(page, made), "utf-8")
    for study in first_try, mountain_car, hard_tasks, pictures:
        study.draw()
    published.write()
