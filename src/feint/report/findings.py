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
    reading,
    some,
    spoken,
    threat_of,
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

    @property
    def threat(self) -> str:
        result = self.standings[0].result
        return result.budget + " (a sticker)" * (result.norm == "patch") if attacked(result) else "no attack"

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
        """Where the worst model fails. Of two, where the later one does, and where it lost most."""
        test = self._test(*self.standings) if len(self.standings) == 2 else None
        about = next(
            (s for s in self.standings if test and s.result.subject == test.first), self.standings[-1]
        )
        loss = classes.largest_loss(self.summary, test) if test else None
        return " ".join(filter(None, [loss, classes.weakest(self.summary, about.result)])) or None

    def __str__(self) -> str:
        best, worst = self.standings[0], self.standings[-1]
        result, label = worst.result, spoken(worst.figure.metric)
        if best is worst:
            beside = (reading(self.summary, result, name) for name in result.metrics)
            further = (m.metric.sentence.replace("{}", str(m)) for m in beside if m and m.metric.sentence)
            return " ".join([self._alone(worst, label), *further])
        clear = self._beats(best, self.standings[1])
        return " ".join([self._compared(label), *([] if clear else self._clearest())])

    def _clearest(self) -> list[str]:
        """The largest difference that a test supports, between any two of them at any budget."""
        first, names = self.standings[0].result, {each.result.subject for each in self.standings}
        tests = (t for t in self.summary.differences if t.supported and {t.first, t.second} <= names)
        own = [t for t in tests if (t.data, t.norm, t.metric) == (first.data, first.norm, first.headline)]
        if not own:
            return []
        test = max(own, key=lambda each: abs(each.difference.value))
        winner, gap = (
            Cell.better(self.summary, test).text,
            Measurement(self.standings[0].figure.metric, test.difference),
        )
        loser = test.second if winner == test.first else test.first
        return [
            f"At {threat_of(self.summary, test)}, {winner} beats {loser} by {gap.signed[1:]} ({_p(test)})."
        ]

    def _compared(self, label: str) -> str:
        best, worst = self.standings[0], self.standings[-1]
        result = worst.result
        leader = best.result.subject
        where = f"On {result.data} " + (f"at {result.budget}" if attacked(result) else "with no attack")
        if best.figure.merit == worst.figure.merit:
            return f"{where}, every model's {label} is {worst.figure} ({worst.figure.uncertainty})."
        if len(self.standings) == 2:
            both = f"{where}, the {label} is {best} for {leader}, and {worst} for {result.subject}."
            if (test := self._test(best, worst)) is None:
                return f"{both} No paired test says which is better."
            if self._beats(best, worst):
                return f"{both} On the same examples, {leader} is better ({_p(test)})."
            return f"{both} That is too close to call ({_p(test)})."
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
            attack += " and the prover's own search"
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


def _p(test: Comparison) -> str:
    return "p < 0.001" if test.p_value < 0.001 else f"p = {test.p_value:.2g}"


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
    results = [*summary.results, *summary.corruptions]
    if not (doubt := next((text for r in results for text in r.warnings if casts_doubt(text)), None)):
        return provisos(summary, found)[-1] if found else ""
    about = [result for result in results if doubt in result.warnings]
    which = some((f"{result.subject} under {attack_and_budget(result)}" for result in about), 1)
    return doubt if len(about) == len(results) else f"For {which}: {doubt}"


def at_a_glance(summary: Summary, found: list[Finding]) -> list[tuple[str, str]]:
    """Each threat with its figure or their range, where a run has several."""
    figures = [(each.standings[0].result, each.threat, [s.figure for s in each.standings]) for each in found]
    figures += [
        (r, f"proved at {r.budget}", [m]) for r in summary.proofs if (m := reading(summary, r, PROVED[0]))
    ]
    figures += [(r, r.attack, [m]) for r in summary.corruption_means if (m := headline(summary, r))]
    places = len({result.data for result, *_ in figures}) > 1
    glance = []
    for name, own in grouped(figures, lambda each: f"{each[0].data}, " * places + each[1]).items():
        ordered = sorted((m for *_, measured in own for m in measured), key=lambda m: m.estimate.value)
        glance.append((name, " to ".join(dict.fromkeys(map(str, (ordered[0], ordered[-1]))))))
    return glance[: 2 * MAX_FINDINGS] if len(glance) > 1 else []


def alarms(summary: Summary) -> list[str]:
    sentences = [f"{doubt}." for doubt in summary.doubts]
    if weak := [result.subject for result in summary.results if result.black_box and result.source is None]:
        sentences.append(
            f"Black-box search only: {some(weak)} gave no usable gradient, so the figures may "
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
    if any(asked) and not any(r.access in ("gradients", "surrogate gradients") for r in summary.results):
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
    count = round(proof.metrics["undecided"].value)
    undecided = f"{count:,} {'image is' if count == 1 else 'images are'} undecided"
    span = f"at least {proved} (proved); {undecided}"
    if proof.headline != PROVED[0] and not count and str(proved) == str(upper):
        span = f"exactly {proved}: every image that the attacks left is proved"
    elif proof.headline != PROVED[0]:
        span = f"between {proved} (proved) and {upper} (attacked); {undecided}"
    sentence = f"On {proof.data} at {proof.budget}, for {proof.subject}, robust accuracy is {span}."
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
