"""The activation functions that can be bounded."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

GRID = 48  # points at which a smooth function is compared with a line
Line = tuple[Tensor, Tensor]
"""A slope and an intercept."""


@dataclass
class PiecewiseLinear:
    """f(v) = constant + slope v + sum of change ReLU(v - knot)."""

    bends: list[tuple[float, Tensor | float]]
    """Each knot, with the change of slope there."""
    slope: Tensor | float = 0.0
    constant: float = 0.0

    @property
    def is_relu(self) -> bool:
        return not isinstance(self.slope, Tensor) and self == RELU

    @property
    def turns(self) -> list[float]:
        return [] if self.is_relu else [knot for knot, _ in self.bends]

    def __call__(self, values: Tensor) -> Tensor:
        if self.is_relu:
            return values.relu()
        bent = (change * (values - knot).relu() for knot, change in self.bends)
        return sum(bent, self.constant + self.slope * values)


RELU = PiecewiseLinear([(0.0, 1.0)])


def clamped(low: float | None, high: float | None) -> PiecewiseLinear:
    top: list[tuple[float, Tensor | float]] = [] if high is None else [(high, -1.0)]
    if low is None:
        return PiecewiseLinear(top, slope=1.0)
    return PiecewiseLinear([(low, 1.0), *top], constant=low)


def leaky(slope: Tensor | float) -> PiecewiseLinear:
    return PiecewiseLinear([(0.0, 1 - slope)], slope)


@dataclass
class Smooth:
    function: Callable[[Tensor], Tensor]
    curvature: float
    """A bound on the size of the second derivative."""
    turns: tuple[float, ...] = ()
    """Where the function stops falling and starts to rise."""

    def __call__(self, values: Tensor) -> Tensor:
        return self.function(values)

    def lines(self, low: Tensor, high: Tensor) -> tuple[Line, Line]:
        """A line below the function on each interval, and one above, each as near as can be at its middle.

        The slopes tried are the chord's and those between neighbours on a grid. Between two points a
        distance d apart, f less a line departs from its own chord by at most curvature d^2 / 8.
        """
        spacing = ((high - low) / GRID)[..., None]
        steps = torch.arange(GRID + 1, device=low.device) - GRID / 2
        middle, offsets = (low + high) / 2, spacing * steps
        values = self(middle[..., None] + offsets)
        chord = (values[..., -1:] - values[..., :1]) / GRID
        slopes = torch.cat([chord, values.diff()[..., 1::3]], dim=-1) / spacing.clamp_min(1e-12)
        ranges = [(values - slope[..., None] * offsets).aminmax(dim=-1) for slope in slopes.unbind(-1)]
        slack = self.curvature * spacing[..., 0] ** 2 / 8

        def line(sign: int, heights: list[Tensor], extreme: Tensor) -> Line:
            height, best = (sign * torch.stack(heights, dim=-1)).max(dim=-1)
            slope = slopes.gather(-1, best[..., None])[..., 0] * (height - slack > sign * extreme)
            return slope, sign * (height - slack).maximum(sign * extreme) - slope * middle

        least, most = value_range(self, low, high)  # on a wide interval, a level line is the nearer
        return line(1, [each.min for each in ranges], least), line(-1, [each.max for each in ranges], most)


Function = PiecewiseLinear | Smooth


def value_range(function: Function, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value on each interval."""
    if not function.turns:
        return function(low), function(high)
    inner = (torch.full_like(low, turn).clamp(low, high) for turn in function.turns)
    values = torch.stack([function(points) for points in (low, high, *inner)])
    return values.amin(dim=0), values.amax(dim=0)
