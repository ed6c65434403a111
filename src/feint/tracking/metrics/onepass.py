"""One-pass scores as the OTB, GOT-10k and LaSOT toolkits define them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from feint.core.stats import Estimate, bootstrap, bootstrap_pooled
from feint.core.task import Record
from feint.core.vision.boxes import Box, centres, iou

OVERLAPS = np.linspace(0, 1, 21)
DISTANCES = np.arange(51)
PRECISE_WITHIN = 20
NORMALISED_WITHIN = 0.2
NORMALISED_DISTANCES = np.linspace(0, 0.5, 51)


def measure(
    boxes: Sequence[Box], truth: Sequence[Box | None], benchmark: str, frame_size: tuple[int, int]
) -> dict[str, Any]:
    """One sequence's figures. A frame without a target is a miss, except that AO and GOT-10k leave it out."""
    present = np.array([box is not None for box in truth])
    found = torch.tensor(boxes, dtype=torch.float64)
    true = torch.tensor([box or (0, 0, 0, 0) for box in truth], dtype=torch.float64)
    offsets = centres(found) - centres(true)
    distances = np.where(present, offsets.norm(dim=1).numpy(), np.inf)
    if benchmark == "got10k":
        found, true = (_clamped(each, frame_size) for each in (found, true))
    overlaps = iou(found, true).numpy()
    pooled = present & (np.arange(len(present)) > 0)
    counted = pooled if benchmark == "got10k" and pooled.any() else slice(None)
    success = (overlaps[counted, None] > OVERLAPS).mean(axis=0)
    precision = (distances[counted, None] <= DISTANCES).mean(axis=0)
    scores = {"success": float(success.mean()), "precision": float(precision[PRECISE_WITHIN])}
    if benchmark == "lasot":
        relative = (offsets / true[:, 2:]).norm(dim=1).numpy()
        scores["norm_precision"] = float(np.mean(present & (relative <= NORMALISED_WITHIN)))
        curve = present[:, None] & (relative[:, None] <= NORMALISED_DISTANCES)
        scores["norm_precision_auc"] = float(curve.mean())
    kept = overlaps[pooled] if pooled.any() else np.zeros(1)
    return scores | {
        "ao": float(kept.mean()),
        "sr50": float(np.mean(kept > 0.5)),
        "sr75": float(np.mean(kept > 0.75)),
        "scored_frames": int(pooled.sum()),
        "success_curve": success.tolist(),
        "precision_curve": precision.tolist(),
        "overlaps": [
            round(value, 3) if seen else None for value, seen in zip(overlaps.tolist(), present, strict=True)
        ],
    }


def _clamped(boxes: torch.Tensor, frame_size: tuple[int, int]) -> torch.Tensor:
    """GOT-10k shifts a box that is over the left or top edge, and cuts one that is over the others."""
    limits = boxes.new_tensor(frame_size)
    corners = boxes[:, :2].clamp_min(0).minimum(limits)
    return torch.cat([corners, boxes[:, 2:].clamp_min(0).minimum(limits - corners)], dim=1)


def summarise(records: Sequence[Record], prefix: str = "") -> dict[str, Estimate]:
    """Success and precision are means over sequences; AO and the success rates pool all frames."""
    means = "success", "precision", "norm_precision", "norm_precision_auc"
    names = [name for name in means if all(name in r for r in records)]
    estimates = {name: bootstrap([record[prefix + name] for record in records]) for name in names}
    for name in ("ao", "sr50", "sr75"):
        if pairs := [
            (r[prefix + name] * r["scored_frames"], r["scored_frames"]) for r in records if r["scored_frames"]
        ]:
            estimates[name] = bootstrap_pooled(pairs, ratio)
    return estimates


def ratio(pairs: Sequence[tuple[float, float]]) -> float:
    total, count = map(sum, zip(*pairs, strict=True))
    return total / count if count else np.nan
