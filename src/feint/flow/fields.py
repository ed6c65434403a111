"""Arithmetic on flow fields: (B, 2, H, W) in pixels, u to the right and v down."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pixel_grid(like: Tensor) -> Tensor:
    """Each pixel's own x and y in float32, (1, 2, H, W)."""
    rows, columns = (torch.arange(side, device=like.device).float() for side in like.shape[-2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))[None]


def length(flow: Tensor) -> Tensor:
    """(B, H, W). A vector of zero length has no gradient, so add `NUDGE` before differentiating."""
    return torch.hypot(*flow.unbind(1))


def mean_over(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of (B, H, W) values where `mask` holds, (B,); zero where it holds nowhere."""
    return values.where(mask, 0).sum((1, 2)) / mask.sum((1, 2)).clamp_min(1)


def warp(image: Tensor, flow: Tensor) -> tuple[Tensor, Tensor]:
    """`image` read at p + flow(p), and whether that lies inside it, (B, H, W)."""
    last = flow.new_tensor([flow.shape[3] - 1, flow.shape[2] - 1])
    places = (pixel_grid(flow) + flow).permute(0, 2, 3, 1)
    seen = F.grid_sample(image, 2 * places / last.clamp_min(1) - 1, padding_mode="border", align_corners=True)
    return seen, ((places >= 0) & (places <= last)).all(dim=3)


def resize_flow(flow: Tensor, size: tuple[int, ...], *, align_corners: bool = False) -> Tensor:
    """Flow on a grid of another height and width, in that grid's pixels."""
    scale = flow.new_tensor([size[1] / flow.shape[3], size[0] / flow.shape[2]])
    return F.interpolate(flow * scale[:, None, None], size, mode="bilinear", align_corners=align_corners)


def blur(images: Tensor) -> Tensor:
    """The 3 x 3 binomial filter, with replicated borders."""
    padded = F.pad(images, [1] * 4, mode="replicate")
    rows = padded[:, :, :-2] + padded[:, :, 2:] + 2 * padded[:, :, 1:-1]
    return (rows[..., :-2] + rows[..., 2:] + 2 * rows[..., 1:-1]) / 16
