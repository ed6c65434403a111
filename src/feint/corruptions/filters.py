"""The filters and resamplings that several corruptions use."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.batches import max_abs, scaled_by
from feint.core.randomness import Dice


def uniform(dice: Dice, *shape: int) -> Tensor:
    """(B, *shape) in (-1, 1), with 16 bits: ten times sooner than torch draws, and alike on any device."""
    count = math.prod(shape)
    bits = np.stack([np.random.PCG64(seed).random_raw(-(-count // 4)) for seed in dice.seeds.tolist()])
    whole = torch.from_numpy(bits.view(np.int16))[:, :count].to(dice.device)
    return whole.float().add_(0.5).mul_(2**-15).view(-1, *shape)


def normal(dice: Dice, *shape: int) -> Tensor:
    return uniform(dice, *shape).erfinv_().mul_(math.sqrt(2))


def convolved(images: Tensor, kernel: Tensor, mode: str) -> Tensor:
    """With a symmetric kernel, by the FFT. `mode` is how NumPy would pad."""
    from scipy.fft import next_fast_len

    margins = [side // 2 for side in kernel.shape]
    wide = padded(images, margins, mode)
    size = [next_fast_len(side, real=True) for side in wide.shape[-2:]]
    product = torch.fft.rfft2(wide, size).mul_(torch.fft.rfft2(kernel.to(images), size))
    return torch.fft.irfft2(product, size)[
        ..., 2 * margins[0] : wide.shape[-2], 2 * margins[1] : wide.shape[-1]
    ]


def padded(images: Tensor, margins: Sequence[int], mode: str) -> Tensor:
    """Unlike torch's padding, a margin may be wider than the image."""
    if mode == "edge":
        return F.pad(images, (margins[1], margins[1], margins[0], margins[0]), "replicate")
    for axis, margin in zip((-1, -2), margins[::-1], strict=True):
        places = np.pad(np.arange(images.shape[axis]), margin, mode)  # type: ignore[call-overload]
        ends = torch.from_numpy(places).to(images.device).tensor_split([margin, len(places) - margin])
        images = torch.cat(
            [images.index_select(axis, ends[0]), images, images.index_select(axis, ends[2])], axis
        )
    return images


def bell(deviation: float, radius: int) -> Tensor:
    return (torch.arange(-radius, radius + 1) ** 2 / (-2 * deviation**2)).softmax(dim=0)


def gaussian(images: Tensor, deviation: float, mode: str = "edge") -> Tensor:
    """A narrow Gaussian blur, cut at three deviations."""
    radius = int(3 * deviation + 0.5)
    weights, wide = bell(deviation, radius).tolist(), padded(images, (radius, radius), mode)
    for axis in (-2, -1):
        total = wide.narrow(axis, 0, images.shape[axis]) * weights[0]
        for start, weight in enumerate(weights[1:], 1):
            total.add_(wide.narrow(axis, start, images.shape[axis]), alpha=weight)
        wide = total
    return wide


def enlarged(images: Tensor, factor: float) -> Tensor:
    """The centre, enlarged bilinearly to the images' own size."""
    sides = images.shape[-2:]
    height, width = (math.ceil(side / factor) for side in sides)
    top, left = (sides[0] - height) // 2, (sides[1] - width) // 2
    size = [max(round(side * factor), whole) for side, whole in zip((height, width), sides, strict=True)]
    centre = images[..., top : top + height, left : left + width]
    return F.interpolate(centre, size, mode="bilinear", align_corners=True)[..., : sides[0], : sides[1]]


def streaked(images: Tensor, radius: int, deviation: float, degrees: Tensor) -> Tensor:
    """In place, one-sided motion blur at each image's own angle."""
    half, (height, width) = bell(deviation, 2 * radius)[2 * radius :], images.shape[-2:]
    weights = (half / half.sum())[: int(3.5 * deviation)].tolist()  # the rest is under 0.3 of a level
    for total, angle in zip(images, degrees.deg2rad().tolist(), strict=True):
        source = padded(total, (len(weights),) * 2, "edge")
        total.mul_(weights[0])
        for step, weight in enumerate(weights[1:], 1):
            top, left = (
                len(weights) + math.ceil(step * along(angle) - 0.5) for along in (math.sin, math.cos)
            )
            total.add_(source[:, top : top + height, left : left + width], alpha=weight)
    return images


def plasma(dice: Dice, sides: Sequence[int], decay: float) -> Tensor:
    """A diamond-square height map in [0, 1] that wraps round, (B, 1, *sides)."""
    field, reach = torch.zeros(len(dice.seeds), 1, 1, 1, device=dice.device), 1.0
    levels = max((max(sides) - 1).bit_length(), 1)
    draws = uniform(dice, 4**levels)
    for side in (2**level for level in range(levels)):
        noise = (draws[:, side**2 : 4 * side**2] * reach).view(-1, 3, side, side).split(1, dim=1)
        across, down = field + field.roll(-1, 3), field + field.roll(-1, 2)
        centres = (across + across.roll(-1, 2)) / 4 + noise[0]
        tops = (across + centres + centres.roll(1, 2)) / 4 + noise[1]
        lefts = (down + centres + centres.roll(1, 3)) / 4 + noise[2]
        finer = field.new_empty(len(field), 1, 2 * side, 2 * side)
        for place, values in enumerate((field, tops, lefts, centres)):
            finer[..., place // 2 :: 2, place % 2 :: 2] = values
        field, reach = finer, reach / decay**2
    field -= field.amin(dim=(2, 3), keepdim=True)
    return scaled_by(field, max_abs(field))[..., : sides[0], : sides[1]]
