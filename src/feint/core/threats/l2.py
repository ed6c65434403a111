"""A bound on the Euclidean length of the change."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from feint.core.batches import l2_norm, max_abs, scaled_by, spread
from feint.core.randomness import Dice
from feint.core.threats.base import LEVELS, Threat


class L2(Threat):
    norm, largest = "l2", float("inf")

    def size(self, change: Tensor) -> Tensor:
        return l2_norm(change)

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        return self.within(change, change.new_full((1,), self.eps))

    def direction(self, gradient: Tensor) -> Tensor:
        gradient = self.masked(gradient)
        gradient = scaled_by(gradient, max_abs(gradient))  # the squares of a tiny gradient underflow
        return scaled_by(gradient, l2_norm(gradient))

    def draw(self, shape: torch.Size, dice: Dice, surface: bool) -> Tensor:
        change = self.direction(dice.normal(*shape))
        return change if surface else change * spread(dice.child("radius").uniform(), change)

    def searched(self) -> Self:
        return replace(self, eps=0.0) if self.quantize and self.eps * LEVELS < 0.999 else self
