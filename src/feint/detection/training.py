"""Adversarial fine-tuning of a detector, on one loss for every family."""

from torch import Tensor

from feint.core.randomness import Dice
from feint.core.training import TrainingBatch
from feint.dense.data import Example
from feint.dense.training import DenseTraining
from feint.detection.attacks import DetectionProblem
from feint.detection.attacks.objectives import training_loss
from feint.detection.data.annotations import Objects
from feint.detection.data.boxes import Boxes
from feint.detection.models import Detector
from feint.detection.models.base import ABSENT, Output


class DetectorTraining(DenseTraining):
    model: Detector
    data: Boxes

    def problem(self, batch: TrainingBatch, example: Example, dice: Dice) -> DetectionProblem:
        truth, scored = example.truth, self.data.scored.to(batch.shard.device)
        return DetectionProblem(
            batch.shard.engine, example.pixels, batch.threat, dice, truth, truth, scored, self.model.threshold
        )

    def example_loss(self, output: Output, truth: Objects) -> Tensor:
        # A class that the data does not annotate is not known to be absent.
        unscored = ~self.data.scored.to(output.logits.device)
        return training_loss(output._replace(logits=output.logits.masked_fill(unscored, ABSENT)), truth)


training_task = DetectorTraining
