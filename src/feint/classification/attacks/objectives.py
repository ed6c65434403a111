"""The losses that push a classifier towards a wrong answer."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from feint.core.attacks.objective import NO_ANSWER, Decision

Loss = Literal["ce", "margin", "dlr", "probability"]


def pick(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.gather(1, classes[:, None])[:, 0]


def without(scores: Tensor, classes: Tensor) -> Tensor:
    return scores.scatter(1, classes[:, None], -torch.inf)


def predictions(scores: Tensor) -> Tensor:
    """The top class; `NO_ANSWER` where its score is NaN or infinite."""
    top, classes = scores.max(dim=1)
    return classes.masked_fill(~top.isfinite(), NO_ANSWER)


@dataclass
class Misclassify(Decision):
    """Leave `labels` or, with `targeted`, land on them. A `rival` is the class to push for on the way out."""

    labels: Tensor
    kind: Loss = "margin"
    targeted: bool = False
    rival: Tensor | None = None
    cap: float | None = None

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        scores = output.softmax(dim=1) if self.kind == "probability" else output
        if self.rival is not None:
            other = pick(scores, self.rival)
        elif self.kind == "ce":
            # Cross-entropy is the softplus of this: the same direction, but it cannot underflow.
            other = without(scores, self.labels).logsumexp(dim=1)
        else:
            other = without(scores, self.labels).max(dim=1).values
        margin = other - pick(scores, self.labels)
        if self.kind == "dlr" and scores.shape[1] >= 4:
            top = scores.topk(4).values
            low = top[:, 2] if self.rival is None and not self.targeted else top[:, 2:].mean(dim=1)
            margin = margin / (top[:, 0] - low + 1e-12)
        margin = -margin if self.targeted else margin
        return margin if self.cap is None else margin.clamp_max(self.cap)

    def answer(self, output: Tensor) -> Tensor:
        return predictions(output)

    def success(self, output: Tensor) -> Tensor:
        return (predictions(output) == self.labels) == self.targeted
