"""A table as plain text, Markdown and LaTeX. Whatever a cell holds stays text in each."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_ROWS_ON_A_PAGE = 35
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_GREEK += " Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_IN_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    # At the start of a row, these would be read as options of the line break before it.
    | {"[": "{[}", "*": "{*}"}
    # pdfLaTeX knows none of these as text.
    | {"−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "∞": r"$\infty$"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)}
)


class Bold(str):
    """A cell that stands out, where the format allows."""


class Sheet(NamedTuple):
    """:param names: how many columns on the left hold names, and not numbers"""

    caption: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1

    @classmethod
    def of(cls, caption: str, rows: Sequence[dict[str, str]], names: int = 1) -> "Sheet":
        """Make one from cells by their headings, without the columns that are empty."""
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return cls(caption, header, [[row[name] or "-" for name in header] for row in rows], names)

    def transposed(self, corner: str) -> "Sheet":
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        return Sheet(self.caption, [corner, *header[1:]], rows)


def as_text(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    blocks = []
    for sheet in sheets:
        aligned = [
            [(cell.ljust if index < sheet.names else cell.rjust)(max(map(len, column))) for cell in column]
            for index, column in enumerate(zip(sheet.header, *sheet.rows, strict=True))
        ]
        blocks.append("\n".join([sheet.caption, *("  ".join(line) for line in zip(*aligned, strict=True))]))
    return "\n\n".join([*blocks, "\n".join(notes)])


def as_markdown(sheets: Sequence[Sheet], notes: Sequence[str]) -> str:
    blocks = []
    for sheet in sheets:
        header, *rows = (list(map(_markdown, row)) for row in (sheet.header, *sheet.rows))
        rule = ["---" if index < sheet.names else "--:" for index in range(len(header))]
        blocks += [_markdown(sheet.caption), "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))]
    return "\n\n".join([*blocks, *map(_markdown, notes)]) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word, and a bracket that starts no link, are text already.
    escaped = re.sub(r"[\\`*<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]", r"\\\g<0>", text)
    return f"**{escaped}**" if isinstance(text, Bold) else escaped


def as_latex(sheets: Mapping[str, Sheet], notes: Sequence[str]) -> str:
    """Return a float for each sheet, with the notes beneath the first.

    :param sheets: by their labels
    """
    floats: list[str] = []
    for label, sheet in sheets.items():
        for page, start in enumerate(range(0, len(sheet.rows), _ROWS_ON_A_PAGE)):
            part = sheet._replace(rows=sheet.rows[start : start + _ROWS_ON_A_PAGE])
            floats.append(_float(part, f"{label}-{page + 1}" if page else label, [] if floats else notes))
    return "\n\n".join([r"% This needs \usepackage{booktabs,graphicx}.", *floats]) + "\n"


def _float(sheet: Sheet, label: str, notes: Sequence[str]) -> str:
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (sheet.header, *sheet.rows))
    columns = "l" * sheet.names + "r" * (len(sheet.header) - sheet.names)
    beneath = [r"\par\smallskip\raggedright\footnotesize", *map(_latex, notes)] if notes else []
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{_latex(sheet.caption)}}}",
        rf"\label{{tab:{label}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        *beneath,
        r"\end{table}",
    ]
    return "\n".join(lines)


def _latex(text: str) -> str:
    signed = re.sub(r"(?<![^\s\[(])-(?=\d)", "−", text)
    escaped = re.sub("-(?=-)", "-{}", signed.translate(_IN_LATEX))
    return rf"\textbf{{{escaped}}}" if isinstance(text, Bold) else escaped
