"""A slope for a step that can only be run, not looked into: NumPy, a fused operator, a custom kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from feint.core.batches import spread
from feint.core.randomness import Dice

REACHES = (0.7, 1.5, 2.6, 4.5)  # in widths; their secants add up to about a sigmoid's slope
HALVINGS = 10


def _scatter(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Fixed random signs, one pattern for each reach, and each example's deviation."""
    signs = Dice.of(0, REACHES, inputs.device).signs(*inputs.shape[1:]).to(inputs.dtype)
    deviation = inputs.flatten(1).std(dim=1, correction=0)
    return signs, spread(deviation.where(deviation > 0, 1), inputs)


@torch.no_grad()
def secant_slope(function: Callable[[Tensor], Tensor], inputs: Tensor, width: float) -> Tensor:
    """Each output's mean slope along its own input, over about `width` of the example's deviation."""
    signs, deviation = _scatter(inputs := inputs.detach())
    steps = (reach * width * deviation * sign for reach, sign in zip(REACHES, signs, strict=True))
    secants = [(function(inputs + step) - function(inputs - step)) / (2 * step) for step in steps]
    return torch.stack(secants).mean(dim=0)


@torch.no_grad()
def jumps(function: Callable[[Tensor], Tensor], inputs: Tensor) -> bool:
    """Whether a deterministic function is discontinuous: a change survives halving the interval it is in."""
    signs, deviation = _scatter(inputs := inputs.detach()[:1])

    def at(place: float) -> Tensor:
        return function(inputs + place * deviation * signs[0])

    ends = [(place, at(place)) for place in (-0.5, 0.5)]
    change = (ends[1][1] - ends[0][1]).abs()
    if not torch.equal(at(0.5), ends[1][1]):
        return False
    largest = change.max()
    for _ in range(HALVINGS):
        middle = (place := (ends[0][0] + ends[1][0]) / 2), at(place)
        halves = [(end[1] - middle[1]).abs().max() for end in ends]
        ends[int(halves[0] >= halves[1])] = middle
    return bool(max(halves) > largest / 20 > 0)
