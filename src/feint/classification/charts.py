"""The report's figures for one classifier on one data set."""

from collections.abc import Sequence

import numpy as np

from feint.core.figures import WEAKEST, Figure, Gallery, Lines, Series
from feint.core.keys import norm_style
from feint.core.task import Finished


def figures(finished: Sequence[Finished]) -> list[Figure]:
    curves = {(f.result.attack, f.result.norm): f for f in finished if "median_distance" in f.result.metrics}
    drawn: list[Figure] = [_accuracy_curve(each) for each in curves.values()]
    if asked := [each for each in finished if "median_queries" in each.result.metrics]:
        drawn.append(
            Lines(
                title="Success against queries",
                caption="Of the images that the model gets right when clean.",
                x_label="Queries for an image",
                y_label="Attack success",
                series=list(map(_query_curve, asked)),
                log_x=True,
                y_range=(0, 1),
                percent=True,
            )
        )
    for each in finished:
        if each.strips:
            title = f"The weakest examples under {each.result.attack} at {each.result.budget}"
            caption = "Right when clean. Broken ones come first, by their clean margin or distance."
            drawn.append(Gallery(title=title, caption=caption, strips=each.strips[:WEAKEST]))
    return drawn


def _query_curve(finished: Finished) -> Series:
    right, result = [record for record in finished.records() if record["clean"] > 0.5], finished.result
    needed = np.array([record["queries"] if record["state"] == "broken" else np.inf for record in right])
    counts = np.unique(np.geomspace(1, result.settings["queries"], 80).round())
    return Series(
        label=f"{result.attack} at {result.budget}",
        x=counts.tolist(),
        y=(needed <= counts[:, None]).mean(axis=1).tolist(),
    )


def _accuracy_curve(finished: Finished) -> Lines:
    records = finished.records()
    distances = np.array(
        [np.inf if r["distance"] is None else r["distance"] * (r["clean"] > 0) for r in records]
    )
    budgets = np.linspace(0, np.quantile(distances[np.isfinite(distances)], 0.98), 120)
    style = norm_style(finished.result.norm)
    scale, unit = (255, f"{style.label}, out of 255") if style.levels else (1, style.label)
    curve = Series(
        label=finished.result.attack,
        x=(budgets * scale).tolist(),
        y=[float((distances > b).mean()) for b in budgets],
    )
    return Lines(
        title="Accuracy at every budget",
        caption="From each image's smallest breaking change.",
        x_label=f"Budget ({unit})",
        y_label="Robust accuracy",
        series=[curve],
        y_range=(0, 1),
        percent=True,
    )
