"""The figures that set all trackers and attacks on one data set side by side."""

import base64
import io
from collections.abc import Iterator, Sequence

from PIL import Image

from feint.core.figures import Figure, Gallery, Picture, Strip, Table, showing
from feint.core.grouping import grouped
from feint.core.io.images import thumbnail
from feint.core.summary import Result
from feint.core.task import Finished
from feint.tracking.charts.figures import Run, curves, label_of, runs_of
from feint.tracking.charts.filmstrip import SIDE, draw_box
from feint.tracking.metrics.records import METRICS

COLOURS = ("red", "lime", "deepskyblue", "yellow", "magenta", "orange")
_TABLES = {
    "vot": ("accuracy", "robustness", "failures", "eao", "short_eao"),
    "got10k": ("ao", "sr50", "sr75"),
    "lasot": ("success", "precision", "norm_precision_auc"),
}


def overview(finished: Sequence[Finished]) -> list[Figure]:
    trackers = grouped((each for each in finished if each.result.source is None), lambda f: f.result.subject)
    if not trackers:
        return []
    benchmark = next(iter(trackers.values()))[0].records()[0]["benchmark"]
    table = _table(trackers, _TABLES.get(benchmark, ("success", "precision")))
    if len(trackers) == 1:
        return [table]
    runs = [
        Run(f"{tracker}: {run.label}", run.records, run.prefix)
        for tracker, own in trackers.items()
        for run in runs_of(own)
    ]
    return [table, *curves(runs), *_one_frame(trackers)]


def _table(trackers: dict[str, list[Finished]], wanted: Sequence[str]) -> Table:
    def cell(result: Result, name: str) -> str:
        if name not in result.metrics:
            return ""
        value, clean = result.metrics[name].value, result.metrics.get(f"clean_{name}")
        return METRICS[name].show(value) + (
            f" ({value / clean.value - 1:+.1%})" if clean and clean.value else ""
        )

    results = [each.result for own in trackers.values() for each in own]
    names, rows = [name for name in wanted if any(name in result.metrics for result in results)], []
    for tracker, own in trackers.items():
        clean = max((each.result for each in own), key=lambda result: result.n).metrics
        shown = (METRICS[n].show(each.value) if (each := clean.get(f"clean_{n}")) else "" for n in names)
        rows.append([tracker, "none", *shown])
        rows += [
            [tracker, label_of(result), *(cell(result, name) for name in names)]
            for result in (each.result for each in own)
            if result.attack != "none"
        ]
    return Table(
        title="The benchmark's measures",
        caption="In brackets, the change from the clean figure on the same sequences.",
        header=["Tracker", "Attack", *(METRICS[name].label for name in names)],
        rows=rows,
        labels=2,
    )


def _one_frame(trackers: dict[str, list[Finished]]) -> Iterator[Gallery]:
    colours = dict(zip(trackers, COLOURS, strict=False))
    seen = [
        (each.result, strip)
        for name in colours
        for each in trackers[name]
        for strip in each.strips
        if strip.facts
    ]
    strips = []
    for sequence, own in grouped(seen, lambda pair: pair[1].title).items():
        facts, boxes = own[0][1].facts, {"no attack": {r.subject: strip.facts["clean"] for r, strip in own}}
        for result, strip in own:
            boxes.setdefault(label_of(result), {})[result.subject] = strip.facts["attacked"]
        pictures = []
        for caption, answers in boxes.items():
            frame = Image.open(io.BytesIO(base64.b64decode(facts["image"].partition(",")[2])))
            for tracker, box in answers.items():
                draw_box(frame, box, colours[tracker], 2)
            pictures.append(Picture(image=thumbnail(frame, SIDE), caption=caption))
        strips.append(Strip(title=f"{sequence}, frame {facts['frame'] + 1}", pictures=pictures))
    if strips:
        legend = " ".join(
            f"{colour.removeprefix('deepsky').capitalize()}: {name}." for name, colour in colours.items()
        )
        total = max(each.result.n for own in trackers.values() for each in own)
        cuts = showing(len(colours), len(trackers), "trackers") + showing(len(strips), total, "sequences")
        caption = f"Each one's box, drawn on the clean frame. White: the reference. {legend}{cuts}"
        yield Gallery(title="The trackers on one frame", caption=caption, strips=strips, wide=True)
