"""What all threats share: a budget, a mask, a cap on each value, and the 8-bit grid."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from feint.core.batches import PerExample, Rows, spread
from feint.core.errors import InputError
from feint.core.keys import ThreatKey
from feint.core.randomness import Dice, derive_seed

LEVELS = 255
ROUNDING = 1e-6  # float32 slack allowed on a pixel value


@dataclass(frozen=True)
class Threat(PerExample, ABC):
    """A budget `eps` in a norm, on inputs in [0, 1] shaped (B, ...).

    `mask` is true where a value may change; it has the inputs' dimensions, with size 1 where it is shared.
    `cap` is a further bound on each value. `quantize` keeps results on the 8-bit grid, and then needs
    clean inputs on that grid.
    """

    norm: ClassVar[str]
    largest: ClassVar[float] = 1
    """The largest budget that makes sense: 1 where a budget is a pixel value."""
    scale: ClassVar[str] = "the range of a pixel; did you mean {:g}/255?"
    """What to say of a budget above that."""
    box: ClassVar[bool] = False
    """Whether each value is bounded on its own, so that sign steps visit finitely many points."""
    sparse: ClassVar[bool] = False
    """Whether the budget is best spent on few values."""

    eps: float
    quantize: bool = False
    mask: Tensor | None = None
    cap: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.eps < float("inf"):
            raise InputError(f"eps must be a finite number of at least 0, not {self.eps:g}")
        if self.eps > self.largest:
            raise InputError(f"eps {self.eps:g} is outside [0, 1], {self.scale.format(self.eps)}")

    @abstractmethod
    def size(self, change: Tensor) -> Tensor:
        """Each example's norm, (B,)."""

    @abstractmethod
    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        """The nearest change inside the budget. `change` may be overwritten."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The move, inside the mask, that a step size of 1 makes."""

    @abstractmethod
    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        """Random changes for a budget of 1, inside the mask; with `surface`, they use all of it."""

    def within(self, change: Tensor, radius: Tensor) -> Tensor:
        """Cut each change down to its own `radius`."""
        return change * spread((radius / self.size(change).clamp_min(1e-30)).clamp_max_(1), change)

    @property
    def key(self) -> ThreatKey:
        mask = None if self.mask is None else f"{derive_seed(self.mask.shape, self.mask.numpy().tobytes()):x}"
        return ThreatKey(norm=self.norm, eps=self.eps, quantize=self.quantize, cap=self.cap, mask=mask)

    @property
    def reach(self) -> float:
        """The most that a single value may change."""
        return 1.0 if self.cap is None else self.cap

    @property
    def whole_step(self) -> float:
        """The size of one step along `direction` that spends the whole budget."""
        return self.eps

    def diameter(self, clean: Tensor) -> float:
        """The size of a change of 1 to every value."""
        return float(self.size(torch.ones_like(clean[:1])))

    def unbounded(self, clean: Tensor) -> Self:
        """The same norm, mask and grid with a budget that covers all of [0, 1]."""
        return replace(self, eps=self.diameter(clean))

    def searched(self) -> Self:
        """The same threat without any part of its budget that the grid makes unusable."""
        return self

    def fitted(self, inputs: Tensor) -> Self:
        """With its mask, a study's (1, 1, H, W), stretched over `inputs`."""
        if self.mask is None:
            return self
        sides = inputs.shape[-2:]
        mask = F.adaptive_max_pool2d(
            self.mask.float(), tuple(map(min, sides, self.mask.shape[2:]))
        )  # keeps thin lines
        mask = F.interpolate(mask, sides, mode="nearest-exact").bool()
        return replace(self, mask=mask.view(*[1] * (inputs.ndim - 2), *mask.shape[2:]).to(inputs.device))

    def take(self, rows: Rows) -> Self:
        return self if self.mask is None or len(self.mask) == 1 else super().take(rows)

    def masked(self, change: Tensor) -> Tensor:
        return change if self.mask is None else change * self.mask

    def project(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """A permitted input near `inputs`: inside the budget, the mask, [0, 1] and the grid."""
        return self.snap(clean, self.confine(clean, inputs))

    def confine(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """`project` without the grid, so that steps under one grey level can add up."""
        change = self.shrink(clean, self.masked(inputs - clean))
        if self.cap is not None:
            change.clamp_(-self.cap, self.cap)
        return change.add_(clean).clamp_(0, 1)

    def snap(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """Round a confined input to the 8-bit grid, if the threat asks, without leaving the budget."""
        if not self.quantize:
            return inputs
        moves = self.whole_levels((inputs - clean) * LEVELS, int(self.reach * LEVELS + 1e-3))
        return (clean * LEVELS).round_().add_(moves).clamp_(0, LEVELS).div_(LEVELS)

    def whole_levels(self, levels: Tensor, most: int) -> Tensor:
        """A change in grey levels as whole numbers, none above `most`."""
        # The nearest level can overspend, or lose a thinly spread change altogether. So round the
        # largest fractions up until the change has its size again, and let a dither order the ties.
        order = torch.arange(levels[0].numel(), device=levels.device).view_as(levels[0])
        whole = (levels.abs() + 0.001).floor_()
        fraction = levels.abs() - whole + (order * 40503 % 65536) * (0.01 / 65536)
        size = (self.size(levels) * (1 + 1e-5)).clamp_max_(self.eps * LEVELS * (1 + ROUNDING))

        def rounded(cut: Tensor) -> Tensor:
            return (whole + (fraction > spread(0.02 + cut, levels))).clamp_max_(most)

        cut = bisect(lambda cut: self.size(rounded(cut)) <= size, torch.ones_like(size), 18)
        return rounded(cut) * levels.sign()

    def sample(self, clean: Tensor, dice: Dice, *, surface: bool = False) -> Tensor:
        """A random confined input: anywhere in the budget, or with `surface` using all of it."""
        return self.confine(clean, self.draw(clean.shape[1:], dice, surface).mul_(self.eps).add_(clean))

    def permits(self, clean: Tensor, inputs: Tensor) -> Tensor:
        """Whether each input is inside the threat, give or take float32 rounding, (B,)."""
        change = inputs - clean
        valid = (inputs >= 0) & (inputs <= 1) & (change.abs() <= self.reach + ROUNDING)
        if self.mask is not None:
            valid &= self.mask.bool() | (change == 0)
        if self.quantize:
            valid &= (inputs * LEVELS - (inputs * LEVELS).round()).abs() <= 1e-3
        slack = max(ROUNDING, 1e-7 * self.diameter(clean))
        return valid.flatten(1).all(dim=1) & (self.size(change) <= self.eps * (1 + 1e-5) + slack)


class Selection(Threat):
    """A budget for which pixels change. Those may take any colour."""

    @abstractmethod
    def chosen(self, scores: Tensor) -> Tensor:
        """The permitted pixels with the highest total of (B, ..., 1, H, W) `scores`, as a mask."""

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        change = change.clamp(-clean, 1 - clean)
        return change.mul_(self.chosen(change.square().sum(dim=-3, keepdim=True)))

    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        scores = self.masked(dice.child("pixels").uniform(*shape[:-3], 1, *shape[-2:]))
        return dice.signs(*shape) * self.chosen(scores)

    def sample(self, clean: Tensor, dice: Dice, *, surface: bool = False) -> Tensor:
        return self.confine(clean, self.draw(clean.shape[1:], dice, surface).add_(clean))

    def whole_levels(self, levels: Tensor, most: int) -> Tensor:
        return levels.round_().clamp_(-most, most)


def changed_pixels(change: Tensor) -> Tensor:
    """(B, ..., 1, H, W) booleans."""
    return change.abs().amax(dim=-3, keepdim=True) > ROUNDING


def bisect(holds: Callable[[Tensor], Tensor], high: Tensor, halvings: int) -> Tensor:
    """For each example, the least value in [0, high] for which a monotone test holds."""
    low = torch.zeros_like(high)
    high = torch.where(holds(low), low, high)
    for _ in range(halvings if high.any() else 0):
        middle = (low + high) / 2
        good = holds(middle)
        low, high = torch.where(good, low, middle), torch.where(good, middle, high)
    return high
