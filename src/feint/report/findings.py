"""The verdict: what a reader must know before any table."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.core.grouping import grouped
from feint.core.summary import PROVED, Result, Summary
from feint.core.text import printable
from feint.report import corruptions
from feint.report.reading import (
    Measurement,
    attack_and_budget,
    attacked,
    clean,
    direct,
    full_scale,
    headline,
    in_sentence,
    reading,
    some,
    subject,
)

MAX_FINDINGS = 6
BOUND = (
    "This is an upper bound on robustness: it is what these attacks found, and a stronger one may do more."
)


@dataclass(frozen=True)
class ModelFigure:
    """One model's headline beside its clean figure."""

    result: Result
    figure: Measurement
    clean: Measurement | None

    def __str__(self) -> str:
        before = f"; {self.clean} when clean" if self.clean else ""
        return f"{self.figure} (95% interval {self.figure.interval}{before})"


@dataclass(frozen=True)
class Finding:
    """The models that met the same data and budget, best first."""

    standings: list[ModelFigure]

    @property
    def scale(self) -> float:
        return full_scale(figure for s in self.standings for figure in (s.figure, s.clean) if figure)

    def __str__(self) -> str:
        best, worst = self.standings[0], self.standings[-1]
        result, label = worst.result, in_sentence(worst.figure.metric.label)
        against = " (measured against its own clean output, not the truth)" * result.relative
        interval = f"(95% interval {worst.figure.interval})"
        if best is worst:
            what = f"the {label} of {subject(result)}{against}"
            if not attacked(result):
                return f"On {result.data}, with no attack, {what} is {worst.figure} {interval}."
            start = f" from {worst.clean} when clean" if worst.clean else ""
            attack = attack_and_budget(result)
            if PROVED[0] in result.metrics:  # the prover finds counterexamples too
                attack += ", with any counterexample from the proofs,"
            return f"On {result.data}, {attack} takes {what}{start} to {worst.figure} {interval}."
        where = f"On {result.data} " + (f"at {result.budget}" if attacked(result) else "with no attack")
        if best.figure.merit == worst.figure.merit:
            return f"{where}, every model's {label}{against} is {worst.figure} {interval}."
        return (
            f"{where}, {subject(best.result)} has the best {label}{against}: {best}. "
            f"{subject(result)} has the worst: {worst}."
        )


def verdict(summary: Summary) -> list[str]:
    """The sentences to read first: what casts doubt on the run, what it found, and how far that holds."""
    found = findings(summary)
    sentences = [
        *alarms(summary),
        *map(str, found[:MAX_FINDINGS]),
        *corruptions.sentences(summary)[:MAX_FINDINGS],
        *provisos(summary, found),
    ]
    return list(map(printable, sentences))


def alarms(summary: Summary) -> list[str]:
    sentences = [f"{doubt}." for doubt in summary.doubts]
    if weak := [result for result in summary.results if result.black_box and result.source is None]:
        sentences.append(
            f"Black-box search only: {some(map(subject, weak))} gave no usable gradient, so the figures may "
            "overstate robustness by far."
        )
    if not summary.complete:
        sentences.append("Partial run: it stopped before the end. Run the same command again to finish it.")
    if undecided := [
        result for result in (*summary.results, *summary.corruptions) if result.headline is None
    ]:
        which = some(f"{subject(result)} under {attack_and_budget(result)}" for result in undecided)
        why = (undecided[0].inconclusive or "nothing could be scored").rstrip(".")
        sentences.append(f"Inconclusive, so no evidence of robustness: {which}. Cause: {why}.")
    return sentences


def findings(summary: Summary) -> list[Finding]:
    """One for each data set, norm and measure, at its largest budget. Clean figures stand in for none."""
    judged = summary.worst_case or direct(summary)
    standings = [standing for result in judged if (standing := _standing(summary, result))]
    standings = [standing for standing in standings if attacked(standing.result)] or standings
    found = []
    for rivals in grouped(standings, lambda s: (s.result.data, s.result.norm, s.result.headline)).values():
        models = grouped(rivals, lambda s: subject(s.result)).values()
        # Models compare only under equal budgets, and each is judged by the largest that it met.
        worst = [min(own, key=lambda s: (-s.result.eps, s.figure.merit)) for own in models]
        for peers in grouped(worst, lambda s: s.result.eps).values():
            found.append(Finding(sorted(peers, key=lambda s: -s.figure.merit)))
    return found


def provisos(summary: Summary, found: list[Finding]) -> list[str]:
    sentences = [_bracket(summary, proof) for proof in summary.proofs[-MAX_FINDINGS:]]
    sentences += list(_limits_of_threat(summary))[:MAX_FINDINGS]
    if len(found) > MAX_FINDINGS:
        sentences.append(f"{len(found) - MAX_FINDINGS:,} more data sets and budgets are in the tables.")
    if not summary.results:
        sentences.append("There are no evaluation results in this run.")
    elif summary.proofs:
        pass
    elif not any(map(attacked, summary.results)):
        what = "an attacker" if summary.corruptions else "robustness"
        sentences.append(f"No attack was run, so this says nothing about {what}.")
    elif any(attacked(finding.standings[0].result) for finding in found):
        sentences.append(BOUND)
    return sentences


def _limits_of_threat(summary: Summary) -> Iterator[str]:
    asked = [r.settings.get("queries") or 0 for r in summary.results if r.attack.startswith("auto")]
    if any(asked):
        yield (
            f"With queries={max(asked):,}, the attacker had only the model's answers; "
            "one with the weights may do far more."
        )
    for result in summary.worst_case:
        if result.settings.get("grey") and (figure := headline(summary, result)):
            yield f"A plain grey patch in the same places takes {subject(result)} to {figure}."


def _bracket(summary: Summary, proof: Result) -> str:
    proved, upper = reading(summary, proof, PROVED[0]), headline(summary, proof)
    span = f"at least {proved} (proved)"
    if proof.headline != PROVED[0]:
        span = f"between {proved} (proved) and {upper} (attacked)"
    count = round(proof.metrics["undecided"].value)
    sentence = (
        f"On {proof.data} at {proof.budget}, for {subject(proof)}, robust accuracy is {span}; "
        f"{count:,} {'image is' if count == 1 else 'images are'} undecided."
    )
    if error := proof.settings.get("error"):
        sentence += (
            f" That is for the smoothed model, and each proof is wrong with probability at most {error:g}."
        )
    return sentence


def _standing(summary: Summary, result: Result) -> ModelFigure | None:
    figure, before = headline(summary, result), clean(summary, result)
    if figure is None:
        return None
    return (
        ModelFigure(result, figure, before)
        if attacked(result)
        else ModelFigure(result, before or figure, None)
    )
