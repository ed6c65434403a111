"""Each example's smallest breaking change, which gives accuracy at every budget in one run."""

from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.boundary import settle
from feint.classification.attacks.masking import unmasked
from feint.core.attacks.search import SearchResult
from feint.core.batches import mean_abs, scaled_by, spread
from feint.core.steps import Point, Schedule, StepRule, cosine

FIRST_STEPS = 3


class _AlongBoundary(StepRule):
    """Climbs the margin inside a ball whose radius Newton's method keeps at the decision boundary."""

    def __init__(self, size: Schedule) -> None:
        self.size = size
        self.velocity: Tensor | None = None

    def move(self, at: Point) -> Tensor:
        threat, change = at.threat, at.inputs - at.clean
        gradient = threat.masked(at.gradient)
        push = scaled_by(gradient, mean_abs(gradient))
        self.velocity = push if self.velocity is None else push.add_(self.velocity, alpha=0.3)
        direction = threat.direction(self.velocity)
        distance = threat.size(change)
        free = gradient * ((at.inputs + gradient.sign() * 1e-6 - 0.5).abs() < 0.5)  # the box stops the rest
        slope = (free * threat.direction(free)).flatten(1).sum(dim=1).clamp_min(1e-20)  # the dual norm
        newton = -at.loss / slope
        if at.step == 0:
            self.crossed = at.fooled.clone()
        self.crossed |= at.fooled
        size = self.size(at.done)
        limit = distance * 0.3 * max(size, 0.1)
        # Until it first crosses, the radius only grows; then it moves gently and stays a little outside.
        rough = newton.clamp_min(0.1 * distance).clamp_max(threat.eps / 8)
        radius = distance + torch.where(self.crossed, newton.clamp(-limit, limit), rough)
        radius = radius * (1 + 0.03 * size)
        change = threat.within(change.addcmul_(direction, spread(radius * size, change)), radius)
        return at.confine(change.add_(at.clean))


@ATTACKS.add
class MinNorm(ClassifierAttack):
    """Finds each image's smallest breaking change: the whole curve of accuracy against budget.

    Tries the likeliest wrong classes briefly, refines the nearest, and settles on the boundary in float32.
    """

    name = "min-norm"
    finds_distance = ends_on_boundary = True

    steps: PositiveInt = 16
    rivals: PositiveInt = 4
    """How many wrong classes to try."""

    def run(self, problem: ClassificationProblem) -> SearchResult:
        problem = unmasked(problem)
        # The grid would hide the small steps; `settle` rounds to it.
        smooth = problem.but(threat=replace(problem.threat, quantize=False))

        def descend(
            rival: Tensor | None, steps: int, size: Schedule, start: Tensor | None = None
        ) -> SearchResult:
            objective = smooth.objective("margin", rival)
            return smooth.search(
                objective,
                _AlongBoundary(size),
                steps=steps,
                start=start,
                keep="closest",
                stop_early=False,
                verified=False,
            )

        def distance(found: SearchResult) -> Tensor:
            return torch.where(found.fooled, problem.threat.size(found.inputs - problem.clean), torch.inf)

        best, *others = (
            descend(rival, FIRST_STEPS, cosine(1.5, 0.3)) for rival in problem.rivals(self.rivals).T
        )
        for other in others:
            nearer = distance(other) < distance(best)
            best.put(nearer, other.take(nearer))
        # Rounding would blur distances that are often a fraction of a grey level.
        smooth.engine = smooth.engine.in_float32()
        best = descend(None, self.steps, cosine(0.5, 0.02), best.inputs)
        if len(rows := (~best.fooled).nonzero()[:, 0]):  # unbroken would mean robust at any budget
            smooth = smooth.take(rows)
            best.put(rows, descend(None, 6 * self.steps, cosine(1, 0.02)))
        return settle(problem, best)
