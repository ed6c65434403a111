"""A sequence's record, and the metrics that records add up to."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from feint.core.advice import assumed, doubtful
from feint.core.stats import FEWEST_RESAMPLED, Estimate, bootstrap, maximum
from feint.core.summary import Metric
from feint.core.task import Record
from feint.core.vision.boxes import Box
from feint.tracking.data.clips import Clip
from feint.tracking.metrics import onepass, vot
from feint.tracking.protocol import Track

_QUALITIES: dict[str, Any] = {
    "success": ("success (AUC)", "higher", "score"),
    "precision": ("precision (20 px)", "higher", "score"),
    "norm_precision": ("normalised precision", "higher", "score"),
    "norm_precision_auc": ("normalised precision (AUC)", "higher", "score"),
    "ao": ("average overlap", "higher", "score"),
    "sr50": ("SR 0.5", "higher", "score"),
    "sr75": ("SR 0.75", "higher", "score"),
    "eao": ("EAO", "higher", "score"),
    "short_eao": ("EAO over short lengths", "higher", "score"),
    "accuracy": ("accuracy (overlap)", "higher", "score"),
    "robustness": ("failures per 100 frames", "lower", "number"),
    "failures": ("failures", "lower", "count"),
}
METRICS = {
    **{
        prefix + name: Metric(
            label=f"clean {label}" if prefix else label[0].upper() + label[1:],
            better=better,
            unit=unit,
            clean=None if prefix else f"clean_{name}",
            spoken="success score" if prefix + name == "success" else None,
        )
        for name, (label, better, unit) in _QUALITIES.items()
        for prefix in ("", "clean_")
    },
    "linf": Metric(label="Largest change", better="higher", unit="levels"),
    "rms": Metric(label="RMS change", better="higher", unit="levels"),
    "queries": Metric(label="Queries per frame", better="higher"),
}


def describe(clip: Clip, track: Track) -> Record:
    record: Record = {
        "example": clip.name,
        "benchmark": clip.benchmark,
        "frames": len(track.entries),
        "attributes": list(clip.attributes),
        "track": [
            [round(value, 4) for value in e] if isinstance(e, Box) else [int(e)] for e in track.entries
        ],
    }
    if clip.resets:
        record["tags"] = vot.tag_strings(clip.flags)
    if clip.eao_lengths:
        record["eao_lengths"] = list(clip.eao_lengths)
    if clip.benchmark == "got10k":  # its server asks for times
        record |= {
            "times": [round(seconds, 6) for seconds in track.seconds],
            "hidden_truth": not clip.labelled,
        }
    return record


def scores(clip: Clip, track: Track) -> dict[str, Any]:
    if clip.resets:
        return vot.measure(track.entries, clip.regions, track.frame_size)
    boxes = [entry for entry in track.entries if isinstance(entry, Box)]
    return onepass.measure(
        boxes, [clip.box(index) for index in range(len(boxes))], clip.benchmark, track.frame_size
    )


def mean_scores(passes: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A random tracker's scores over several passes. With resets, EAO needs each pass's own overlaps."""
    if len(passes) == 1:
        return passes[0]

    def mean(values: Sequence[Any]) -> Any:
        if isinstance(values[0], list):
            return list(map(mean, zip(*values, strict=True)))
        return fmean(known) if (known := [value for value in values if value is not None]) else None

    apart = ("failed_at", "overlaps") if "failed_at" in passes[0] else ()
    means = {name: mean([each[name] for each in passes]) for name in passes[0] if name not in apart}
    own = [{name: each[name] for name in apart} for each in passes]
    return means | own[0] | ({"passes": own} if apart else {})


def unattacked(record: Record) -> Record:
    clean = {
        name.removeprefix("clean_"): value for name, value in record.items() if name.startswith("clean_")
    }
    return {name: value for name, value in record.items() if name != "unknown"} | clean


def with_resets(records: Sequence[Record]) -> bool:
    return records[0]["benchmark"] == "vot"


def summarise(records: Sequence[Record]) -> dict[str, Estimate]:
    protocol = vot.summarise if with_resets(records) else onepass.summarise
    metrics = protocol(records) | {
        f"clean_{name}": value for name, value in protocol(records, "clean_").items()
    }
    metrics["linf"] = maximum([record["linf"] for record in records])
    for name in ("rms", "queries"):
        if any(name in record for record in records):
            metrics[name] = bootstrap([record.get(name, 0) for record in records])
    return metrics


def score(record: Record) -> float:
    if not with_resets([record]):
        return record["success"]
    return vot.eao([vot.expectation(record)], vot.headline([record])[1])


def reweighted_eao(records: Sequence[Record], weights: np.ndarray) -> np.ndarray:
    parts, shortest = np.array([vot.expectation(record) for record in records]), vot.headline(records)[1]
    return np.array([vot.eao([pooled], shortest) for pooled in np.tensordot(weights, parts, 1)])


def caveats(records: Sequence[Record]) -> list[str]:
    notes = []
    if len(records) < FEWEST_RESAMPLED:
        notes.append(
            doubtful(
                "So few sequences give no interval, and tracking is chaotic.",
                "try other seeds and more sequences",
            )
        )
    if with_resets(records):
        if vot.headline(records)[0] != "eao":
            notes.append(
                assumed(
                    f"EAO needs a sequence of {vot.lengths(records[0])[0]} frames; "
                    "the headline averages shorter lengths.",
                    "give longer sequences",
                )
            )
    elif np.mean([record["clean_success"] for record in records]) < 0.2:
        notes.append(
            doubtful(
                "The tracker loses most targets without any attack.", "check its weights and the first boxes"
            )
        )
    return notes
