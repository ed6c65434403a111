"""From records of pairs to the figures of a result."""

from collections.abc import Sequence
from statistics import fmean

from feint.core.advice import doubtful, sound
from feint.core.stats import Estimate, bootstrap, bootstrap_pooled, maximum
from feint.core.summary import Metric
from feint.core.task import Record
from feint.core.vision.label_maps import CATEGORIES
from feint.flow.metrics.detectors import DETECTORS

SHOWN_CATEGORIES = [name for name in CATEGORIES if name != "void"]
METRICS = {
    "target_shift": Metric(
        label="Target shift", better="lower", unit="px", relative=True, spoken="shift in the flow"
    ),
    "off_target_shift": Metric(label="Off-target shift", better="lower", unit="px", relative=True),
    "epe": Metric(label="EPE", better="lower", unit="px", clean="clean_epe"),
    "clean_epe": Metric(label="Clean EPE", better="lower", unit="px"),
    "fl_all": Metric(label="Fl-all", better="lower", unit="percent", clean="clean_fl_all"),
    "clean_fl_all": Metric(label="Clean Fl-all", better="lower", unit="percent"),
    "clean_shift": Metric(label="Shift from the defence alone", better="lower", unit="px", relative=True),
    "mean_l1": Metric(label="Mean change", better="higher", unit="levels"),
    "linf": Metric(label="Largest change", better="higher", unit="levels"),
    "ttc_error": Metric(label="TTC error", better="lower", unit="percent", relative=True),
    "off_target_ttc_error": Metric(
        label="Off-target TTC error", better="lower", unit="percent", relative=True
    ),
    "depth_error": Metric(label="Motion-in-depth error", better="lower", relative=True),
    **{
        name: Metric(label=label, better="higher", clean=f"clean_{name}") for name, label in DETECTORS.items()
    },
    **{f"clean_{name}": Metric(label=f"{label}, clean", better="lower") for name, label in DETECTORS.items()},
}


def mean_of(records: Sequence[Record], name: str) -> Estimate | None:
    """The mean over the pairs that have this figure."""
    values = [record[name] for record in records if name in record]
    return bootstrap(values) if values else None


def mean_shifts(records: Sequence[Record], places: Sequence[str]) -> dict[str, float]:
    """By category, ``target`` or ``off_target``, for those of `places` that some pair shows."""
    return {name: mean.value for name in places if (mean := mean_of(records, f"{name}_shift"))}


def summarise(records: Sequence[Record]) -> dict[str, Estimate]:
    metrics = {name: estimate for name in METRICS if (estimate := mean_of(records, name))}
    for name in metrics.keys() & {"fl_all", "clean_fl_all"}:  # KITTI pools these over all pixels
        counts = [(record[name], record["valid_pixels"]) for record in records if name in record]
        metrics[name] = bootstrap_pooled(counts, lambda some: fmean(*zip(*some, strict=True)))
    if "linf" in metrics:
        metrics["linf"] = maximum([record["linf"] for record in records if "linf" in record])
    return metrics


def caveats(records: Sequence[Record]) -> list[str]:
    notes = []
    if (true := [record for record in records if "true_motion" in record]) and (
        fmean(record["clean_epe"] for record in true) > 0.9 * fmean(record["true_motion"] for record in true)
    ):
        notes.append(
            doubtful("The clean flow is no better than predicting no motion.", "check the model's weights")
        )
    if 0 < (known := sum("epe" in record for record in records)) < len(records):
        notes.append(
            sound(f"EPE and Fl-all cover the {known} of {len(records)} pairs that have ground truth.")
        )
    if short := [used for record in records if (used := record.get("budget_used", 1)) < 0.9]:
        fact = (
            f"On {len(short)} of {len(records)} pairs the attack spent only {fmean(short):.0%} of its budget."
        )
        notes.append(doubtful(fact, "give it more steps, or use auto"))
    return notes
