"""Results under corruptions: their own names for the figures, and their mean."""

import operator
import re
from collections.abc import Sequence
from statistics import fmean

from feint.core.advice import assumed
from feint.core.figures import Gallery, Picture, Strip
from feint.core.grouping import grouped
from feint.core.stats import Estimate
from feint.core.summary import CORRUPTED, PROVED, Cost, Metric, Result
from feint.core.task import Finished, Task
from feint.corruptions.base import SEVERITIES
from feint.corruptions.choices import ALEXNET_ERRORS

FROST = assumed(
    "frost is generated, as a stand-in for ImageNet-C's photographs, so its figures differ from theirs.",
    "evaluate ImageNet-C's own files",
)
MCE = Metric(label="mCE", better="lower", unit="percent")


def corrupted_name(name: str, metric: Metric) -> str:
    return CORRUPTED + (metric.clean or name).removeprefix("clean_")


def _kept(task: Task) -> dict[str, Metric]:
    """The figures of quality or, last, a headline that needs no ground truth."""
    quality = {
        name: m
        for name, m in task.metrics.items()
        if m.clean and task.metrics[m.clean].better == m.better and name not in PROVED
    }
    return quality | dict([next(iter(task.metrics.items()))])


def measures(task: Task) -> dict[str, Metric]:
    """Those of the task's results, with and without corruptions."""
    own = {}
    for name, metric in _kept(task).items():
        label = re.sub("^clean ", "", task.metrics[metric.clean or name].label, flags=re.IGNORECASE)
        own[corrupted_name(name, metric)] = metric.model_copy(update={"label": f"{label} under corruption"})
    return {**task.metrics, **own, "mce": MCE}


def as_corrupted(result: Result, task: Task) -> Result:
    """An attack's names would claim a worst case that a corruption is not."""
    metrics = {
        corrupted_name(name, metric): result.metrics[name]
        for name, metric in _kept(task).items()
        if name in result.metrics
    }
    headline = next(iter(metrics), None)
    metrics |= {name: figure for name, figure in result.metrics.items() if name.startswith("clean_")}
    return result.model_copy(
        update={
            "metrics": metrics,
            "headline": headline,
            "norm": "severity",
            "eps": result.settings["severity"],
            "warnings": result.warnings + [FROST] * (result.attack == "frost"),
        }
    )


def mean_of(results: Sequence[Result], on_imagenet: bool) -> Result | None:
    """The mean over corruptions of the mean over severities, for one model. None unless all have a figure."""
    if not all(result.headline for result in results):
        return None
    groups, first = grouped(results, lambda result: result.attack), results[0]
    metrics = dict(first.metrics)
    for name in (name for name in metrics if name.startswith(CORRUPTED)):
        means = {corruption: fmean(r.metrics[name].value for r in own) for corruption, own in groups.items()}
        metrics[name] = Estimate(value=fmean(means.values()), n=metrics[name].n)
    if on_imagenet and all(len(groups.get(name, ())) == len(SEVERITIES) for name in ALEXNET_ERRORS):
        errors = (
            1 - fmean(r.metrics[str(r.headline)].value for r in groups[name]) for name in ALEXNET_ERRORS
        )
        metrics["mce"] = Estimate(
            value=fmean(map(operator.truediv, errors, ALEXNET_ERRORS.values())), n=first.n
        )
    cost = sum((result.cost for result in results), Cost())
    name = first.attack if len(groups) == 1 else f"{len(groups)} corruptions"
    return first.model_copy(
        update={
            "attack": name,
            "eps": fmean(r.eps for r in results),
            "metrics": metrics,
            "cost": cost,
            "warnings": [],
            "settings": {},
        }
    )


def gallery(finished: Sequence[Finished]) -> Gallery:
    """One example under each corruption and severity."""
    strips = [
        Strip(title=name, pictures=[_captioned(each) for each in own])
        for name, own in grouped(
            (each for each in finished if each.strips), lambda each: each.result.attack
        ).items()
    ]
    return Gallery(title="Corruptions", strips=strips, wide=True)


def _captioned(finished: Finished) -> Picture:
    picture = finished.strips[0].pictures[0]
    return Picture(image=picture.image, caption=finished.result.budget + picture.caption)


def one_picture(strips: Sequence[Strip]) -> list[Strip]:
    """Of an attack's pictures, only the changed input: there are up to 75 such results."""
    for strip in strips[:1]:
        shown = next(
            (each for each in strip.pictures if each.caption.startswith("attacked")), strip.pictures[-1]
        )
        answer = "".join(shown.caption.partition(": ")[1:])
        return [Strip(title=strip.title, pictures=[Picture(image=shown.image, caption=answer)])]
    return []
