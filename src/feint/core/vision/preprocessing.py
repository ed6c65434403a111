"""Resizing and cropping a photo for a model."""

import math
from dataclasses import dataclass

from PIL import Image
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Preprocessing:
    """How a photo is brought to a model's input size."""

    size: tuple[int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    squash: bool = False
    """Resize both sides, instead of keeping the photo's proportions."""

    def is_larger(self, height: int, width: int) -> bool:
        return height > self.size[0] or width > self.size[1]

    def photo(self, image: Image.Image) -> Image.Image:
        (height, width), top, left = self._window(image.height, image.width, self.crop_fraction)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size[1], top + self.size[0]))

    def batch(self, images: Tensor) -> Tensor:
        """The same for tensors, differentiably. Small images lose no border."""
        larger = self.is_larger(*images.shape[2:])
        scaled, top, left = self._window(
            images.shape[2], images.shape[3], self.crop_fraction if larger else 1
        )
        mode = "bicubic" if larger and self.interpolation != "bilinear" else "bilinear"
        images = F.interpolate(images, scaled, mode=mode, antialias=larger)
        images = images[..., top : top + self.size[0], left : left + self.size[1]]
        return images.clamp(0, 1) if mode == "bicubic" else images

    def _window(self, height: int, width: int, fraction: float) -> tuple[tuple[int, int], int, int]:
        rows, columns = (math.floor(side / fraction + 1e-6) for side in self.size)
        if not self.squash:
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        return (rows, columns), round((rows - self.size[0]) / 2), round((columns - self.size[1]) / 2)
