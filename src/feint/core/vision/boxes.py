"""Boxes. In a frame they are (left, top, width, height) in pixels; in a crop, (cx, cy, w, h) as fractions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    @classmethod
    def around(cls, x: float, y: float, width: float, height: float) -> "Box":
        return cls(x - width / 2, y - height / 2, width, height)

    @property
    def centre(self) -> tuple[float, float]:
        return self.left + self.width / 2, self.top + self.height / 2

    @property
    def scale(self) -> float:
        """The side of a square of equal area."""
        return math.sqrt(self.width * self.height)

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, self))

    def meets(self, other: "Box") -> bool:
        return (
            self.left < other.left + other.width
            and other.left < self.left + self.width
            and self.top < other.top + other.height
            and other.top < self.top + self.height
        )


EMPTY = Box(0, 0, 0, 0)
NAN_BOX = Box(*[math.nan] * 4)


def from_centres(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:]], dim=-1)


def centres(boxes: Tensor) -> Tensor:
    return boxes[..., :2] + boxes[..., 2:] / 2


def iou(first: Tensor, second: Tensor) -> Tensor:
    """The overlap of (..., 4) boxes of a frame, broadcast. An empty box overlaps nothing."""
    ends = torch.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    shared = _area(ends - torch.maximum(first[..., :2], second[..., :2]))
    return (shared / (_area(first[..., 2:]) + _area(second[..., 2:]) - shared).clamp_min(1e-12)).clamp_max(1)


def _area(sides: Tensor) -> Tensor:
    sides = sides.clamp_min(0)
    return sides[..., 0] * sides[..., 1]
