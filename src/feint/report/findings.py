"""The verdict: what a reader must know before any table."""

from collections.abc import Iterator
from dataclasses import dataclass

from feint.core.advice import casts_doubt
from feint.core.grouping import grouped
from feint.core.summary import BLACK_BOX, PROVED, Comparison, Result, Summary
from feint.core.text import printable
from feint.report import classes, corruptions
from feint.report.grid import Cell
from feint.report.reading import (
    Measurement,
    attack_and_budget,
    attacked,
    clean,
    direct,
    full_scale,
    headline,
    p_value,
    reading,
    some,
    spoken,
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
        return f"{self.figure} ({self.figure.uncertainty}{before})"


@dataclass(frozen=True)
class Finding:
    """The models that met the same data and budget, best first."""

    summary: Summary
    standings: list[ModelFigure]

    @property
    def scale(self) -> float:
        return full_scale(figure for s in self.standings for figure in (s.figure, s.clean) if figure)

    def _test(self, one: ModelFigure, other: ModelFigure) -> Comparison | None:
        first, names = one.result, {one.result.subject, other.result.subject}
        about = first.data, first.norm, first.eps, first.attack, first.attack
        tests = (t for t in self.summary.differences if {t.first, t.second} == names)
        return next(
            (t for t in tests if (t.data, t.norm, t.eps, t.attack, other.result.attack) == about), None
        )

    def _beats(self, one: ModelFigure, other: ModelFigure) -> bool:
        test = self._test(one, other)
        return bool(test and Cell.better(self.summary, test).text == one.result.subject)

    @property
    def weakest(self) -> str | None:
        """Where the later of two models lost most or, failing that, where the worst model fails."""
        test = self._test(*self.standings) if len(self.standings) == 2 else None
        loss = test and classes.largest_loss(self.summary, test)
        return loss or classes.weakest(self.summary, self.standings[-1].result)

    def __str__(self) -> str:
        best, worst = self.standings[0], self.standings[-1]
        result, label = worst.result, spoken(worst.figure.metric)
        if best is worst:
            return self._alone(worst, label)
        leader = best.result.subject
        where = f"On {result.data} " + (f"at {result.budget}" if attacked(result) else "with no attack")
        if best.figure.merit == worst.figure.merit:
            return f"{where}, every model's {label} is {worst.figure} ({worst.figure.uncertainty})."
        if len(self.standings) == 2:
            both = f"{where}, the {label} is {best} for {leader}, and {worst} for {result.subject}."
            if (test := self._test(best, worst)) is None:
                return f"{both} No paired test says which is better."
            p = p_value(test) if "<" in p_value(test) else f"= {test.p_value:.2g}"
            if self._beats(best, worst):
                return f"{both} On the same examples, {leader} is better (p {p})."
            return f"{both} That is too close to call (p {p})."
        span = f"{where}, the {label} runs from {worst.figure} for {result.subject} "
        span += f"to {best.figure} for {leader}."
        if self._beats(best, self.standings[1]):
            return f"{span} On the same examples, that model beats the next best."
        return f"{span} No paired test shows that one model is the best."

    def _alone(self, standing: ModelFigure, label: str) -> str:
        result, figure, before = standing.result, standing.figure, standing.clean
        what, shown = f"The {label} of {result.subject} on {result.data}", f"{figure} ({figure.uncertainty})"
        if not attacked(result):
            return f"On {result.data}, with no attack, the {label} of {result.subject} is {shown}."
        attack = attack_and_budget(result)
        if PROVED[0] in result.metrics:  # the prover finds counterexamples too
            attack += ", with any counterexample from the proofs"
        if figure.metric.relative:
            return f"{what} is {shown} under {attack}. That is measured against its own clean output."
        if result.relative:
            kept = f"{result.subject} keeps {shown} of its own answers on {result.data}"
            kept = kept if figure.metric.without_truth else f"{what} is {shown}"
            return f"{kept} under {attack}. There is no ground truth."
        move = "stays at" if before else "is"
        if before and str(before) != str(figure):
            verb = "falls" if figure.estimate.value < before.estimate.value else "rises"
            move = f"{verb} from {before} when clean to"
        return f"{what} {move} {shown} under {attack}."


def verdict(summary: Summary) -> list[str]:
    """The sentences to read first: what casts doubt on the run, what it found, and how far that holds."""
    found = findings(summary)
    sentences = [
        *alarms(summary),
        *(sentence for each in found[:MAX_FINDINGS] for sentence in (str(each), each.weakest) if sentence),
        *proofs(summary),
        *corruptions.sentences(summary)[:MAX_FINDINGS],
        *provisos(summary, found),
    ]
    return list(map(printable, sentences))


def caveat(summary: Summary, found: list[Finding]) -> str:
    """What limits the figures most: the first warning that casts doubt, and else the last proviso."""
    warnings = (text for result in (*summary.results, *summary.corruptions) for text in result.warnings)
    return next(filter(casts_doubt, warnings), provisos(summary, found)[-1] if found else "")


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
        which = some(f"{result.subject} under {attack_and_budget(result)}" for result in undecided)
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
        models = grouped(rivals, lambda s: s.result.subject).values()
        # Models compare only under equal budgets, and each is judged by the largest that it met.
        worst = [min(own, key=lambda s: (-s.result.eps, s.figure.merit)) for own in models]
        for peers in grouped(worst, lambda s: s.result.eps).values():
            found.append(Finding(summary, sorted(peers, key=lambda s: -s.figure.merit)))
    return found


def provisos(summary: Summary, found: list[Finding]) -> list[str]:
    sentences = summary.unpaired[:MAX_FINDINGS]
    sentences += list(_limits_of_threat(summary))[:MAX_FINDINGS]
    if len(found) > MAX_FINDINGS:
        sentences.append(f"{len(found) - MAX_FINDINGS:,} more data sets and budgets are in the tables.")
    if not summary.results:
        sentences.append(summary.remark or "There are no evaluation results in this run.")
    elif summary.proofs and any(attacked(r) and r.norm != summary.proofs[0].norm for r in summary.results):
        sentences.append(
            f"Only the figures at {summary.proofs[-1].budget} have a proved floor. "
            "The others are what these attacks found."
        )
    elif summary.proofs:
        sentences.append(
            "The attacked figure is an upper bound on robustness, and the proved one a lower bound."
        )
    elif not any(map(attacked, summary.results)):
        what = "an attacker" if summary.corruptions else "robustness"
        sentences.append(f"No attack was run, so this says nothing about {what}.")
    elif found:
        sentences.append(BOUND)
    return sentences


def _limits_of_threat(summary: Summary) -> Iterator[str]:
    asked = [
        r.settings.get("queries") or 0 for r in summary.results if r.access in BLACK_BOX and not r.black_box
    ]
    if any(asked):
        yield (
            f"With queries={max(asked):,}, the attacker had only the model's answers; "
            "one with the weights may do far more."
        )
    for result in summary.worst_case:
        if result.settings.get("grey") and (figure := headline(summary, result)):
            yield f"A plain grey patch in the same places takes {result.subject} to {figure}."


def proofs(summary: Summary) -> list[str]:
    return [_bracket(summary, proof) for proof in summary.proofs[-MAX_FINDINGS:]]


def _bracket(summary: Summary, proof: Result) -> str:
    proved, upper = reading(summary, proof, PROVED[0]), headline(summary, proof)
    span = f"at least {proved} (proved)"
    if proof.headline != PROVED[0]:
        span = f"between {proved} (proved) and {upper} (attacked)"
    count = round(proof.metrics["undecided"].value)
    sentence = (
        f"On {proof.data} at {proof.budget}, for {proof.subject}, robust accuracy is {span}; "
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
        ModelFigure(result, figure, None if result.relative else before)
        if attacked(result)
        else ModelFigure(result, before or figure, None)
    )
