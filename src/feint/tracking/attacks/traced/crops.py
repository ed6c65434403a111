"""Finding which of a frame's pixels a crop shows, by cutting it from patterns that encode their position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.threats import LEVELS
from feint.core.vision.boxes import Box
from feint.tracking.attacks.traced.tracing import is_image

PERIOD = 64  # pixels; an 8-bit ramp tells the waves apart in frames of up to 8,000
MIN_AMPLITUDE = 0.75  # padding with the frame's mean colour follows the ramp, but not the waves
MIN_EXPLAINED = 0.7  # the share of the real crop's variance that the approximation must explain


@lru_cache(maxsize=1)
def patterns(width: int, height: int) -> list[np.ndarray]:
    """Black, white, and along each axis a ramp for the rough position and two waves for the exact one."""
    lines = [np.zeros((1, 1)), np.ones((1, 1))]
    for steps in (np.arange(width)[None], np.arange(height)[:, None]):
        phase = 2 * np.pi * steps / PERIOD
        lines += [steps / steps.size, (1 + np.sin(phase)) / 2, (1 + np.cos(phase)) / 2]
    levels = (np.rint(line * LEVELS).astype(np.uint8)[..., None] for line in lines)
    return [np.broadcast_to(line, (height, width, 3)).copy() for line in levels]


@dataclass
class Crop:
    """A first layer's input as a linear function of the frame, up to a constant."""

    shape: torch.Size
    image: bool
    grid: Tensor
    """(1, groups, places, 2): where each value is read, as `grid_sample` takes it."""
    mixing: Tensor
    """(groups, channels, 3): the weights of red, green and blue."""
    area: Box
    """The part of the frame that it shows."""
    blur: tuple[int, int]
    """The rows and columns of pixels that each value averages, if the resizing is antialiased."""

    def __call__(self, pixels: Tensor) -> Tensor:
        values = self.mixing @ _sampled(pixels.to(self.grid), self.grid, self.blur)
        return (values if self.image else values[:, 0].T).reshape(self.shape)


def fit(seen: Tensor, frame: Tensor, calibration: Sequence[Tensor]) -> Crop | None:
    """The crop that gave `seen` for a (1, 3, H, W) frame, and `calibration` for the patterns.

    None if no crop would: a stored template, for one, shows nothing of the frame.
    """
    if seen.ndim == 4 and not is_image(seen):
        return None
    black, white, *shown = (_grouped(each).mean(dim=1) for each in calibration)
    shares = [((each - black) / (white - black)).nan_to_num(0.5, 0.5, 0.5) for each in shown]
    height, width = frame.shape[2:]
    (x, across), (y, down) = _position(shares[:3], width), _position(shares[3:], height)
    inside = across & down
    if not inside.any():
        return None
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], dim=2)
    grid = grid.where(inside[..., None], -2)[None]  # beyond the frame, which samples as zero

    def centred(values: Tensor) -> Tensor:
        values = values * inside[:, None]
        mean = values.sum(dim=2, keepdim=True) / inside.sum(dim=1).clamp_min(1)[:, None, None]
        return ((values - mean) * inside[:, None]).double()

    (left, right), (top, bottom) = (map(float, each[inside].aminmax()) for each in (x, y))
    theirs, area = centred(_grouped(seen)), Box(left, top, right - left, bottom - top)

    def fitted(blur: tuple[int, int]) -> tuple[float, Crop]:
        ours = centred(_sampled(frame.to(grid), grid, blur))
        covariance = ours @ ours.mT
        # In a grey video nothing tells the channels apart, and the ridge shares the gain among them.
        ridge = (1e-5 * covariance.amax() + 1e-12) * torch.eye(3, device=grid.device)
        mixing = torch.linalg.solve(covariance + ridge, ours @ theirs.mT).mT
        crop = Crop(seen.shape, is_image(seen), grid, mixing.float(), area, blur)
        return float((theirs - mixing @ ours).square().sum()), crop

    # A sharp fit to an antialiased crop would give most of the pixels that it reads no gradient.
    blurs = dict.fromkeys([(1, 1), (_spacing(y, inside, seen, -2), _spacing(x, inside, seen, -1))])
    error, crop = min(map(fitted, blurs), key=lambda each: each[0])
    return crop if error <= (1 - MIN_EXPLAINED) * theirs.square().sum() else None


def _spacing(positions: Tensor, inside: Tensor, seen: Tensor, axis: int) -> int:
    """The pixels from one value of an image to the next, as the nearest odd number."""
    if not is_image(seen):
        return 1
    steps = positions.where(inside, torch.nan).view(-1, *seen.shape[2:]).diff(dim=axis).abs()
    return int(steps.nanmedian().nan_to_num(1)) | 1


def _grouped(values: Tensor) -> Tensor:
    """(groups, channels, places). An image's channels share their places; a flattened patch's do not."""
    return (
        values.flatten(2) if is_image(values) else values.reshape(-1, values.shape[-1]).T[:, None]
    ).float()


def _position(shares: Sequence[Tensor], length: int) -> tuple[Tensor, Tensor]:
    """The coordinate that each value shows, and whether it shows one at all."""
    ramp, sine, cosine = shares[0], 2 * shares[1] - 1, 2 * shares[2] - 1
    fine, rough = torch.atan2(sine, cosine) * (PERIOD / (2 * math.pi)), ramp * length
    position = fine + PERIOD * ((rough - fine) / PERIOD).round()
    agreed = (position - rough).abs() < 1 + 2 * length / LEVELS  # not where padding is blended in
    return position, agreed & (torch.hypot(sine, cosine) > MIN_AMPLITUDE)


def _sampled(pixels: Tensor, grid: Tensor, blur: tuple[int, int]) -> Tensor:
    """(groups, 3, places)."""
    for kernel in {(blur[0], 1), (1, blur[1])} - {(1, 1)}:
        pixels = F.avg_pool2d(pixels, kernel, 1, (kernel[0] // 2, kernel[1] // 2), count_include_pad=False)
    return F.grid_sample(pixels, grid, align_corners=False)[0].transpose(0, 1)
