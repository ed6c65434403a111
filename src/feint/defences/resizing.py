"""Defences that resample each image at a random scale."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from feint.core.parts import Number
from feint.core.task import Defence


class RandomResize(Defence):
    """Shrink by a random factor and enlarge again, so that boxes and flow stay where they are."""

    name = "random-resize"
    differentiable = True

    amount: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """The most by which an image shrinks."""

    def transform(self, images: Tensor) -> Tensor:
        scale, shift = self._placement(images)
        shrunk = _resampled(images, 1 / scale, -shift / scale, "border")
        return _resampled(shrunk, scale, shift, "border")

    def _placement(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's scale, (B, 1), and a centre that keeps it inside a frame spanning [-1, 1], (B, 2)."""
        draws = torch.rand(len(images), 3, device=images.device)
        scale = 1 - self.amount * draws[:, :1]
        return scale, (1 - scale) * (2 * draws[:, 1:] - 1)


class RandomResizeAndPad(RandomResize):
    """Shrink by a random factor and place at random on black (Xie et al. 2018, arXiv:1711.01991)."""

    name = "random-resize"

    def transform(self, images: Tensor) -> Tensor:
        scale, shift = self._placement(images)
        return _resampled(images, 1 / scale, -shift / scale, "zeros")


def _resampled(images: Tensor, scale: Tensor, shift: Tensor, outside: str) -> Tensor:
    """Each output pixel at p is read from ``scale * p + shift``."""
    matrices = torch.cat([torch.diag_embed(scale.expand(-1, 2)), shift[..., None]], dim=2)
    grid = F.affine_grid(matrices.to(images.dtype), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=outside, align_corners=False).clamp_max(1)
