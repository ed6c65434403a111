"""Defences that filter each pixel with its neighbours."""

import math
from collections.abc import Callable
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional as F

from feint.core.parts import Number
from feint.core.task import Defence

WINDOW_VALUES = 2**22  # bounds the memory of a median's unfolded windows


class Median(Defence):
    """Replace each value by the median of its window (Xu et al. 2018, arXiv:1704.01155)."""

    differentiable = True

    size: Annotated[int, Field(ge=3, le=9)] = 3
    """The window's side in pixels."""

    @field_validator("size")
    @classmethod
    def _odd(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError(f"a window needs a middle pixel; use {size - 1} or {size + 1}")
        return size

    def transform(self, images: Tensor) -> Tensor:
        if self.size == 3:
            return _median_of_nine(_padded(images, 1))
        planes = _padded(images, self.size // 2).flatten(0, 1)
        at_once = max(WINDOW_VALUES // (planes[0].numel() * self.size**2), 1)
        windows = (part.unfold(1, self.size, 1).unfold(2, self.size, 1) for part in planes.split(at_once))
        return torch.cat([window.flatten(3).median(dim=3).values for window in windows]).view_as(images)


class Gaussian(Defence):
    """Blur with a Gaussian."""

    differentiable = True

    sigma: Annotated[Number, Field(gt=0, le=10)] = 1.0
    """The standard deviation in pixels."""

    def transform(self, images: Tensor) -> Tensor:
        return blurred(images, self.sigma).clamp_max(1)


class Denoise(Defence):
    """Minimise total variation, by Chambolle's method (Guo et al. 2018, arXiv:1711.00117)."""

    weight: Annotated[Number, Field(gt=0, le=10)] = 0.1
    """Higher flattens more."""

    def transform(self, images: Tensor) -> Tensor:
        from skimage.restoration import denoise_tv_chambolle

        return _each(images, lambda image: denoise_tv_chambolle(image, self.weight, channel_axis=0))

    def stand_in(self, images: Tensor) -> Tensor:
        return blurred(images, math.sqrt(10 * self.weight))


class Contrast(Defence):
    """Equalise brightness tile by tile, with limited contrast (CLAHE)."""

    limit: Annotated[Number, Field(gt=0, le=1)] = 0.01
    """The share of a tile's pixels that one histogram bin may hold; higher gives more contrast."""

    def transform(self, images: Tensor) -> Tensor:
        from skimage.exposure import equalize_adapthist

        # Scaling the channels together is what a round trip through HSV does, at a third of the cost.
        value = images.amax(dim=1, keepdim=True).clamp(0, 1)
        equalised = _each(value, lambda plane: equalize_adapthist(plane[0], clip_limit=self.limit)[None])
        return torch.where(value > 0, images / value, 1).mul_(equalised).clamp_(0, 1)


class Lowpass(Defence):
    """Remove high spatial frequencies with a Butterworth filter."""

    differentiable = True

    cutoff: Annotated[Number, Field(gt=0, le=1)] = 0.5
    """The frequency whose amplitude is halved, as a share of the highest that the pixels can hold."""

    def transform(self, images: Tensor) -> Tensor:
        margin = 8  # keeps opposite edges from bleeding into each other
        padded = _padded(images, margin)
        height, width = padded.shape[2:]
        rows = torch.fft.fftfreq(height, device=images.device)[:, None]
        columns = torch.fft.rfftfreq(width, device=images.device)
        gain = 1 / (1 + (torch.hypot(rows, columns) / (self.cutoff / 2)) ** 8)
        filtered = torch.fft.irfft2(torch.fft.rfft2(padded) * gain, (height, width))
        return filtered[..., margin:-margin, margin:-margin].clamp(0, 1)


def _each(images: Tensor, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """A NumPy filter of (C, H, W) applied image by image, so none depends on its batch."""
    changed = np.stack([change(image) for image in images.detach().cpu().numpy()])
    return torch.from_numpy(changed).to(images).clamp_(0, 1)


def _padded(images: Tensor, margin: int) -> Tensor:
    return F.pad(images, [margin] * 4, mode="replicate")


def blurred(images: Tensor, sigma: float) -> Tensor:
    """One pass along each axis, with every plane as a channel: several times faster than torchvision's."""
    reach = min(math.ceil(3 * sigma), min(images.shape[2:]) - 1)  # a mirrored border must fit the image
    bell = torch.arange(-reach, reach + 1).to(images).div_(sigma).square_().div_(-2).softmax(dim=0)
    planes = F.pad(images, [reach] * 4, mode="reflect").flatten(0, 1)
    count = len(planes)
    planes = F.conv2d(planes, bell.expand(count, 1, 1, -1), groups=count)
    return F.conv2d(planes, bell[:, None].expand(count, 1, -1, 1), groups=count).view(images.shape)


def _median_of_nine(padded: Tensor) -> Tensor:
    """Sorting columns once serves three windows each; many times faster than a general median filter."""

    def thirds(values: Tensor, axis: int) -> list[Tensor]:
        return [values.narrow(axis, start, values.shape[axis] - 2) for start in range(3)]

    def least(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a.minimum(b).minimum(c)

    def middle(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a.minimum(b).maximum(a.maximum(b).minimum(c))

    def greatest(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return a.maximum(b).maximum(c)

    low, mid, high = (pick(*thirds(padded, 2)) for pick in (least, middle, greatest))
    return middle(greatest(*thirds(low, 3)), middle(*thirds(mid, 3)), least(*thirds(high, 3)))
