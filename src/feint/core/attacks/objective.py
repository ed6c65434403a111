"""What an attacker wants from a model's output."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from feint.core.batches import PerExample


class Objective(PerExample, ABC):
    """A loss to raise and, where there is one, a test of success. Tensor attributes are per example."""

    @abstractmethod
    def loss(self, output: Any, inputs: Tensor) -> Tensor:
        """(B,), higher is better for the attacker. `inputs` serves losses that also weigh the change."""

    def success(self, output: Any) -> Tensor | None:
        """(B,) booleans, or None when more damage is always better."""
        return None


class Decision(Objective):
    """An objective on a model that gives one of several answers, such as a class."""

    @abstractmethod
    def answer(self, output: Any) -> Tensor:
        """(B,) integers from 0. The search keeps the verified ones, so no pass is made twice."""
