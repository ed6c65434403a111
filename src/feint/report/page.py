"""The HTML page: what goes on it, in which order, and how much of it."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from feint.core.figures import Figure, Gallery, Table
from feint.core.grouping import grouped
from feint.core.io.files import write_text
from feint.core.summary import Summary
from feint.core.text import printable
from feint.report import classes, comparisons, corruptions, findings, results
from feint.report.folders import Run, joined, read_runs
from feint.report.grid import Grid
from feint.report.reading import attack_and_budget, attacked, heading, some

# With the page's ten parts of its own, these keep it under 10 MB and quick to build.
PART_BYTES = 300_000
FIGURE_BYTES = 1_500_000
PICTURE_BYTES = 5_000_000
MAX_CHARTS = 60
MAX_SECTIONS = 100
MAX_STRIPS = 24


@dataclass
class Blocks:
    """Some drawn tables or figures, and how many more there was no room for."""

    blocks: list[Markup] = field(default_factory=list)
    left_out: int = 0


@dataclass
class Room:
    """What is left of a share of the page."""

    size: int
    charts: int = MAX_CHARTS

    def place(self, item: Grid | Figure, part: Blocks) -> None:
        self.charts -= (chart := not isinstance(item, Grid | Table | Gallery))
        if self.size > 0 and (self.charts >= 0 or not chart):
            block = _draw(item)
            self.size -= len(block.encode())
            if self.size >= 0:
                part.blocks.append(block)
                return
        part.left_out += 1


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write one self-contained page from the summaries that the folders hold."""
    runs = read_runs(folders)
    write_page(runs, joined(runs), out)


def write_page(runs: Sequence[Run], summary: Summary, out: Path) -> None:
    found = findings.findings(summary)
    makers: dict[str, Callable[[Summary], Sequence[Grid | Figure]]] = {
        "corruptions": corruptions.grids,
        "changes": classes.differences,
        "classes": classes.grids,
        "models": comparisons.side_by_side,
        "budgets": comparisons.budget_curves,
        "defences": comparisons.defences,
        "results": results.overviews,
        "particulars": results.particulars,
        "tests": comparisons.paired_tests,
        "transfer": comparisons.transfers,
    }
    page = _templates().get_template("page.html")
    text = page.render(
        title=_title(runs, summary),
        runs=runs,
        summary=summary,
        alarms=findings.alarms(summary),
        findings=found[: findings.MAX_FINDINGS],
        further={
            "Proofs": findings.proofs(summary),
            "Corruptions": corruptions.sentences(summary)[: findings.MAX_FINDINGS],
        },
        glance=findings.at_a_glance(summary, found),
        caveat=(caveat := findings.caveat(summary, found)),
        provisos=[sentence for sentence in findings.provisos(summary, found) if sentence != caveat],
        warnings=_warnings(summary),
        parts={name: _part(make(summary)) for name, make in makers.items()},
        sections=_sections(runs),
    )
    write_text(out, printable(text, lines=True))


def table_html(summary: Summary) -> str:
    """The verdict and the compact table as a fragment that takes a notebook's own styles."""
    header, rows = results.table(summary)
    grid = Grid.of(Table(title="", header=header, rows=rows))
    return _templates().get_template("notebook.html").render(verdict=findings.verdict(summary), table=grid)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("feint.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(attacked=attacked, heading=heading, some=some)
    return templates


def _draw(item: Grid | Figure) -> Markup:
    blocks: Any = _templates().get_template("blocks.html").module
    match item:
        case Grid():
            return blocks.grid(item)
        case Table():
            return blocks.grid(Grid.of(item))
        case Gallery():
            return blocks.gallery(item, MAX_STRIPS)
    from feint.report import charts  # matplotlib takes longer to import than a page takes to build

    item = charts.trimmed(item)
    return blocks.chart(item, Markup(charts.draw(item)), list(charts.coloured(item.series)))


def _title(runs: Sequence[Run], summary: Summary) -> str:
    if len(runs) > 1:
        return f"Comparison of {some(run.name for run in runs)}"
    models = list(grouped(summary.results, lambda result: result.model))
    who = f"{len(models)} models" if len(models) > 2 else " and ".join(models)
    described = f"{who} on {some((result.data for result in summary.results), 2)}"
    return runs[0].summary.title or (described if models else runs[0].name)


def _warnings(summary: Summary) -> dict[str, str]:
    """Each warning once, with the results that it is about."""
    raised = [
        (text, r)
        for r in (*summary.results, *summary.context, *summary.proofs, *summary.corruptions)
        for text in r.warnings
    ]
    return {
        text: some((f"{r.subject} on {r.data}, {attack_and_budget(r)}" for _, r in pairs), between="; ")
        for text, pairs in grouped(raised, lambda pair: pair[0]).items()
    }


def _part(items: Iterable[Grid | Figure]) -> Blocks:
    part, room = Blocks(), Room(PART_BYTES)
    for item in items:
        room.place(item, part)
    return part


def _sections(runs: Sequence[Run]) -> dict[str, Blocks]:
    """The tasks' figures. Sections take turns, so that the first cannot use up the room of the rest."""
    sections = {
        " · ".join(filter(None, [run.name if len(runs) > 1 else "", section])): figures
        for run in runs
        for section, figures in grouped(run.figures, lambda figure: figure.section).items()
    }
    parts = {title: Blocks() for title in sections}
    pictures, others = Room(PICTURE_BYTES), Room(FIGURE_BYTES)
    for turn in itertools.zip_longest(*list(sections.values())[:MAX_SECTIONS]):
        for figure, part in zip(turn, parts.values(), strict=False):
            if figure is not None:
                (pictures if isinstance(figure, Gallery) else others).place(figure, part)
    return parts
