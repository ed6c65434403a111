"""What every attack on a segmenter receives."""

from dataclasses import dataclass, replace

from torch import Tensor

from feint.core.attacks.base import Attack
from feint.core.attacks.problem import Problem
from feint.core.parts import Registry
from feint.core.steps import Point, StepRule
from feint.core.vision.insets import Inset
from feint.segmentation.attacks.objectives import Missegment, PixelLoss, cross_entropy, masked


@dataclass
class SegmentationProblem(Problem):
    """One image, (1, C, H, W), and its `labels`, (1, H, W), which are -1 where a pixel is not scored."""

    labels: Tensor
    frequencies: Tensor
    """(1, classes): each one's share of the data set's pixels."""

    def objective(self, steering: PixelLoss = cross_entropy) -> Missegment:
        return Missegment(self.labels, steering)

    def shared_objective(self, inputs: Tensor, copies: int) -> Missegment:
        return self.objective(masked)

    def restored(self, output: Tensor, inset: Inset) -> Tensor:
        return inset.sampled(output, back=True)


@dataclass
class Paced(StepRule):
    """Follows `rule`, which sees the cross-entropy as the loss, and tells the objective how much is done."""

    rule: StepRule
    objective: Missegment

    def move(self, at: Point) -> Tensor:
        self.objective.done = (at.step + 1) / at.steps
        return self.rule.move(
            at if self.objective.entropy is None else replace(at, loss=self.objective.entropy)
        )


class SegmenterAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""


ATTACKS = Registry("attack", SegmenterAttack)
