"""A classifier's measures. A record's `clean` and `robust` are the share of passes answered rightly."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from feint.core.advice import doubtful
from feint.core.grouping import grouped
from feint.core.stats import Estimate, bootstrap, rate
from feint.core.summary import ClassResult, Metric
from feint.core.task import Record

METRICS = {
    "robust_accuracy": Metric(
        label="Robust accuracy",
        better="higher",
        unit="percent",
        clean="clean_accuracy",
        spoken="accuracy",
        without_truth="Share of answers unchanged",
    ),
    "clean_accuracy": Metric(label="Clean accuracy", better="higher", unit="percent"),
    "certified_accuracy": Metric(
        label="Certified accuracy", better="higher", unit="percent", clean="clean_accuracy"
    ),
    "undecided": Metric(label="Undecided", better="lower", unit="count"),
    "broken": Metric(label="Broken", better="lower", unit="count"),
    "success_rate": Metric(label="Attack success", better="lower", unit="percent"),
    "transfer_rate": Metric(label="Transfer rate", better="lower", unit="percent"),
    "transfer_rate_all": Metric(label="Transfer rate, own errors included", better="lower", unit="percent"),
    "further_breaks": Metric(label="More search would break", better="lower", unit="count"),
    "median_distance": Metric(label="Median distance", better="higher"),
    "median_queries": Metric(label="Median queries to break", better="higher", unit="count"),
    "l2": Metric(label="L2 change", better="higher"),
    "linf": Metric(label="Linf change", better="higher", unit="levels"),
}


def summarise(records: Sequence[Record]) -> dict[str, Estimate]:
    clean = {"clean_accuracy": rate(sum(record["clean"] for record in records), len(records))}
    if "proved" in records[0]:
        proved, states = sum(record["proved"] for record in records), Counter(r.get("state") for r in records)
        counts = {name: Estimate(value=states[name], n=len(records)) for name in ("undecided", "broken")}
        return {"certified_accuracy": rate(proved, len(records))} | clean | counts
    if "robust" not in records[0]:
        return clean
    metrics = {"robust_accuracy": rate(sum(record["robust"] for record in records), len(records))} | clean
    right = [record for record in records if record["clean"] > 0.5]
    broken = [record for record in right if record["robust"] < 0.5 and "unknown" not in record]
    if tried := [record for record in right if record.get("target") != record["label"]]:
        metrics["success_rate"] = rate(
            sum(record.get("on_target", 1 - record["robust"]) for record in tried), len(tried)
        )
    if all("fooled_source" in record for record in records):
        for name, pool in (("transfer_rate", right), ("transfer_rate_all", records)):
            if sent := [record for record in pool if record["fooled_source"]]:
                metrics[name] = rate(sum(1 - record["robust"] for record in sent), len(sent))
    if right and all("distance" in record for record in right):
        median = bootstrap([np.inf if r["distance"] is None else r["distance"] for r in right], np.median)
        if np.isfinite(median.high or median.value):
            metrics["median_distance"] = median
    if chances := [record["break_chance"] for record in records if "break_chance" in record]:
        metrics["further_breaks"] = Estimate(value=sum(chances), n=len(chances))
    if broken and all("queries" in record for record in broken):
        metrics["median_queries"] = bootstrap([record["queries"] for record in broken], np.median)
    if broken:
        metrics |= {name: bootstrap([record[name] for record in broken]) for name in ("l2", "linf")}
    return metrics


def class_of(record: Record, key: str = "label") -> str:
    """Format 1's records have no names."""
    return record.get(f"{key}_name", str(record[key]))


def by_class(records: Sequence[Record], attacked: bool) -> list[ClassResult]:
    found = []
    for own in grouped(records, lambda record: record["label"]).values():
        name = class_of(own[-1])
        clean, robust = (
            rate(sum(r.get("proved" if key == "robust" and "proved" in r else key, 0) for r in own), len(own))
            for key in ("clean", "robust")
        )
        turned = (
            r
            for r in own
            if attacked
            and r["clean"] > 0.5
            and r.get("answer", r["label"]) != r["label"]
            and "unknown" not in r
        )
        becomes = dict(Counter(class_of(record, "answer") for record in turned).most_common(3))
        found.append(
            ClassResult(
                name=name, n=len(own), clean=clean, attacked=robust if attacked else None, becomes=becomes
            )
        )
    return found


def caveats(records: Sequence[Record]) -> list[str]:
    warnings = []
    clean, chance = rate(sum(record["clean"] for record in records), len(records)), 1 / records[0]["classes"]
    if clean.value <= chance + min(0.1, max(chance / 2, 0.03)):
        fact = f"Clean accuracy is {clean.value:.1%}, near chance ({chance:.1%})."
        warnings.append(doubtful(fact, "check the labels, --normalize, --classes and --size"))
    return warnings
