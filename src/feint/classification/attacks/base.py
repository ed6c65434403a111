"""What every attack on a classifier receives and returns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from feint.classification.attacks.objectives import Loss, Misclassify, predictions, without
from feint.core.attacks.base import Attack
from feint.core.attacks.objective import Objective
from feint.core.attacks.problem import Problem
from feint.core.attacks.search import SearchResult
from feint.core.parts import Registry

SHARED_MARGIN = 4.0  # beyond it an image is safely wrong, and leaves a shared change to the others
NEAR_MISS = 0.07  # the margin left, as a share of the margin closed: more than rounding can cost


@dataclass
class ClassificationProblem(Problem):
    """(B, C, H, W) `clean` images and their (B,) `labels`."""

    labels: Tensor
    targets: Tensor | None = None
    logarithms: bool = False
    """Whether the scores are the logarithms of the probabilities that the model returns."""

    @cached_property
    def scores(self) -> Tensor:
        """The model's clean output, (B, classes)."""
        return self.engine.exact(self.clean)

    def objective(self, kind: Loss = "margin", rival: Tensor | None = None) -> Misclassify:
        if self.targets is not None:
            return Misclassify(self.targets, kind, targeted=True)
        return Misclassify(self.labels, kind, rival=rival)

    def objectives(self) -> list[Objective]:
        return [self.objective("margin", rival) for rival in self.rivals(3).T]

    def shared_objective(self, inputs: Tensor, copies: int) -> Misclassify:
        return replace(self.objective("ce"), cap=SHARED_MARGIN * copies)

    def rivals(self, count: int) -> Tensor:
        """The likeliest wrong classes, best first, (B, at most `count`). With a target, only that."""
        if self.targets is not None:
            return self.targets[:, None]
        return without(self.scores, self.labels).topk(min(count, self.scores.shape[1] - 1)).indices

    def answer(self, output: Tensor) -> Tensor:
        return predictions(output)

    def limited_by_rounding(self, found: SearchResult) -> Tensor:
        first, last = (
            self.engine.probe(images, self.objective(), differentiate=False).loss
            for images in (self.clean, found.inputs)
        )
        return -last <= NEAR_MISS * (last - first)


class ClassifierAttack(Attack):
    """Subclass this, give it options as fields, and write `run`."""

    finds_distance: ClassVar[bool] = False
    """Whether `run` ignores the budget and returns each example's smallest breaking change."""
    ends_on_boundary: ClassVar[bool] = False
    """Whether its successes lie so near the decision boundary that a random model's draws undo them."""
    starts_at_clean: ClassVar[bool] = False
    """Whether its first gradient is taken at the clean images, in Linf and L2."""

    target: NonNegativeInt | Literal["random", "least-likely"] | None = None
    """The class to reach; by default any wrong one."""
    stop_early: bool = True
    """Stop an example at its first verified success."""

    def for_transfer(self) -> Self:
        if "stop_early" in self.model_fields_set:
            return self
        return self.model_copy(update={"stop_early": False})

    def targets(self, problem: ClassificationProblem, classes: int) -> Tensor | None:
        if self.target == "least-likely":
            return without(-problem.scores, problem.labels).argmax(dim=1)
        if self.target == "random":
            return (
                problem.labels + 1 + (problem.dice.child("target").uniform() * (classes - 1)).long()
            ) % classes
        return None if self.target is None else torch.full_like(problem.labels, self.target)


ATTACKS = Registry("attack", ClassifierAttack)
