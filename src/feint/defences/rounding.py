"""Defences that round detail away."""

from typing import Annotated

from PIL import Image
from pydantic import Field
from torch import Tensor

from feint.core.errors import InputError
from feint.core.io.images import as_jpeg
from feint.core.task import Defence
from feint.core.threats import LEVELS
from feint.defences.filters import blurred


class Jpeg(Defence):
    """Compress as a JPEG and decode again (Dziugaite et al. 2016)."""

    quality: Annotated[int, Field(ge=1, le=100)] = 75
    """The encoder's quality; lower removes more."""

    def transform(self, images: Tensor) -> Tensor:
        if images.shape[1] not in (1, 3):
            raise InputError(f"the jpeg defence needs grey or RGB images, not {images.shape[1]} channels")
        levels = (images * LEVELS).round_().clamp_(0, LEVELS).byte().permute(0, 2, 3, 1).contiguous().cpu()
        for pixels in levels.squeeze(3).numpy():
            pixels[:] = as_jpeg(Image.fromarray(pixels), self.quality)
        return levels.permute(0, 3, 1, 2).contiguous().to(images).div_(LEVELS)

    def stand_in(self, images: Tensor) -> Tensor:
        # JPEG keeps colour far more coarsely than brightness: budget spent on fine colour is wasted.
        if images.shape[1] != 3:
            return blurred(images, 0.5)
        red, green, blue = images.split(1, dim=1)
        luma = 0.299 * red + 0.587 * green + 0.114 * blue
        return blurred(luma, 0.5) + blurred(images - luma, 1.5)


class BitDepth(Defence):
    """Keep fewer bits of each value (Xu et al. 2018, arXiv:1704.01155)."""

    name = "bit-depth"

    bits: Annotated[int, Field(ge=1, le=8)] = 5
    """Bits per channel."""

    def transform(self, images: Tensor) -> Tensor:
        top = 2**self.bits - 1
        return (images * top).round_().div_(top)
