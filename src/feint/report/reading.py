"""How to read a result: what it is about, and its figures with their units."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from feint.core.stats import Estimate
from feint.core.summary import Metric, Result, Summary

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Reading:
    """A figure and its unit."""

    metric: Metric
    estimate: Estimate

    def __str__(self) -> str:
        return self.metric.show(self.estimate.value)

    @property
    def interval(self) -> str:
        if self.estimate.n == 1 and self.estimate.low == self.estimate.high:
            return "unknown at n = 1"
        return f"{self.metric.show(self.estimate.low)} to {self.metric.show(self.estimate.high)}"

    @property
    def merit(self) -> float:
        """Larger is better for the model's owner."""
        return self.estimate.value if self.metric.better == "higher" else -self.estimate.value


def metric(summary: Summary, name: str) -> Metric:
    return summary.measures.get(name) or Metric(label=name, better="higher")


def reading(summary: Summary, result: Result, name: str | None) -> Reading | None:
    if name is None or name not in result.metrics:
        return None
    measure = metric(summary, name)
    # Tasks share names such as clean_accuracy, so a clean figure takes the unit of its attacked twin.
    for twin in map(summary.measures.get, result.metrics):
        if twin and twin.clean == name and twin.unit != measure.unit:
            measure = measure.model_copy(update={"unit": twin.unit})
    return Reading(measure, result.metrics[name])


def headline(summary: Summary, result: Result) -> Reading | None:
    return reading(summary, result, result.headline)


def clean(summary: Summary, result: Result) -> Reading | None:
    """The headline without an attack. An inconclusive result has no headline, but may still have this."""
    if result.headline is None:
        twins = (measure.clean for measure in summary.measures.values() if measure.clean in result.metrics)
        return reading(summary, result, next(twins, None))
    twin = reading(summary, result, metric(summary, result.headline).clean)
    return twin or (None if attacked(result) else headline(summary, result))


def attacked(result: Result) -> bool:
    return result.attack != "none"


def direct(summary: Summary) -> list[Result]:
    return [result for result in summary.results if result.source is None]


def combined(summary: Summary) -> list[Result]:
    """The worst cases that pool several attacks. The others only repeat a result."""
    alone = {(setting(result), result.attack) for result in direct(summary)}
    return [result for result in summary.worst_case if (setting(result), result.attack) not in alone]


def setting(result: Result) -> tuple[str, str, str, float]:
    return subject(result), result.data, result.norm, result.eps


def subject(result: Result) -> str:
    """The model with its defence."""
    return f"{result.model} with {result.defence}" if result.defence else result.model


def assault(result: Result) -> str:
    """The attack with its budget."""
    pooled = result.attack.count(" + ") + 1 if result.role == "worst" else 1
    name = f"the worst case of {pooled} attacks" if pooled > 2 else result.attack
    return f"{name} at {result.budget}" if attacked(result) else "no attack"


def full_scale(readings: Iterable[Reading]) -> float:
    """The value that fills a bar or a cell."""
    tops = (max(r.estimate.high, r.metric.unit in ("percent", "score")) for r in readings)
    return max(tops, default=0) or 1


def in_sentence(label: str) -> str:
    """A label without its leading capital, unless it starts with an abbreviation."""
    return label[0].lower() + label[1:] if label[1:2].islower() else label


def heading(label: str) -> str:
    return label[:1].upper() + label[1:]


def some(names: Iterable[str], limit: int = 3, between: str = ", ") -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - limit
    return between.join(distinct[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Groups in the order of their first items."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
