"""Matching one image's detections to its objects, by COCO's rules."""

import numpy as np
import torch
from torch import Tensor

from feint.detection.data.annotations import Objects

THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MOST_OF_A_CLASS = 100


def overlaps(boxes: Tensor, others: Tensor, crowds: Tensor | None = None) -> Tensor:
    """The IoU of each of `boxes` with each of `others`. With a crowd, the share of the box inside it."""
    ends = torch.minimum(boxes[:, None, 2:], others[:, 2:]) - torch.maximum(boxes[:, None, :2], others[:, :2])
    shared = ends.clamp_min(0).prod(dim=2)
    own, other = ((each[:, 2:] - each[:, :2]).clamp_min(0).prod(dim=1) for each in (boxes, others))
    union = own[:, None] + other - shared
    return shared / (union if crowds is None else torch.where(crowds, own[:, None], union)).clamp_min(1e-12)


def ranked(detections: Tensor) -> Tensor:
    """The real rows of (M, 6), best first, and at most 100 of a class."""
    rows = detections[detections[:, 4].argsort(descending=True, stable=True)]
    earlier = (rows[:, 5, None] == rows[:, 5]).tril(-1).sum(dim=1)
    return rows[(rows[:, 4] > 0) & (earlier < MOST_OF_A_CLASS)]


def in_sizes(areas: np.ndarray) -> np.ndarray:
    """(sizes, boxes). An area on a border is of both sizes."""
    return np.array([(low <= areas) & (areas <= high) for low, high in SIZES.values()])


def matched(detections: Tensor, truth: Objects) -> tuple[np.ndarray, np.ndarray]:
    """For `ranked` detections: the object that each takes, or -1, and whether it is ignored.

    Both are (detections, sizes, thresholds). Each in turn takes the free object that it overlaps most, and
    an ignored one only if no other will do.
    """
    detections, truth = detections.double().cpu(), truth.to(torch.device("cpu"))
    ious = (
        overlaps(detections[:, :4], truth.boxes, truth.crowds) * (detections[:, 5, None] == truth.classes)
    ).numpy()
    ignored = (truth.ignored.numpy() | ~in_sizes(truth.areas.numpy()))[:, None]
    shape = len(SIZES), len(THRESHOLDS)
    free, taken = np.ones((*shape, ious.shape[1]), bool), np.full((len(ious), *shape), -1)
    areas = (detections[:, 2:4] - detections[:, :2]).prod(dim=1).numpy() * truth.scale[0] * truth.scale[1]
    unscored = np.repeat(~in_sizes(areas).T[..., None], len(THRESHOLDS), axis=2)
    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= THRESHOLDS[0]):
        merits = np.where(free & (ious[row] >= THRESHOLDS[:, None]), ious[row] + 2 * ~ignored, -1)
        best = merits.shape[2] - 1 - merits[..., ::-1].argmax(axis=2)  # of equals, the last
        sizes, thresholds = np.nonzero(merits.max(axis=2) > 0)
        objects = taken[row, sizes, thresholds] = best[sizes, thresholds]
        free[sizes, thresholds, objects] = truth.crowds.numpy()[objects]
        unscored[row, sizes, thresholds] = ignored[sizes, 0, objects]
    return taken, unscored
