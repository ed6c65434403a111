"""What every attack on a detector receives."""

from dataclasses import dataclass

from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.parts import Registry
from feint.detection.attacks.objectives import DetectionObjective, TrainingLoss
from feint.detection.data.annotations import Objects


@dataclass
class DetectionProblem(Problem):
    """One image, (1, 3, H, W). The engine gives an `Output`."""

    truth: Objects
    seen: Objects
    """The clean detections at the working `threshold`."""
    scored: Tensor
    threshold: float
    usual: DetectionObjective | None = None

    def objective(self) -> DetectionObjective:
        return self.usual or TrainingLoss(self.truth, self.scored)


class DetectorAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""


ATTACKS = Registry("attack", DetectorAttack)
