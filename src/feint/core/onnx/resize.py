"""ONNX's Resize. torch's interpolation covers the usual forms; the rest are a matrix for each axis."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    axes: Sequence[int] | None = None,
) -> Tensor:
    grid, over = coordinate_transformation_mode, [axis % x.ndim for axis in axes or range(x.ndim)]
    if sizes is not None and sizes.numel():
        factors = [new / x.shape[axis] for axis, new in zip(over, sizes.tolist(), strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(over)
        lengths = [math.floor(x.shape[axis] * by + 0.5) for axis, by in zip(over, factors, strict=True)]
    else:
        assert scales is not None
        factors = scales.tolist()
        lengths = (torch.tensor([x.shape[axis] for axis in over]) * scales.float().cpu()).long().tolist()
    changes = {axis: (new, by) for axis, new, by in zip(over, lengths, factors, strict=True) if by != 1}

    exact = all(axis > 1 and 1 < new == x.shape[axis] * by for axis, (new, by) in changes.items())
    if x.ndim == 4 and exact and not (antialias or exclude_outside):
        size = [changes[axis][0] if axis in changes else x.shape[axis] for axis in (2, 3)]
        if (mode, grid, nearest_mode) == ("nearest", "asymmetric", "floor"):
            return F.interpolate(x, size)
        as_torch = mode == "linear" or (mode, cubic_coeff_a) == ("cubic", -0.75)
        if as_torch and grid in ("half_pixel", "pytorch_half_pixel", "align_corners"):
            return F.interpolate(x, size, mode=f"bi{mode}", align_corners=grid == "align_corners")

    for axis, (new, by) in changes.items():
        old = x.shape[axis]
        at = _positions(grid, old, new, by)
        if mode == "nearest":
            x = x.index_select(axis, _nearest(at, nearest_mode).clamp(0, old - 1).to(x.device))
        else:
            matrix = _weights(at, old, mode, cubic_coeff_a, min(by, 1) if antialias else 1, exclude_outside)
            x = F.linear(x.movedim(axis, -1), matrix.to(x)).movedim(-1, axis)
    return x


def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Upsample, and Resize before opset 11."""
    mode, factors = mode.removeprefix("bi"), torch.as_tensor(scales)
    return resize(
        x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _positions(grid: str, old: int, new: int, factor: float) -> Tensor:
    """Where in the input each output lies."""
    index = torch.arange(new, dtype=torch.float64)
    centres = (index + 0.5) / factor - 0.5
    match grid:
        case "half_pixel":
            return centres
        case "pytorch_half_pixel":
            return centres if new > 1 else 0 * index
        case "half_pixel_symmetric":
            return centres + (old - new / factor) / 2
        case "tf_half_pixel_for_nn":
            return centres + 0.5
        case "asymmetric":
            return index / factor
        case "align_corners":
            return index * (old - 1) / max(new - 1, 1)
    raise NotImplementedError(f"a {grid} grid")


def _nearest(at: Tensor, rounding: str) -> Tensor:
    at = at.round(decimals=9)  # a position on a boundary must not fall to either side by chance
    shifted = at + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    return (shifted.floor() if rounding in ("floor", "round_prefer_ceil") else shifted.ceil()).long()


def _weights(at: Tensor, old: int, mode: str, a: float, narrowing: float, exclude_outside: int) -> Tensor:
    """(outputs, inputs). Taps beyond the edge repeat it, unless they are excluded."""
    reach = math.ceil(2 / narrowing)
    taps = at.floor()[:, None] + torch.arange(-reach, reach + 2)
    d = (taps - at[:, None]).abs() * narrowing
    if mode == "linear":
        weights = (1 - d).clamp_min(0)
    else:  # Keys' cubic kernel
        weights = torch.where(
            d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4) * (d < 2)
        )
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < old))
    weights = weights / weights.sum(dim=1, keepdim=True)
    return weights.new_zeros(len(at), old).scatter_add_(1, taps.long().clamp(0, old - 1), weights)
