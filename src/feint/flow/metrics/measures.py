"""What a flow says about collisions, and how it compares with the truth."""

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.flow.fields import length

HORIZON = 100
"""The longest time to collision that is told apart, in frames: 10 s on KITTI."""


def accuracy(flow: Tensor, truth: Tensor) -> tuple[float, float]:
    """EPE and Fl-all over the pixels with ground truth. An outlier is off by over 3 px and over 5%."""
    valid = truth.isfinite().all(dim=1)
    error, size = length(flow - truth)[valid], length(truth)[valid]
    return error.mean().item(), ((error > 3) & (error > 0.05 * size)).float().mean().item()


def expansion(flow: Tensor) -> Tensor:
    """How much each pixel's surroundings grow between the frames, (B, H, W).

    From the affine map that best fits each 3 x 3 window (Yang and Ramanan 2020, "Upgrading Optical Flow to
    3D Scene Flow through Optical Expansion"), without their learned correction.
    """
    along_x = F.avg_pool2d(flow[..., 2:] - flow[..., :-2], (3, 1), stride=1) / 2
    along_y = F.avg_pool2d(flow[..., 2:, :] - flow[..., :-2, :], (1, 3), stride=1) / 2
    area = (1 + along_x[:, 0]) * (1 + along_y[:, 1]) - along_x[:, 1] * along_y[:, 0]
    return F.pad(area.abs().sqrt().clamp(0.5, 2), [1] * 4, mode="replicate")


def time_to_collision(flow: Tensor) -> Tensor:
    """In frames, (B, H, W). What recedes, or is further off than `HORIZON`, gets `HORIZON`."""
    return 1 / (1 - 1 / expansion(flow)).clamp_min(1 / HORIZON)


def collision_errors(flow: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Per pixel: the relative error in time to collision, and 1e4 times that in log motion in depth."""
    relative = time_to_collision(flow) / time_to_collision(reference) - 1
    return relative.abs(), 1e4 * torch.log(expansion(flow) / expansion(reference)).abs()
