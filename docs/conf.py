"""Sphinx's settings. ``tox -e docs`` builds the manual into build/site.

The source folder is the repository's root, so a link that works in plain Markdown works on the site too.
"""

import inspect
import re
import shutil
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature

import sb3_explore

project = "sb3-explore"
release = sb3_explore.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode", "sphinx_copybutton"]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/**"]
exclude_patterns = [".*", "build", "runs", "studies", "tests"]
myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False
html_copy_source = False

add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"

#: The sidebar. Sphinx warns of a page that is missing here.
SECTIONS = {
    "Getting started": ["your-own-task", "tutorial", "first-try", "not-learning", "choosing"],
    "Algorithms": ["two-policies", "ppo", "dqn", "sac", "masks", "attaching", "tabular"],
    "Bonuses": ["bonuses", "scale", "spaces", "pictures", "writing-a-bonus"],
    "Experiments": [
        "command-line",
        "monitoring",
        "comparing",
        "papers",
        "tuning",
        "demonstrations",
        "saving",
        "deploying",
        "tasks",
    ],
    "Results": ["public-tasks", "results", "hard-tasks", "regret", "speed"],
    "API reference": ["api", "api/algorithms", "api/bonuses", "api/environments", "api/experiments", "api/tabular"],
    "Project": ["../CHANGELOG", "../CONTRIBUTING", "internals"],
}


def add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx wants its tables of contents in the first page, where they would spoil the README."""
    if page == root_doc:
        for caption, pages in SECTIONS.items():
            entries = "\n".join(f"docs/{name}" for name in pages)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def bonus_signature(app: Sphinx, what: str, name: str, obj: Any, *_: Any) -> tuple[str, None] | None:
    """Show a bonus's own keywords, where Sphinx would show those of ``Bonus.__new__``."""
    if what == "class" and issubclass(obj, sb3_explore.Bonus):
        return stringify_signature(inspect.signature(obj), show_annotation=False, show_return_annotation=False), None
    return None


def order_parameters(app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]) -> None:
    """Describe a class's keywords in the order of its signature, with those that a base class describes."""
    if what != "class":
        return
    field = re.compile(r"^:param (\w+):.*(?:\n +\S.*)*", re.MULTILINE)
    described = {
        match[1]: match[0]
        for base in reversed(obj.__mro__)
        if base.__module__.startswith("sb3_explore.")
        for match in field.finditer(inspect.cleandoc(base.__doc__ or ""))
    }
    fields = [described[key] for key in inspect.signature(obj).parameters if key in described]
    lines[:] = "\n".join([field.sub("", "\n".join(lines)), "", *fields, ""]).splitlines()


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-process-signature", bonus_signature)
    app.connect("autodoc-process-docstring", order_parameters)
    app.connect("build-finished", add_index)
