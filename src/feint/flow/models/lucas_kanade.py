"""A classical estimator that needs no weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.flow.fields import blur, resize_flow, warp

COARSEST = 8  # the least side of a level, in pixels


class LucasKanade(nn.Module):
    """Coarse-to-fine Lucas-Kanade, differentiable throughout.

    Each pixel takes the flow that best explains the brightness in its window. Where the window has too
    little texture to decide, `damping` keeps the flow at the mean of its neighbours'.
    """

    def __init__(self, iterations: int = 2, window: int = 9, damping: float = 1e-4) -> None:
        super().__init__()
        self.iterations, self.window, self.damping = iterations, window, damping

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        levels = [torch.stack([first.mean(dim=1), second.mean(dim=1)], dim=1)]
        while min(levels[-1].shape[2:]) >= 2 * COARSEST:
            halved = [(side + 1) // 2 for side in levels[-1].shape[2:]]
            levels.append(F.interpolate(blur(levels[-1]), halved, mode="bilinear"))
        flow = torch.zeros_like(levels[-1])
        for level in reversed(levels):
            flow = resize_flow(flow, level.shape[2:])
            for _ in range(self.iterations):
                flow = self._improve(level, flow)
        return flow

    def _improve(self, level: Tensor, flow: Tensor) -> Tensor:
        seen, inside = warp(level[:, 1:], flow)
        first, seen = level[:, 0], seen[:, 0]
        dy, dx = (slope * inside for slope in torch.gradient((first + seen) / 2, dim=(1, 2)))
        u, v = flow.unbind(1)
        explained = dx * u + dy * v + first - seen
        terms = torch.stack([dx * dx, dx * dy, dy * dy, dx * explained, dy * explained, u, v], dim=1)
        xx, xy, yy, x, y, u, v = self._window_mean(terms).unbind(1)
        xx, yy, x, y = xx + self.damping, yy + self.damping, x + self.damping * u, y + self.damping * v
        return torch.stack([yy * x - xy * y, xx * y - xy * x], dim=1) / (xx * yy - xy * xy)[:, None]

    def _window_mean(self, values: Tensor) -> Tensor:
        reach = self.window // 2
        values = F.pad(values, [reach] * 4, mode="replicate")
        box = values.new_full((values.shape[1], 1, 1, 2 * reach + 1), 1 / (2 * reach + 1))
        with torch.autocast(values.device.type, enabled=False):  # the equations are too close to singular
            return F.conv2d(F.conv2d(values, box, groups=len(box)), box.mT, groups=len(box))
