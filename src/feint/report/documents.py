"""A run's tables in LaTeX and Markdown, and its charts as files with their data."""

import csv
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from feint.core.errors import InputError
from feint.core.figures import Bars, Figure, Lines, Radar, Table
from feint.core.io.files import read_text, replacing, write_text
from feint.core.summary import Summary
from feint.core.text import printable, spreadsheet_cell
from feint.report import classes, comparisons, corruptions, findings
from feint.report.grid import Cell, Grid

F = TypeVar("F", Table, Lines | Bars | Radar)
MARK = "Made by feint"
TABLE_ROWS = 24  # that fit a page
_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "↓": r"$\downarrow$",
    "→": r"$\rightarrow$",
}
_PREAMBLE = rf"""% {MARK}. Compile it as it is, or \input it into a paper that loads booktabs and graphicx.
% To drop the intervals, put \newcommand{{\feintcell}}[2]{{#1}} before it.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\feintbegin{{}}\def\feintend{{}}
\else
  \def\feintbegin{{\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}}}
  \def\feintend{{\end{{document}}}}
\fi
\feintbegin
\providecommand{{\feintcell}}[2]{{\shortstack[r]{{{{#1}}\\{{\tiny #2}}}}}}
"""


def _tables(summary: Summary, figures: Sequence[Figure]) -> list[Grid]:
    """By class, only for each norm's largest budget."""
    largest = {result.norm: result.eps for result in sorted(summary.results, key=lambda result: result.eps)}

    def at_largest(item: Any) -> Any:
        return item if item.eps == largest.get(item.norm) else item.model_copy(update={"classes": []})

    fewer = summary.model_copy(
        update={key: list(map(at_largest, getattr(summary, key))) for key in ("worst_case", "differences")}
    )
    makers = (
        comparisons.against_budgets,
        comparisons.against_attacks,
        comparisons.defences,
        comparisons.transfers,
        corruptions.grids,
        classes.differences,
        classes.grids,
    )
    grids = [grid for make in makers for grid in make(fewer)]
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
    def cell(each: Cell, header: bool) -> str:
        text, note = f"{{{_in_latex(each.text)}}}", f"{{{_in_latex(_note(each))}}}"
        if not each.note:
            return text
        # A budget under an attack's name is not small print that may be dropped.
        return rf"\shortstack[r]{{{text}\\{note}}}" if header else rf"\feintcell{text}{note}"

    def line(cells: Sequence[Cell], header: bool = False) -> str:
        return " & ".join(cell(each, header or at < grid.labels) for at, each in enumerate(cells)) + r" \\"

    parts, alarms = [_PREAMBLE], " ".join(findings.alarms(summary))
    for number, grid in enumerate(_tables(summary, figures), 1):
        columns = "l" * grid.labels + "r" * (len(grid.header) - grid.labels)
        for start in range(0, len(grid.rows), TABLE_ROWS):
            caption = f"{grid.title}{', continued' * bool(start)}. {grid.caption} {alarms}"
            parts += [
                r"\begin{table}[htbp]\centering",
                rf"\caption{{{_in_latex(caption.strip())}}}" + rf"\label{{feint:{number}}}" * (not start),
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


def _signed(text: str) -> str:
    """With a checksum after the mark, which shows later whether someone has edited it."""
    plain = re.sub(rf"{MARK} \(\w+\)", MARK, text, count=1)
    return plain.replace(MARK, f"{MARK} ({zlib.crc32(plain.encode(errors='backslashreplace')):08x})", 1)


def write_document(summary: Summary, figures: Sequence[Figure], out: Path) -> None:
    """By the suffix of `out`. Each chart also goes, with its data, into a folder of the same name."""
    if out.exists() and not (out.is_file() and MARK.encode() in out.read_bytes()):
        raise InputError(f"{out} exists and was not made by feint; remove it, or give --out another name")
    if make := _TEXTS.get(out.suffix.lower()):
        if out.exists() and _signed(text := read_text(out)) != text:
            raise InputError(f"{out} has been edited; remove it, or give --out another name")
        return write_text(out, _signed(printable(make(summary, figures), lines=True)))
    siblings = (out.with_suffix(each) for each in (".svg", ".pdf"))
    if not any(map(Path.exists, siblings)) and any(out.with_suffix("").glob("*")):
        raise InputError(f"{out.with_suffix('')} holds other files; give --out another name")
    for path, content in _charts(summary, figures, out):
        with replacing(path) as temporary:
            temporary.write_bytes(content)
    return None
