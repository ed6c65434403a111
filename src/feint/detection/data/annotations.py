"""Boxes as a data set states them, and as one model meets them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from feint.dense.data import Truth
from feint.dense.model import Size


@dataclass
class Annotation:
    """Boxes are left, top, right and bottom in an image of `size`, or of the photo's own."""

    boxes: list[list[float]] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)
    size: Size | None = None
    fractions: bool = False
    """Whether the boxes are shares of the photo's sides."""
    crowds: list[bool] | None = None
    """Regions in which detections count as neither right nor wrong."""
    difficult: list[bool] | None = None
    """Single objects of which the same holds."""
    areas: list[float] | None = None
    image_id: int | str | None = None


@dataclass
class Objects(Truth):
    boxes: Tensor
    """(N, 4) in float64."""
    classes: Tensor
    ignored: Tensor
    crowds: Tensor
    areas: Tensor
    """In the annotation's own pixels, which decide what is small."""
    scale: tuple[float, float] = (1, 1)
    """Those pixels for each of the attacked image's, across and down."""
    image_id: int | str | None = None

    @classmethod
    def plain(cls, boxes: Tensor, classes: Tensor, scale: tuple[float, float] = (1, 1)) -> Self:
        none, areas = torch.zeros_like(classes, dtype=torch.bool), (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
        return cls(boxes.double(), classes.long(), none, none, areas.double() * scale[0] * scale[1], scale)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(**tree_map_only(Tensor, change, vars(self)))

    def where(self, kept: Tensor) -> Self:
        return self._mapped(lambda each: each[kept])

    def cropped(self, top: int, left: int, height: int, width: int) -> Self:
        moved = self.boxes - self.boxes.new_tensor([left, top] * 2)
        boxes = moved.clamp_min(0).minimum(moved.new_tensor([width, height] * 2))
        shown = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) / (moved[:, 2:] - moved[:, :2]).prod(dim=1)
        return replace(self, boxes=boxes, ignored=self.ignored | (shown < 0.4)).where(shown > 0)

    def mirrored(self, width: int) -> Self:
        left, top, right, bottom = self.boxes.unbind(1)
        return replace(self, boxes=torch.stack([width - right, top, width - left, bottom], dim=1))

    def to(self, device: torch.device) -> Self:
        return self._mapped(lambda each: each.to(device))
