"""An image that is shrunk and shifted inside a copy of the same size."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F


class Inset(NamedTuple):
    """Where an image lies inside the copy, in shares of the sides."""

    scale: float
    left: float
    top: float

    def sampled(self, maps: Tensor, *, back: bool = False) -> Tensor:
        """(B, C, H, W) maps as the copy shows them or, `back`, a copy's maps over the image."""
        scale, shifts = self.scale, [2 * start + self.scale - 1 for start in (self.left, self.top)]
        if not back:
            scale, shifts = 1 / scale, [-shift / scale for shift in shifts]
        matrix = maps.new_tensor([[scale, 0, shifts[0]], [0, scale, shifts[1]]]).expand(len(maps), 2, 3)
        grid = F.affine_grid(matrix, list(maps.shape), align_corners=False)
        return F.grid_sample(maps, grid, padding_mode="border" if back else "zeros", align_corners=False)
