"""mIoU and pixel accuracy, from each image's counts. A count's row is: class, right, true, answered."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from feint.core.stats import Estimate, bootstrap_weighted
from feint.core.summary import Metric
from feint.core.task import Record, Reweighted

METRICS = {
    "miou": Metric(label="mIoU", better="higher", unit="percent", clean="clean_miou"),
    "clean_miou": Metric(label="Clean mIoU", better="higher", unit="percent"),
    "pixel_accuracy": Metric(
        label="Pixel accuracy", better="higher", unit="percent", clean="clean_pixel_accuracy"
    ),
    "clean_pixel_accuracy": Metric(label="Clean pixel accuracy", better="higher", unit="percent"),
    "linf": Metric(label="Largest change", better="higher", unit="levels"),
}


def class_counts(answer: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each class, its scored pixels that are right, that truly show it, and that are given it."""
    pairs = torch.bincount(((labels + 1) * classes + answer).flatten(), minlength=(classes + 1) * classes)
    confusion = pairs.view(-1, classes)[1:]
    return confusion.diag(), confusion.sum(dim=1), confusion.sum(dim=0)


def _table(records: Sequence[Record], prefix: str) -> tuple[list[str], np.ndarray]:
    """The classes, and their counts, (3, images, classes)."""
    names = list(dict.fromkeys(row[0] for record in records for row in record[f"{prefix}counts"]))
    places, counts = {name: at for at, name in enumerate(names)}, np.zeros((3, len(records), len(names)))
    for image, record in enumerate(records):
        for name, *row in record[f"{prefix}counts"]:
            counts[:, image, places[name]] = row
    return names, counts


def _ious(hits: np.ndarray, true: np.ndarray, given: np.ndarray) -> np.ndarray:
    """NaN for a class that is neither shown nor answered."""
    with np.errstate(invalid="ignore"):
        return hits / (true + given - hits)


def _figures(counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """mIoU and pixel accuracy, (2, draws), and each class's IoU, (draws, classes)."""
    hits, true, given = weights @ counts
    ious = _ious(hits, true, given)
    with np.errstate(invalid="ignore"):
        means = np.nansum(ious, axis=1) / np.isfinite(ious).sum(axis=1), hits.sum(axis=1) / true.sum(axis=1)
    return np.stack(means), ious


def pooled(records: Sequence[Record], prefix: str) -> dict[str, Estimate]:
    _, counts = _table(records, prefix)
    if not counts[1].any():
        return {}
    figures = bootstrap_weighted(len(records), lambda weights: _figures(counts, weights)[0])
    return dict(zip(("miou", "pixel_accuracy"), figures, strict=True))


def reweighted(records: Sequence[Record], prefix: str, weights: np.ndarray) -> Reweighted:
    """By class, only those that the images show."""
    names, counts = _table(records, prefix)
    means, ious = _figures(counts, weights)
    return means[0], {name: ious[:, at] for at, name in enumerate(names) if counts[1, :, at].any()}
