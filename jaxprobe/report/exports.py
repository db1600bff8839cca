"""A table as text: for the page, in CSV, and in LaTeX for `\\input`.

Every character prints as itself, in a spreadsheet and under any TeX engine.
"""

import csv
import io
import numbers
import re
import unicodedata
from typing import Any

from jaxprobe.results.views import Table

_FORMULA_STARTS = ("=", "+", "-", "@")
_MOST_ROWS_IN_A_FLOAT = 50
_COMMANDS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    # These would join a neighbour in a ligature, or be read as an option of the line break before.
    | {character: f"{{{character}}}{{}}" for character in "'[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\texttt{\char18}",
        '"': r"\texttt{\char34}",
        "†": r"\dag{}",
        "…": r"\ldots{}",
        "²": r"\textsuperscript{2}",
        "×": r"$\times$",
        "–": r"\textendash{}",
        "ß": r"\ss{}",
        "ø": r"\o{}",
        "æ": r"\ae{}",
        "ł": r"\l{}",
        "ı": r"\i{}",
    }
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030c\u0327",
        "`'^~=u.\"rvc",
        strict=True,
    )
)
# pdfLaTeX stops at a character that it has no font for, so it gets the code point instead.
_OTHER_SCRIPTS = r"\providecommand{\anyscript}[2]{\ifdefined\Umathcode#1\else\texttt{U+#2}\fi}%"


def shown(cell: Any) -> str:
    if isinstance(cell, numbers.Integral):
        return f"{cell:,}"
    if isinstance(cell, float):
        return f"{cell:.1g}" if 0 < cell < 0.0005 else f"{round(cell, 3) + 0:.3f}"
    return "" if cell is None else str(cell)


def as_csv(table: Table) -> str:
    """Numbers keep every digit. Text that a spreadsheet would evaluate follows an apostrophe."""

    def guarded(cell: Any) -> Any:
        is_risky = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_risky else cell

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(guarded, line) for line in (table.header, *table.rows))
    return text.getvalue()


def texts(table: Table) -> list[list[str]]:
    """The cells as a reader sees them, with their marks."""
    lines = [[shown(cell) for cell in row] for row in table.rows]
    for heading, marks in ({} if table.marks is None else table.marks).items():
        column = table.header.index(str(heading))
        for line, mark in zip(lines, marks, strict=True):
            if line[column]:
                line[column] = mark + line[column]
    return lines


def escaped(text: str) -> str:
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    # Two hyphens would make a dash.
    return re.sub("-(?=-)", "-{}", "".join(map(_escaped_character, text)))


def as_latex(table: Table) -> str:
    is_long = len(table.cells) > _MOST_ROWS_IN_A_FLOAT
    environment, packages = (
        ("longtable", "booktabs,longtable") if is_long else ("tabular", "booktabs")
    )
    numeric = table.numeric
    header = " & ".join(map(_heading, table.header, numeric))
    rows = [" & ".join(map(_cell, row, numeric)) + r" \\" for row in texts(table)]
    lines = [
        f"\\begin{{{environment}}}{{{''.join('r' if right else 'l' for right in numeric)}}}",
        r"\toprule",
        header + r" \\",
        r"\midrule \endhead" if is_long else r"\midrule",
        *rows,
        r"\bottomrule",
        f"\\end{{{environment}}}",
    ]
    comment = f"% {escaped(table.title)}. Needs \\usepackage{{{packages}}}."
    definitions = [_OTHER_SCRIPTS] if any(r"\anyscript" in line for line in lines) else []
    return "\n".join([comment, *definitions, *lines, ""])


def _heading(text: str, is_numeric: bool) -> str:
    """Stacked at its commas, so that a column is little wider than its numbers."""
    parts = [escaped(part) for part in text.split(", ")]
    if len(parts) == 1:
        return parts[0]
    return f"\\shortstack[{'r' if is_numeric else 'l'}]{{" + r",\\".join(parts) + "}"


def _cell(text: str, is_numeric: bool) -> str:
    return escaped(text).replace("-", "$-$") if is_numeric else escaped(text)


def _escaped_character(character: str) -> str:
    if character in _COMMANDS:
        return _COMMANDS[character]
    if character.isascii() and character.isprintable():
        return character
    parts = unicodedata.normalize("NFD", character)
    letter, marks = parts[0], parts[1:]
    if letter.isascii() and letter.isalpha() and marks in _ACCENTS:
        return f"\\{_ACCENTS[marks]}{{{letter}}}"
    return f"\\anyscript{{{character if character.isprintable() else ''}}}{{{ord(character):04X}}}"
