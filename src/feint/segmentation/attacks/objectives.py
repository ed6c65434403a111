"""Losses on a map of logits. Each steers the gradient, while points are ranked by the metric itself."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.objective import Objective
from feint.segmentation.metrics import class_counts

SMOOTH_SHARE = 1e-6  # of the cross-entropy in a point's rank, so that progress shows before a pixel turns
USUAL_MARGIN, LARGE_MARGIN = 4, 20  # of the median pixel, between its two highest logits


@dataclass
class Pixels:
    """One output against the truth. All but `logits` are (B, H, W)."""

    logits: Tensor
    labels: Tensor
    """0 where a pixel is not scored."""
    right: Tensor
    entropy: Tensor
    """The cross-entropy."""
    done: float
    """The share of the search that has been done."""


PixelLoss = Callable[[Pixels], Tensor]


def cross_entropy(at: Pixels) -> Tensor:
    return at.entropy


def segpgd(at: Pixels) -> Tensor:
    return at.entropy * torch.where(at.right, 1 - at.done / 2, at.done / 2)


def cospgd(at: Pixels) -> Tensor:
    return at.entropy * (-at.entropy.detach()).exp() / at.logits.detach().softmax(dim=1).norm(dim=1)


def masked(at: Pixels) -> Tensor:
    return at.entropy * at.right


def jensen_shannon(at: Pixels) -> Tensor:
    """From the one-hot label, less a constant: (p log p - (1 + p) log(1 + p)) / 2."""
    share = (-at.entropy).exp()
    return (-share * at.entropy - (1 + share) * share.log1p()) / 2


def _temperature(logits: Tensor) -> float:
    top = logits[..., ::2, ::2].topk(2, dim=1).values
    margin = (top[:, 0] - top[:, 1]).median().item()
    return margin / USUAL_MARGIN if margin > LARGE_MARGIN else 1


@dataclass
class Missegment(Objective):
    labels: Tensor
    steering: PixelLoss = cross_entropy
    done: float = 0
    entropy: Tensor | None = None
    """The mean cross-entropy at the latest point."""

    temperature: float | None = None
    """Set at the first point. Scaling the logits changes no answer, so it must not stop the gradient."""

    def loss(self, output: Tensor, inputs: Tensor) -> Tensor:
        self.temperature = self.temperature or _temperature(output.detach())
        output = output if self.temperature == 1 else output / self.temperature
        scored, labels, answer = (
            self.labels >= 0,
            self.labels.clamp_min(0),
            output.detach().max(dim=1).indices,
        )
        entropy, count = F.cross_entropy(output, labels, reduction="none"), scored.sum().clamp_min(1)
        steering = (
            self.steering(Pixels(output, labels, answer == labels, entropy, self.done)) * scored
        ).sum()
        self.entropy = (entropy.detach() * scored).sum()[None] / count
        hits, true, given = class_counts(answer, self.labels, output.shape[1])
        quality = (hits / (true + given - hits))[true > 0].mean().nan_to_num(0)
        return SMOOTH_SHARE * self.entropy - quality + (steering - steering.detach()) / count

    def success(self, output: Tensor) -> Tensor:
        return ~(output.detach().max(dim=1).indices == self.labels).flatten(1).any(dim=1)
