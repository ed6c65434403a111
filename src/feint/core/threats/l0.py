"""A bound on the number of pixels that change."""

import torch
from torch import Tensor

from feint.core.errors import InputError
from feint.core.threats.base import Selection, changed_pixels


def highest(scores: Tensor, count: int | Tensor) -> Tensor:
    """True at each example's `count` highest scores."""
    flat, each = scores.flatten(1), isinstance(count, Tensor)
    places = flat.topk(min(int(torch.as_tensor(count).max()), flat.shape[1]), sorted=each).indices
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    if isinstance(count, Tensor):
        chosen.scatter_(1, places, torch.arange(places.shape[1], device=flat.device) < count[:, None])
    else:
        chosen.scatter_(1, places, True)
    return chosen.view_as(scores)


class L0(Selection):
    """A pixel counts once, however many of its colours change."""

    norm, largest = "l0", float("inf")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps % 1:
            raise InputError(f"in l0, eps counts pixels, so it is a whole number and not {self.eps:g}")

    def size(self, change: Tensor) -> Tensor:
        return changed_pixels(change).flatten(1).sum(dim=1).float()

    def chosen(self, scores: Tensor) -> Tensor:
        return highest(scores, int(self.eps))

    def direction(self, gradient: Tensor) -> Tensor:
        return self.masked(gradient).sign() * (gradient.shape[-3] / gradient[0].numel())
