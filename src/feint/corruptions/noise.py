"""Sensor noise, which is new in every frame."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.transform import Scene
from feint.core.threats import LEVELS
from feint.corruptions.base import CORRUPTIONS, Corruption
from feint.corruptions.filters import normal, uniform

QUANTILES = 2**11


@CORRUPTIONS.add
class GaussianNoise(Corruption):
    """Noise of the same deviation on every value."""

    name, by_severity = "gaussian-noise", (0.08, 0.12, 0.18, 0.26, 0.38)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        return images.add_(normal(scene.dice.child(scene.frame), *images.shape[1:]), alpha=self.strength)


@cache
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """For each grey level and quantile, the count. Looking it up is five times quicker than drawing it."""
    means = torch.arange(LEVELS + 1, dtype=torch.float64)[:, None] * photons / LEVELS
    below = torch.special.gammaincc(torch.arange(1, photons + 1), means)  # P(count < k); more is white
    quantiles = ((torch.arange(QUANTILES, dtype=torch.float64) + 0.5) / QUANTILES).repeat(LEVELS + 1, 1)
    return torch.searchsorted(below, quantiles).byte().flatten().to(device)


@CORRUPTIONS.add
class ShotNoise(Corruption):
    """The Poisson noise of counting few photons."""

    name, by_severity = "shot-noise", (60, 25, 12, 5, 3)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        draws = uniform(scene.dice.child(scene.frame), *images.shape[1:]).add_(1).mul_(QUANTILES / 2).floor_()
        places = draws.add_(images.mul_(LEVELS).round_(), alpha=QUANTILES).int().flatten()
        counts = _poisson_quantiles(self.strength, images.device).index_select(0, places)
        return counts.view(images.shape).float().div_(self.strength)


@CORRUPTIONS.add
class ImpulseNoise(Corruption):
    """Values that turn black or white."""

    name, by_severity = "impulse-noise", (0.03, 0.06, 0.09, 0.17, 0.27)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        draws = uniform(scene.dice.child(scene.frame), *images.shape[1:])
        return images.add_(F.hardshrink(draws, 1 - self.strength), alpha=2)  # beyond +-1 in the two tails
