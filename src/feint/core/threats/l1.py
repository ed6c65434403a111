"""Bounds on the absolute change: on its sum, or on its mean."""

import torch
from torch import Tensor

from feint.core.batches import mean_abs, scaled_by, spread
from feint.core.randomness import Dice
from feint.core.threats.base import Threat

TOLERANCE = 1e-5  # of the budget, which a projection may leave unspent
RESOLUTION = 2**-23  # of float32: a threshold cannot be set more finely
MOST_ITERATIONS = 40


def soft_threshold(magnitude: Tensor, room: Tensor, total: Tensor) -> Tensor:
    """min(max(magnitude - t, 0), room), with each example's least t >= 0 whose sum is at most `total`.

    The sum is piecewise linear in t, so Newton's method, kept inside a bracket, ends in a few steps.
    """
    shape, room = magnitude.shape, room.flatten(1)
    magnitude = magnitude.flatten(1) * room.sign()  # a value without room would count against the slope
    level = low = torch.zeros_like(total)
    high = magnitude.amax(dim=1)
    for _ in range(MOST_ITERATIONS):
        above = (magnitude - level[:, None]).clamp_min_(0)
        kept = above.minimum(room)
        excess = kept.sum(dim=1) - total
        slope = (kept.sign() - above.sub_(kept).sign_()).sum(dim=1)
        slack = (TOLERANCE * total).addcmul_(slope, level, value=RESOLUTION)
        if (done := (excess.abs() <= slack) | ((level == 0) & (excess <= 0))).all():
            break
        low, high = torch.where(over := excess > 0, level, low), torch.where(over, high, level)
        newton = excess / slope  # across the whole bracket, its steps can go back and forth for ever
        level = level.where(
            done, torch.where(newton.abs() < 0.7 * (high - low), level + newton, (low + high) / 2)
        )
    return kept.mul_(spread((total / (total + excess).clamp_min(1e-30)).clamp_max_(1), kept)).view(shape)


class L1(Threat):
    norm, largest = "l1", float("inf")

    def size(self, change: Tensor) -> Tensor:
        return change.flatten(1).abs().sum(dim=1)

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        return self.nearest(clean, change, change.new_full((len(change),), self.eps))

    def nearest(self, clean: Tensor, change: Tensor, total: Tensor) -> Tensor:
        """The Euclidean projection onto the changes that sum to `total` and stay in [0, 1] and the cap."""
        room = torch.where(change > 0, 1 - clean, clean).clamp_max_(self.reach)
        return soft_threshold(change.abs(), room, total).copysign_(change)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient).sign() / gradient[0].numel()

    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        change = self.masked(dice.normal(*shape) ** 5)  # heavy tails, so that few values take the budget
        return scaled_by(change, self.size(change))


class MeanL1(L1):
    norm, largest, sparse = "mean-l1", 1, True

    def size(self, change: Tensor) -> Tensor:
        return mean_abs(change)

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        return self.nearest(clean, change, change.new_full((len(change),), self.eps * change[0].numel()))

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient).sign()

    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        if not surface:
            return self.masked(dice.uniform(*shape).mul_(2).sub_(1))
        signs = self.masked(dice.signs(*shape))
        return scaled_by(signs, mean_abs(signs))

    @property
    def whole_step(self) -> float:
        return self.eps if self.mask is None else self.eps / self.mask.float().mean().item()
