"""Scores that might give an attack away. They see only the pair under test; higher is more suspicious."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.flow.fields import blur, mean_over, warp

DETECTORS = {
    "warping_score": "Warping error",
    "gaussian_score": "Gaussian detector",
    "median_score": "Median detector",
}


def detector_scores(frames: Tensor, flow: Tensor, estimate: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """`frames` is (1, 2, 3, H, W), and `flow` is what `estimate` gave for it."""
    seen, inside = warp(frames[:, 1], flow)
    scores = [mean_over((frames[:, 0] - seen).abs().mean(dim=1), inside)]
    scores += [
        (estimate(smooth(frames[0])[None]) - flow).abs().sum(dim=1).mean() for smooth in (blur, _median)
    ]
    return {name: score.item() for name, score in zip(DETECTORS, scores, strict=True)}


def _median(images: Tensor) -> Tensor:
    windows = F.pad(images, [1] * 4, mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return torch.median(windows.flatten(4), dim=4).values
