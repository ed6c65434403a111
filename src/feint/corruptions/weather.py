"""Weather. Fog and frost stay as they are from frame to frame, and the same snowflakes fall on."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.transform import Scene
from feint.core.batches import l2_norm, scaled_by, spread
from feint.core.randomness import Dice
from feint.corruptions.base import CORRUPTIONS, Corruption
from feint.corruptions.filters import enlarged, normal, plasma, streaked, uniform

FROST_COLOUR = (0.52, 0.61, 0.65)
CRYSTAL_LENGTH = 13
FRACTAL_VALUES = 1_300_000  # the coarse levels of a height map cost the same for any batch


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(dim=1, keepdim=True)
    return (0.299 * images[:, 0]).add_(images[:, 1], alpha=0.587).add_(images[:, 2], alpha=0.114)[:, None]


@CORRUPTIONS.add
class Snow(Corruption):
    """Falling flakes before a whitened scene."""

    by_severity = (
        (0.1, 3, 0.5, 10, 4, 0.8),
        (0.2, 2, 0.5, 12, 4, 0.7),
        (0.55, 4, 0.9, 12, 8, 0.7),
        (0.55, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 2.5, 0.85, 12, 12, 0.55),
    )

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        mean, zoom, cut, radius, deviation, kept = self.strength
        flakes = enlarged(normal(scene.dice, 1, *images.shape[2:]).mul_(0.3).add_(mean), zoom)
        flakes = F.threshold(flakes, cut, 0).clamp_max_(1)
        flakes = streaked(flakes, radius, deviation, scene.dice.child("angle").uniform() * 90 - 135)
        flakes = (flakes + flakes.flip(2, 3)).roll(scene.frame * radius, 2)
        return images.maximum(1.5 * _grey(images) + 0.5).lerp_(images, kept).add_(flakes)


@CORRUPTIONS.add
class Frost(Corruption):
    """Ice on the lens: a generated stand-in for ImageNet-C's photographs of it."""

    by_severity = ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))
    cached_values = FRACTAL_VALUES

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        dice, sides, (kept, added) = scene.dice, images.shape[2:], self.strength
        draws = uniform(dice.child("shape"), 2) / 2 + 0.5
        ice = _standardised(plasma(dice, sides, 1.5)).add_(_standardised(_crystals(dice, *sides)), alpha=0.87)
        # The photographs' brightness runs from 0.35 to 0.81, and their deviation from 0.07 to 0.17.
        ice = _standardised(ice) * spread(0.07 + 0.1 * draws[:, -1], ice) + spread(
            0.46 * draws[:, -2] - 0.23, ice
        )
        colour = images.new_tensor(FROST_COLOUR).view(1, 3, 1, 1)
        return images.mul_(kept).add_(
            (ice + (colour if images.shape[1] == 3 else colour.mean())).clamp_(0, 1), alpha=added
        )


def _crystals(dice: Dice, height: int, width: int) -> Tensor:
    """Short streaks that fade, in three directions, (B, 1, H, W)."""
    angles = uniform(dice.child("angles"), 3, 1, 1) * math.pi
    starts = uniform(dice.child("specks"), 3, height * width // 100 + 1, 1).add_(1).mul_(height * width / 2)
    steps = torch.arange(CRYSTAL_LENGTH, device=starts.device)
    places = starts.long() + ((steps * angles.sin()).round() * width + (steps * angles.cos()).round()).long()
    weights = torch.exp(steps**2 / -50).expand_as(places).flatten(1)
    field = starts.new_zeros(len(starts), height * width)
    return field.scatter_add_(1, places.flatten(1) % (height * width), weights).view(-1, 1, height, width)


def _standardised(maps: Tensor) -> Tensor:
    maps = maps - maps.mean(dim=(1, 2, 3), keepdim=True)
    return scaled_by(maps, l2_norm(maps) / maps[0].numel() ** 0.5)


@CORRUPTIONS.add
class Fog(Corruption):
    """Patchy fog."""

    by_severity = ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))
    cached_values = FRACTAL_VALUES

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        (density, decay), top = self.strength, images.amax(dim=(1, 2, 3), keepdim=True)
        return images.add_(plasma(scene.dice, images.shape[2:], decay), alpha=density).mul_(
            top / (top + density)
        )


@CORRUPTIONS.add
class Brightness(Corruption):
    """Glare: a higher value in HSV."""

    by_severity = (0.1, 0.2, 0.3, 0.4, 0.5)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        value = images.add_(1e-9).amax(dim=1, keepdim=True)  # so that black turns grey
        return images.mul_((value + self.strength).clamp_max_(1).div_(value))
