"""Corruptions against severities."""

from collections.abc import Sequence
from statistics import fmean

from feint.core.grouping import grouped
from feint.core.summary import Result, Summary
from feint.report.comparisons import tinted
from feint.report.grid import Cell, Grid
from feint.report.reading import clean, full_scale, heading, headline, reading, spoken


def grids(summary: Summary) -> list[Grid]:
    """One for each model and data set."""
    return [
        _grid(summary, about, results)
        for about, results in grouped(summary.corruptions, lambda r: f"{r.subject} on {r.data}").items()
    ]


def _grid(summary: Summary, about: str, results: Sequence[Result]) -> Grid:
    severities = sorted({result.eps for result in results})
    figures = [figure for result in results if (figure := headline(summary, result))]
    scale, rows = full_scale(figures), []
    for name, own in grouped(results, lambda result: result.attack).items():
        cells = {result.eps: tinted(summary, result, scale) for result in own}
        values = [figure.estimate.value for result in own if (figure := headline(summary, result))]
        mean = (
            Cell(figures[0].metric.show(fmean(values)), style="strong") if len(values) == len(own) else Cell()
        )
        rows.append([Cell(name), *(cells.get(severity, Cell()) for severity in severities), mean])
    header = [Cell("Corruption"), *(Cell(f"Severity {each:g}") for each in severities), Cell("Mean")]
    before = clean(summary, results[0])
    title = f"{heading(figures[0].metric.label) if figures else 'Corruptions'}: {about}"
    return Grid(title, header, rows, f"{before} when clean." if before else "")


def sentences(summary: Summary) -> list[str]:
    """For each model and data set, the mean and the worst corruption."""
    found = []
    for mean in summary.corruption_means:
        own = [r for r in summary.corruptions if (r.subject, r.data) == (mean.subject, mean.data)]
        worst = min(own, key=lambda r: figure.merit if (figure := headline(summary, r)) else 0)
        figure, before = headline(summary, mean), clean(summary, mean)
        assert figure is not None
        label = spoken(figure.metric).replace(" under corruption", "")
        under = f"{mean.attack} at {mean.budget}" if len(own) == 1 else mean.attack
        text = f"On {mean.data}, under {under}, the {label} of {mean.subject} is {figure}"
        text += " on average" * (len(own) > 1) + f" ({before} when clean)" * bool(
            before and not mean.relative
        )
        if mce := reading(summary, mean, "mce"):
            text += f", for an mCE of {mce}"
        if len(own) > 1:
            text += f". It is worst under {worst.attack} at {worst.budget}: {headline(summary, worst)}"
        found.append(f"{text}.")
    return found
