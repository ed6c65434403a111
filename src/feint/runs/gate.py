"""``--require``, ``--fail-under`` and ``--fail-over``. A gate passes only on evidence."""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from feint.core.errors import InputError, unknown
from feint.core.parts import parse_number
from feint.core.summary import CORRUPTED, PROVED, Result, Summary
from feint.core.task import Task
from feint.report import reading
from feint.report.reading import attack_and_budget, attacked
from feint.runs.corrupted import MCE, measures
from feint.runs.study import Study

HEADLINE = "headline"
_SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Gate:
    metric: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := re.fullmatch(r"\s*(\w+)\s*([<>]=?)\s*([^\s%]+)\s*(%?)\s*", text):
            try:
                return cls(match[1].lower(), match[2], parse_number(match[3]) / (100 if match[4] else 1))
            except ValueError as error:
                raise InputError(f"--require '{text}': {error}") from error
        raise InputError(f"--require '{text}' must be a metric, >= or <=, and a number, in quotes")

    def __str__(self) -> str:
        return f"{self.metric}{self.sign}{self.bound!r}"


def gates_of(study: Study, task: Task) -> list[str]:
    """The study's gates. One that points the wrong way or can never be met is refused before the run."""
    headline = next(iter(task.metrics.values()))
    right, wrong = ("under", "over") if headline.better == "higher" else ("over", "under")
    if getattr(study, f"fail_{wrong}") is not None:
        raise InputError(
            f"in {task.name}, a {headline.better} headline is better; use --fail-{right}, not --fail-{wrong}"
        )
    gates = list(map(Gate.parse, study.require))
    if (bound := getattr(study, f"fail_{right}")) is not None:
        gates.append(Gate(HEADLINE, ">=" if right == "under" else "<=", bound))
    for gate in gates:
        if (metric := {**measures(task), HEADLINE: headline}.get(gate.metric)) is None:
            raise unknown("metric", gate.metric, measures(task))
        if gate.metric in PROVED and study.certify is None:
            raise InputError(f"a gate on {gate.metric} needs proofs; give --certify")
        if _about_corruptions(gate) and not study.corruptions:
            raise InputError(f"a gate on {gate.metric} needs corruptions; give --corruption")
        if (
            metric.unit in ("percent", "score")
            and gate.bound > 1
            and not metric.relative
            and metric is not MCE
        ):
            raise InputError(f"a gate on {gate.metric} takes a fraction; did you mean {gate.bound / 100:g}?")
    return list(map(str, gates))


def check_shared_gates(studies: Sequence[Study]) -> None:
    """A run has one set of gates, the first study's, and they cover all of its results."""
    first, *later = ((study.require, study.fail_under, study.fail_over) for study in studies)
    for number, own in enumerate(later, 2):
        if own not in (first, ([], None, None)):
            raise InputError(
                f"the gates of study {number} differ from the first's, and a run has one set; "
                "give them to `run` itself, or run the studies apart"
            )


def _about_corruptions(gate: Gate) -> bool:
    return gate.metric == "mce" or gate.metric.startswith(CORRUPTED)


def worst_result(summary: Summary, among: Sequence[Result] = ()) -> Result:
    """The result with the worst headline; an inconclusive one comes first."""

    def merit(result: Result) -> float:
        if result.headline is None:
            return float("-inf")
        return result.metrics[result.headline].value * summary.measures[result.headline].sign

    return min(among or summary.worst_case or summary.results, key=merit)


def check_gates(summary: Summary) -> tuple[list[str], list[str]]:
    """Why the run does not pass, and what each gate that passed has compared."""
    failures = [
        *([] if summary.complete else ["the run is partial; the same command finishes it"]),
        *summary.doubts,
        *(f"{r.attack} on {r.model} is inconclusive: {r.inconclusive}" for r in _inconclusive(summary)),
    ]
    passed = []
    for gate in map(Gate.parse, summary.gates):
        holds, line = _check(gate, summary)
        if not holds:
            failures.append(line)
        elif summary.complete and not summary.doubts:
            passed.append(line)
    return failures, passed


def _inconclusive(summary: Summary) -> list[Result]:
    return [r for r in (*summary.results, *summary.corruptions) if r.inconclusive] or [
        r for r in summary.worst_case if r.inconclusive
    ]


def _covered(gate: Gate, summary: Summary) -> Iterator[tuple[Result, str]]:
    """The results that a gate is about, each with its metric's name."""
    if gate.metric == HEADLINE:
        judged = summary.worst_case or summary.corruption_means or summary.results
        yield from ((result, result.headline or "") for result in judged)
        return
    if _about_corruptions(gate):
        yield from ((result, gate.metric) for result in summary.corruption_means)
        return
    if gate.metric in PROVED:
        yield from ((result, gate.metric) for result in summary.proofs)
        return
    about_attack = not gate.metric.startswith("clean_")
    own = [r for r in (*summary.worst_case, *summary.results) if attacked(r) or not about_attack]
    direct = [r for r in own if r.source is None and (gate.metric in r.metrics or r.inconclusive)]
    chosen = direct or [result for result in own if gate.metric in result.metrics]
    yield from ((result, gate.metric) for result in chosen if about_attack or gate.metric in result.metrics)


def _check(gate: Gate, summary: Summary) -> tuple[bool, str]:
    covered = list(_covered(gate, summary))
    figures = [(result, name) for result, name in covered if name in result.metrics]
    undecided = f"the gate {gate.metric} {gate.sign} {gate.bound:g} is inconclusive"
    if not figures:
        return False, f"{undecided}: no result has that figure"
    result, name = (min if ">" in gate.sign else max)(
        figures, key=lambda each: each[0].metrics[each[1]].value
    )
    metric, figure = reading.metric(summary, name), result.metrics[name]
    clean = name.startswith("clean_")
    where = f"on {result.data} (n = {figure.n:,})" + (
        "" if clean else f", under {attack_and_budget(result)},"
    )
    found = f"{metric.label} of {result.subject} {where} is {metric.show(figure.value)}"
    if not _SIGNS[gate.sign](figure.value, gate.bound):
        return (
            False,
            f"{found}, {'under' if '>' in gate.sign else 'over'} the gate of {metric.show(gate.bound)}",
        )
    if len(figures) < len(covered):
        return False, f"{undecided}: some results have no figure"
    if metric.relative and not attacked(result):
        return False, f"{undecided}: without an attack there is no change to measure"
    if not clean and (weak := next((each for each, _ in figures if each.black_box), None)):
        return False, (
            f"{undecided}: {weak.attack} got no gradient from {weak.subject} and ran a black-box search, "
            "which overstates robustness. To gate on that threat, name a black-box attack"
        )
    return True, f"{found}, which meets the gate of {gate.sign} {metric.show(gate.bound)}"
