"""Carlini and Wagner's L2 attack (2017, arXiv:1608.04644)."""

from dataclasses import dataclass

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.boundary import settle
from feint.classification.attacks.objectives import Misclassify
from feint.core.attacks.objective import Decision
from feint.core.attacks.search import SearchResult, unusable
from feint.core.batches import l2_norm, spread
from feint.core.parts import Number
from feint.core.steps import Point, StepRule

_INSIDE = 0.999  # keeps black and white pixels where tanh still has a slope
_SPEED_UP = 3


@dataclass
class _Penalised(Decision):
    """Minus the paper's objective: the squared distance plus c times the margin still to be closed."""

    goal: Misclassify
    clean: Tensor
    c: Tensor
    confidence: float

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        shortfall = (self.confidence - self.goal.loss(output, inputs)).relu()
        return -(inputs - self.clean).square().flatten(1).sum(dim=1) - self.c * shortfall

    def answer(self, output: Tensor) -> Tensor:
        return self.goal.answer(output)

    def success(self, output: Tensor) -> Tensor:
        return self.goal.success(output) & (self.goal.loss(output, self.clean) >= self.confidence)


class _TanhAdam(StepRule):
    """Adam on w, where the image is (tanh w + 1) / 2. Ends an example once its loss has settled."""

    def __init__(self, rate: Tensor) -> None:
        self.rate = rate
        self.best = torch.full_like(rate, -torch.inf)
        self.best_at_check = self.best
        self.settled: Tensor | None = None

    def spent(self) -> Tensor | None:
        return self.settled

    def move(self, at: Point) -> Tensor:
        self.best, self.settled = torch.maximum(self.best, at.loss), None
        if at.step and at.step % max(at.steps // 10, 5) == 0:
            self.settled, self.best_at_check = self.best <= self.best_at_check * 0.999, self.best
        squashed = (at.inputs * 2 - 1) * _INSIDE
        gradient = at.threat.masked(at.gradient * (1 - squashed.square()))
        if at.step == 0:
            self.mean, self.square = torch.zeros_like(gradient), torch.zeros_like(gradient)
        self.mean.lerp_(gradient, 0.1)
        self.square.lerp_(gradient.square_(), 0.001)
        root = (self.square / (1 - 0.999 ** (at.step + 1))).sqrt_()
        # Adam's epsilon follows the gradient's own size, so pixels that hardly matter hardly move.
        root += spread(root.flatten(1).mean(dim=1), root) + 1e-30
        rate = spread(self.rate / (1 - 0.9 ** (at.step + 1)), root)
        return at.confine(
            squashed.atanh_().addcdiv_(self.mean * rate, root).tanh_().div_(2 * _INSIDE).add_(0.5)
        )


@ATTACKS.add
class Cw(ClassifierAttack):
    """Trades distance against the margin, searching for the weight c (Carlini and Wagner 2017).

    Unlike the paper, c and the learning rate start from each example's linearised distance to the
    boundary, which saves the first rounds. An example stops at its first success inside the budget;
    ``stop_early=false`` goes on to the smallest change.
    """

    norms = ("l2",)
    ends_on_boundary = True

    steps: PositiveInt = 50
    """The most gradient steps."""
    rounds: PositiveInt = 5
    """Rounds of the search for c."""
    c: Number | None = Field(None, gt=0)
    """The first c."""
    step: Number | None = Field(None, gt=0)
    """Adam's learning rate."""
    confidence: Number = Field(0, ge=0)
    """The margin, in logits, by which the wrong class must lead."""

    def run(self, problem: ClassificationProblem) -> SearchResult:
        goal, clean = problem.objective(), problem.clean
        reading = problem.engine.probe(clean, goal)
        slope = l2_norm(problem.threat.masked(reading.gradient.nan_to_num(0, 0, 0))).clamp_min(1e-12)
        gap = (self.confidence - reading.loss).clamp_min(1e-3 * slope)
        distance = (gap / slope).clamp_max(problem.threat.eps)
        # At the optimum, the pull 2 * distance of the first term equals the push c * slope of the second.
        c = torch.full_like(gap, self.c) if self.c else 8 * distance / slope
        rate = torch.full_like(gap, self.step) if self.step else 3 * distance / clean[0].numel() ** 0.5

        found = SearchResult.at(clean)
        if self.stop_early:  # a quick round inside the budget settles most examples in a few steps
            quick = _Penalised(goal, clean, c * _SPEED_UP**2, self.confidence)
            found = problem.search(quick, _TanhAdam(rate * _SPEED_UP), steps=self.steps)
        if len(rows := (~found.fooled).nonzero()[:, 0]):
            free = problem.take(rows).but(threat=problem.threat.take(rows).unbounded(clean))
            found.put(rows, self._search_c(free, c[rows], rate[rows], problem.threat.eps))
        found.zero_gradient = unusable(problem.threat.masked(reading.gradient))
        return found

    def _search_c(self, problem: ClassificationProblem, c: Tensor, rate: Tensor, eps: float) -> SearchResult:
        best, nearest = SearchResult.at(problem.clean), torch.full_like(c, torch.inf)
        low, high = torch.zeros_like(c), nearest.clone()
        for _ in range(self.rounds):
            rows = (nearest > 0.95 * eps * self.stop_early).nonzero()[:, 0]
            if not len(rows):
                break
            some = problem.take(rows)
            objective = _Penalised(some.objective(), some.clean, c[rows], self.confidence)
            found = some.search(
                objective,
                _TanhAdam(rate[rows]),
                steps=self.steps,
                keep="closest",
                stop_early=False,
                verified=False,
            )
            distance = l2_norm(found.inputs - some.clean).masked_fill(~found.fooled, torch.inf)
            better = distance <= nearest[rows]
            best.put(rows[better], found.take(better))
            nearest[rows[better]] = distance[better]
            high[rows] = torch.where(found.fooled, c[rows], high[rows])
            low[rows] = torch.where(found.fooled, low[rows], c[rows])
            c = torch.where(high.isinf(), c * 10, (low + high) / 2)
        return best if self.confidence else settle(problem, best)
