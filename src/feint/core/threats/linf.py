"""A bound on the change to each value."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from feint.core.batches import max_abs, spread
from feint.core.randomness import Dice
from feint.core.threats.base import LEVELS, Threat


class Linf(Threat):
    norm, box = "linf", True

    def size(self, change: Tensor) -> Tensor:
        return max_abs(change)

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        return change.clamp_(-self.eps, self.eps)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient).sign()

    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        return self.masked(dice.signs(*shape) if surface else dice.uniform(*shape).mul_(2).sub_(1))

    def within(self, change: Tensor, radius: Tensor) -> Tensor:
        return change.clamp(-spread(radius, change), spread(radius, change))

    @property
    def reach(self) -> float:
        return min(self.eps, super().reach)

    def searched(self) -> Self:
        return replace(self, eps=int(self.eps * LEVELS + 1e-3) / LEVELS) if self.quantize else self

    def whole_levels(self, levels: Tensor, most: int) -> Tensor:
        return levels.round_().clamp_(-most, most)
