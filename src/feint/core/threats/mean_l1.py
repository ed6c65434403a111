"""A bound on the mean absolute change."""

import torch
from torch import Tensor

from feint.core.batches import max_abs, mean_abs, scaled_by, spread
from feint.core.randomness import Dice
from feint.core.threats.base import Threat, bisect


class MeanL1(Threat):
    norm, sparse = "mean-l1", True

    def size(self, change: Tensor) -> Tensor:
        return mean_abs(change)

    def shrink(self, clean: Tensor, change: Tensor) -> Tensor:
        """Soft thresholding: the Euclidean projection onto the ball cut by [0, 1] and the cap."""
        room = torch.where(change > 0, 1 - clean, clean).clamp_max_(self.reach)
        magnitude = change.abs()

        def shrunk(threshold: Tensor) -> Tensor:
            return (magnitude - spread(threshold, change)).clamp_min_(0).clamp_max_(room)

        threshold = bisect(lambda t: shrunk(t).flatten(1).mean(dim=1) <= self.eps, max_abs(change), 24)
        return shrunk(threshold).copysign_(change)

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
