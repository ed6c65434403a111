"""What an attacker wants from a model's output."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from feint.core.batches import PerExample

UNVERIFIED = -1
NO_ANSWER = -2
"""The answer of a model whose output is NaN or infinite."""


def answered(output: Any) -> Tensor:
    """For each example, 0 where all of the output is finite, and otherwise `NO_ANSWER`."""
    finite = [leaf.isfinite().reshape(len(leaf), -1).all(dim=1) for leaf in tree_leaves(output)]
    return torch.where(torch.stack(finite).all(dim=0), 0, NO_ANSWER)


class Objective(PerExample, ABC):
    """A loss to raise and, where there is one, a test of success. Tensor attributes are per example."""

    @abstractmethod
    def loss(self, output: Any, inputs: Tensor) -> Tensor:
        """(B,), higher is better for the attacker. `inputs` serves losses that also weigh the change."""

    def success(self, output: Any) -> Tensor | None:
        """(B,) booleans, or None when more damage is always better."""
        return None

    def answer(self, output: Any) -> Tensor:
        """(B,) integers from 0, or `NO_ANSWER`."""
        return answered(output)


class Decision(Objective):
    """An objective on a model that gives one of several answers, such as a class.

    The search keeps the verified answers, so no pass is made twice.
    """
