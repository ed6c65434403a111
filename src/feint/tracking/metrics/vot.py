"""VOT2018's scores with resets, as pysot-toolkit computes them."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from feint.core.stats import Estimate, bootstrap_pooled
from feint.core.task import Record
from feint.core.vision.boxes import Box
from feint.tracking.metrics.onepass import ratio

RESTART_AFTER = 5
BURN_IN = 10
LENGTHS = (100, 356)
"""The sequence lengths that the expected overlap is averaged over, unless a record names others."""
UNASSIGNED = "unassigned"


class Mark(IntEnum):
    """What stands in a result in place of a box."""

    SKIPPED = 0
    STARTED = 1
    FAILED = 2


Entry = Box | Mark


def overlap(first: Sequence[float], second: Sequence[float], bounds: tuple[int, int]) -> float:
    """The overlap of two boxes or polygons, counted in pixels inside `bounds`."""
    polygons = np.stack([_corners(first), _corners(second)])
    lows = np.maximum(np.floor(polygons.min(axis=1)), 0)
    highs = np.minimum(np.ceil(polygons.max(axis=1)), bounds)
    if (highs.min(axis=0) <= lows.max(axis=0)).any():
        return 0.0
    width, height = (highs.max(axis=0) - lows.min(axis=0) + 1).astype(int)
    shifted = polygons - lows.min(axis=0).astype(np.float32)
    a, b = (_raster(np.trunc(p + np.copysign(0.5, p)), width, height) for p in shifted.astype(float))
    return int(np.count_nonzero(a & b)) / max(int(np.count_nonzero(a | b)), 1)


def _corners(region: Sequence[float]) -> np.ndarray:
    if len(region) == 4:
        x, y, width, height = region
        region = [x, y, x + width, y, x + width, y + height, x, y + height]
    return np.array(region, np.float32).reshape(4, 2)


def _raster(corners: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scan lines filled between pairs of crossings, ends included; equal ones do not pair."""
    (x, y), (next_x, next_y) = corners.T, corners[[3, 0, 1, 2]].T
    rows, rise = np.arange(height)[:, None], next_y - y
    crossed = (rise != 0) & (rows >= np.minimum(y, next_y)) & (rows <= np.maximum(y, next_y))
    at = np.trunc(x + (rows - y) / np.where(rise, rise, 1) * (next_x - x))
    crossings = np.sort(np.where(crossed, at, np.inf), axis=1)
    columns, mask, used = (
        np.arange(width, dtype=np.int32),
        np.zeros((height, width), bool),
        np.zeros(height, bool),
    )
    for start, end in pairwise(crossings.T):
        used = ~used & (start < end) & (end < np.inf)
        mask[used] |= (columns >= start[used, None].astype(np.int32)) & (
            columns <= end[used, None].astype(np.int32)
        )
    return mask


def measure(
    entries: Sequence[Entry], regions: Sequence[Sequence[float]], frame_size: tuple[int, int]
) -> dict[str, Any]:
    """One sequence's figures, and the overlaps that the pooled ones are made from."""
    width, height = frame_size
    overlaps: list[float | None] = []
    accurate: list[float] = []
    started = 0
    for index, (entry, region) in enumerate(zip(entries, regions, strict=True)):
        started = index if entry is Mark.STARTED else started
        if isinstance(entry, Mark):
            overlaps.append(None)
            continue
        # The toolkit's EAO stops a pixel short of the bounds that its accuracy uses.
        overlaps.append(round(overlap(entry, region, (width - 1, height - 1)), 7))
        if index - started >= BURN_IN and any(region):
            far = np.maximum(_corners(entry).max(axis=0), _corners(region).max(axis=0))
            at_edge = (far > (width - 1, height - 1)).any()
            accurate.append(overlap(entry, region, frame_size) if at_edge else overlaps[-1] or 0.0)
    failed_at = [index for index, entry in enumerate(entries) if entry is Mark.FAILED]
    return {
        "accuracy": float(np.mean(accurate)) if accurate else None,
        "accuracy_frames": len(accurate),
        "failures": len(failed_at),
        "failed_at": failed_at,
        "overlaps": overlaps,
    }


def tag_strings(flags: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Per-frame tags in a record's form, such as ``{"occlusion": "00110"}``."""
    tags = {name.partition(".")[0]: values > 0 for name, values in flags.items()}
    if tags:
        tags[UNASSIGNED] = ~np.any(list(tags.values()), axis=0)
    return {name: "".join(map(str, values.astype(int))) for name, values in tags.items()}


def lengths(record: Record) -> Sequence[int]:
    return record.get("eao_lengths", LENGTHS)


def expectation(
    record: Record, prefix: str = "", tag: str | None = None, longest: int | None = None
) -> np.ndarray:
    """A sequence's part in the expected overlap at each length from 1: sums, weights and presence."""
    longest = longest or lengths(record)[1]
    if passes := record.get(prefix + "passes"):
        return np.mean(
            [expectation(each | {"tags": record["tags"]}, "", tag, longest) for each in passes], axis=0
        )
    overlaps = np.nan_to_num(np.array(record[prefix + "overlaps"], float))
    tagged = np.ones(len(overlaps)) if tag is None else np.array(list(record["tags"].get(tag, "0")), float)
    starts = [
        0,
        *(f + RESTART_AFTER for f in record[prefix + "failed_at"] if f + RESTART_AFTER <= len(overlaps)),
    ]
    parts = np.zeros((3, longest))
    parts[2, : len(overlaps)] = 1
    for start, end in zip_longest(starts, starts[1:]):
        piece = overlaps[start:end][:longest]
        if end is None:
            weight = tagged[start:].sum() / max(len(overlaps) - start, 1)
        else:  # a piece that failed stays at zero for ever
            weight = 1 if tag is None else tagged[start : end + 1].sum() / (end - start + 1)
            piece = np.pad(piece, (0, longest - len(piece)))
        parts[0, 1 : len(piece)] += weight * np.cumsum(piece[1:]) / np.arange(1, len(piece))
        parts[1, 1 : max(len(piece), 1)] += weight
    return parts


def expected_curve(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The expected overlap at each length from 1 up to the longest sequence's."""
    sums, weights, present = sum(parts)  # type: ignore[misc]
    curve = np.divide(sums, weights, out=np.zeros_like(sums), where=weights > 0)
    curve[0] = 1
    return curve[present > 0]


def eao(parts: Sequence[np.ndarray], shortest: int = LENGTHS[0]) -> float:
    """NaN when no sequence is as long as `shortest`."""
    curve = expected_curve(parts)[shortest - 1 :]
    return float(curve.mean()) if len(curve) else np.nan


def headline(records: Sequence[Record]) -> tuple[str, int]:
    """The headline's name and its shortest length. EAO itself is undefined on short sequences."""
    shortest = lengths(records[0])[0]
    return ("eao", shortest) if max(r["frames"] for r in records) >= shortest else ("short_eao", 2)


def summarise(records: Sequence[Record], prefix: str = "") -> dict[str, Estimate]:
    name, shortest = headline(records)
    parts = [expectation(record, prefix) for record in records]
    estimates = {name: bootstrap_pooled(parts, lambda picked: eao(picked, shortest))}
    counts = [record[prefix + "accuracy_frames"] for record in records]
    if any(counts):
        sums = [
            (record[prefix + "accuracy"] or 0) * count for record, count in zip(records, counts, strict=True)
        ]
        estimates["accuracy"] = bootstrap_pooled(list(zip(sums, counts, strict=True)), ratio)
    failures = [record[prefix + "failures"] for record in records]
    per_frame = [(100 * count, record["frames"]) for count, record in zip(failures, records, strict=True)]
    return estimates | {
        "robustness": bootstrap_pooled(per_frame, ratio),
        "failures": bootstrap_pooled(failures, sum),
    }
