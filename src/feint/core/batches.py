"""Per-example state, and arithmetic that treats each example on its own."""

import copy
from typing import Self

import torch
from torch import Tensor

Rows = Tensor | slice


class PerExample:
    """An object whose tensor attributes have one row per example of a batch."""

    def take(self, rows: Rows) -> Self:
        """The same object for some of the examples."""
        taken = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and value.ndim:
                vars(taken)[name] = value[rows]
            elif isinstance(value, PerExample):
                vars(taken)[name] = value.take(rows)
        return taken


def spread(values: Tensor, like: Tensor) -> Tensor:
    """One value per example, shaped to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def overwrite(batch: Tensor, chosen: Tensor, other: Tensor) -> None:
    """``batch[chosen] = other[chosen]``, without waiting for a GPU to say which they are."""
    if not batch.is_cpu:
        torch.where(spread(chosen, batch), other, batch, out=batch)
    elif len(rows := chosen.nonzero()[:, 0]) == len(batch):
        batch.copy_(other)
    else:
        batch.index_copy_(0, rows, other.index_select(0, rows))


def l2_norm(batch: Tensor) -> Tensor:
    return batch.flatten(1).norm(dim=1)


def mean_abs(batch: Tensor) -> Tensor:
    return batch.flatten(1).abs().mean(dim=1)


def max_abs(batch: Tensor) -> Tensor:
    return batch.flatten(1).abs().amax(dim=1)


def scaled_by(batch: Tensor, sizes: Tensor) -> Tensor:
    """Each example divided by its size; an all-zero example stays zero."""
    return batch / spread(sizes.clamp_min(1e-36), batch)
