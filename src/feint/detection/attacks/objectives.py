"""Losses on a detector's candidates, for one image."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.objective import Objective
from feint.detection.data.annotations import Objects
from feint.detection.matching import overlaps, ranked
from feint.detection.metrics import own_map
from feint.detection.models.base import Output

Goal = Literal["any", "vanish", "fabricate", "mislabel"]
MATCH = 0.5  # the least overlap at which a detection is right
OVERLAP_WIDTH = 0.06
SCORE_WIDTH = 1.0  # in logits
FLOOR = -8.0  # a logit below what detectors report
FALSE_DETECTIONS = 30  # of each class, that are raised
FALSE_WEIGHT = 0.1
SMOOTH_SHARE = 1e-6
BOX_WEIGHT = 2
ASSIGNMENT_WEIGHT = 6  # of the overlap against the log of the score


@dataclass
class DetectionObjective(Objective):
    truth: Objects
    scored: Tensor
    """(1, classes): those that the data annotates."""

    def reported(self, output: Output) -> Tensor:
        rows = output.detections[0]
        return ranked(rows[self.scored[0, rows[:, 5].nan_to_num(0).long()]])

    def near(self, output: Output) -> tuple[Objects, Tensor]:
        """The objects that count, and each candidate's overlap with each, (N, objects)."""
        real = self.truth.where(~self.truth.ignored)
        return real, overlaps(output.boxes[0], real.boxes.float())

    def wrong_classes(self, logits: Tensor, classes: Tensor) -> Tensor:
        """For (rows, classes) logits, the likeliest class that is scored and is not the row's own."""
        return (
            logits.detach()
            .masked_fill(~self.scored, -torch.inf)
            .scatter(1, classes[:, None], -torch.inf)
            .argmax(dim=1)
        )


def training_loss(output: Output, truth: Objects, classes: Tensor | None = None) -> Tensor:
    """Any detector's loss in outline: each object's best candidate is to find it, and the background is not.

    With `classes`, the candidates are to give those in place of the objects' own.
    """
    boxes, logits, real = output.boxes[0], output.logits[0], truth.where(~truth.ignored)
    ious = overlaps(boxes, real.boxes.float())
    chosen = (ASSIGNMENT_WEIGHT * ious + F.logsigmoid(logits[:, real.classes])).detach().argmax(dim=0)
    wanted = F.one_hot(real.classes if classes is None else classes, logits.shape[1]).float()
    found = F.binary_cross_entropy_with_logits(logits[chosen], wanted, reduction="sum")
    placed = (1 - ious[chosen, torch.arange(len(chosen), device=chosen.device)]).sum()
    background = (overlaps(boxes.detach(), truth.boxes.float(), truth.crowds) < MATCH).all(dim=1)
    background[chosen] = False
    false = (F.softplus(logits.amax(dim=1)) * background).sum()
    return (found + BOX_WEIGHT * placed + false) / max(len(chosen), 1)


@dataclass
class TrainingLoss(DetectionObjective):
    """TOG's four objectives (Chow et al. 2020, arXiv:2004.04320)."""

    goal: Goal = "any"
    targets: Tensor | None = None

    def loss(self, output: Output, inputs: Tensor) -> Tensor:
        if self.goal in ("vanish", "fabricate"):
            best = output.logits.masked_fill(~self.scored, -1e9).amax(dim=2)
            return -F.softplus(best if self.goal == "vanish" else -best).sum(dim=1)
        if self.goal == "any":
            loss = training_loss(output, self.truth)[
                None
            ]  # it steers, and the image's own mAP ranks the points
            return (
                SMOOTH_SHARE * loss.detach()
                - own_map(self.reported(output), self.truth)
                + (loss - loss.detach())
            )
        if self.targets is None:  # chosen once, at the first point
            real, ious = self.near(output)
            self.targets = self.wrong_classes(output.logits[0, ious.argmax(dim=0)], real.classes)[None]
        return -training_loss(output, self.truth, self.targets[0])[None]


@dataclass
class StillRight(DetectionObjective):
    """DAG's: the margin to a wrong class, summed over the candidates that still find an object."""

    floor: float = -2.2  # the logit of 0.1
    least_overlap: float = 0.1

    def _margins(self, output: Output) -> Tensor:
        real, ious = self.near(output)
        logits = output.logits[0]
        if not len(real.classes):
            return logits[:0, 0]
        overlap, nearest = ious.detach().max(dim=1)
        classes = real.classes[nearest]
        own = logits.gather(1, classes[:, None])[:, 0]
        wrong = (
            logits.gather(1, self.wrong_classes(logits, classes)[:, None])[:, 0]
            if self.scored.sum() > 1
            else own.new_tensor(self.floor)
        )
        return (wrong - own)[(overlap > self.least_overlap) & (own > self.floor) & (own >= wrong)]

    def loss(self, output: Output, inputs: Tensor) -> Tensor:
        return self._margins(output).sum()[None]

    def success(self, output: Output) -> Tensor:
        return torch.tensor([not len(self._margins(output))], device=output.logits.device)


@dataclass
class Demote(DetectionObjective):
    """An object adds to the AP by the precision at its rank: 1 / (1 + the false detections above it).

    Its evidence is the highest score among candidates of its class, less a steep cost for overlapping it by
    under a half. So an object can fall by its score, by its box or behind false ones, and one that has
    fallen draws no more gradient.
    """

    goal: Goal = "any"
    threshold: float = 0.25

    def loss(self, output: Output, inputs: Tensor) -> Tensor:
        (real, ious), logits = self.near(output), output.logits[0]
        fit = F.logsigmoid((ious - MATCH) / OVERLAP_WIDTH)
        own = logits[:, real.classes] + (fit if self.goal == "any" else fit.detach())
        evidence, working = own.logsumexp(dim=0), math.log(self.threshold / (1 - self.threshold))
        best = logits.masked_fill(~self.scored, -1e9).amax(dim=1)
        if self.goal == "vanish":
            return -(F.softplus(evidence - working + 1).sum() + F.softplus(best - working + 1).sum())[None]
        if self.goal == "mislabel":
            rivals = logits.masked_fill(~self.scored, -1e9)[:, None].masked_fill(
                F.one_hot(real.classes, logits.shape[1]).bool(), -1e9
            )
            wrong = (rivals.amax(dim=2) + fit.detach()).logsumexp(dim=0)
            return -(F.softplus(evidence - working + 1) + F.softplus(working + 1 - wrong)).sum()[None]
        false = overlaps(output.boxes[0].detach(), self.truth.boxes.float(), self.truth.crowds) < MATCH - 0.1
        if self.goal == "fabricate" or not len(real.classes):
            return ((best - working) / SCORE_WIDTH).sigmoid().mul(false.all(dim=1)).sum()[None]
        elsewhere = (false[:, None] | (self.truth.classes != real.classes[:, None])).all(dim=2)
        rivals = (
            logits[:, real.classes]
            .masked_fill(~elsewhere, -1e9)
            .topk(min(FALSE_DETECTIONS, len(logits)), dim=0)
            .values
        )
        above = FALSE_WEIGHT * F.softplus((rivals - evidence) / SCORE_WIDTH).sum(dim=0)
        shares = 1 / (real.classes[:, None] == real.classes).sum(dim=1)  # each class counts once
        return -(shares.sqrt() * ((evidence - FLOOR) / 2).sigmoid() / (1 + above)).sum()[None]

    def success(self, output: Output) -> Tensor | None:
        real, rows = self.truth.where(~self.truth.ignored), output.detections[0]
        if self.goal != "any" or not len(real.classes):
            return None
        right = (overlaps(rows[:, :4], real.boxes.float()) >= MATCH - 1e-3) & (
            rows[:, 5, None] == real.classes
        )
        return ~right[rows[:, 4] > 0].any()[None]
