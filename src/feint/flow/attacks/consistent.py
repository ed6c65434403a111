"""The attack of Koren et al., "Consistent Semantic Attacks on Optical Flow" (arXiv:2111.08485)."""

from dataclasses import dataclass

from pydantic import Field, PositiveInt
from torch import Tensor

from feint.core.attacks.objective import Objective
from feint.core.attacks.search import SearchResult
from feint.core.batches import spread
from feint.core.parts import Number
from feint.core.steps import Point, StepRule
from feint.flow.attacks.base import ATTACKS, FlowAttack
from feint.flow.attacks.objectives import NUDGE
from feint.flow.attacks.problem import FlowProblem
from feint.flow.data.regions import RegionName
from feint.flow.fields import mean_over

START_NOISE = 1e-4


@dataclass
class Consistency(Objective):
    """The mean L1 shift on the target, less `alpha` times that off it."""

    reference: Tensor
    target: Tensor
    alpha: float

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        shift = (output - self.reference + NUDGE).abs().sum(dim=1)
        return mean_over(shift, self.target) - self.alpha * mean_over(shift, ~self.target)


@dataclass
class UntilSpent(StepRule):
    """Sign steps without a projection. The one that passes the budget is scaled back and is the last."""

    size: float
    reached: Tensor | None = None

    def move(self, at: Point) -> Tensor:
        ahead = at.inputs.add(at.threat.direction(at.gradient), alpha=self.size).clamp_(0, 1)
        change = (ahead - at.clean).clamp_(-at.threat.reach, at.threat.reach)
        size = at.threat.size(change)
        self.reached = size >= at.threat.eps
        return at.clean + change * spread((at.threat.eps / size.clamp_min(1e-30)).clamp_max_(1), change)

    def spent(self) -> Tensor | None:
        return self.reached


@ATTACKS.add
class Consistent(FlowAttack):
    """Move the target's flow and keep the rest, by sign steps (Koren et al., arXiv:2111.08485)."""

    norms = ("mean-l1",)

    target: RegionName = "vehicle"
    """Whose flow to move: all, a category or class, an instance (car#2), a box (x,y,w,h) or a mask file."""
    alpha: Number = Field(10, ge=0)
    """The weight of keeping the rest still; 0 is the paper's baseline."""
    step: Number | None = Field(None, gt=0)
    """The size of a step; by default two steps of constant sign would spend the budget."""
    steps: PositiveInt = 60
    """The most steps; it stops as soon as the budget is spent."""

    def run(self, problem: FlowProblem) -> SearchResult:
        clean, threat = problem.clean, problem.threat
        noise = (2 * problem.dice.child("start").uniform(*clean.shape[1:]) - 1) * START_NOISE
        objective = Consistency(problem.reference(), problem.target, self.alpha)
        rule = UntilSpent(self.step or threat.whole_step / 2)
        return problem.search(objective, rule, steps=self.steps, start=threat.confine(clean, clean + noise))
