"""How to read a result: what it is about, and its figures with their units."""

from collections.abc import Iterable
from dataclasses import dataclass

from feint.core.grouping import grouped
from feint.core.keys import show_budget
from feint.core.stats import FEWEST_RESAMPLED, Estimate
from feint.core.summary import Comparison, Metric, Result, Summary


@dataclass(frozen=True)
class Measurement:
    """A figure and its unit."""

    metric: Metric
    estimate: Estimate

    def __str__(self) -> str:
        return self.metric.show(self.estimate.value)

    @property
    def interval(self) -> str:
        low, high = self.estimate.low, self.estimate.high
        if low is None or high is None or low == high:
            return f"no interval at n = {self.estimate.n:,}"
        return f"{self.metric.show(low)} to {self.metric.show(high)}"

    @property
    def uncertainty(self) -> str:
        """The interval, for a sentence."""
        if self.estimate.low != self.estimate.high:
            return f"95% interval {self.interval}"
        why = "too few for an" if self.estimate.n < FEWEST_RESAMPLED else "with no"
        return f"n = {self.estimate.n:,}, {why} interval"

    def _signed(self, change: float) -> str:
        return ("-" if change < 0 else "+") + self.metric.show(abs(change)).removesuffix("%")

    @property
    def signed(self) -> str:
        """As a difference."""
        return self._signed(self.estimate.value) + " pts" * (self.metric.unit == "percent")

    @property
    def signed_interval(self) -> str:
        return " to ".join(
            self._signed(end) for end in (self.estimate.low, self.estimate.high) if end is not None
        )

    @property
    def merit(self) -> float:
        """Larger is better for the model's owner."""
        return self.metric.sign * self.estimate.value


def metric(summary: Summary, name: str) -> Metric:
    return summary.measures.get(name) or Metric(label=name, better="higher")


def reading(summary: Summary, result: Result, name: str | None) -> Measurement | None:
    if name is None or name not in result.metrics:
        return None
    measure = metric(summary, name)
    # Tasks share names such as clean_accuracy, so a clean figure takes the unit of its attacked twin.
    for twin in map(summary.measures.get, result.metrics):
        if twin and twin.clean == name and twin.unit != measure.unit:
            measure = measure.model_copy(update={"unit": twin.unit})
    if result.relative and name == result.headline and not measure.relative and result.source is None:
        label = measure.without_truth or f"{measure.label} against the clean output"
        measure = measure.model_copy(update={"label": label, "spoken": None})
    return Measurement(measure, result.metrics[name])


def headline(summary: Summary, result: Result) -> Measurement | None:
    return reading(summary, result, result.headline)


def clean(summary: Summary, result: Result) -> Measurement | None:
    """The headline without an attack. An inconclusive result has no headline, but may still have this."""
    if result.headline is None:
        twins = (measure.clean for measure in summary.measures.values() if measure.clean in result.metrics)
        return reading(summary, result, next(twins, None))
    twin = reading(summary, result, metric(summary, result.headline).clean)
    return twin or (None if attacked(result) else headline(summary, result))


def outcome(summary: Summary, result: Result) -> Measurement | None:
    """What a result's row shows: its headline or, without an attack, its clean figure."""
    return headline(summary, result) if attacked(result) else clean(summary, result)


def attacked(result: Result) -> bool:
    return result.attack != "none"


def direct(summary: Summary) -> list[Result]:
    return [result for result in summary.results if result.source is None]


def combined(summary: Summary) -> list[Result]:
    """The worst cases that do more than repeat a result."""
    alone = {(setting(r), r.attack): r.metrics.get(r.headline or "") for r in direct(summary)}
    return [
        r
        for r in summary.worst_case
        if alone.get((setting(r), r.attack), 0) != r.metrics.get(r.headline or "")
    ]


def setting(result: Result) -> tuple[str, str, str, float]:
    return result.subject, result.data, result.norm, result.eps


def search_note(result: Result) -> str:
    return " (black-box search only)" if result.black_box else ""


def attack_and_budget(result: Result) -> str:
    """The attack with its budget."""
    pooled = result.attack.count(" + ") + 1 if result.role == "worst" else 1
    name = f"the worst case of {pooled} attacks" if pooled > 2 else result.attack
    return f"{name}{search_note(result)} at {result.budget}" if attacked(result) else "no attack"


def by_subject(results: Iterable[Result]) -> dict[str, list[Result]]:
    return grouped(results, lambda result: result.subject)


def full_scale(readings: Iterable[Measurement]) -> float:
    """The value that fills a bar or a cell."""
    tops = (max(r.estimate.high or r.estimate.value, r.metric.unit in ("percent", "score")) for r in readings)
    return max(tops, default=0) or 1


def in_sentence(label: str) -> str:
    """A label without its leading capital, unless it starts with an abbreviation."""
    return label[0].lower() + label[1:] if label[1:2].islower() and label[2:3] != "-" else label


def spoken(measure: Metric) -> str:
    return measure.spoken or in_sentence(measure.label)


def threat_of(summary: Summary, test: Comparison) -> str:
    """With the attacks, where one budget has several worst cases."""
    if test.attack == "none":
        return "no attack"
    alike = (t for t in summary.differences if (t.data, t.norm, t.eps) == (test.data, test.norm, test.eps))
    several = any(each.attack != test.attack for each in alike)
    return show_budget(test.norm, test.eps) + f" under {some(test.attack.split(' + '), 2)}" * several


def p_value(test: Comparison) -> str:
    return f"{test.p_value:.3f}" if test.p_value >= 0.001 else "< 0.001"


def heading(label: str) -> str:
    """With a leading capital, unless it starts like mAP."""
    return label if label[1:2].isupper() else label[:1].upper() + label[1:]


def some(names: Iterable[str], limit: int = 3, between: str = ", ") -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - limit
    return between.join(distinct[:limit]) + (f" and {rest:,} more" if rest > 0 else "")
