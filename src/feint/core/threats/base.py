"""What an attacker may change."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from feint.core.batches import PerExample, Rows, l2_norm, max_abs, mean_abs, scaled_by, spread
from feint.core.errors import InputError
from feint.core.randomness import Dice

Norm = Literal["linf", "l2", "mean-l1"]
SIZES: dict[Norm, Callable[[Tensor], Tensor]] = {"linf": max_abs, "l2": l2_norm, "mean-l1": mean_abs}
LEVELS = 255
ROUNDING = 1e-6  # float32 slack allowed on a pixel value


@dataclass(frozen=True)
class Threat(PerExample):
    """A budget `eps` in a norm, on inputs in [0, 1] shaped (B, ...).

    `mask` is true where a value may change; it has the inputs' dimensions, with size 1 where it is shared.
    `cap` is a further bound on each value. `quantize` keeps results on the 8-bit grid, and then needs
    clean inputs on that grid.
    """

    norm: Norm
    eps: float
    quantize: bool = False
    mask: Tensor | None = None
    cap: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.eps < float("inf"):
            raise InputError(f"eps must be a finite number of at least 0, not {self.eps:g}")
        if self.norm != "l2" and self.eps > 1:
            raise InputError(
                f"eps {self.eps:g} is outside [0, 1], the range of a pixel; did you mean {self.eps:g}/255?"
            )

    def take(self, rows: Rows) -> Self:
        return self if self.mask is None or len(self.mask) == 1 else super().take(rows)

    def size(self, change: Tensor) -> Tensor:
        """Each example's norm, (B,)."""
        return SIZES[self.norm](change)

    def direction(self, gradient: Tensor) -> Tensor:
        """The move that a step size of 1 makes: a unit vector under L2, otherwise signs."""
        gradient = self.masked(gradient)
        if self.norm != "l2":
            return gradient.sign()
        gradient = scaled_by(gradient, max_abs(gradient))  # the squares of a tiny gradient underflow
        return scaled_by(gradient, l2_norm(gradient))

    def masked(self, change: Tensor) -> Tensor:
        return change if self.mask is None else change * self.mask

    def project(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """A permitted input near `inputs`: inside the budget, the mask, [0, 1] and the grid."""
        return self.snap(clean, self.confine(clean, inputs))

    def confine(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """`project` without the grid, so that steps under one grey level can add up."""
        change = self.masked(inputs - clean)
        if self.norm == "l2":
            change = self.within(change, change.new_tensor(self.eps))
        elif self.norm == "mean-l1":
            change = self._soft_threshold(clean, change)
        if self.reach < 1:
            change.clamp_(-self.reach, self.reach)
        return change.add_(clean).clamp_(0, 1)

    def within(self, change: Tensor, radius: Tensor) -> Tensor:
        """Cut each change down to its own Linf or L2 `radius`."""
        if self.norm == "linf":
            return change.clamp(-spread(radius, change), spread(radius, change))
        return change * spread((radius / l2_norm(change).clamp_min(1e-30)).clamp_max_(1), change)

    def snap(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """Round a confined input to the 8-bit grid, if the threat asks, without leaving the budget."""
        if not self.quantize:
            return inputs
        levels = (inputs - clean) * LEVELS
        most = int(self.reach * LEVELS + 1e-3)
        if self.norm == "linf":
            moves = levels.round_().clamp_(-most, most)
        else:
            # The nearest level can overspend, or lose a thinly spread change altogether. So round the
            # largest fractions up until the change has its size again, and let a dither order the ties.
            order = torch.arange(levels[0].numel(), device=levels.device).view_as(levels[0])
            whole = (levels.abs() + 0.001).floor_()
            fraction = levels.abs() - whole + (order * 40503 % 65536) * (0.01 / 65536)
            size = (self.size(levels) * (1 + 1e-5)).clamp_max_(self.eps * LEVELS * (1 + ROUNDING))

            def rounded(cut: Tensor) -> Tensor:
                return (whole + (fraction > spread(0.02 + cut, levels))).clamp_max_(most)

            cut = _least(lambda cut: self.size(rounded(cut)) <= size, torch.ones_like(size), 18)
            moves = rounded(cut) * levels.sign()
        return (clean * LEVELS).round_().add_(moves).clamp_(0, LEVELS).div_(LEVELS)

    def sample(self, clean: Tensor, dice: Dice, *, surface: bool = False) -> Tensor:
        """A random confined input: anywhere in the budget, or with `surface` using all of it."""
        shape = clean.shape[1:]
        if self.norm == "l2":
            change = self.direction(dice.normal(*shape))
            if not surface:
                change *= spread(dice.child("radius").uniform(), change)
        else:
            change = self.masked(dice.signs(*shape) if surface else dice.uniform(*shape).mul_(2).sub_(1))
            if self.norm == "mean-l1" and surface:
                change = scaled_by(change, mean_abs(change))
        return self.confine(clean, change.mul_(self.eps).add_(clean))

    def permits(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """Whether each input is inside the threat, give or take float32 rounding, (B,)."""
        change = inputs - clean
        valid = (inputs >= 0) & (inputs <= 1) & (change.abs() <= self.reach + ROUNDING)
        if self.mask is not None:
            valid &= self.mask.bool() | (change == 0)
        if self.quantize:
            valid &= (inputs * LEVELS - (inputs * LEVELS).round()).abs() <= 1e-3
        slack = ROUNDING if self.norm != "l2" else 1e-7 * change[0].numel() ** 0.5
        return valid.flatten(1).all(dim=1) & (self.size(change) <= self.eps * (1 + 1e-5) + slack)

    @property
    def reach(self) -> float:
        """The most that a single value may change."""
        return min(self.eps if self.norm == "linf" else 1.0, 1.0 if self.cap is None else self.cap)

    def unbounded(self, clean: Tensor) -> Self:
        """The same norm, mask and grid with a budget that covers all of [0, 1]."""
        return replace(self, eps=clean[0].numel() ** 0.5 if self.norm == "l2" else 1.0)

    def _soft_threshold(self, clean: Tensor, change: Tensor) -> Tensor:
        """The Euclidean projection onto the mean-L1 ball cut by [0, 1] and the cap."""
        room = torch.where(change > 0, 1 - clean, clean).clamp_max_(self.reach)
        magnitude = change.abs()

        def shrunk(threshold: Tensor) -> Tensor:
            return (magnitude - spread(threshold, change)).clamp_min_(0).clamp_max_(room)

        threshold = _least(lambda t: shrunk(t).flatten(1).mean(dim=1) <= self.eps, max_abs(change), 24)
        return shrunk(threshold).copysign_(change)


def _least(holds: Callable[[Tensor], Tensor], high: Tensor, halvings: int) -> Tensor:
    """For each example, the least value in [0, high] for which a monotone test holds."""
    low = torch.zeros_like(high)
    high = torch.where(holds(low), low, high)
    for _ in range(halvings if high.any() else 0):
        middle = (low + high) / 2
        good = holds(middle)
        low, high = torch.where(good, low, middle), torch.where(good, middle, high)
    return high
