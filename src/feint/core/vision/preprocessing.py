"""Resizing and cropping a photo for a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

MAX_ASPECT = 16
"""A longer picture is cut to these proportions first; enlarging all of it could exhaust memory."""


@dataclass(frozen=True)
class Preprocessing:
    """How a photo is brought to a model's input size."""

    size: tuple[int, int]
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    squash: bool = False
    """Resize both sides, instead of keeping the photo's proportions."""
    library: Callable[[Image.Image], Image.Image] | None = field(default=None, compare=False)
    """The checkpoint's own resizing and cropping, which photos then go through."""

    def at(self, size: tuple[int, int]) -> "Preprocessing":
        return self if size == self.size else replace(self, size=size, library=None)

    def is_larger(self, height: int, width: int) -> bool:
        return height > self.size[0] or width > self.size[1]

    def photo(self, image: Image.Image) -> Image.Image:
        down, across = self._excess(image.height, image.width)
        if down or across:
            image = image.crop((across, down, image.width - across, image.height - down))
        if self.library is not None:
            return self.library(image)
        (height, width), top, left = self._window(image.height, image.width, self.crop_fraction)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return image.crop((left, top, left + self.size[1], top + self.size[0]))

    def batch(self, images: Tensor) -> Tensor:
        """The same for tensors, differentiably. Small images lose no border."""
        larger = self.is_larger(*images.shape[2:])
        down, across = self._excess(*images.shape[2:])
        images = images[..., down : images.shape[2] - down, across : images.shape[3] - across]
        scaled, top, left = self._window(
            images.shape[2], images.shape[3], self.crop_fraction if larger else 1
        )
        mode = "bicubic" if larger and self.interpolation != "bilinear" else "bilinear"
        images = F.interpolate(images, scaled, mode=mode, antialias=larger)
        # Negative margins crop. A crop fraction over 1 leaves a black border.
        images = F.pad(images, (-left, left + self.size[1] - scaled[1], -top, top + self.size[0] - scaled[0]))
        return images.clamp(0, 1) if mode == "bicubic" else images

    def _excess(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns at each end that no central crop can reach."""
        longest = max(height, width) if self.squash else MAX_ASPECT * min(height, width)
        return max(height - longest, 0) // 2, max(width - longest, 0) // 2

    def _window(self, height: int, width: int, fraction: float) -> tuple[tuple[int, int], int, int]:
        rows, columns = (math.floor(side / fraction + 1e-6) for side in self.size)
        if not self.squash:
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        spare = rows - self.size[0], columns - self.size[1]
        top, left = (round(extra / 2) if extra > 0 else -(-extra // 2) for extra in spare)
        return (rows, columns), top, left


def probe_photo(height: int, width: int) -> Tensor:
    """Smooth waves that differ in each channel and direction, so that any crop, flip or swap shows."""
    down, across = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    return (
        torch.stack([13 * across + 2 * down, 11 * down - 3 * across + 1, 7 * (down + across) + 2]).sin() / 2
        + 0.5
    )
