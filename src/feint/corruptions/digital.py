"""What processing and compression do."""

import io
from collections.abc import Callable, Sequence
from typing import Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.transform import Scene
from feint.core.io.images import to_image, to_tensor
from feint.core.randomness import Dice
from feint.corruptions.base import CORRUPTIONS, Corruption
from feint.corruptions.filters import bell, convolved

SMOOTH_CELLS = 3  # a deviation of the elastic field spans at least this many cells of its grid


@CORRUPTIONS.add
class Contrast(Corruption):
    """Values drawn towards each colour's mean."""

    by_severity = (0.4, 0.3, 0.2, 0.1, 0.05)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        return images.lerp_(images.mean(dim=(2, 3), keepdim=True), 1 - self.strength)


@CORRUPTIONS.add
class Elastic(Corruption):
    """A slight shear, and smooth local shifts."""

    by_severity = ((2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02))

    local: bool = False
    """Only shifts of a few pixels, so that boxes and masks stay true. The default outside classification."""

    def for_positions(self) -> Self:
        return self if "local" in self.model_fields_set else self.with_options({"local": True})

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        sides = height, width = images.shape[2:]
        # ImageNet-C's constants are times 244 pixels for an image of 224.
        gain, deviation, jitter = (each * min(sides) * 244 / 224 for each in self.strength)
        if self.local:
            gain, deviation, jitter = (
                (12.5, 16.25, 21.25, 25, 30)[self.severity - 1] * height / 200,
                min(sides) / 100,
                0,
            )
        shifts = _smooth_noise(scene.dice, sides, deviation) * gain
        corners = images.new_tensor([[1, 1, 1], [1, -1, 1], [-1, -1, 1]]) * (min(sides) / 3)
        moved = corners + F.pad(scene.dice.child("affine").uniform(3, 2) * 2 - 1, (0, 1)) * jitter
        across, down = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
        places = torch.stack([shifts[:, 0] + across, shifts[:, 1] + down[:, None]], dim=-1).flatten(1, 2)
        back = torch.linalg.solve(moved, corners[:, :2].expand(len(moved), -1, -1)) / images.new_tensor(
            [width / 2, height / 2]
        )
        grid = torch.baddbmm(back[:, 2:] * (min(sides) / 3), places, back[:, :2])
        return F.grid_sample(images, grid.unflatten(1, sides), padding_mode="reflection", align_corners=False)


def _smooth_noise(dice: Dice, sides: Sequence[int], deviation: float) -> Tensor:
    """Uniform noise under a Gaussian blur, (B, 2, *sides). A wide blur is made on a coarse grid."""
    cell = max(int(deviation / SMOOTH_CELLS), 1)
    noise = dice.uniform(2, *(max(round(side / cell), 1) for side in sides)).mul_(2).sub_(1) / cell
    weights = bell(deviation / cell, int(3 * deviation / cell + 0.5))
    smooth = convolved(noise, weights.outer(weights), "symmetric")
    return smooth if cell == 1 else F.interpolate(smooth, tuple(sides), mode="bilinear")


def _by_pillow(images: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    if images.shape[1] not in (1, 3):
        return _by_pillow(images.flatten(0, 1)[:, None], change).view_as(images)
    return torch.stack([to_tensor(change(to_image(image))) for image in images]).to(images.device)


@CORRUPTIONS.add
class Pixelate(Corruption):
    """A lower resolution."""

    by_severity = (0.6, 0.5, 0.4, 0.3, 0.25)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        height, width = (max(int(side * self.strength), 1) for side in images.shape[2:])
        return _by_pillow(
            images,
            lambda image: image.resize((width, height), Image.Resampling.BOX).resize(
                image.size, Image.Resampling.NEAREST
            ),
        )


@CORRUPTIONS.add
class Jpeg(Corruption):
    """Strong JPEG compression."""

    by_severity = (25, 18, 15, 10, 7)

    def transform(self, images: Tensor, scene: Scene) -> Tensor:
        def compressed(image: Image.Image) -> Image.Image:
            image.save(buffer := io.BytesIO(), "JPEG", quality=self.strength)
            return Image.open(buffer)

        return _by_pillow(images, compressed)
