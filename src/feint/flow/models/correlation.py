"""RAFT's correlation pyramid, with a lookup that is cheap to differentiate."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class Pyramid:
    """How well each feature of the first frame matches every place in the second, at several scales.

    It gives the values of torchvision's ``CorrBlock``. Features are pooled before they are multiplied
    instead of after, and all lookups add their gradients into one tensor instead of one each.
    """

    def __init__(self, first: Tensor, second: Tensor, levels: int, radius: int) -> None:
        pooled = [second]
        for _ in range(levels - 1):
            pooled.append(F.avg_pool2d(pooled[-1], 2))
        places = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in pooled], dim=1)
        features = first.permute(0, 2, 3, 1).flatten(1, 2) * first.shape[1] ** -0.5
        self.outside = places.shape[1]  # an extra place that matches nothing
        self.volume = features @ F.pad(places, [0, 0, 0, 1]).mT
        self.rows = torch.arange(0, self.volume.numel(), self.outside + 1, device=first.device)
        self.rows = self.rows.view(len(first), -1, 1)

        def per_level(values: list[Any]) -> Tensor:
            return torch.tensor(values, device=first.device)[..., None]

        self.sides = per_level([[level.shape[3], level.shape[2]] for level in pooled])
        areas = self.sides.prod(dim=1)
        self.starts = areas.cumsum(0) - areas
        self.scales = per_level([[0.5**level] for level in range(levels)])
        self.offsets = torch.arange(-radius, radius + 2, device=first.device)

    def look_up(self, places: Tensor) -> Tensor:
        """The matches in a window round each of `places` (B, 2, H, W), as (B, levels * side**2, H, W)."""
        centres = places.flatten(2).mT[:, :, None, :, None] * self.scales  # (B, N, level, axis, 1)
        corners = centres.floor()
        cells = corners.long() + self.offsets
        x, y = cells.where((cells >= 0) & (cells < self.sides), self.outside).unbind(3)
        index = (x[..., :, None] + (y * self.sides[:, 0] + self.starts)[..., None, :]).clamp_max_(
            self.outside
        )
        self.volume, windows = _Gather.apply(self.volume, index.flatten(2).add_(self.rows))

        # With the pixels on the last axis, the interpolation runs along long rows.
        windows = windows.mT.contiguous().unflatten(1, index.shape[2:])
        shares = (centres - corners).permute(3, 0, 2, 4, 1).to(windows.dtype).contiguous()
        across, down = shares.unsqueeze(3)
        windows = windows[:, :, :-1].lerp(windows[:, :, 1:], across)
        windows = windows[:, :, :, :-1].lerp(windows[:, :, :, 1:], down)
        return windows.flatten(1, 3).unflatten(2, places.shape[2:])


class _Gather(torch.autograd.Function):
    """Gathers and hands the volume on, so that its gradient comes back through the chain of lookups."""

    @staticmethod
    def forward(ctx: Any, volume: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(index)
        return volume, volume.take(index)

    @staticmethod
    def backward(ctx: Any, volume: Tensor, windows: Tensor) -> tuple[Tensor, None]:
        # `scatter_add_` would copy a whole bfloat16 volume to float32 and back.
        return volume.put_(ctx.saved_tensors[0], windows.contiguous(), accumulate=True), None
