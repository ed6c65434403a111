"""The figures that set several flow models, and the two alphas of Koren et al., side by side."""

from collections.abc import Iterator, Sequence

from feint.core.figures import Figure, Table
from feint.core.grouping import grouped
from feint.core.summary import Result
from feint.core.task import Finished
from feint.flow.charts.figures import category_bars
from feint.flow.metrics.records import SHOWN_CATEGORIES, mean_shifts

ALPHAS = (0, 10)


def overview(finished: Sequence[Finished]) -> list[Figure]:
    weighted = [each for each in finished if each.result.settings.get("alpha") in ALPHAS]
    figures: list[Figure] = []
    for group in grouped(weighted, lambda each: _setting(each.result)).values():
        if {each.result.settings["alpha"] for each in group} == {*ALPHAS}:
            about = "target {target}, perturbing {perturb}, at {}".format(
                group[0].result.budget, **group[0].result.settings
            )
            figures += _categories([each for each in group if each.result.source is None], about)
            figures += _transfer([each.result for each in group], about)
    return figures


def _setting(result: Result) -> str:
    return repr((result.budget, result.settings | {"alpha": None}))


def _change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.0%}" if before and after is not None else ""


def _categories(finished: Sequence[Finished], about: str) -> Iterator[Figure]:
    places = {"target": "on the target", "off_target": "off the target"}
    places |= {name: name for name in SHOWN_CATEGORIES}
    shifts: dict[str, dict[float, dict[str, float]]] = {}
    for each in finished:
        found = {places[name]: mean for name, mean in mean_shifts(each.records(), list(places)).items()}
        shifts.setdefault(each.result.subject, {})[each.result.settings["alpha"]] = found
    pairs = {model: [own.get(alpha, {}) for alpha in ALPHAS] for model, own in shifts.items()}
    present = [name for name in places.values() if any(name in own[0] for own in pairs.values())]
    series = [
        (f"{model}, alpha {alpha}", found)
        for model, own in pairs.items()
        for alpha, found in zip(ALPHAS, own, strict=True)
    ]
    yield category_bars(f"Shift by category: {about}", present, series)
    yield Table(
        title=f"Change in the shift from alpha 0 to 10: {about}",
        header=["Model", *present],
        rows=[
            [model, *(_change(*(found.get(name) for found in own)) for name in present)]
            for model, own in pairs.items()
        ],
    )


def _transfer(results: Sequence[Result], about: str) -> Iterator[Table]:
    shifts = {
        (result.source or result.subject, result.subject, result.settings["alpha"]): result.metrics[
            "target_shift"
        ].value
        for result in results
    }

    def cell(source: str, target: str) -> str:
        before, after = (shifts.get((source, target, alpha)) for alpha in ALPHAS)
        return (
            ""
            if before is None or after is None
            else f"{before:.2f} / {after:.2f} ({_change(before, after)})"
        )

    targets = list(grouped(results, lambda result: result.subject))
    if sources := list(dict.fromkeys(result.source for result in results if result.source)):
        yield Table(
            title=f"Transfer at alpha 0 / alpha 10: {about}",
            caption="The shift on the target in pixels, and its change, for each model that met them.",
            header=["Made on", *targets],
            rows=[[source, *(cell(source, target) for target in targets)] for source in sources],
        )
