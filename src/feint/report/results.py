"""The tables with a row for each result."""

from collections.abc import Callable, Sequence

from feint.core.grouping import grouped
from feint.core.summary import PROVED, Result, Summary
from feint.core.text import printable
from feint.report.grid import INCONCLUSIVE, Cell, Grid
from feint.report.reading import (
    attacked,
    clean,
    combined,
    direct,
    heading,
    headline,
    metric,
    outcome,
    reading,
    search_note,
)

Column = tuple[str, list[Cell]]

_PRECISIONS = {"fp32": "float32", "bf16": "bfloat16"}
_NAMES: dict[str, Callable[[Result], str]] = {
    "Model": lambda result: result.model,
    "Data": lambda result: result.data,
    "Defence": lambda result: result.defence or "none",
}


def shown_results(summary: Summary) -> list[Result]:
    transferred = [result for result in summary.results if result.source is not None]
    return [*_with_worst_cases(summary), *summary.context, *transferred]


def table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the compact results table, as plain text."""
    results = shown_results(summary)
    names = [
        (title, [Cell(name(result)) for result in results])
        for title, name in _NAMES.items()
        if len(set(map(name, results))) > 1
    ]
    *before, (label, figures) = _headlines(summary, results)
    columns = [
        *names,
        *_threats(results),
        *before,
        (label, figures),
        ("95% interval", [Cell(cell.note) for cell in figures]),
        *_states(summary, results),
        *_measures(summary, results, _secondary(summary, results)[:1] if _alike(results) else []),
        ("n", [_count(summary, result) for result in results]),
        ("Time", [_cost(result) for result in results]),
    ]
    kept = [(title, [printable(cell.text) for cell in cells]) for title, cells in _filled(columns)]
    return [title for title, _ in kept], [
        list(row) for row in zip(*(texts for _, texts in kept), strict=True)
    ]


def overviews(summary: Summary) -> list[Grid]:
    """For each task, the headline, the measures next in importance and the cost."""
    grids = []
    for task, results in grouped(_with_worst_cases(summary), lambda result: result.task).items():
        columns = [
            *_headlines(summary, results),
            *_states(summary, results),
            *_measures(summary, results, _secondary(summary, results)[:3]),
            ("n", [_count(summary, result) for result in results]),
            ("Cost", [_cost(result) for result in results]),
        ]
        grids.append(_grid(heading(task), results, columns))
    return grids


def particulars(summary: Summary) -> list[Grid]:
    """For each task, every measure of every result."""
    grids = []
    for task, results in grouped(
        [*summary.results, *summary.context, *summary.proofs], lambda result: result.task
    ).items():
        measured = list(dict.fromkeys(name for result in results for name in result.metrics))
        columns = [
            *_measures(summary, results, measured),
            ("The attack used", [Cell(result.access or "") for result in results]),
            ("Unknown", [Cell(f"{result.unknown:,}" if result.unknown else "") for result in results]),
            ("Searched in", [Cell(_PRECISIONS.get((result.precision or "")[:4], "")) for result in results]),
            ("Pixels", [Cell("8-bit" * result.quantize) for result in results]),
            (
                "Saved in",
                [Cell(note="\n".join(result.folders.values()), style="prose") for result in results],
            ),
        ]
        grids.append(_grid(heading(task), results, columns))
    return grids


def _with_worst_cases(summary: Summary) -> list[Result]:
    """The direct results, each worst case following its model's attacks."""
    groups = grouped([*direct(summary), *combined(summary), *summary.proofs], _about)
    return [result for results in groups.values() for result in results]


def _threats(results: Sequence[Result]) -> list[Column]:
    attacks = [
        Cell(attack_name(result), result.attack, style="strong")
        if result.role == "worst"
        else Cell(attack_name(result))
        for result in results
    ]
    budgets = [Cell(result.budget if attacked(result) else "", style="whole") for result in results]
    return [("Attack", attacks), ("Budget", budgets)]


def attack_name(result: Result) -> str:
    if result.role == "worst":
        return "worst case" + search_note(result)
    if result.source is not None:
        return f"{result.attack} made on {result.source}"
    return result.attack + search_note(result) + ", unaware of the defence" * (result.role == "unaware")


def _alike(results: Sequence[Result]) -> bool:
    return len({result.headline for result in results if attacked(result)} - {None}) <= 1


def _headlines(summary: Summary, results: Sequence[Result]) -> list[Column]:
    figures = [outcome(summary, result) for result in results]
    cells = [Cell.of(figure, "strong") if figure else INCONCLUSIVE for figure in figures]
    before = [Cell.of(clean(summary, result) if attacked(result) else None) for result in results]
    labels = [heading(figure.metric.label) if figure else "" for figure in figures]
    if not _alike(results):
        return [("Measure", [Cell(label) for label in labels]), ("Clean", before), ("Result", cells)]
    named = [(not attacked(result), label) for result, label in zip(results, labels, strict=True) if label]
    return [("Clean", before), (min(named)[1] if named else "Result", cells)]


def _states(summary: Summary, results: Sequence[Result]) -> list[Column]:
    """A proof's share of proved examples, and how many are undecided and broken."""
    return [
        (title, [Cell.of(reading(summary, r, name) if r.role == "proof" else None) for r in results])
        for title, name in zip(("Proved", "Undecided", "Broken"), PROVED, strict=True)
    ]


def _secondary(summary: Summary, results: Sequence[Result]) -> list[str]:
    """The measures that are neither a headline nor a clean figure, in the task's order."""
    taken = {result.headline for result in results} | {*PROVED, *(m.clean for m in summary.measures.values())}
    return list(dict.fromkeys(name for result in results for name in result.metrics if name not in taken))


def _measures(summary: Summary, results: Sequence[Result], names: Sequence[str]) -> list[Column]:
    return [
        (heading(metric(summary, name).label), [Cell.of(reading(summary, r, name)) for r in results])
        for name in names
    ]


def _count(summary: Summary, result: Result) -> Cell:
    """The examples behind the headline, which may be fewer than were run."""
    figure = headline(summary, result)
    return Cell(f"{figure.estimate.n if figure else result.n:,}")


def seconds(result: Result) -> str:
    if result.role == "worst" or not attacked(result):
        return ""
    return (
        f"{result.cost.seconds:.1f} s"
        if result.cost.seconds < 600
        else f"{result.cost.seconds / 60:,.0f} min"
    )


def _cost(result: Result) -> Cell:
    return (
        Cell(time, f"{result.cost.forward:,} + {result.cost.backward:,}")
        if (time := seconds(result))
        else Cell()
    )


def _about(result: Result) -> str:
    return f"{result.subject} on {result.data}"


def _filled(columns: Sequence[Column]) -> list[Column]:
    return [(title, cells) for title, cells in columns if any(cell.text or cell.note for cell in cells)]


def _grid(title: str, results: Sequence[Result], figures: Sequence[Column]) -> Grid:
    """The results' rows, under a heading for each model and data set."""
    names = _filled(_threats(results))
    columns = [*names, *_filled(figures)]
    rows = []
    for about, places in grouped(range(len(results)), lambda place: _about(results[place])).items():
        rows += [[Cell(about)], *([cells[place] for _, cells in columns] for place in places)]
    return Grid(title, [Cell(name) for name, _ in columns], rows, labels=len(names))
