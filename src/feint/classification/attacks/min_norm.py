"""Each example's smallest breaking change, which gives accuracy at every budget in one run."""

from dataclasses import dataclass, replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from feint.classification.attacks.base import ATTACKS, ClassificationProblem, ClassifierAttack
from feint.classification.attacks.boundary import settle
from feint.classification.attacks.masking import unmasked
from feint.core.attacks.search import SearchResult
from feint.core.attacks.smoothing import Sharpening, Smoothed, smoothable
from feint.core.attacks.sparse import SigmaZero, SparseRule, movable, suited
from feint.core.batches import max_abs, mean_abs, scaled_by, spread
from feint.core.steps import Point, Schedule, StepRule, cosine

FIRST_STEPS = 3
SPARSE_WIDTH = 1.0  # of the surrogate gradient: a pixel that changes by much switches many units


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


@dataclass
class _Resized(StepRule):
    """Follows a sparse `rule` under a budget that shrinks after a success and grows after a failure."""

    rule: SparseRule
    size: Schedule

    def move(self, at: Point) -> Tensor:
        if at.step == 0:
            self.crossed, self.radius = at.fooled.clone(), at.threat.size(at.inputs - at.clean)
        self.crossed |= at.fooled
        pace = self.size(at.done) / 5
        # Before the first success, each unit of budget is taken to gain what the steepest value does.
        rough = self.radius + (-at.loss / max_abs(movable(at)).clamp_min(1e-20)).clamp(
            0.2 * self.radius, 2 * self.radius + 4
        )
        gentle = self.radius * torch.where(at.fooled, 1 - pace, 1 + pace / 2)
        if at.threat.norm == "l0":
            gentle = torch.where(at.fooled, gentle.minimum(self.radius.ceil() - 1), gentle).clamp_min(1)
        self.radius = gentle.where(self.crossed, rough).clamp_max(at.threat.eps)
        self.rule.radius = self.radius
        return self.rule.move(at)


@ATTACKS.add
class MinNorm(ClassifierAttack):
    """Finds each image's smallest breaking change: the whole curve of accuracy against budget.

    Tries the likeliest wrong classes briefly, refines the nearest, and settles on the boundary in float32.
    """

    name = "min-norm"
    further_norms = ("l1", "l0")
    finds_distance = ends_on_boundary = True

    steps: PositiveInt = 16
    """The most gradient steps."""
    rivals: PositiveInt = 4
    """How many wrong classes to try."""

    def run(self, problem: ClassificationProblem) -> SearchResult:
        problem = unmasked(problem)
        # The grid would hide the small steps; `settle` rounds to it.
        smooth = problem.but(threat=replace(problem.threat, quantize=False))
        best = (
            self.sparse_search(smooth)
            if problem.threat.norm in self.further_norms
            else self._dense_search(smooth)
        )
        if len(rows := (~best.fooled).nonzero()[:, 0]):  # unbroken would mean robust at any budget
            best.put(rows, _descend(_in_float32(smooth.take(rows)), None, 6 * self.steps, cosine(1, 0.02)))
        return settle(problem, best)

    def _dense_search(self, problem: ClassificationProblem) -> SearchResult:
        rivals = problem.rivals(self.rivals).T
        best = _nearest(problem, [_descend(problem, each, FIRST_STEPS, cosine(1.5, 0.3)) for each in rivals])
        return _descend(_in_float32(problem), None, self.steps, cosine(0.5, 0.02), best.inputs)

    def sparse_search(self, problem: ClassificationProblem) -> SearchResult:
        """It takes more steps, since the pixels have to be chosen as well."""
        width, size = SPARSE_WIDTH * bool(smoothable(problem)), cosine(1.25, 0.25)
        found = [
            _descend(problem, each, 2 * FIRST_STEPS, size, width=width)
            for each in problem.rivals(self.rivals).T
        ]
        found.append(_descend(problem, None, 2 * self.steps, size, width=width))
        if problem.threat.norm == "l0":
            found.append(_closest(problem, None, SigmaZero(), 3 * self.steps, None, width))
        start = _nearest(problem, found).inputs
        return _descend(_in_float32(problem), None, 3 * self.steps // 2, cosine(0.5, 0.02), start, width / 10)


def _in_float32(problem: ClassificationProblem) -> ClassificationProblem:
    """Rounding would blur distances that are often a fraction of a grey level."""
    return problem.but(engine=problem.engine.unrounded())


def _descend(
    problem: ClassificationProblem,
    rival: Tensor | None,
    steps: int,
    size: Schedule,
    start: Tensor | None = None,
    width: float = 0,
) -> SearchResult:
    rule = suited(_AlongBoundary(size), problem.threat)
    return _closest(
        problem, rival, _Resized(rule, size) if isinstance(rule, SparseRule) else rule, steps, start, width
    )


def _closest(
    problem: ClassificationProblem,
    rival: Tensor | None,
    rule: StepRule,
    steps: int,
    start: Tensor | None,
    width: float,
) -> SearchResult:
    if width:
        surrogate = Smoothed(width, masks=False)
        problem, rule = (
            problem.but(engine=problem.engine.through(surrogate)),
            Sharpening(rule, surrogate, width, width / 5),
        )
    options = {"keep": "closest", "stop_early": False, "verified": False}
    return problem.search(problem.objective("margin", rival), rule, steps=steps, start=start, **options)


def _nearest(problem: ClassificationProblem, found: list[SearchResult]) -> SearchResult:
    def distance(result: SearchResult) -> Tensor:
        return torch.where(result.fooled, problem.threat.size(result.inputs - problem.clean), torch.inf)

    best, *others = found
    for other in others:
        nearer = distance(other) < distance(best)
        best.put(nearer, other.take(nearer))
    return best
