"""The report's figures for one tracker on one data set."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from feint.core.figures import Figure, Gallery, Lines, Radar, Series, Table, showing
from feint.core.summary import Result
from feint.core.task import Finished, Record
from feint.tracking.charts.filmstrip import LEGEND
from feint.tracking.metrics import onepass, vot
from feint.tracking.metrics.records import with_resets

TIMELINES, POINTS, STRIPS = 3, 300, 8


@dataclass
class Run:
    label: str
    records: list[Record]
    prefix: str = ""
    """``clean_`` for the run without an attack, whose figures every record carries."""

    def series(
        self, y: Sequence[float | None], x: Sequence[float] = (), figure: float | None = None
    ) -> Series:
        label = self.label if figure is None else f"{self.label} [{figure:.3f}]"
        values = [None if value is None or np.isnan(value) else round(float(value), 4) for value in y]
        return Series(label=label, x=list(x), y=values, dashed=bool(self.prefix))

    def expectations(self, tag: str | None = None) -> list[np.ndarray]:
        return [vot.expectation(record, self.prefix, tag) for record in self.records]

    def mean(self, name: str) -> np.ndarray:
        return np.mean([record[self.prefix + name] for record in self.records], axis=0)


def runs_of(finished: Sequence[Finished]) -> list[Run]:
    """One tracker's: the clean one, then one for each attack."""
    return [
        Run("clean", max(finished, key=lambda each: each.result.n).records(), "clean_"),
        *(
            Run(label_of(each.result), _light(each.records()))
            for each in finished
            if each.result.attack != "none"
        ),
    ]


def label_of(result: Result) -> str:
    return f"{result.attack}, {result.budget}"


def curves(runs: Sequence[Run]) -> Iterator[Lines]:
    return _expected_overlap(runs) if with_resets(runs[0].records) else _plots(runs)


def figures(finished: Sequence[Finished]) -> list[Figure]:
    runs = runs_of(finished)
    drawn = [
        *curves(runs),
        *(_by_tag if with_resets(runs[0].records) else _by_sequence_attribute)(runs),
        *_timelines(runs),
    ]
    strips = [
        (rank, strip.model_copy(update={"title": f"{strip.title}: {label_of(each.result)}", "facts": {}}))
        for each in finished
        for rank, strip in enumerate(each.strips)
    ]
    if shown := [strip for _, strip in sorted(strips, key=lambda pair: pair[0])[: max(STRIPS, len(runs))]]:
        cut = showing(len(shown), sum(len(run.records) for run in runs[1:]), "attacked sequences")
        drawn.append(Gallery(title="Attacked frames", caption=LEGEND + cut, strips=shown, wide=True))
    return drawn


def _light(records: list[Record]) -> list[Record]:
    return [
        {k: v for k, v in record.items() if k not in ("track", "times", "clean_overlaps")}
        for record in records
    ]


def _plots(runs: Sequence[Run]) -> Iterator[Lines]:
    for name, thresholds, x_label, caption in (
        (
            "success",
            onepass.OVERLAPS,
            "overlap threshold",
            "overlap exceeds a threshold; in brackets, the area",
        ),
        (
            "precision",
            onepass.DISTANCES,
            "distance (px)",
            "centre is within a distance; in brackets, at 20 px",
        ),
    ):
        yield Lines(
            title=f"{name.capitalize()} plot",
            caption=f"The share of frames whose {caption}.",
            x_label=x_label,
            y_label=name,
            y_range=(0, 1),
            series=[
                run.series(run.mean(f"{name}_curve").tolist(), thresholds.tolist(), float(run.mean(name)))
                for run in runs
            ],
        )


def _by_sequence_attribute(runs: Sequence[Run]) -> Iterator[Figure]:
    def success(run: Run, attribute: str) -> float:
        values = [
            record[run.prefix + "success"] for record in run.records if attribute in record["attributes"]
        ]
        return float(np.mean(values)) if values else np.nan

    attributes = sorted({attribute for record in runs[0].records for attribute in record["attributes"]})
    yield from _by_attribute("Success", attributes, runs, success)


def _expected_overlap(runs: Sequence[Run]) -> Iterator[Lines]:
    shortest = vot.headline(runs[0].records)[1]

    def curve(run: Run) -> Series:
        values = vot.expected_curve(parts := run.expectations())
        return run.series(values.tolist(), range(1, len(values) + 1), vot.eao(parts, shortest))

    yield Lines(
        title="Expected overlap",
        caption="The mean overlap expected on a sequence of each length without resets; in brackets, EAO.",
        x_label="frames",
        y_label="expected overlap",
        y_range=(0, 1),
        series=[curve(run) for run in runs],
    )


def _by_tag(runs: Sequence[Run]) -> Iterator[Figure]:
    shortest = vot.headline(runs[0].records)[1]

    def failures(run: Run, tag: str) -> float:
        return sum(
            r["tags"][tag][f] == "1"
            for r in run.records
            if tag in r["tags"]
            for f in r[run.prefix + "failed_at"]
        )

    tags = sorted(
        {tag for record in runs[0].records for tag, marks in record["tags"].items() if "1" in marks}
    )
    yield from _by_attribute("EAO", tags, runs, lambda run, tag: vot.eao(run.expectations(tag), shortest))
    if tags:
        rows = [[run.label, *(str(failures(run, tag)) for tag in tags)] for run in runs]
        yield Table(title="Failures by attribute", header=["attack", *tags], rows=rows)


def _by_attribute(
    metric: str, attributes: list[str], runs: Sequence[Run], value: Callable[[Run, str], float]
) -> Iterator[Figure]:
    series = [run.series([value(run, attribute) for attribute in attributes]) for run in runs]
    title = f"{metric} by attribute"
    if len(attributes) >= 3:
        yield Radar(title=title, categories=attributes, series=series)
    if attributes:
        rows = [[each.label, *("" if y is None else f"{y:.3f}" for y in each.y)] for each in series]
        yield Table(title=f"{title}, in figures", header=["attack", *attributes], rows=rows)


def _timelines(runs: Sequence[Run]) -> Iterator[Figure]:
    for name in [record["example"] for record in runs[-1].records[:TIMELINES]]:
        series = []
        for run in runs:
            for record in (record for record in run.records if record["example"] == name):
                every = -(-record["frames"] // POINTS)
                series.append(
                    run.series(
                        record[run.prefix + "overlaps"][::every], range(1, record["frames"] + 1, every)
                    )
                )
        yield Lines(
            title=f"Overlap over time: {name}",
            caption=showing(TIMELINES, len(runs[-1].records), "sequences").strip(),
            x_label="frame",
            y_label="overlap",
            y_range=(0, 1),
            series=series,
        )
