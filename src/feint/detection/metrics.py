"""COCO's mAP, pooled from each image's matches so that images can be resampled.

A detection's row is: class, score, its box, then two whole numbers whose bits say, for each size and
threshold, whether it is right and whether it is ignored. An object's row is: class, and its sizes' bits.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feint.core.stats import RESAMPLES, Estimate, bootstrap, bootstrap_weighted
from feint.core.summary import Metric
from feint.core.task import Record, Reweighted
from feint.detection.data.annotations import Objects
from feint.detection.matching import SIZES, THRESHOLDS, matched

METRICS = {
    "map": Metric(label="mAP", better="higher", unit="score", clean="clean_map"),
    "clean_map": Metric(label="Clean mAP", better="higher", unit="score"),
    "ap50": Metric(label="AP50", better="higher", unit="score", clean="clean_ap50"),
    "clean_ap50": Metric(label="Clean AP50", better="higher", unit="score"),
    "lost": Metric(
        label="Objects lost",
        better="lower",
        unit="percent",
        relative=True,
        sentence="At the working threshold, it loses {} of the objects that it had found.",
    ),
    "invented": Metric(label="Invented in an image", better="lower", clean="clean_invented"),
    "clean_invented": Metric(label="Invented in an image when clean", better="lower"),
    "linf": Metric(label="Largest change", better="higher", unit="levels"),
}
RECALLS = torch.from_numpy(np.linspace(0, 1, 101))
RESAMPLED_DETECTIONS = 10**8  # in all resamples together


def as_bits(flags: np.ndarray) -> list[int]:
    flat = flags.reshape(len(flags), np.prod(flags.shape[1:], dtype=int))
    return (flat @ (1 << np.arange(flat.shape[1]))).tolist()


@dataclass
class _Class:
    """One class's detections over all images, best first."""

    images: np.ndarray
    right: np.ndarray
    ignored: np.ndarray
    objects: np.ndarray
    """(sizes, images)."""

    def precision(self, weights: np.ndarray, size: int) -> np.ndarray:
        """The AP, (thresholds, draws), each image counted as often as its weight; NaN without objects."""
        objects, counted = weights @ self.objects[size], weights[:, self.images]
        seen, found = counted.cumsum(axis=1), np.zeros((len(THRESHOLDS), len(weights)))
        for threshold in range(len(THRESHOLDS)):
            right, ignored = (
                each >> size * len(THRESHOLDS) + threshold & 1 > 0 for each in (self.right, self.ignored)
            )
            if len(at := np.flatnonzero(right | ignored)):  # only there can precision or recall rise
                hits, passed = ((counted[:, at] * each[at]).cumsum(axis=1) for each in (right, ignored))
                precision = hits / np.maximum(seen[:, at] - passed, 1e-12)
                envelope = np.pad(
                    np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1], ((0, 0), (0, 1))
                )
                recall = torch.from_numpy(hits / np.maximum(objects, 1e-12)[:, None])
                reached = torch.searchsorted(recall.contiguous(), RECALLS.repeat(len(weights), 1)).numpy()
                found[threshold] = np.take_along_axis(envelope, reached, axis=1).mean(axis=1)
        return np.where(objects > 0, found, np.nan)


def _classes(records: Sequence[Record], prefix: str) -> tuple[dict[str, _Class], np.ndarray]:
    """The classes that have objects, and each image's weight: a random model's passes share one."""
    rows: dict[str, list[tuple[float, int, int, int]]] = {}
    objects: dict[str, np.ndarray] = {}
    passes = np.array([record[f"{prefix}passes"] for record in records])
    for image, record in enumerate(records):
        for name, sizes in record["objects"]:
            counts = objects.setdefault(name, np.zeros((len(SIZES), len(records))))
            counts[:, image] += passes[image] * (sizes >> np.arange(len(SIZES)) & 1)
        for name, score, _, right, ignored in record[f"{prefix}detections"]:
            rows.setdefault(name, []).append((score, image, right, ignored))
    classes = {}
    for name, counts in objects.items():
        ordered = np.array([row[1:] for row in sorted(rows.get(name, ()), key=lambda row: -row[0])], np.int64)
        images, right, ignored = ordered.reshape(-1, 3).T
        classes[name] = _Class(images, right, ignored, counts)
    return classes, 1 / passes


def _means(classes: dict[str, _Class], weights: np.ndarray, size: int = 0) -> np.ndarray:
    """mAP and AP50, (2, draws)."""
    each = np.array([own.precision(weights, size) for own in classes.values()])
    with np.errstate(invalid="ignore"):
        means = np.nansum(each, axis=0) / np.isfinite(each).sum(axis=0)
    return np.stack([means.mean(axis=0), means[0]])


def mean_precision(records: Sequence[Record], prefix: str, size: int = 0) -> tuple[float, float] | None:
    classes, weights = _classes(records, prefix)
    found = _means(classes, weights[None], size)[:, 0] if classes else [np.nan]
    return None if np.isnan(found[0]) else (float(found[0]), float(found[1]))


def pooled(records: Sequence[Record], prefix: str) -> dict[str, Estimate]:
    classes, own = _classes(records, prefix)
    if not classes:
        return {}
    resamples = min(
        max(RESAMPLED_DETECTIONS // (1 + sum(len(each.images) for each in classes.values())), 100), RESAMPLES
    )
    figures = bootstrap_weighted(len(records), lambda weights: _means(classes, weights * own), resamples)
    metrics = dict(zip(("map", "ap50"), figures, strict=True))
    if not prefix and (had := np.array([record["clean_found"] for record in records])).any():
        lost = np.array([record["lost"] for record in records])
        with np.errstate(invalid="ignore"):
            (metrics["lost"],) = bootstrap_weighted(
                len(records), lambda weights: (weights @ lost / (weights @ had))[None]
            )
    return metrics | {"invented": bootstrap([record[f"{prefix}invented"] for record in records])}


def reweighted(records: Sequence[Record], prefix: str, weights: np.ndarray) -> Reweighted:
    classes, own = _classes(records, prefix)
    each = {name: found.precision(weights * own, 0).mean(axis=0) for name, found in classes.items()}
    values = np.reshape(list(each.values()), (-1, len(weights)))
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0), each


def by_size(records: Sequence[Record], prefix: str) -> dict[str, float]:
    found = {name: mean_precision(records, prefix, size) for size, name in enumerate(SIZES) if size}
    return {name: figures[0] for name, figures in found.items() if figures}


def own_map(detections: Tensor, truth: Objects) -> float:
    """The mAP of one image's ranked detections; 0 if it has no objects."""
    taken, ignored = matched(detections, truth)
    right, passed = (np.array(as_bits(each), np.int64) for each in ((taken >= 0) & ~ignored, ignored))
    labels, classes = detections[:, 5].cpu().numpy(), {}
    for label, count in Counter(truth.classes[~truth.ignored].tolist()).items():
        own = labels == label
        classes[label] = _Class(np.zeros(own.sum(), int), right[own], passed[own], np.array([[count]]))
    return float(_means(classes, np.ones((1, 1)))[0, 0]) if classes else 0.0
