"""A run's tables in LaTeX and Markdown, and its charts as files with their data."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from feint.core.errors import InputError
from feint.core.figures import Bars, Figure, Lines, Radar, Table
from feint.core.io.files import replacing, write_text
from feint.core.summary import Summary
from feint.core.text import printable, spreadsheet_cell
from feint.report import classes, comparisons, corruptions, findings
from feint.report.grid import Cell, Grid

F = TypeVar("F", Table, Lines | Bars | Radar)
MARK = "Made by feint"
TABLE_ROWS = 30  # that fit a page
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_PREAMBLE = rf"""% {MARK}. Compile it as it is, or \input it into a paper that loads booktabs and graphicx.
% To drop the small print, put \newcommand{{\feintnote}}[1]{{}} before it.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\feintbegin{{}}\def\feintend{{}}
\else
  \def\feintbegin{{\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}}}
  \def\feintend{{\end{{document}}}}
\fi
\feintbegin
\providecommand{{\feintnote}}[1]{{ {{\scriptsize(#1)}}}}
"""


def _tables(summary: Summary, figures: Sequence[Figure]) -> list[Grid]:
    makers = (
        comparisons.against_attacks,
        comparisons.against_budgets,
        comparisons.defences,
        comparisons.transfers,
    )
    grids = [
        grid
        for make in (*makers, corruptions.grids, classes.differences, classes.grids)
        for grid in make(summary)
    ]
    return grids + [Grid.of(_placed(each)) for each in figures if isinstance(each, Table)]


def _placed(figure: F) -> F:
    return figure.model_copy(update={"title": ": ".join(filter(None, [figure.section, figure.title]))})


def in_markdown(text: str) -> str:
    return re.sub(r"[\\|`*_<\[&$#]", lambda match: f"\\{match[0]}", printable(text))


def _in_latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))


def _note(cell: Cell) -> str:
    return cell.note.replace("\n", "; ")


def markdown(summary: Summary, figures: Sequence[Figure]) -> str:
    def line(cells: Sequence[Cell]) -> str:
        texts = (in_markdown(cell.text + f" ({_note(cell)})" * bool(cell.note)) for cell in cells)
        return f"| {' | '.join(texts)} |"

    parts = [
        f"<!-- {MARK} -->",
        in_markdown(" ".join(findings.verdict(summary))),
        "Brackets hold 95% intervals.",
    ]
    for grid in _tables(summary, figures):
        rule = "|" + "".join(" --- |" if at < grid.labels else " ---: |" for at in range(len(grid.header)))
        lines = [line(grid.header), rule, *map(line, grid.rows)]
        parts += [f"## {in_markdown(grid.title)}", in_markdown(grid.caption), "\n".join(lines)]
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(summary: Summary, figures: Sequence[Figure]) -> str:
    def line(cells: Sequence[Cell], header: bool = False) -> str:
        texts = (
            f"{{{_in_latex(c.text)}}}" + rf"\feintnote{{{_in_latex(_note(c))}}}" * bool(c.note) for c in cells
        )
        if header:  # a budget under an attack's name is no small print
            texts = (
                rf"\shortstack{{{{{_in_latex(c.text)}}}"
                + rf"\\{{{_in_latex(_note(c))}}}" * bool(c.note)
                + "}"
                for c in cells
            )
        return " & ".join(texts) + r" \\"

    parts, alarms = [_PREAMBLE], " ".join(findings.alarms(summary))
    for grid in _tables(summary, figures):
        columns = "l" * grid.labels + "r" * (len(grid.header) - grid.labels)
        for start in range(0, len(grid.rows), TABLE_ROWS):
            caption = f"{grid.title}{', continued' * bool(start)}. {grid.caption} {alarms}"
            parts += [
                r"\begin{table}[htbp]\centering",
                rf"\caption{{{_in_latex(caption.strip())}}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{columns}}}\toprule",
                line(grid.header, header=True) + r" \midrule",
                *map(line, grid.rows[start : start + TABLE_ROWS]),
                r"\bottomrule\end{tabular}}",
                "\\end{table}\n",
            ]
    return "\n".join([*parts, "\\feintend\n"])


def _data(chart: Lines | Bars | Radar) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["series", "x", "y", "low", "high"])
    for series in chart.series:
        places = series.x or range(len(series.y)) if isinstance(chart, Lines) else chart.categories
        blanks = [None] * len(series.y)
        rows = zip(places, series.y, series.low or blanks, series.high or blanks, strict=True)
        writer.writerows(map(spreadsheet_cell, [series.label, *row]) for row in rows)
    return text.getvalue()


def _charts(summary: Summary, figures: Sequence[Figure], out: Path) -> Iterator[tuple[Path, bytes]]:
    from feint.report import charts

    drawn = [
        *comparisons.attack_bars(summary),
        *comparisons.budget_curves(summary),
        *(_placed(each) for each in figures if isinstance(each, Lines | Bars | Radar)),
    ]
    if not drawn:
        raise InputError("these runs have no chart; give --out a name that ends in .html, .md or .tex")
    kind = out.suffix.lower()[1:]
    yield out, charts.document(drawn, kind, MARK, titled=True)
    for number, chart in enumerate(drawn, 1):
        name = f"{number:02d}-{re.sub('[^a-z0-9]+', '-', chart.title.lower())[:80].strip('-')}"
        yield out.with_suffix("") / f"{name}.{kind}", charts.document([chart], kind, MARK, titled=False)
        yield out.with_suffix("") / f"{name}.csv", _data(chart).encode(errors="backslashreplace")


_TEXTS: dict[str, Callable[[Summary, Sequence[Figure]], str]] = {".md": markdown, ".tex": latex}
SUFFIXES = (*_TEXTS, ".svg", ".pdf")


def write_document(summary: Summary, figures: Sequence[Figure], out: Path) -> None:
    """By the suffix of `out`. Each chart also goes, with its data, into a folder of the same name."""
    if out.exists() and not (out.is_file() and MARK.encode() in out.read_bytes()):
        raise InputError(f"{out} exists and was not made by feint; remove it, or give --out another name")
    if make := _TEXTS.get(out.suffix.lower()):
        return write_text(out, make(summary, figures))
    for path, content in _charts(summary, figures, out):
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    return None
