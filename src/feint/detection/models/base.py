"""The protocol that every detector is put behind."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.errors import InputError
from feint.dense.model import DenseModel

MOST_CANDIDATES = 30_000  # that go into non-maximum suppression
ABSENT = -40.0  # the logit of a class that a candidate cannot have


class Candidates(NamedTuple):
    """A detector's dense output, before any threshold."""

    boxes: Tensor
    """(B, N, 4): left, top, right and bottom, in the image's pixels."""
    logits: Tensor
    """(B, N, classes): the log-odds of each score, so that the score is their sigmoid."""


class Output(NamedTuple):
    boxes: Tensor
    logits: Tensor
    detections: Tensor
    """(B, M, 6): a box, its score and its class, best first. Rows with a score of 0 are padding."""


class Detector(DenseModel):
    """Subclasses write `candidates`, and `select` if they do not choose by non-maximum suppression."""

    threshold = 0.25
    """The working threshold, at which objects count as lost or invented."""
    min_score = 0.001
    nms = 0.7
    max_detections = 300

    def candidates(self, images: Tensor) -> Candidates:
        """For (B, 3, H, W) RGB images in [0, 1], differentiably."""
        raise NotImplementedError

    def select(self, boxes: Tensor, logits: Tensor) -> Tensor:
        """One image's final detections, (M, 6): each candidate's best class, suppressed within classes."""
        from torchvision.ops import batched_nms

        best, classes = logits.max(dim=1)
        order = best.argsort(descending=True, stable=True)[:MOST_CANDIDATES]
        order = order[best[order].sigmoid() > self.min_score]
        kept = order[batched_nms(boxes[order], best[order], classes[order], self.nms)[: self.max_detections]]
        return rows_of(boxes[kept], best[kept].sigmoid(), classes[kept])

    def detect(self, images: Tensor) -> tuple[Candidates, Sequence[Tensor]]:
        """The candidates, and each image's detections."""
        boxes, logits = self.candidates(images)
        if logits.ndim != 3 or boxes.shape != (*logits.shape[:2], 4):
            raise InputError(
                "candidates must be boxes shaped (batch, N, 4) and logits shaped (batch, N, classes), "
                f"not {tuple(boxes.shape)} and {tuple(logits.shape)}"
            )
        found = Candidates(boxes.float(), logits.float())
        return found, [self.select(*(each.detach() for each in own)) for own in zip(*found, strict=True)]

    def forward(self, images: Tensor) -> Output:
        found, detections = self.detect(self.defended(images))
        most = max(map(len, detections)) + 1
        padded = torch.stack(
            [F.pad(each.detach().float(), (0, 0, 0, most - len(each))) for each in detections]
        )
        return Output(found.boxes.float(), found.logits.float(), padded)


def rows_of(boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    return torch.cat([boxes.float(), scores[:, None].float(), classes[:, None].float()], dim=1)


def from_centres(boxes: Tensor) -> Tensor:
    """(..., 4) centres and sizes as corners."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], dim=-1)


def log_odds(scores: Tensor) -> Tensor:
    """Of probabilities, with a slope left where they are nearly 0 or 1."""
    scores = scores.float()
    return (scores + 1e-20).log() - ((1 - scores).clamp_min(0) + 1e-9).log()


def softmax_log_odds(logits: Tensor) -> Tensor:
    """Each class against all the others, without passing through probabilities."""
    logits = logits.float()
    logs, top = logits.log_softmax(dim=-1), F.one_hot(logits.argmax(dim=-1), logits.shape[-1]).bool()
    rest = logs.masked_fill(top, -1e9).logsumexp(dim=-1, keepdim=True)
    return logs - torch.where(top, rest, (-logs.exp().clamp_max(0.6)).log1p())
