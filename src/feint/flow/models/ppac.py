"""PPAC (Wannenwetsch and Roth 2020, "Probabilistic Pixel-Adaptive Refinement Networks") on top of HD3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.core.engine.rewrites import recomputed
from feint.core.specs import IMAGENET
from feint.flow.fields import resize_flow
from feint.flow.models.zoo import Zoo

SIDE = 7  # of the refiner's kernels
RANGE = 4  # the largest residual that a level of HD3 can give, in its own pixels
TINY = 1e-20


class PixelAdaptive(nn.Module):
    """A normalised convolution that weighs each neighbour by its confidence and by how alike it looks."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 1, SIDE, SIDE))
        self.weight_normalization = nn.Parameter(torch.zeros(1, 1, SIDE, SIDE))
        self.bias = nn.Parameter(torch.zeros(2))

    def forward(self, flow: Tensor, guidance: Tensor, confidence: Tensor) -> Tensor:
        trusted = torch.cat([flow, torch.ones_like(confidence)], dim=1) * confidence
        around, trusted = (F.pad(values, [SIDE // 2] * 4) for values in (guidance, trusted))
        kernels = torch.cat([self.weight, self.weight, self.weight_normalization.exp()], dim=1).float()
        total = torch.zeros(())
        for dy in range(SIDE):
            rows = slice(dy, dy + flow.shape[2])
            # Recomputing each row for the backward pass saves gigabytes on a full-size frame.
            row = guidance, around[:, :, rows], trusted[:, :, rows], kernels[:, :, dy]
            total = total + recomputed(_row_sum, *row)
        return total[:, :2] / total[:, 2:].clamp_min(TINY) + self.bias[:, None, None]


def _row_sum(guidance: Tensor, around: Tensor, trusted: Tensor, kernels: Tensor) -> Tensor:
    total = torch.zeros(())
    for dx in range(SIDE):
        columns = slice(dx, dx + guidance.shape[3])
        similarity = ((around[..., columns] - guidance).square().sum(dim=1, keepdim=True) / -2).exp()
        total = total + kernels[:, :, dx, None, None] * similarity * trusted[..., columns]
    return total


def _branch(a: int, b: int, c: int, d: int) -> nn.Sequential:
    first, second, third = (nn.Conv2d(*widths, 5, padding=2) for widths in ((a, b), (b, c), (c, d)))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


class Refiner(nn.Module):
    """Flow, HD3's five log-probabilities and the normalised first frame, to a sharper flow."""

    def __init__(self) -> None:
        super().__init__()
        self.network_guidance = _branch(3, 15, 15, 10)
        self.network_prob = _branch(5, 5, 5, 2)
        self.layers_joint = nn.ModuleList([PixelAdaptive(), PixelAdaptive()])

    def forward(self, flow: Tensor, log_probabilities: Tensor, image: Tensor) -> Tensor:
        guides = self.network_guidance(image).float().chunk(2, dim=1)
        confidences = self.network_prob(log_probabilities).float().sigmoid().chunk(2, dim=1)
        for layer, guidance, confidence in zip(self.layers_joint, guides, confidences, strict=True):
            flow = layer(flow, guidance, confidence)
        return flow


def flow_and_confidence(
    logits: Sequence[Tensor], flows: Sequence[Tensor], size: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """HD3's flow at `size`, and the log-probability that each level gave the residual that it added.

    The levels run from coarse to fine, and each one's flow is in its own pixels.
    """
    before, chosen = torch.zeros(()), []
    for level_logits, level_flow in zip(logits, flows, strict=True):
        flow = resize_flow(level_flow.float(), size, align_corners=True)
        scale = flow.new_tensor([level_flow.shape[3] / size[1], level_flow.shape[2] / size[0]])
        dx, dy = (
            ((flow - before) * scale[:, None, None]).clamp(-RANGE, RANGE).round().long() + RANGE
        ).unbind(1)
        channel = ((2 * RANGE + 1) * dy + dx)[:, None]
        chosen.append(recomputed(_log_probability, level_logits.float(), channel))
        before = flow
    return before, torch.cat(chosen, dim=1)


def _log_probability(logits: Tensor, channel: Tensor) -> Tensor:
    logits = F.interpolate(logits, channel.shape[2:], mode="bilinear", align_corners=True)
    return logits.softmax(dim=1).gather(1, channel).clamp_min(TINY).log()


class Ppac(Zoo):
    def __init__(self, hd3: nn.Module, refiner: Refiner) -> None:
        super().__init__(nn.ModuleDict({"hd3": hd3, "refinement_net": refiner}))

    def _one(self, first: Tensor, second: Tensor) -> Tensor:
        hd3: Any = self.network.hd3
        mode, hd3.training = hd3.training, True  # on the top module alone, this only adds outputs
        try:
            levels = hd3(self.inputs(first, second))
        finally:
            hd3.training = mode
        flows = [flow / 2 ** (hd3.downsample - level) for level, flow in enumerate(levels["ms_pred"])]
        flow, log_probabilities = flow_and_confidence(levels["ms_prob"], flows, first.shape[2:])
        mean, deviation = first.new_tensor(IMAGENET)[..., None, None]
        return self.network.refinement_net(flow, log_probabilities, (first - mean) / deviation)
