"""The tables with a row for each result."""

from collections.abc import Callable, Sequence

from feint.core.summary import Result, Summary
from feint.report.grid import INCONCLUSIVE, Cell, Grid
from feint.report.reading import (
    attacked,
    clean,
    combined,
    direct,
    grouped,
    heading,
    headline,
    metric,
    reading,
    subject,
)

Column = tuple[str, list[Cell]]

_NAMES: dict[str, Callable[[Result], str]] = {
    "Model": lambda result: result.model,
    "Data": lambda result: result.data,
    "Defence": lambda result: result.defence or "none",
}


def table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the compact results table, as plain text."""
    transferred = [result for result in summary.results if result.source is not None]
    results = [*_with_worst_cases(summary), *summary.context, *transferred]
    names, _ = _names(results)
    *before, (label, figures) = _headlines(summary, results)
    columns = [
        *names,
        *before,
        (label, figures),
        ("95% interval", [Cell(cell.note) for cell in figures]),
        *_measures(summary, results, _secondary(summary, results)[:1] if _alike(results) else []),
        ("n", [Cell(f"{result.n:,}") for result in results]),
        ("Time", [_cost(result) for result in results]),
    ]
    grid = _grid("", columns, len(names))
    return [cell.text for cell in grid.header], [[cell.text for cell in row] for row in grid.rows]


def overviews(summary: Summary) -> list[Grid]:
    """For each task, the headline, the measures next in importance and the cost."""
    grids = []
    for task, results in grouped(_with_worst_cases(summary), lambda result: result.task).items():
        names, shared = _names(results)
        columns = [
            *names,
            *_headlines(summary, results),
            *_measures(summary, results, _secondary(summary, results)[:3]),
            ("n", [Cell(f"{result.n:,}") for result in results]),
            ("Cost", [_cost(result) for result in results]),
        ]
        grids.append(_grid(heading(task), columns, len(names), shared))
    return grids


def particulars(summary: Summary) -> list[Grid]:
    """For each task, every measure and setting of every result."""
    grids = []
    for task, results in grouped([*summary.results, *summary.context], lambda result: result.task).items():
        names, shared = _names(results)
        measured = list(dict.fromkeys(name for result in results for name in result.metrics))
        columns = [
            *names,
            *_measures(summary, results, measured),
            ("Search precision", [Cell(result.precision or "") for result in results]),
            ("Settings", [Cell(note=_settings(result), style="prose") for result in results]),
        ]
        grids.append(_grid(heading(task), columns, len(names), shared))
    return grids


def _with_worst_cases(summary: Summary) -> list[Result]:
    """The direct results, each worst case following its model's attacks."""
    groups = grouped([*direct(summary), *combined(summary)], lambda result: (subject(result), result.data))
    return [result for results in groups.values() for result in results]


def _names(results: Sequence[Result]) -> tuple[list[Column], str]:
    """The columns that tell results apart, and a line with what all of them share."""
    varying = [
        (title, [Cell(name(result)) for result in results])
        for title, name in _NAMES.items()
        if len(set(map(name, results))) > 1
    ]
    first = results[:1]
    shared = [
        f"{title}: {name(r)}" for r in first for title, name in _NAMES.items() if title not in dict(varying)
    ]
    attacks = [Cell(_attack(result), style="strong" * (result.role == "worst")) for result in results]
    budgets = [Cell(result.budget if attacked(result) else "", style="whole") for result in results]
    return [*varying, ("Attack", attacks), ("Budget", budgets)], " · ".join(shared)


def _attack(result: Result) -> str:
    if result.source is not None:
        return f"{result.attack} made on {result.source}"
    return {"worst": "worst case", "unaware": f"{result.attack}, unaware of the defence"}.get(
        result.role, result.attack
    )


def _alike(results: Sequence[Result]) -> bool:
    return len({result.headline for result in results if attacked(result)} - {None}) <= 1


def _headlines(summary: Summary, results: Sequence[Result]) -> list[Column]:
    figures = [headline(summary, result) for result in results]
    cells = [Cell.of(figure, "strong") if figure else INCONCLUSIVE for figure in figures]
    before = [Cell.of(clean(summary, result) if attacked(result) else None) for result in results]
    labels = [heading(figure.metric.label) if figure else "" for figure in figures]
    if not _alike(results):
        return [("Measure", [Cell(label) for label in labels]), ("Clean", before), ("Result", cells)]
    named = [(not attacked(result), label) for result, label in zip(results, labels, strict=True) if label]
    return [("Clean", before), (min(named)[1] if named else "Result", cells)]


def _secondary(summary: Summary, results: Sequence[Result]) -> list[str]:
    """The measures that are neither a headline nor a clean figure, in the task's order."""
    taken = {result.headline for result in results} | {m.clean for m in summary.measures.values()}
    return list(dict.fromkeys(name for result in results for name in result.metrics if name not in taken))


def _measures(summary: Summary, results: Sequence[Result], names: Sequence[str]) -> list[Column]:
    return [
        (heading(metric(summary, name).label), [Cell.of(reading(summary, r, name)) for r in results])
        for name in names
    ]


def _cost(result: Result) -> Cell:
    cost = result.cost
    if result.role == "worst" or not attacked(result):
        return Cell()
    time = f"{cost.seconds:.1f} s" if cost.seconds < 600 else f"{cost.seconds / 60:,.0f} min"
    return Cell(time, f"{cost.forward:,} + {cost.backward:,}")


def _settings(result: Result) -> str:
    settings = {**result.settings, "quantize": result.quantize}
    return ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)


def _grid(title: str, columns: Sequence[Column], labels: int, caption: str = "") -> Grid:
    """A grid of the columns that are not empty."""
    kept = [index for index, (_, cells) in enumerate(columns) if any(c.text or c.note for c in cells)]
    rows = list(zip(*(columns[index][1] for index in kept), strict=True))
    header = [Cell(columns[index][0]) for index in kept]
    return Grid(title, header, rows, caption, labels=sum(index < labels for index in kept))
