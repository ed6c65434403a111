"""Adversarial fine-tuning of a segmenter."""

from torch import Tensor
from torch.nn import functional as F

from feint.core.randomness import Dice
from feint.core.training import TrainingBatch
from feint.dense.data import Example
from feint.dense.training import DenseTraining
from feint.segmentation.attacks import SegmentationProblem
from feint.segmentation.data.masks import UNSCORED, Mask, Masks


class SegmenterTraining(DenseTraining):
    data: Masks

    def problem(self, batch: TrainingBatch, example: Example, dice: Dice) -> SegmentationProblem:
        frequencies = self.data.frequencies[None].to(batch.shard.device)
        return SegmentationProblem(
            batch.shard.engine, example.pixels, batch.threat, dice, example.truth.labels, frequencies
        )

    def example_loss(self, output: Tensor, truth: Mask) -> Tensor:
        total = F.cross_entropy(output, truth.labels, ignore_index=UNSCORED, reduction="sum")
        return total / (truth.labels != UNSCORED).sum().clamp_min(1)


training_task = SegmenterTraining
