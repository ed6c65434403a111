"""The default attack: AutoAttack's strength, with effort spent only where it can change a verdict.

An image is attacked towards each of its likeliest wrong classes. A pair's *gap* is the margin still to close,
as a multiple of what the search has closed so far. Later, longer rounds admit only small gaps, so a pair
that has stalled far from the boundary costs nothing more. Every rule looks at one image alone: its
verdict does not depend on which others are evaluated.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.masking import unmasked
from feint.classification.attacks.standard import Square
from feint.core.attacks.problem import cascade
from feint.core.attacks.search import SearchResult
from feint.core.attacks.surrogates import softened
from feint.core.engine import RANDOM_DRAWS
from feint.core.parts import Number
from feint.core.randomness import Dice
from feint.core.steps import Momentum, cosine

RIVALS = 9
PAIR_VALUES = 1_000_000  # pairs searched at once hold this many values, or as many as the batch does


@dataclass(frozen=True)
class _Round:
    steps: int
    gap: float
    """The largest gap admitted."""
    rivals: int
    """The most pairs admitted for an image."""
    start: Literal["clean", "corner", "best"] = "corner"
    repeats: int = 1
    softness: float = 0
    """Widens ReLU's slope, which sees through networks that have learnt to threshold their input."""
    loss: Literal["margin", "probability"] = "margin"
    exact: bool = False


_ROUNDS = (
    _Round(2, torch.inf, RIVALS, start="clean"),
    _Round(8, torch.inf, 1, softness=0.3),
    _Round(10, 1, 3, softness=0.3),
    _Round(15, 0.25, 3),
    _Round(25, 0.18, 2, softness=0.1),
    _Round(25, 0.1, 2, softness=0.3),
    _Round(20, 0.06, 1, loss="probability"),
    _Round(50, 0.06, 2, softness=0.1, repeats=2),
    _Round(60, 0.025, 1, softness=0.03, repeats=4),
    _Round(20, 0.03, 2, start="best", exact=True),
    _Round(80, 0.005, 1, softness=0.2, repeats=12, exact=True),
    _Round(60, 0.002, 1, start="best", exact=True),
)
_ESTIMATED_ROUNDS = (_Round(20, torch.inf, 1, start="best"),)  # each step costs hundreds of passes
_CHECKS = ((12, 0.8), (80, 1.0))
"""Queries of random search, and the share of the gradients' progress that it must match to go on."""
_FULL_SEARCH = 5000


class _Rounds:
    def __init__(self, problem: ClassificationProblem, effort: float) -> None:
        self.problem, self.scale = problem, effort**0.5
        self.rivals = problem.rivals(RIVALS)

        def margins(scores: Tensor) -> Tensor:
            goals = (problem.objective(rival=rival) for rival in self.rivals.T)
            return torch.stack([goal.loss(scores, problem.clean) for goal in goals], dim=1)

        self.first = margins(problem.scores)
        self.rounding: Tensor | float = 0
        """How far low precision moves each image's margins; a gap is given the benefit of that doubt."""
        if problem.engine.rounds and not problem.engine.random:
            self.rounding = (
                (margins(problem.engine.fast(problem.clean)) - self.first).abs().amax(dim=1, keepdim=True)
            )
        self.margins = self.first.clone()
        self.found = SearchResult.at(problem.clean)
        self.had_gradient = torch.zeros_like(self.found.fooled)

    def run(self, rounds: tuple[_Round, ...]) -> SearchResult:
        for number, plan in enumerate(rounds):
            rounding = 0 if plan.exact and rounds[number - 1].exact else self.rounding
            gaps = -(self.margins + rounding) / (self.margins - self.first).clamp_min(1e-20)
            order = (gaps if number else -self.first).argsort(dim=1, stable=True)[:, : plan.rivals]
            place, rows = (gaps.gather(1, order) <= plan.gap * self.scale).T.nonzero().T
            pairs = torch.stack([rows, order[rows, place]], dim=1)
            entries = torch.cat(
                [torch.nn.functional.pad(pairs, (0, 1), value=n) for n in range(plan.repeats)]
            )
            clean = self.problem.clean
            for some in entries.split(max(len(clean), PAIR_VALUES // clean[0].numel())):
                if len(some := some[~self.found.fooled[some[:, 0]]]):
                    self._search(number, plan, *some.T)
            if plan.start == "clean":
                self.misled = (self.margins - self.first <= self.rounding).all(dim=1)
                """Where following the gradient from the clean image gained nothing at all."""
        self.found.zero_gradient = ~(self.had_gradient | self.found.fooled)
        return self.found

    def _search(self, number: int, plan: _Round, rows: Tensor, ranks: Tensor, repeats: Tensor) -> None:
        batch, eps = self.problem.take(rows), self.problem.threat.eps
        batch.dice = Dice(batch.dice.seeds ^ (ranks + RIVALS * repeats))
        if plan.exact:
            batch.engine = batch.engine.in_float32()
        if plan.softness:
            batch = softened(batch, plan.softness)
        start: Tensor | None
        if plan.start == "corner":
            start, rule = batch.random_start(number, surface=True), Momentum(cosine(2 * eps, eps / 50), 0.6)
        else:
            start = self.found.inputs[rows] if plan.start == "best" else None
            rule = Momentum(cosine(eps / 4, eps / 200) if plan.exact else cosine(eps, eps / 5), 0.5)
        objective = batch.objective(plan.loss, self.rivals[rows, ranks] if plan.loss == "margin" else None)
        result = batch.search(objective, rule, steps=max(round(plan.steps * self.scale), 1), start=start)
        if plan.loss == "margin":
            self.margins.view(-1).scatter_reduce_(0, rows * self.rivals.shape[1] + ranks, result.loss, "amax")
        else:
            result.loss.fill_(-torch.inf)  # on another scale than the margins: only a success counts
        self.had_gradient[rows[~result.zero_gradient]] = True
        self._keep_best(rows, result)

    def _keep_best(self, rows: Tensor, result: SearchResult) -> None:
        merit = result.loss.masked_fill(result.fooled, torch.inf)
        order = merit.argsort(stable=True)
        last = torch.full_like(self.found.answer, -1)
        last.scatter_reduce_(0, rows[order], torch.arange(len(rows), device=rows.device), "amax")
        best = order[last[last >= 0]]
        best = best[merit[best] > self.found.loss[rows[best]]]
        self.found.put(rows[best], result.take(best))

    def doubted(self) -> Tensor:
        """Check the gradients against random search. Returns the survivors on which that did better."""
        found, first = self.found, self.first.amax(dim=1)
        rows = (~found.fooled).nonzero()[:, 0]
        for queries, share in _CHECKS:
            if len(rows):
                result = Square(queries=queries).run(self.problem.take(rows))
                reached = (
                    self.problem.engine.in_float32()
                    .probe(result.inputs, self.problem.objective().take(rows), differentiate=False)
                    .loss
                )
                kept_up = (reached - first[rows]).clamp_min(0) >= share * (found.loss - first)[rows]
                found.put(rows[result.fooled], result.take(result.fooled))
                rows = rows[(kept_up | found.zero_gradient[rows]) & ~result.fooled]
        return rows


@ATTACKS.add
class Auto(ClassifierAttack):
    """As strong as AutoAttack at a small share of its cost, and sees through masked gradients."""

    effort: Number = Field(1, gt=0, le=1000)
    """Scales the work: longer searches, and more images admitted to them."""

    def run(self, problem: ClassificationProblem) -> SearchResult:
        return cascade(unmasked(problem), [self._first_pass, self._survivors])

    def _first_pass(self, problem: ClassificationProblem) -> SearchResult:
        """Enough for most images on an undefended model. For transfer it goes on past the boundary."""
        eps, steps = problem.threat.eps, 5 if self.stop_early else 20
        rule = Momentum(cosine(eps / 2, eps / 5), 0.5 if self.stop_early else 1)
        return problem.search(problem.objective("ce"), rule, steps=steps, stop_early=self.stop_early)

    def _survivors(self, problem: ClassificationProblem) -> SearchResult:
        draws = RANDOM_DRAWS if problem.engine.random else 1
        search = Square(queries=max(round(_FULL_SEARCH * self.effort**0.5 / draws), 1)).run
        first = _Rounds(problem, self.effort)
        if problem.log.access == "scores":
            return cascade(problem, [lambda _: first.run(_ESTIMATED_ROUNDS), search], same_loss=True)
        found = first.run(_ROUNDS)
        doubted = first.doubted()
        if not len(rows := torch.cat([doubted, (first.misled & ~found.fooled).nonzero()[:, 0]]).unique()):
            return found
        again = _Rounds(unmasked(problem.take(rows), doubted=True), 2 * self.effort)
        retried = again.run(_ROUNDS)
        if len(still := again.doubted()):
            problem.log.notes.append(
                "On some images random search did better than the gradient, so it ran in full."
            )
            searched = search(problem.take(rows[still]))
            retried.merge(still, searched, searched.loss > retried.loss[still])
        found.merge(rows, retried, retried.loss > found.loss[rows])
        return found
