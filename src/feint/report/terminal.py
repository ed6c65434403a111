"""A summary as plain text, 80 columns wide."""

import re
from collections.abc import Iterator, Sequence

from feint.core.grouping import grouped
from feint.core.summary import PROVED, Result, Summary
from feint.core.tables import text_table
from feint.report import classes, corruptions
from feint.report.grid import Grid
from feint.report.reading import attacked, clean, direct, heading, outcome, reading, setting
from feint.report.results import attack_name, seconds, shown_results

CLASS_ROWS = 12


def text_tables(summary: Summary) -> list[str]:
    """One for each model, data set and measure, then the corruptions."""

    def about(result: Result) -> tuple[str, str, bool]:
        return result.subject, result.data, result.source is None

    def figure(result: Result) -> object:
        return setting(result), result.metrics.get(result.headline or "")

    # A worst case gets a row where no one attack reached it.
    alone = set(map(figure, direct(summary)))
    results = (
        r
        for r in shown_results(summary)
        if r.role != "proof" and (r.role != "worst" or figure(r) not in alone)
    )
    tables = [_results(summary, own) for own in grouped(results, about).values()]
    tables += [_proofs(summary, own) for own in grouped(summary.proofs, about).values()]
    return tables + [_plain(grid) for grid in corruptions.grids(summary)]


def text_differences(summary: Summary) -> Iterator[str]:
    for grid in classes.differences(summary)[1:]:
        rows = [
            [cell.text + f" ({cell.note})" * bool(cell.note) for cell in row]
            for row in grid.rows[:CLASS_ROWS]
        ]
        cut = f"\nThe report has {len(grid.rows) - CLASS_ROWS:,} more." * (len(grid.rows) > CLASS_ROWS)
        yield text_table([cell.text for cell in grid.header], rows, f"{grid.title}. {grid.caption}") + cut


def _plain(grid: Grid) -> str:
    header, *rows = ([cell.text for cell in row] for row in (grid.header, *grid.rows))
    return text_table([name.replace("Severity ", "") for name in header], rows, f"{grid.title}, by severity")


def _proofs(summary: Summary, proofs: Sequence[Result]) -> str:
    rows = [
        [r.attack, r.budget, *(str(reading(summary, r, name) or "") for name in PROVED), seconds(r)]
        for r in proofs
    ]
    header = ["Method", "Budget", "Proved", "Undecided", "Broken", "Time"]
    return text_table(header, rows, f"{proofs[0].subject} on {proofs[0].data}. Proofs")


def _results(summary: Summary, results: Sequence[Result]) -> str:
    figures = [outcome(summary, result) for result in results]
    labels = [figure.metric.label if figure else "" for figure in figures]
    named = [label for label, r in zip(labels, results, strict=True) if label and attacked(r)] or [
        *filter(None, labels),
        "Result",
    ][:1]
    columns = {
        "Attack": [re.sub(r",(?=[\w-]+=)", ", ", attack_name(r)) for r in results],
        "Budget": [r.budget if attacked(r) else "" for r in results],
        "Measure": labels if len({*named}) > 1 else [],
        "Clean": [str(clean(summary, r) or "") if attacked(r) else "" for r in results],
        "Result": [str(figure or "inconclusive") for figure in figures],
        "95% interval": [
            figure.interval if figure and figure.estimate.low is not None else "" for figure in figures
        ],
        "n": [
            f"{figure.estimate.n if figure else r.n:,}" for figure, r in zip(figures, results, strict=True)
        ],
        "Time": list(map(seconds, results)),
    }
    one_sample = len({*columns["n"]}) == 1
    shared = {
        name: one.pop() for name in ("Clean", "n") if len(one := {*columns[name]} - {""}) == 1 and one_sample
    }
    facts = "; ".join(
        f"{value} when clean" if name == "Clean" else f"n = {value}" for name, value in shared.items()
    )
    kept = {name: cells for name, cells in columns.items() if any(cells) and name not in shared}
    measure = heading(named[0]) if len({*named}) == 1 else "Results"
    title = f"{results[0].subject} on {results[0].data}. {measure}" + f" ({facts})" * bool(facts)
    return text_table(list(kept), list(zip(*kept.values(), strict=True)), title)
