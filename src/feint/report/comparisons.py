"""Results set against each other: models, budgets, defences and transfer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from feint.core.figures import Bars, Lines, Series
from feint.core.grouping import grouped
from feint.core.keys import norm_style, show_budget
from feint.core.stats import Estimate
from feint.core.summary import PROVED, Comparison, Result, Summary
from feint.report.grid import INCONCLUSIVE, Cell, Grid
from feint.report.reading import (
    Measurement,
    attack_and_budget,
    attacked,
    by_subject,
    clean,
    combined,
    direct,
    full_scale,
    heading,
    headline,
    metric,
    p_value,
    reading,
    search_note,
    some,
)

EASY_COLUMNS = 8
"""A wider table of several budgets is split into one for each."""


def side_by_side(summary: Summary) -> list[Grid]:
    return [grid for grid in against_attacks(summary) if len(grid.rows) > 1]


def against_attacks(summary: Summary) -> list[Grid]:
    """For each data set, the models against the attacks."""
    grids = []
    for data, results in grouped([*direct(summary), *combined(summary)], lambda r: r.data).items():
        attacks = [result for result in results if attacked(result)]
        cleans = _cleans(summary, results)
        budgets = grouped(attacks, lambda result: result.budget)
        swept = len(budgets) > len({result.norm for result in attacks})
        wide = swept and len(grouped(attacks, _column)) > EASY_COLUMNS
        for part in budgets.values() if wide else [attacks]:
            grids.append(_matrix(summary, data, part, cleans, _column))
    return grids


def against_budgets(summary: Summary) -> list[Grid]:
    """For each data set that was attacked under several, the models' worst cases."""
    return [
        _matrix(summary, data, results, _cleans(summary, results), lambda r: Cell(r.budget, "worst case"))
        for data, results in grouped(summary.worst_case, lambda result: result.data).items()
        if len({result.budget for result in results}) > 1
    ]


def attack_bars(summary: Summary) -> Iterator[Bars]:
    """For each data set and measure, the models under each attack."""
    scored = [r for r in (*direct(summary), *combined(summary)) if attacked(r) and r.headline]
    for (data, key), results in grouped(scored, lambda r: (r.data, str(r.headline))).items():
        columns, cleans, series = list(grouped(results, _column)), _cleans(summary, results), []
        for name, own in by_subject(results).items():
            figures = {_column(result): headline(summary, result) for result in own}
            shown = [*[cleans.get(name)] * bool(cleans), *map(figures.get, columns)]
            whole = Series.of(name, [each.estimate for each in shown if each], [])
            series.append(
                whole
                if all(shown)
                else Series(label=name, y=[each and each.estimate.value for each in shown])
            )
        categories = ["clean"] * bool(cleans) + [f"{cell.text}, {cell.note}" for cell in columns]
        label = _measured(summary, results)
        yield Bars(
            title=f"{label} on {data}",
            categories=categories,
            y_label=label,
            series=series,
            percent=metric(summary, key).unit == "percent",
        )


def _cleans(summary: Summary, results: Sequence[Result]) -> dict[str, Measurement]:
    return {result.subject: figure for result in results if (figure := clean(summary, result))}


def _matrix(
    summary: Summary,
    data: str,
    results: Sequence[Result],
    cleans: dict[str, Measurement],
    column_of: Callable[[Result], Cell],
) -> Grid:
    columns, scale = list(grouped(results, column_of)), _scale(summary, results)
    rows = []
    for name, own in (by_subject(results) or {name: [] for name in cleans}).items():
        # Attacks with different goals each have a worst case; the cell takes the most damaging.
        cells = {
            column: max((tinted(summary, r, scale) for r in alike), key=lambda cell: cell.damage or 0)
            for column, alike in grouped(own, column_of).items()
        }
        before = [Cell.of(cleans.get(name))] if cleans else []
        rows.append([Cell(name), *before, *(cells.get(column, Cell()) for column in columns)])
    header = [Cell("Model"), *([Cell("Clean")] if cleans else []), *columns]
    budgets = {result.budget for result in results}
    return Grid(
        f"{_measured(summary, results)} on {data}" + f" at {min(budgets)}" * (len(budgets) == 1)
        if budgets
        else f"Results on {data}",
        header,
        rows,
    )


def paired_tests(summary: Summary) -> list[Grid]:
    grids = []
    for (data, name), tests in grouped(summary.comparisons, lambda test: (test.data, test.metric)).items():
        header = ["First", "Second", "Attack", "First minus second", "p", "Better"]
        rows = [_paired(summary, test) for test in tests]
        title = f"{heading(metric(summary, name).label)} on {data}"
        grids.append(Grid(title, [Cell(text) for text in header], rows, labels=3))
    return grids


def defences(summary: Summary) -> list[Grid]:
    """For each defended model, what the defence costs and what it buys."""
    plain = {
        _job(r): r for r in [*summary.context, *direct(summary)] if r.role == "undefended" or not r.defence
    }
    unaware = {(_job(r), r.defence): r for r in summary.context if r.role == "unaware"}
    header = [
        Cell("Defence"),
        Cell("Attack"),
        Cell("Clean", "no defence"),
        Cell("Clean", "defended"),
        Cell("Attacked", "no defence"),
        Cell("Attacked", "defence known to the attacker"),
        Cell("Unaware attacker", "not a measure of robustness"),
    ]
    grids = []
    defended = [result for result in direct(summary) if result.defence]
    for (model, data), results in grouped(defended, lambda r: (r.model, r.data)).items():
        rows = []
        for result in results:
            baseline, naive = plain.get(_job(result)), unaware.get((_job(result), result.defence))
            before, after = clean(summary, baseline) if baseline else None, clean(summary, result)
            cost = ""
            # A shift has no clean counterpart, so the task's first clean figure stands in.
            if not after and (name := next((n for n in result.metrics if n.startswith("clean_")), None)):
                before, after = (
                    reading(summary, baseline, name) if baseline else None,
                    reading(summary, result, name),
                )
                cost = metric(summary, name).label
            if before and after:
                change = Estimate(value=after.estimate.value - before.estimate.value, n=result.n)
                cost = f"{cost}\nchange: {Measurement(after.metric, change).signed}".strip()
            rows.append(
                [
                    Cell(result.defence or ""),
                    Cell(result.attack + search_note(result), result.budget if attacked(result) else ""),
                    Cell.of(before),
                    Cell(str(after), cost or after.interval) if after else Cell(),
                    _attacked(summary, baseline),
                    _attacked(summary, result, "strong"),
                    _attacked(summary, naive, "aside"),
                ]
            )
        grids.append(Grid(f"{_measured(summary, results)} of {model} on {data}", header, rows, labels=2))
    return grids


def transfers(summary: Summary) -> list[Grid]:
    """For each attack, the models that examples were made on against those they were shown to."""
    grids = []
    transferred = [result for result in summary.results if result.source is not None]
    for (data, attack), results in grouped(transferred, lambda r: (r.data, attack_and_budget(r))).items():
        order = {model: place for place, model in enumerate(grouped(results, lambda r: r.source))}
        targets = list(by_subject(sorted(results, key=lambda r: order.get(r.model, len(order)))))
        scale = _scale(summary, results)
        rows = []
        for source, own in grouped(results, lambda result: result.source or "").items():
            cells = {result.subject: tinted(summary, result, scale, counted=True) for result in own}
            rows.append([Cell(source), *(cells.get(target, Cell()) for target in targets)])
        header = [Cell("Made on ↓", "shown to →"), *(Cell(target) for target in targets)]
        grids.append(Grid(f"{_measured(summary, results)} on {data}, under {attack}", header, rows))
    return grids


def budget_curves(summary: Summary) -> list[Lines]:
    """The headline against the budget: a line for each attack or, with several models, for each model."""
    curves = []
    scored = [result for result in direct(summary) if attacked(result) and headline(summary, result)]
    worst = grouped(summary.worst_case, _axes)
    for axes, results in grouped(scored, _axes).items():
        data, norm, name = axes
        several = len(by_subject(results)) > 1
        lines = (
            grouped(worst.get(axes, []), lambda r: r.subject + search_note(r))
            if several
            else grouped(results, lambda r: r.attack + search_note(r))
        )
        lines = {label: line for label, line in lines.items() if len({result.eps for result in line}) > 1}
        if not lines:
            continue
        measure = metric(summary, name)
        unit, levels, _ = norm_style(norm)
        stretch = 255 if levels else 1
        proofs = by_subject(r for r in summary.proofs if (r.data, r.norm) == (data, norm))
        proved = [
            _curve(
                summary,
                f"{who}, proved" if several else "proved",
                [r.model_copy(update={"headline": PROVED[0]}) for r in own],
                stretch,
            ).model_copy(update={"dashed": True})
            for who, own in proofs.items()
        ]
        states = " Above a solid line is broken, below its dashed one proved, and between them undecided."
        curves.append(
            Lines(
                title=f"{heading(measure.label)} on {data}",
                caption=("Each model's worst case." if several else results[0].subject + "." * bool(proved))
                + states * bool(proved),
                x_label=f"{unit} budget" + ", in 255ths" * levels,
                y_label=heading(measure.label),
                percent=measure.unit == "percent",
                y_range=(0, 1) if measure.unit == "percent" else None,
                series=[*(_curve(summary, label, line, stretch) for label, line in lines.items()), *proved],
            )
        )
    return curves


def _axes(result: Result) -> tuple[str, str, str]:
    return result.data, result.norm, result.headline or ""


def _curve(summary: Summary, label: str, results: Sequence[Result], stretch: float) -> Series:
    found = [(0.0, clean(summary, results[0])), *((r.eps, headline(summary, r)) for r in results)]
    points: dict[float, Measurement] = {}
    for eps, figure in sorted(found, key=lambda point: point[0]):
        if figure:
            points[eps] = min(points.get(eps, figure), figure, key=lambda option: option.merit)
    return Series.of(
        label, [figure.estimate for figure in points.values()], [eps * stretch for eps in points]
    )


def _column(result: Result) -> Cell:
    return Cell("Worst case" if result.role == "worst" else result.attack, result.budget)


def _job(result: Result) -> tuple[str, str, str, str, float]:
    return result.model, result.data, result.attack, result.norm, result.eps


def _measured(summary: Summary, results: Sequence[Result]) -> str:
    figures = (headline(summary, result) for result in results)
    return heading(some(figure.metric.label for figure in figures if figure) or "results")


def _scale(summary: Summary, results: Sequence[Result]) -> float:
    return full_scale(f for r in results for f in (headline(summary, r), clean(summary, r)) if f)


def tinted(summary: Summary, result: Result, scale: float, *, counted: bool = False) -> Cell:
    figure = headline(summary, result)
    if figure is None:
        return Cell("no figure", "nothing to count", style="aside") if counted else INCONCLUSIVE
    note = figure.interval + f"\nn = {figure.estimate.n:,}" * counted + search_note(result)
    return replace(Cell.tinted(figure, scale, "strong" * (result.role == "worst")), note=note)


def _attacked(summary: Summary, result: Result | None, style: str = "") -> Cell:
    if result is None or not attacked(result):
        return Cell()
    figure = headline(summary, result)
    return Cell.of(figure, style) if figure else INCONCLUSIVE


def _paired(summary: Summary, test: Comparison) -> list[Cell]:
    gap = Measurement(metric(summary, test.metric), test.difference)
    threat = show_budget(test.norm, test.eps) if test.attack != "none" else ""
    return [
        Cell(test.first),
        Cell(test.second),
        Cell(test.attack, threat + (f" against {test.defence}" if test.defence else "")),
        Cell(gap.signed, gap.signed_interval),
        Cell(p_value(test)),
        Cell.better(summary, test),
    ]
