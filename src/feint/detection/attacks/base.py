"""What every attack on a detector receives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.parts import Registry
from feint.core.vision.insets import Inset
from feint.detection.attacks.objectives import Demote, DetectionObjective, TrainingLoss
from feint.detection.data.annotations import Objects
from feint.detection.models.base import Output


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

    def shared_objective(self, inputs: Tensor, copies: int) -> Demote:
        return Demote(self.truth, self.scored, "any", self.threshold)

    @property
    def objects(self) -> Tensor:
        return self.truth.boxes[~self.truth.ignored]

    def restored(self, output: Output, inset: Inset) -> Output:
        height, width = self.clean.shape[2:]
        corner = output.boxes.new_tensor([inset.left * width, inset.top * height] * 2)
        final = torch.cat(
            [(output.detections[..., :4] - corner) / inset.scale, output.detections[..., 4:]], dim=2
        )
        return Output((output.boxes - corner) / inset.scale, output.logits, final)


class DetectorAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""


ATTACKS = Registry("attack", DetectorAttack)
