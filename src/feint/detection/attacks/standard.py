"""The published attacks on detectors."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

from feint.core.attacks import standard, trained, transfer
from feint.core.attacks.search import SearchResult
from feint.core.batches import max_abs, scaled_by
from feint.core.parts import Number
from feint.core.steps import Point, StepRule
from feint.detection.attacks.base import ATTACKS, DetectionProblem, DetectorAttack
from feint.detection.attacks.objectives import Goal, StillRight, TrainingLoss


@ATTACKS.add
class Clean(standard.Clean, DetectorAttack):
    name = "none"


@ATTACKS.add
class Noise(standard.Noise, DetectorAttack):
    pass


class _Gradient(standard.GradientAttack, DetectorAttack):
    against_seen: ClassVar[bool] = False

    goal: Goal = "any"
    """Do any damage, hide objects, invent them, or give them a wrong class."""

    def objective(self, problem: DetectionProblem) -> TrainingLoss:
        return TrainingLoss(problem.seen if self.against_seen else problem.truth, problem.scored, self.goal)


@ATTACKS.add
class Fgsm(standard.Fgsm, _Gradient):
    pass


@ATTACKS.add
class Ifgsm(standard.Ifgsm, _Gradient):
    pass


@ATTACKS.add
class Pgd(standard.Pgd, _Gradient):
    pass


@ATTACKS.add
class Mim(standard.Mim, _Gradient):
    pass


@ATTACKS.add
class Apgd(standard.Apgd, _Gradient):
    pass


@ATTACKS.add
class Tog(Pgd):
    """PGD against the detector's own clean detections (Chow et al. 2020, arXiv:2004.04320)."""

    against_seen = True


@dataclass
class _ByLargest(StepRule):
    size: float

    def move(self, at: Point) -> Tensor:
        gradient = at.threat.masked(at.gradient)
        return at.confine(at.inputs.add(scaled_by(gradient, max_abs(gradient)), alpha=self.size))


@ATTACKS.add
class Dag(_Gradient):
    """Turns the candidates that are still right, until none is (Xie et al. 2017, arXiv:1703.08603)."""

    steps: PositiveInt = 200
    """The most gradient steps."""
    step: Number = Field(0.5 / 255, gt=0)
    """The most that a value moves in one step."""

    @property
    def gradient_steps(self) -> int:
        return self.steps

    def ascend(self, problem: DetectionProblem) -> SearchResult:
        turning = self.goal in ("any", "mislabel")
        objective = StillRight(problem.truth, problem.scored) if turning else self.objective(problem)
        return problem.search(objective, _ByLargest(self.step), steps=self.steps, keep="last")


@ATTACKS.add
class Dim(transfer.Dim, _Gradient):
    pass


@ATTACKS.add
class TrainedPatch(trained.TrainedPatch, DetectorAttack):
    name, usual_eps, side_on_objects = "patch", 0.2, 48


@ATTACKS.add
class Universal(trained.Universal, DetectorAttack):
    pass
