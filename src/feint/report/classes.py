"""Where a model fails: its figures by class, and what changed by class between two models."""

from collections.abc import Iterator

from feint.core.stats import Estimate
from feint.core.summary import FEWEST, ClassResult, Comparison, Result, Summary
from feint.report.grid import Cell, Grid
from feint.report.reading import (
    Measurement,
    attack_and_budget,
    attacked,
    full_scale,
    heading,
    headline,
    metric,
    p_value,
    some,
    spoken,
    threat_of,
)


def grids(summary: Summary) -> list[Grid]:
    headlines = [result for result in (*summary.worst_case, *summary.results) if len(result.classes) > 1]
    return [_grid(summary, result) for result in sorted(headlines, key=lambda result: -result.eps)]


def _grid(summary: Summary, result: Result) -> Grid:
    figure = headline(summary, result)
    assert figure is not None
    scale = full_scale(
        Measurement(figure.metric, each)
        for own in result.classes
        for each in (own.clean, own.attacked)
        if each
    )

    def cell(estimate: Estimate | None) -> Cell:
        return Cell.tinted(Measurement(figure.metric, estimate), scale) if estimate else Cell()

    columns = {
        heading(result.class_kind): [Cell(own.name) for own in result.classes],
        "Examples": [
            Cell(f"{own.n:,}" if result.class_kind in ("class", "category") else "") for own in result.classes
        ],
        "Clean": [cell(own.clean) for own in result.classes],
        "Attacked": [cell(own.attacked) for own in result.classes],
        "Turned into": [Cell(_becomes(own)) for own in result.classes],
    }
    kept = {name: cells for name, cells in columns.items() if any(each.text for each in cells)}
    title = f"{heading(spoken(figure.metric))} by {result.class_kind}: {result.subject} on {result.data}"
    return Grid(
        title,
        list(map(Cell, kept)),
        list(zip(*kept.values(), strict=True)),
        f"Under {attack_and_budget(result)}.",
    )


def _becomes(own: ClassResult) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in own.becomes.items())


def weakest(summary: Summary, result: Result) -> str | None:
    """A sentence on the class that fares worst."""
    figure, kind = headline(summary, result), result.class_kind
    if figure is None or len(result.classes) < 2:
        return None
    enough = [own for own in result.classes if own.n >= FEWEST or kind != "class"]
    if not enough:
        return f"No class has the {FEWEST} examples that it takes to call one the weakest."

    def shown(estimate: Estimate | None) -> str:
        return figure.metric.show(estimate.value) if estimate else ""

    first, values = enough[0], [shown(own.attacked or own.clean) for own in enough]
    tied = values.count(values[0])
    if tied == len(result.classes):
        differ = attacked(result) and first.clean != enough[-1].clean and not result.relative
        lowest = f" When clean, {first.name} is lowest, at {shown(first.clean)}."
        return f"Every {kind} of {result.subject} ends at {values[0]}." + lowest * differ
    facts = [f"{shown(first.attacked)} under attack"] * bool(first.attacked)
    facts += [f"{shown(first.clean)} when clean"] * bool(first.clean and not result.relative)
    sentence = f"The weakest {kind} of {result.subject} here is {first.name}: {', '.join(facts) or values[0]}"
    sentence += f" (n = {first.n:,})." if kind == "class" else "."
    if first.becomes:
        sentence += f" It is most often turned into {next(iter(first.becomes))}."
    if tied > 1:
        sentence += f" As weak: {some(own.name for own in enough[1:tied])}."
    return sentence


def _changes(summary: Summary, test: Comparison) -> Iterator[tuple[str, str, Measurement]]:
    for own in test.classes:
        for when, change in (("when clean", own.clean), ("under attack", own.attacked)):
            if change:
                yield own.name, when, Measurement(metric(summary, test.metric), change)


def largest_loss(summary: Summary, test: Comparison) -> str | None:
    """A sentence on the class where the later model lost most, if its interval is clear of zero."""
    losses = [
        each for each in _changes(summary, test) if each[2].merit < 0 and each[2].estimate.clear_of_zero
    ]
    if not losses:
        return None
    name, when, change = min(losses, key=lambda each: each[2].merit)
    return (
        f"Against {test.second}, {test.first} loses most on {name}: {change.signed} {when} "
        f"(95% interval {change.signed_interval})."
    )


def differences(summary: Summary) -> list[Grid]:
    """The headlines' paired differences: one table of all pairs, then one by class for each pair."""
    if not summary.differences:
        return []

    def cells(test: Comparison, *changes: Estimate | None) -> list[Cell]:
        measured = (each and Measurement(metric(summary, test.metric), each) for each in changes)
        return [
            Cell(m.signed, m.signed_interval, style="strong" * m.estimate.clear_of_zero) if m else Cell()
            for m in measured
        ]

    def whole(test: Comparison) -> list[Cell]:
        own = (test.difference, None) if test.attack == "none" else (test.clean_difference, test.difference)
        return [*cells(test, *own), Cell(f"{test.difference.n:,}")]

    figures = [Cell("Clean"), Cell("Attacked"), Cell("Examples")]
    rows = [
        [
            Cell(
                f"From {t.second} to {t.first}",
                f"{spoken(metric(summary, t.metric))} on {t.data}, {threat_of(summary, t)}",
            ),
            *whole(t),
            Cell(p_value(t)),
            Cell.better(summary, t),
        ]
        for t in summary.differences
    ]
    header = [Cell("Change"), *figures, Cell("p"), Cell("Better")]
    found = [Grid("Paired differences", header, rows)]
    for test in (test for test in summary.differences if len(test.classes) > 1):
        sign = metric(summary, test.metric).sign
        ordered = sorted(
            test.classes,
            key=lambda own: min((sign * each.value for each in (own.clean, own.attacked) if each), default=0),
        )
        rows = [
            [Cell(own.name), *cells(test, own.clean, own.attacked), Cell(f"{own.n:,}")] for own in ordered
        ]
        caption = f"On {test.data}, {threat_of(summary, test)}. The lowest changes come first."
        results = (*summary.worst_case, *summary.results)
        kind = next((r.class_kind for r in results if r.data == test.data and r.classes), "class")
        found.append(
            Grid(
                f"From {test.second} to {test.first}",
                [Cell(heading(kind)), *figures],
                [[Cell("all"), *whole(test)], *rows],
                caption,
            )
        )
    return found
