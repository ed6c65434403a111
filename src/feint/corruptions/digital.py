"""What processing and compression do."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from feint.core.attacks.transform import Scene
from feint.core.io.images import as_jpeg
from feint.core.randomness import Dice
from feint.core.threats import LEVELS
from feint.corruptions.base import CORRUPTIONS, Corruption
from feint.corruptions.filters import gaussian, uniform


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
        across, down = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
        x, y = shifts[:, 0].add_(across), shifts[:, 1].add_(down[:, None])
        if jitter:
            corners = images.new_tensor([[1, 1], [1, -1], [-1, -1]]).expand(len(x), 3, 2) * (min(sides) / 3)
            moved = F.pad(corners + uniform(scene.dice.child("affine"), 3, 2) * jitter, (0, 1), value=1)
            back = torch.linalg.solve(moved, corners)[..., None, None]
            x, y = (x * each[:, 0] + y * each[:, 1] + each[:, 2] for each in back.unbind(2))
        grid = torch.stack([x.mul_(2 / width), y.mul_(2 / height)], dim=1).permute(0, 2, 3, 1)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _smooth_noise(dice: Dice, sides: Sequence[int], deviation: float) -> Tensor:
    """Uniform noise under a Gaussian blur, (B, 2, *sides). A wide blur is made on a coarse grid."""
    cell = max(int(deviation / 3), 1)
    noise = uniform(dice, 2, *(max(round(side / cell), 1) for side in sides)).div_(cell)
    smooth = gaussian(noise, deviation / cell, "symmetric")
    return smooth if cell == 1 else F.interpolate(smooth, tuple(sides), mode="bilinear")


def _by_pillow(images: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    if images.shape[1] not in (1, 3):
        return _by_pillow(images.flatten(0, 1)[:, None], change).view_as(images)
    planes = images.mul_(LEVELS).add_(0.5).int().byte().cpu().numpy()
    for image in planes:  # Pillow interleaves colours far sooner than torch does
        merged = Image.merge("RGB" if len(image) == 3 else "L", list(map(Image.fromarray, image)))
        image[:] = change(merged).split()
    return torch.from_numpy(planes).to(images).div_(LEVELS)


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
        return _by_pillow(images, lambda image: as_jpeg(image, self.strength))
