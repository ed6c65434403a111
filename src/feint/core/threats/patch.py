"""A square of any content at any place, bounded by its share of the area."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.threats.base import Selection, changed_pixels
from feint.core.threats.linf import Linf


class Patch(Selection):
    """Where an example has several frames, the square is at the same place in each."""

    norm, scale = "patch", "and a patch's is a share of the area; did you mean {:g}/100?"

    def side(self, inputs: Tensor) -> int:
        if self.eps and self.eps * inputs.shape[-2:].numel() < 1:
            raise InputError(f"a patch of {self.eps:g} of the area is under one pixel; raise eps")
        return int((self.eps * inputs.shape[-2:].numel() + 1e-6) ** 0.5)

    def size(self, change: Tensor) -> Tensor:
        changed, (height, width) = changed_pixels(change).flatten(1, -3).any(dim=1), change.shape[-2:]
        side = torch.maximum(_extent(changed.any(dim=1)), _extent(changed.any(dim=2)))
        return side.clamp_max(height) * side.clamp_max(width) / (height * width)

    def totals(self, scores: Tensor) -> Tensor:
        """The sum of (B, ..., H, W) scores in each square, by its top left corner, (B, rows, columns)."""
        totals, side = scores.flatten(1, -3).sum(dim=1).double(), max(self.side(scores), 1)
        for axis in (1, 2):
            totals = totals.unfold(axis, min(side, totals.shape[axis]), 1).sum(dim=-1)
        return totals

    def square(self, totals: Tensor, inputs: Tensor) -> Tensor:
        """True in the square with the highest of `totals`, as a mask for `inputs`."""
        corners, side = (
            torch.unravel_index(totals.flatten(1).argmax(dim=1), totals.shape[1:]),
            self.side(inputs),
        )
        rows, columns = (
            torch.arange(length, device=inputs.device) - corner[:, None]
            for corner, length in zip(corners, inputs.shape[-2:], strict=True)
        )
        inside = ((rows >= 0) & (rows < side))[:, :, None] & ((columns >= 0) & (columns < side))[:, None]
        return inside.view(len(inside), *[1] * (inputs.ndim - 3), *inside.shape[1:])

    def chosen(self, scores: Tensor) -> Tensor:
        return self.square(self.totals(scores), scores)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient).sign()

    def at(self, square: Tensor) -> "PlacedPatch":
        mask = square if self.mask is None else square & self.mask.bool()
        return PlacedPatch(1.0, self.quantize, mask, self.cap, self.side(square))


@dataclass(frozen=True)
class PlacedPatch(Linf):
    """Any change inside the mask: what is left of a `Patch` once its place is chosen."""

    side: int = 1


def _extent(changed: Tensor) -> Tensor:
    """From the first true value of each row to its last."""
    return ((changed.cumsum(dim=1) > 0) & (changed.flip(1).cumsum(dim=1).flip(1) > 0)).sum(dim=1)
